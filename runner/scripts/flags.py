"""A script's argparse and Abseil flags, as its source declares them."""

import argparse
import ast
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NoReturn

from runner.errors import ConfigError
from runner.scripts.settings import NAME, UNKNOWN, Setting, convert, evaluate, name_of, type_of

_TYPES = {"int": "int", "float": "float", "bool": "bool", "str": "str", "Path": "str", "": "str"}
_SWITCHES = {"store_true": False, "store_false": True, "BooleanOptionalAction": None}
_ABSEIL_TYPES = {
    "integer": "int",
    "float": "float",
    "bool": "bool",
    "boolean": "bool",
    "string": "str",
    "enum": "str",
    "list": "list[any]",
    "spaceseplist": "list[any]",
    "multi_integer": "list[int]",
    "multi_float": "list[float]",
    "multi_string": "list[str]",
    "multi_enum": "list[str]",
    "enum_class": "str",
}
_CONVERTERS = {"int": int, "float": float, "list[int]": int, "list[float]": float, "bool": bool}


class _Parser(argparse.ArgumentParser):
    """A stand-in for the script's parser, which tells what the words after `--` set."""

    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"The script cannot take the arguments after --: {message}.")


def find_flags(
    calls: Sequence[ast.Call], constants: Mapping[str, Setting], arguments: Sequence[str]
) -> list[Setting]:
    parser = _Parser(add_help=False, conflict_handler="resolve")
    has_commands = any(name_of(call.func) == "add_subparsers" for call in calls)
    flags: dict[str, Setting] = {}
    for call in calls:
        with suppress(TypeError, ValueError):  # It is made of what only running would tell.
            for flag, default in _declare(parser, call, flags, has_commands=has_commands):
                if default is not None:
                    _set_default(flag, default, constants)
                first = flags.setdefault(flag.name, flag)
                if has_commands and first.value != flag.value:
                    first.value = UNKNOWN
    own = _find_own_words(calls)
    for name, value in vars(parser.parse_known_args(arguments if own is None else own)[0]).items():
        if name in flags and value not in (None, []):
            flag = flags[name]
            flag.value, flag.is_in_arguments = value, own is None
            if type_of(value) == "str" and flag.type != "str":  # The flag has no `type`.
                flag.type = "any"
            flag.is_required, flag.follows = False, None
    return [flag for flag in flags.values() if NAME.fullmatch(flag.name)]


def _find_own_words(calls: Sequence[ast.Call]) -> list[str] | None:
    """What the script parses in place of its command line, as notebooks do."""
    parsing = [call for call in calls if name_of(call.func) in ("parse_args", "parse_known_args")]
    if len(parsing) != 1:
        return None
    words = evaluate(
        next(iter([*parsing[0].args, *(one.value for one in parsing[0].keywords)]), None)
    )
    return list(words) if isinstance(words, list | tuple | str) else None


def _set_default(flag: Setting, node: ast.expr, constants: Mapping[str, Setting]) -> None:
    flag.value = evaluate(node)
    if (constant := constants.get(ast.unparse(node))) and constant.recorded is not None:
        flag.value = constant.value
        flag.follows = f"{{{constant.name}}}" if constant.name != flag.name else None
    if isinstance(flag.value, dict):
        flag.value = UNKNOWN
    if flag.value in (None, UNKNOWN):
        return
    if isinstance(flag.value, str) and flag.type in ("int", "float"):
        flag.value, flag.follows = _CONVERTERS[flag.type](flag.value), None
    elif isinstance(flag.value, str) and flag.type == "list[any]":
        flag.value, flag.follows = _split(flag.value), None
    try:  # A parser does not check its default, as in `default=32` without a `type`.
        convert(flag.recorded, f"{flag.type}?")
    except ValueError:
        flag.type = type_of(flag.value) if flag.type == "str" else "any"
    if flag.choices:
        own = flag.value if isinstance(flag.value, list | tuple) else [flag.value]
        flag.choices += [one for one in own if one not in flag.choices]


def _split(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _declare(
    parser: _Parser, call: ast.Call, flags: Mapping[str, Setting], *, has_commands: bool
) -> Iterator[tuple[Setting, ast.expr | None]]:
    """Each flag that a call declares, with the expression of its default."""
    function = name_of(call.func)
    nodes = {keyword.arg or "": keyword.value for keyword in call.keywords}
    if function == "add_argument":
        names = list(map(evaluate, call.args))
        if all(isinstance(name, str) and (name[:1] == "-" or not has_commands) for name in names):
            flag = _declare_argparse(parser, names, nodes)
            flag.is_required &= not has_commands
            yield flag, nodes.get("default")
    elif function == "set_defaults":
        yield from ((flags[name], node) for name, node in nodes.items() if name in flags)
    elif function.startswith("DEFINE_") and (kind := _ABSEIL_TYPES.get(function[7:])):
        nodes |= zip(("name", "default", "enum_values"), call.args, strict=False)
        if isinstance(name := evaluate(nodes.get("name")), str):
            _declare_abseil(parser, name, kind)
            choices = evaluate(nodes.get("enum_values")) if function.endswith("enum") else UNKNOWN
            flag = Setting(name, None, kind, None if choices is UNKNOWN else list(choices))
            flag.is_required = evaluate(nodes.get("required")) is True
            yield flag, nodes.get("default")
    elif function in ("mark_flag_as_required", "mark_flags_as_required") and call.args:
        marked = evaluate(call.args[0])
        for name in flags.keys() & ([marked] if isinstance(marked, str) else marked):
            flags[name].is_required = flags[name].value is None


def _declare_argparse(parser: _Parser, names: list[str], nodes: Mapping[str, ast.expr]) -> Setting:
    known = {key: value for key in nodes if (value := evaluate(nodes[key])) is not UNKNOWN}
    action = known.get("action") or name_of(nodes.get("action")) or "store"
    if action in ("help", "version"):
        raise ValueError(action)
    converter = nodes.get("type")
    kind = _TYPES.get(name_of(converter) or "lambda" * bool(converter), "any")
    options: dict[str, Any] = {
        key: known[key] for key in ("dest", "nargs", "const") if key in known
    }
    if name_of(nodes.get("nargs")) == "REMAINDER":
        options["nargs"] = argparse.REMAINDER
    if action in _SWITCHES:
        kind = "bool"
        options["action"] = action if action.islower() else argparse.BooleanOptionalAction
    elif action in ("store", "append", "extend"):
        options |= {"action": action, "type": _CONVERTERS.get(kind)}
        for is_list in (options.get("nargs", "?") != "?" or action == "extend", action == "append"):
            kind = f"list[{kind}]" if is_list else kind
    elif action == "count":
        kind, options["action"] = "int", action
    else:
        kind = "any"
        if action.endswith("_const"):
            options |= {"action": action, "const": known.get("const")}
    added = parser.add_argument(*names, **options, default=None)
    is_required = known.get("required") is True or (added.required and added.nargs != "*")
    added.required = False
    choices = known.get("choices") if kind != "any" else None
    value = [] if added.nargs == "*" and not added.option_strings else _SWITCHES.get(action)
    return Setting(added.dest, value, kind, choices and list(choices), is_required)


def _declare_abseil(parser: _Parser, name: str, kind: str) -> None:
    def read_switch(text: str) -> bool:
        return text.lower() in ("true", "t", "1")

    options: dict[str, Any] = {"type": _split if kind == "list[any]" else _CONVERTERS.get(kind)}
    if kind == "bool":
        parser.add_argument(f"--no{name}", dest=name, action="store_false", default=None)
        options = {"type": read_switch, "nargs": "?", "const": True}
    elif kind.startswith("list") and kind != "list[any]":
        options["action"] = "append"
    parser.add_argument(f"--{name}", f"-{name}", dest=name, **options)

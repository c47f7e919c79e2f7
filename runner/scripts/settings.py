"""One setting of a script, its type, and the values that the source spells out."""

import ast
import math
import re
from dataclasses import dataclass, field
from typing import Any

from runner.utils.redaction import redact, redact_values

UNKNOWN: Any = object()
"""A value that only running the script would tell."""
NAME = re.compile(r"[\w-]+", re.ASCII)

_LONGEST_VALUE = 1000  # Anything longer is data.
_LITERAL_NODES = (
    *(ast.Constant, ast.List, ast.Tuple, ast.Dict, ast.Load),
    *(ast.UnaryOp, ast.unaryop, ast.BinOp, ast.operator),
)
_MEANS_MORE = re.compile(r"\$\{|'\?\?\?'|\*\*\*")  # In a config: a reference, a gap, a mask.
_CASTS = {"int": int, "float": float}
_WANTED = {"int": "a whole number", "float": "a number", "bool": "true or false", "str": "text"}


@dataclass
class Setting:
    name: str
    """It is dotted for an entry of a dictionary, a class or a Hydra config."""
    value: Any
    """What the script has if it is left alone. It may be `UNKNOWN`."""
    type: str = "any"
    """`int`, `float`, `number`, `bool`, `str`, `any` or `list[TYPE]`. A last `?` allows null."""
    choices: list[Any] | None = None
    is_required: bool = False
    follows: str | None = None
    """How its default comes from other settings, each in braces."""
    is_in_arguments: bool = False
    """Whether the words after `--` give it."""
    places: list[ast.expr] = field(default_factory=list)
    """For a constant, the expressions that its value replaces."""

    @property
    def recorded(self) -> Any:
        """Its value in a config. Null leaves it to the script, so that no secret is stored."""
        if self.value is UNKNOWN:
            return None
        value, line = _with_lists(self.value), f"{self.name} = {self.value!r}"
        is_secret = redact_values(value, self.name) != value or redact(line, is_code=True) != line
        return None if is_secret or _MEANS_MORE.search(repr(value)) else value

    def describe(self) -> dict[str, Any]:
        """What a config keeps to check other values, whatever becomes of the source."""
        may_be_null = self.recorded is None and not self.is_required
        kind = self.type.removesuffix("?") + "?" if may_be_null else self.type
        facts = {"name": self.name, "type": kind, "choices": self.choices, "follows": self.follows}
        return {key: value for key, value in facts.items() if value}


def evaluate(node: ast.expr | None) -> Any:
    """The value of a literal, or of arithmetic on literals. Otherwise `UNKNOWN`."""
    if node is None:
        return UNKNOWN
    parts = list(ast.walk(node))
    casts = [part.func for part in parts if isinstance(part, ast.Call) and not part.keywords]
    if not all(
        isinstance(part, (*_LITERAL_NODES, ast.Call))
        or (part in casts and getattr(part, "id", "") in _CASTS)
        for part in parts
    ):
        return UNKNOWN
    try:
        value = eval(compile(ast.Expression(node), "", "eval"), dict(_CASTS))
        return value if is_plain(value) and len(repr(value)) <= _LONGEST_VALUE else UNKNOWN
    except Exception:  # The script will raise it, at its own line.
        return UNKNOWN


def is_plain(value: Any) -> bool:
    if isinstance(value, dict):
        has_names = all(isinstance(key, str) and NAME.fullmatch(key) for key in value)
        return has_names and is_plain(list(value.values()))
    if isinstance(value, list | tuple):
        return all(map(is_plain, value))
    if isinstance(value, float):
        return math.isfinite(value)
    return value is None or isinstance(value, int | str)


def _with_lists(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_lists(item) for key, item in value.items()}
    return list(map(_with_lists, value)) if isinstance(value, list | tuple) else value


def with_tuples(value: Any, like: Any) -> Any:
    """A config's value, with tuples where the script's own has them."""
    if isinstance(value, dict) and isinstance(like, dict):
        return {key: with_tuples(item, like.get(key)) for key, item in value.items()}
    if not (isinstance(value, list) and isinstance(like, list | tuple)):
        return value
    models = [*like, *like[-1:] * len(value), *[None] * len(value)]
    return type(like)(map(with_tuples, value, models))


def type_of(*values: Any) -> str:
    """The type that these values share."""
    if values and all(isinstance(value, list | tuple) for value in values):
        return f"list[{type_of(*(item for value in values for item in value))}]"
    names = {type(value).__name__ for value in values}
    if names == {"int", "float"}:
        return "float"
    if names == {"int"} and not any(values):  # As in `DROPOUT = 0`.
        return "number"
    return names.pop() if len(names) == 1 and names <= _WANTED.keys() else "any"


def convert(value: Any, kind: str) -> Any:
    """The value as that type. A `ValueError` says what it should be."""
    if kind.endswith("?"):
        return None if value is None else convert(value, kind[:-1])
    if kind.startswith("list["):
        if not isinstance(value, list):
            raise ValueError("a list, in brackets")
        try:
            return [convert(item, kind[5:-1]) for item in value]
        except ValueError as error:
            raise ValueError(f"a list in which each is {error}") from None
    is_number = type(value) in (int, float)
    if kind in ("any", type(value).__name__) or (is_number and kind == "number"):
        return value
    if is_number and (kind == "float" or (kind == "int" and value.is_integer())):
        return _CASTS[kind](value)
    raise ValueError(_WANTED.get(kind, "a number"))


def name_of(node: ast.AST | None) -> str:
    """The last name in `a.b.c`, or nothing."""
    return getattr(node, "attr", None) or getattr(node, "id", "")


def is_main_guard(node: ast.AST) -> bool:
    guards = ("__name__ == '__main__'", "'__main__' == __name__")
    return isinstance(node, ast.If) and ast.unparse(node.test) in guards

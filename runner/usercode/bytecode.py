"""Reading the code that this process runs, and telling whether a file's text still matches it."""

import ast
import dis
import inspect
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def describe_code(code: CodeType) -> str:
    """What it does, whatever its file, its lines and its comments."""
    return repr((code.co_code, list(map(_describe_constant, code.co_consts)), code.co_names))


def _describe_constant(constant: Any) -> Any:
    if isinstance(constant, CodeType):
        return describe_code(constant)
    return sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant


def global_names(code: CodeType) -> Iterator[str]:
    for inner in nested_code(code):
        for instruction in dis.get_instructions(inner):
            if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                yield instruction.argval


def functions_in(namespace: ModuleType | type) -> Iterator[FunctionType]:
    """A class's methods. Of a module, its functions and its own classes' methods."""
    for member in list(vars(namespace).values()):
        if issubclass(type(member), type):
            if member.__module__ == namespace.__name__ and isinstance(namespace, ModuleType):
                yield from functions_in(member)
        elif callable(member) or type(member) in (property, classmethod):
            function = member.fget if type(member) is property else member
            # Statically, since a lazy object may answer for any attribute.
            if inspect.getattr_static(function, "__wrapped__", None):
                function = inspect.unwrap(function)  # type: ignore[arg-type]
            if type(function) is FunctionType:
                yield function


def has_code(source: str | bytes, codes: Iterable[CodeType]) -> bool:
    """Whether `source` compiles to all of these."""
    try:
        written = compile(source, "<source>", "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        return False
    return set(map(describe_code, nested_code(written))).issuperset(map(describe_code, codes))


def has_constants(source: bytes, module: ModuleType) -> bool:
    """Whether the module has the literal constants and default arguments that `source` sets."""
    tree = ast.parse(source)
    stores = Counter(
        node.id
        for node in ast.walk(tree)
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
    )
    for node, running in _literals(tree.body, module, stores):
        with suppress(ValueError, TypeError):  # It is not a literal.
            written = ast.literal_eval(node)
            is_filled_later = isinstance(written, list | dict) and not written
            if not is_filled_later and written != running:
                return False
    return True


def _literals(
    body: list[ast.stmt], owner: Any, stores: Counter[str]
) -> Iterator[tuple[ast.expr, Any]]:
    """Each expression that alone sets a value, with the value that `owner` has for it."""
    for node in body:
        match node:
            case (
                ast.Assign(targets=[ast.Name(name)], value=ast.expr() as value)
                | ast.AnnAssign(target=ast.Name(name), value=ast.expr() as value)
            ) if stores[name] == 1 and isinstance(owner, ModuleType):
                yield value, vars(owner).get(name)
            case ast.ClassDef(name=name) if isinstance(vars(owner).get(name), type):
                yield from _literals(node.body, vars(owner)[name], stores)
            case ast.FunctionDef(name=name, decorator_list=[]):
                function = vars(owner).get(name)
                if type(function) is FunctionType and function.__code__.co_name == name:
                    yield from zip(node.args.defaults, function.__defaults__ or (), strict=False)
                    keywords = function.__kwdefaults__ or {}
                    for key, given in zip(node.args.kwonlyargs, node.args.kw_defaults, strict=True):
                        if given:
                            yield given, keywords.get(key.arg)

"""Finding the source of a function or a class that was defined in a script or a notebook's cell."""

import ast
import builtins
import hashlib
import inspect
import linecache
import symtable
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any

_Node = ast.FunctionDef | ast.ClassDef | ast.Lambda


@dataclass(frozen=True)
class Definition:
    node: _Node | None
    """None if Python has kept no source, as for `exec` or `python -c`."""
    text: str
    uses: dict[str, Any]
    """The globals and the enclosing functions' variables that it reads."""
    files: set[str]
    is_complete: bool
    """Whether the text and those values are enough to define it again."""


def definition_of(defined: FunctionType | type) -> Definition:
    functions = list(_methods(defined)) if isinstance(defined, type) else [defined]
    codes = [function.__code__ for function in functions]
    scope = dict(vars(sys.modules.get(defined.__module__, sys)))
    for function in functions:
        scope |= function.__globals__ | dict(_closure(function))
    node = _class_node(defined, codes) if isinstance(defined, type) else _function_node(codes[0])
    if node:
        text = ast.unparse(node)
        names = list(_global_names(symtable.symtable(text, "<source>", "exec")))
    else:
        nested = [inner for code in codes for inner in nested_code(code)]
        digest = hashlib.sha256(repr(list(map(_behaviour, nested))).encode()).hexdigest()
        text = f"{defined.__name__} has no source. Its bytecode has the digest {digest[:16]}."
        names = [name for code in nested for name in (*code.co_names, *code.co_freevars)]
    uses = {name: scope[name] for name in names if name in scope and not name.startswith("__")}
    # A default or a class's body may have read a local of a function that has since returned.
    is_lost = "<locals>" in defined.__qualname__ and not {*scope, *dir(builtins), "__class__"} >= {
        *names
    }
    files = {code.co_filename for code in codes}
    return Definition(node, text, uses, files, node is not None and not is_lost)


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def code_in(namespace: Any) -> Iterator[CodeType]:
    """The code of a module's functions, and of its classes' methods."""
    for value in list(vars(namespace).values()):
        if type(value) is FunctionType:
            yield value.__code__
        elif issubclass(type(value), type):
            yield from (method.__code__ for method in _methods(value))


def _methods(owner: type) -> Iterator[FunctionType]:
    for member in vars(owner).values():
        function = inspect.unwrap(member.fget if isinstance(member, property) else member)  # type: ignore[arg-type]
        is_function = isinstance(function, FunctionType)
        # A dataclass's methods are generated, and so are named otherwise in their code.
        if is_function and f"{owner.__name__}." in function.__code__.co_qualname:
            yield function


def _closure(function: FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # It has not been assigned yet.
            yield name, cell.cell_contents


def _nodes(filename: str) -> Iterator[ast.AST]:
    with suppress(SyntaxError, ValueError):
        yield from ast.walk(ast.parse("".join(linecache.getlines(filename))))


def _function_node(code: CodeType) -> _Node | None:
    found: list[_Node] = []
    for node in _nodes(code.co_filename):
        if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
            if (
                node.decorator_list[0] if node.decorator_list else node
            ).lineno == code.co_firstlineno:
                return node
        elif isinstance(node, ast.Lambda) and code.co_name == "<lambda>":
            body = node.body
            if (body.lineno, body.end_lineno, body.col_offset, body.end_col_offset) in set(
                code.co_positions()
            ):
                found.append(node)
    return found[0] if found else None


def _class_node(owner: type, codes: list[CodeType]) -> _Node | None:
    """Python does not note where a class is from, so its methods tell, or else the newest cell."""
    script = getattr(sys.modules.get(owner.__module__), "__file__", None)
    cells = [name for name, entry in linecache.cache.items() if entry[1:2] == (None,)]
    for filename in [codes[0].co_filename] if codes else [script] if script else reversed(cells):
        for node in reversed(list(_nodes(filename))):
            if isinstance(node, ast.ClassDef) and node.name == owner.__name__:
                lines = range(node.lineno, (node.end_lineno or node.lineno) + 1)
                if not codes or codes[0].co_firstlineno in lines:
                    return node
    return None


def _global_names(table: symtable.SymbolTable) -> Iterator[str]:
    for symbol in table.get_symbols():
        # In a class's body, `rate = rate` reads the global.
        if symbol.is_referenced() and (symbol.is_global() or table.get_type() == "class"):
            yield symbol.get_name()
    for child in table.get_children():
        yield from _global_names(child)


def _behaviour(code: CodeType) -> tuple[Any, ...]:
    constants = [
        sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant
        for constant in code.co_consts
        if not isinstance(constant, CodeType)
    ]
    return code.co_code, constants, code.co_names

"""A script's top-level constants: finding them in its syntax tree, and giving them other values."""

import ast
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from runner.scripts.settings import (
    NAME,
    UNKNOWN,
    Setting,
    evaluate,
    is_main_guard,
    name_of,
    type_of,
    with_tuples,
)

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_SCOPES = (*_FUNCTIONS, ast.ClassDef, ast.Lambda, ast.comprehension)
_MAPPINGS = ("dict", "SimpleNamespace", "Namespace", "EasyDict", "ConfigDict")
_GROWS = ("append", "extend", "insert", "pop")

_Assignment = tuple[str, ast.expr, str]
"""A name, what is assigned to it, and its annotation."""


def find_constants(module: ast.Module) -> list[Setting]:
    """The names that are only ever given literals, and not in a loop or under a condition.

    So a counter is none, and nor is a name that is worked out from others, which it then follows.
    """
    assignments = [one for statement in _always_run(module.body) for one in _assigned(statement)]
    others = Counter(_find_bindings(module)) - Counter(name for name, _, _ in assignments)
    assignments = [one for one in assignments if one[0] not in others]
    times = Counter(name for name, _, _ in assignments)
    changed = set(_find_changed(module))
    found: dict[str, list[_Assignment]] = {}
    for name, node, hint in [*assignments, *_class_constants(module)]:
        for entry in _entries(name, node, hint) if times[name] < 2 else [(name, node, hint)]:
            found.setdefault(entry[0], []).append(entry)
    settings = (_as_setting(module, same) for name, same in found.items() if name not in changed)
    return [setting for setting in settings if setting]


def _as_setting(module: ast.Module, assignments: Sequence[_Assignment]) -> Setting | None:
    name, last, hint = assignments[-1]
    places = [node for _, node, _ in assignments]
    values = list(map(evaluate, places))
    is_named = all(map(NAME.fullmatch, name.split("."))) and not name[0] == name[-1] == "_"
    # An empty list is there to be filled.
    if not is_named or any(one in (UNKNOWN, []) or isinstance(one, dict) for one in values):
        return None
    kind = {"float": "float", "int": "int"}.get(hint) or type_of(*values)
    kind += "?" * ("None" in hint or "Optional" in hint)
    has_several = any(value != values[-1] for value in values) and any(
        isinstance(node, ast.Name) and node.id == name and isinstance(node.ctx, ast.Load)
        for node in ast.walk(module)
        if getattr(node, "lineno", last.lineno) < last.lineno
    )
    if has_several and kind == "str":  # A name that is used over and over, as for a title.
        return None
    return Setting(name, UNKNOWN if has_several else values[-1], kind, places=places)


def _always_run(body: Sequence[ast.stmt]) -> Iterator[ast.stmt]:
    for statement in body:
        yield statement
        if isinstance(statement, ast.With | ast.Try) or is_main_guard(statement):
            yield from _always_run(vars(statement)["body"])


def _assigned(statement: ast.stmt) -> Iterator[_Assignment]:
    def pair(target: ast.expr, node: ast.expr, hint: str = "") -> Iterator[_Assignment]:
        if isinstance(target, ast.Name):
            yield target.id, node, hint
        elif isinstance(target, ast.Tuple | ast.List) and isinstance(node, ast.Tuple | ast.List):
            is_starred = any(isinstance(one, ast.Starred) for one in (*target.elts, *node.elts))
            for one, item in zip([] if is_starred else target.elts, node.elts, strict=False):
                yield from pair(one, item)

    if isinstance(statement, ast.AnnAssign) and statement.value:
        yield from pair(statement.target, statement.value, ast.unparse(statement.annotation))
    elif isinstance(statement, ast.Assign):  # In `a = b = 1`, the second follows the first.
        yield from pair(statement.targets[0], statement.value)


def _find_bindings(module: ast.Module) -> Iterator[str]:
    """A top-level name for each place that may set it."""
    nodes: list[ast.AST] = [module]
    for node in nodes:
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.alias):
            yield node.asname or node.name
        elif not isinstance(node, _SCOPES):
            nodes += ast.iter_child_nodes(node)
    for function in (node for node in ast.walk(module) if isinstance(node, _FUNCTIONS)):
        inside = list(ast.walk(function))
        shared = {name for node in inside if isinstance(node, ast.Global) for name in node.names}
        stored = (one for one in inside if isinstance(getattr(one, "ctx", None), ast.Store))
        yield from (node.id for node in stored if isinstance(node, ast.Name) and node.id in shared)


def _find_changed(module: ast.Module) -> Iterator[str]:
    """The lists, entries and attributes that the script changes in place."""
    for node in ast.walk(module):
        if isinstance(node, ast.Attribute) and node.attr in _GROWS:
            yield _dotted(node.value)
        elif isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store):
            yield from (_dotted(node), _dotted(node.value))


def _dotted(node: ast.expr) -> str:
    if isinstance(node, ast.Subscript):
        return f"{_dotted(node.value)}.{evaluate(node.slice)}"
    if isinstance(node, ast.Attribute):
        return f"{_dotted(node.value)}.{node.attr}"
    return name_of(node)


def _entries(name: str, node: ast.expr, hint: str) -> Iterator[_Assignment]:
    """Each entry of a dictionary is a setting of its own."""
    if isinstance(node, ast.Dict):
        items = list(zip(map(evaluate, node.keys), node.values, strict=True))
    elif isinstance(node, ast.Call) and name_of(node.func) in _MAPPINGS:
        items = [(keyword.arg, keyword.value) for keyword in node.keywords]
    else:
        yield name, node, hint
        return
    if len(items) <= 100:  # A longer one is data.
        for key, value in items:
            if isinstance(key, str | int) and NAME.fullmatch(str(key)):
                yield from _entries(f"{name}.{key}", value, "")


def _class_constants(module: ast.Module) -> Iterator[_Assignment]:
    """Those of `class CFG:`, or of a dataclass, unless it is ever made with other values."""
    calls = (node for node in ast.walk(module) if isinstance(node, ast.Call))
    made = {name_of(call.func) for call in calls if call.args or call.keywords}
    for node in _always_run(module.body):
        is_bare = isinstance(node, ast.ClassDef) and set(map(name_of, node.bases)) <= {"object"}
        if is_bare and isinstance(node, ast.ClassDef) and node.name not in made:
            for name, value, hint in (one for line in node.body for one in _assigned(line)):
                yield f"{node.name}.{name}", value, hint


def replace_constants(module: ast.Module, changes: Sequence[tuple[Setting, Any]]) -> None:
    """Put other values into the tree. Every line keeps its number."""
    values = {
        place: with_tuples(value, evaluate(place))
        for setting, value in changes
        for place in setting.places
    }

    class Replacer(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> ast.AST:
            if not (isinstance(node, ast.expr) and node in values):
                return self.generic_visit(node)
            literal = ast.parse(repr(values[node]), mode="eval").body
            for part in ast.walk(literal):
                ast.copy_location(part, node)
            if isinstance(values[node], float):  # `inf` is no literal.
                return ast.copy_location(ast.Constant(values[node]), node)
            return literal

    if values:
        Replacer().visit(module)

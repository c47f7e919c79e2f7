"""The code that a logged model carries: the modules that serve it, under a name of their own."""

import ast
import hashlib
import re
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

import runner

_ROOT = Path(runner.__file__).parent
_OUR_IMPORT = re.compile(r"^( *from )runner\b", re.MULTILINE)


def write_code(modules: Iterable[str], folder: Path) -> str:
    """Write these modules and all that they import as a package in `folder`, and return its name.

    Python imports a name once per process, so models may share a name only if they share the code.
    """
    sources = {module: _source(module) for module in sorted(_with_imports(modules))}
    name = f"trialrun_model_{hashlib.sha256(repr(sources).encode()).hexdigest()[:16]}"
    for module, source in sources.items():
        file = folder / name / _path(module)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(_OUR_IMPORT.sub(rf"\1{name}", source), "utf-8")
    for package in filter(Path.is_dir, [*folder.rglob("*")]):
        (package / "__init__.py").touch()
    return name


def _with_imports(modules: Iterable[str]) -> set[str]:
    found = list(dict.fromkeys(modules))
    for module in found:
        found += [other for other in _imports(module) if other not in found]
    return set(found)


@cache
def _imports(module: str) -> frozenset[str]:
    """Our own modules that it imports, also inside its functions."""
    names = _imported_names(ast.parse(_source(module)))
    return frozenset(name for name in names if (_ROOT / _path(name)).is_file())


def _imported_names(tree: ast.Module) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("runner."):
            yield str(node.module)
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def _source(module: str) -> str:
    return (_ROOT / _path(module)).read_text("utf-8")


def _path(module: str) -> Path:
    return Path(*module.split(".")[1:]).with_suffix(".py")

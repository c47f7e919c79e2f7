"""The user's own Python: importing it, and keeping it as it was when a run began."""

import ast
import importlib
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from runner.utils.files import replacing

_OURS = ("runner", "trialrun", "hydra_plugins")
_INSTALLED = ("site-packages", "dist-packages")
_OUR_FOLDERS = [
    Path(__file__).parents[1],
    *(Path(__file__).parents[2] / name for name in ("models", "data", "conf", "hydra_plugins")),
]

_imported: dict[str, tuple[Path, int]] = {}
"""The user's modules that earlier runs in this process imported, with each file's time."""
_imported_from: list[str] = []


@contextmanager
def importable(snapshot: Path | None = None) -> Iterator[None]:
    """Put the working folder on the import path, behind a run's `snapshot` of it."""
    folders = [str(folder) for folder in (snapshot, Path.cwd()) if folder]
    _forget_if_stale(folders)
    before = set(sys.modules)
    sys.path[:0] = folders
    importlib.invalidate_caches()
    try:
        yield
    finally:
        for folder in folders:
            sys.path.remove(folder)
        for name in sys.modules.keys() - before:
            file = getattr(sys.modules[name], "__dict__", {}).get("__file__")
            if isinstance(file, str) and file.startswith(tuple(folders)) and is_user_file(file):
                with suppress(OSError):
                    _imported[name] = Path(file), Path(file).stat().st_mtime_ns


def _forget_if_stale(folders: list[str]) -> None:
    """A run must train the code that it stores, not what an earlier run in a notebook imported."""
    is_edited = any(
        not file.exists() or file.stat().st_mtime_ns != time for file, time in _imported.values()
    )
    if is_edited or folders != _imported_from:
        for name in _imported:
            sys.modules.pop(name, None)
        _imported.clear()
    _imported_from[:] = folders


def is_user_file(filename: str) -> bool:
    path = Path(filename)
    is_installed = any(part in _INSTALLED for part in path.parts)
    is_ours = any(path.is_relative_to(folder) for folder in _OUR_FOLDERS)
    is_python = path.is_relative_to(Path(ast.__file__).parent) or filename.startswith("<")
    return not (is_installed or is_ours or is_python)


def is_ours(target: str) -> bool:
    return target.startswith("runner.")


def is_stock(target: str) -> bool:
    return is_ours(target) or target.startswith("keras.")


def is_named_in(config: Any) -> bool:
    return not all(map(is_stock, targets_in(config)))


def targets_in(value: Any) -> Iterator[str]:
    if isinstance(value, dict) and isinstance(value.get("_target_"), str):
        yield value["_target_"]
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from targets_in(item)


def snapshot(config: Any, into: Path, *, overwrite: bool = False) -> None:
    """Copy the user's modules that a config names, and those they import. Nothing is run."""
    wanted = [target.partition(".")[0] for target in targets_in(config)]
    seen = set(_OURS)
    while wanted:
        name = wanted.pop()
        if name in seen:
            continue
        seen.add(name)
        # A package without __init__.py can span folders. As in an import, the first one counts.
        for relative, source in dict(reversed(list(_files_of(name)))).items():
            copy = into / relative
            if overwrite or not copy.exists():
                copy.parent.mkdir(parents=True, exist_ok=True)
                with replacing(copy) as scratch:
                    shutil.copyfile(source, scratch)
            wanted += _imports(copy)


def _files_of(name: str) -> Iterator[tuple[Path, Path]]:
    spec = PathFinder.find_spec(name) if name.isidentifier() else None
    if spec is None:
        return
    for place in map(Path, spec.submodule_search_locations or [spec.origin or ""]):
        if is_user_file(str(place)):
            for file in place.rglob("*.py") if place.is_dir() else [place]:
                if file.suffix == ".py":
                    yield file.relative_to(place.parent), file


def _imports(file: Path) -> Iterator[str]:
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):  # Importing it will say so, if it is ever imported.
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]

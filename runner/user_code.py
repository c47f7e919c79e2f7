"""The user's own Python: importing it, and keeping it as it was when a run began."""

import ast
import importlib
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

_OURS = ("runner", "trialrun", "hydra_plugins")
_INSTALLED = ("site-packages", "dist-packages")
_OUR_FOLDERS = [
    Path(__file__).parent,
    *(Path(__file__).parent.parent / each for each in ("models", "data")),
]


@contextmanager
def importable(snapshot: Path | None = None) -> Iterator[None]:
    """Put the working folder on the import path, behind a run's `snapshot` of it."""
    folders = [str(folder) for folder in (snapshot, Path.cwd()) if folder]
    sys.path[:0] = folders
    importlib.invalidate_caches()
    try:
        yield
    finally:
        for folder in folders:
            sys.path.remove(folder)


def is_users_file(filename: str) -> bool:
    path = Path(filename)
    is_installed = any(part in _INSTALLED for part in path.parts)
    is_ours = any(path.is_relative_to(folder) for folder in _OUR_FOLDERS)
    is_python = path.is_relative_to(Path(ast.__file__).parent) or filename.startswith("<")
    return not (is_installed or is_ours or is_python)


def targets_in(value: Any) -> Iterator[str]:
    if isinstance(value, dict) and isinstance(value.get("_target_"), str):
        yield value["_target_"]
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from targets_in(item)


def snapshot(config: Any, into: Path) -> None:
    """Copy the user's modules that a config names, and those they import. Nothing is run."""
    wanted = [target.partition(".")[0] for target in targets_in(config)]
    seen = set(_OURS)
    while wanted:
        name = wanted.pop()
        if name in seen:
            continue
        seen.add(name)
        for source, relative in _files_of(name):
            copy = into / relative
            if source != copy:
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source, copy)
            wanted += _imports(copy)


def _files_of(name: str) -> Iterator[tuple[Path, Path]]:
    spec = PathFinder.find_spec(name) if name.isidentifier() else None
    if spec is None:
        return
    for place in map(Path, spec.submodule_search_locations or [spec.origin or ""]):
        if is_users_file(str(place)):
            for file in place.rglob("*.py") if place.is_dir() else [place]:
                if file.suffix == ".py":
                    yield file, file.relative_to(place.parent)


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

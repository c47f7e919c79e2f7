"""Acting on a library only if it is used, without paying for its import."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any


@contextmanager
def after_import(package: str, action: Callable[[], None]) -> Iterator[None]:
    """Call `action` as soon as a package has been imported, which may be at once."""

    class Finder:
        def find_spec(self, name: str, path: Any = None, *_: Any) -> ModuleSpec | None:
            if name != package or (spec := PathFinder.find_spec(name, path)) is None:
                return None
            loader: Any = spec.loader

            def execute(module: ModuleType) -> None:
                del loader.exec_module
                loader.exec_module(module)
                action()

            loader.exec_module = execute
            return spec

    if package in sys.modules:
        action()
    finder: Any = Finder()
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)

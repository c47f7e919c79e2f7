"""Importing the user's modules so that what they draw at their top level can be drawn again."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

import numpy as np

from runner.usercode.framework_internals import seeding_keras, seeding_tensorflow


class SeededImports(MetaPathFinder):
    """Python's own search, but a module of the user's runs with every generator seeded.

    Layers follow the run's seed. Any other draw may split the data, so it is the same in every run.
    """

    def __init__(self, is_users: Callable[[str], bool]) -> None:
        self.seed = 0
        self._is_users, self.is_importing = is_users, False

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target)
        loader = spec and spec.loader
        # A module that another one imports goes on from that one's draws and seeds.
        if self.is_importing or not isinstance(loader, SourceFileLoader):
            return spec

        def execute(module: ModuleType) -> None:
            with self._seeding():
                SourceFileLoader.exec_module(loader, module)

        if self._is_users(loader.path):
            loader.exec_module = execute  # type: ignore[method-assign]
        return spec

    @contextmanager
    def _seeding(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(setattr, self, "is_importing", self.is_importing)
            stack.callback(random.setstate, random.getstate())
            stack.callback(np.random.set_state, np.random.get_state(legacy=False))
            stack.enter_context(seeding_keras(self.seed))
            stack.enter_context(seeding_tensorflow())
            self.is_importing = True
            random.seed(0)
            np.random.seed(0)
            yield

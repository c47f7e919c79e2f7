"""Noticing when the user's code has left something behind that the next trial would see.

A counter, a cache, a random generator or a layer at the top of a module would each make a trial in
a used process differ from one in a new process. Whatever cannot be compared counts as changed.
"""

import pickle
import re
import sys
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import FunctionType, ModuleType
from typing import Any

from runner.usercode import from_python
from runner.usercode.user_code import is_user_file, is_user_module, seeded_imports

_WITH_HIDDEN_STATE = ("keras", "tensorflow", "tf_keras")
_PYTHONS_OWN = re.compile(r"__\w+__|_abc_\w+")


class UserState(MetaPathFinder):
    def __init__(self, lasting: Callable[[], object], seeded: Callable[[], object]) -> None:
        """`lasting` reads the libraries' settings, and `seeded` what is set anew for each model."""
        self._lasting, self._seeded = lasting, seeded
        self._settings = lasting()
        self._modules: dict[ModuleType, int | None] = {}
        self._has_changed = self._is_reading_data = False
        self.installed: set[str] = set()
        """The modules to watch although they are not among the user's files."""
        self.holds_data = False
        """Whether reading the data left something in a module, which the model may rely on."""

    def install(self) -> None:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), self)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        """Python's own search, but each module of the user's is seen before anything uses it."""
        spec = seeded_imports.find_spec(name, path, target)
        loader = spec and spec.loader
        if not isinstance(loader, SourceFileLoader):
            return spec
        if not (name in self.installed or is_user_file(loader.path)):
            return spec
        run = loader.exec_module

        def execute(module: ModuleType) -> None:
            before = self._seeded()
            run(module)
            if before != self._seeded():  # Only the first model would come after this import.
                self.holds_data |= self._is_reading_data
                self._has_changed |= not self._is_reading_data
            self.watch(module)

        loader.exec_module = execute  # type: ignore[method-assign]
        return spec

    def watch(self, module: ModuleType) -> None:
        if module not in self._modules:
            self._modules[module] = checksum(vars(module))

    @contextmanager
    def reading_data(self) -> Iterator[None]:
        """What is left behind in here comes before any model, as it does in a new process."""
        self._has_changed = self.has_changed()
        self._is_reading_data = True
        try:
            yield
        finally:
            self._is_reading_data = False
        now = {module: checksum(vars(module)) for module in self._modules}
        self.holds_data |= now != self._modules or self._settings != self._lasting()
        self._modules, self._settings = now, self._lasting()

    def has_changed(self) -> bool:
        """Once it has, it stays so."""
        are_imported = all(sys.modules.get(each.__name__) is each for each in self._modules)
        self._has_changed = (
            self._has_changed
            or (self.holds_data and not are_imported)
            or self._settings != self._lasting()
            or any(
                first is None or first != checksum(vars(module))
                for module, first in self._modules.items()
            )
        )
        return self._has_changed


def checksum(namespace: Mapping[str, Any]) -> int | None:
    """Of all that these objects hold. None if some of that cannot be read."""
    summer = _Summer()
    pickler = _StatePickler(summer, protocol=5, buffer_callback=summer.add_buffer)
    pickler.waiting, pickler.seen = [_state_in(namespace)], {}
    try:
        for state in pickler.waiting:
            pickler.dump(state)
    except Exception:  # Each library refuses in its own way.
        return None
    return summer.total


class _Summer:
    total = 0

    def write(self, content: Any) -> None:
        self.total = zlib.crc32(content, self.total)

    def add_buffer(self, buffer: pickle.PickleBuffer) -> None:
        self.write(buffer.raw())


class _StatePickler(pickle.Pickler):
    """Pickle gives a function or a class by its name. This goes on into what they hold."""

    waiting: list[Any]
    seen: dict[int, Any]

    def persistent_id(self, value: Any) -> int | None:
        if (state := _state_of_code(value)) is None:
            kind = type(value)
            is_plain = kind.__name__ == "DType" or ".callbacks." in kind.__module__
            if kind.__module__.partition(".")[0] in _WITH_HIDDEN_STATE and not is_plain:
                raise pickle.PicklingError(kind)
            return None
        if id(value) not in self.seen:
            self.seen[id(value)] = value
            self.waiting.append(state)
        return id(value)


def _state_of_code(value: Any) -> list[Any] | None:
    """None for anything but a module, a class or a function."""
    if isinstance(value, ModuleType):
        return []
    if isinstance(value, type):
        return [_state_in(vars(value)), value.__bases__] if _is_users(value.__module__) else []
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, property):
        return [value.fget, value.fset]
    if hasattr(type(value), "cache_info"):
        return (
            [value.cache_info().currsize, value.__wrapped__] if _is_users(value.__module__) else []
        )
    if not isinstance(value, FunctionType):
        return None
    if not _is_users(value.__module__):
        return []
    cells = [cell.cell_contents for cell in value.__closure__ or ()]
    # A function that was passed from Python has globals of its own, which are no module's.
    own = {} if "__spec__" in value.__globals__ else _state_in(value.__globals__)
    return [value.__defaults__, value.__kwdefaults__, vars(value), cells, own]


def _is_users(module: str) -> bool:
    return module == from_python.MODULE or is_user_module(module)


def _state_in(namespace: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in namespace.items() if not _PYTHONS_OWN.fullmatch(name)}

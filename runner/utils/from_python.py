"""The module `from_python`, which gives a `_target_` to what a script or a notebook passes in.

During the call it holds the objects themselves, and a sweep's workers get them pickled, in memory.
The run stores it as source, which is what any later process imports.
"""

import linecache
import pickle
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from runner.errors import ConfigError
from runner.utils.pickling import pickled
from runner.utils.transcript import Transcript, import_path

MODULE = "from_python"
_HEADER = '''"""What was passed to trialrun from a script or a notebook, with all that it uses.

Whatever depends on a value that source cannot hold is commented out.
"""

'''


class Passed:
    """The objects of one call."""

    def __init__(self) -> None:
        self._transcript = Transcript()
        self._functions: dict[str, Callable[..., Any]] = {}
        self._values: dict[str, Any] = {}
        self._only_in_memory: list[str] = []
        """The keys of the objects that the stored source cannot make again."""

    def add_function(self, key: str, function: Callable[..., Any]) -> str:
        """Return its `_target_`."""
        if path := import_path(function):
            return path
        name = getattr(function, "__name__", "")
        if not name.isidentifier() or self._functions.get(name, function) is not function:
            name = _name_for(key)
        self._functions[name] = function
        return self._target(key, name, self._transcript.bind(name, function))

    def add_value(self, key: str, value: Any) -> str:
        """Return the `_target_` of a function that gives it."""
        name, values = _name_for(key), self._values
        values[name], self._functions[name] = value, lambda: values[name]
        return self._target(key, name, self._transcript.bind_returning(name, value))

    def _target(self, key: str, name: str, is_source: bool) -> str:
        if not is_source:
            self._only_in_memory.append(key)
        return f"{MODULE}.{name}"

    @contextmanager
    def importable(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self._functions:
                folder = stack.enter_context(tempfile.TemporaryDirectory())
                Path(folder, f"{MODULE}.py").write_text(_HEADER + self._transcript.text, "utf-8")
                sys.path.append(folder)
                stack.callback(sys.path.remove, folder)
                stack.callback(self._values.clear)  # The functions live on in caches.
                stack.callback(sys.modules.pop, MODULE, None)
                objects = self._transcript.definitions | self._functions
                _install(objects, self._transcript.files, self._only_in_memory)
            yield


def _name_for(key: str) -> str:
    return "given_" + "".join(letter if letter.isalnum() else "_" for letter in key)


def _install(objects: dict[str, Any], files: set[str], only_in_memory: list[str]) -> None:
    sys.modules[MODULE] = module = ModuleType(MODULE)
    vars(module).update(objects, __passed__=(objects, files, only_in_memory))


def is_live() -> bool:
    return hasattr(sys.modules.get(MODULE), "__passed__")


def packed() -> bytes:
    """The objects of the current call for a worker, or nothing if there are none."""
    if not is_live():
        return b""
    objects, files, only_in_memory = sys.modules[MODULE].__passed__
    # AutoGraph reads a function's source, and a cell's is in no file.
    cells = {file: linecache.cache[file] for file in files if file in linecache.cache}
    keras = sys.modules.get("keras")
    known = keras.saving.get_custom_objects() if keras else {}
    ours = set(map(id, objects.values()))
    registered = {name: value for name, value in known.items() if id(value) in ours}
    try:
        return pickled((objects, only_in_memory, cells, registered))
    except Exception as error:  # Each library refuses in its own way.
        raise ConfigError(
            f"What was passed cannot be sent to the sweep's workers: {error}. Pass functions that "
            "make any such dataset, generator or open file themselves."
        ) from error


def require_source(setting: str) -> None:
    """For workers that get no objects, and import the stored source instead."""
    if is_live() and (keys := sys.modules[MODULE].__passed__[2]):
        raise ConfigError(
            f"With {setting}, workers get only the source of what was passed, but the {keys[0]} "
            "depends on values such as arrays. Pass a function that loads or makes them itself."
        )


def unpack(content: bytes) -> None:
    """In a worker, once the user's modules can be imported."""
    if not content or is_live():
        return
    try:
        objects, only_in_memory, cells, registered = pickle.loads(content)
    except Exception as error:
        raise ConfigError(
            f"A worker cannot rebuild what was passed: {error}. Pass functions that make it."
        ) from error
    linecache.cache.update(cells)
    for name, value in registered.items():
        package, _, own_name = name.rpartition(">")
        sys.modules["keras"].saving.register_keras_serializable(package, own_name)(value)
    vars(sys.modules["__main__"]).update(objects)  # Where a saved model says that they are.
    _install(objects, set(), only_in_memory)


def not_stored(key: str) -> ConfigError:
    return ConfigError(
        f"The {key} of this run was passed from Python, and depends on values that are not stored, "
        "such as arrays or a built model. To continue the run, repeat that call with the run's id. "
        "To score it, use the model's predict."
    )

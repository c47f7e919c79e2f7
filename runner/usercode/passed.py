"""The objects that a call passes in: a `_target_` for each, and the record that a run keeps."""

import inspect
import json
import linecache
import os
import textwrap
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import psutil

from runner.errors import ConfigError
from runner.usercode import from_python, user_code, user_files
from runner.usercode.bytecode import has_code
from runner.usercode.fingerprint import Fingerprint, import_path
from runner.usercode.framework_internals import has_tensorflow_seed
from runner.usercode.from_python import MODULE, Digests, ObjectsRecord, SourceFile

_before_training: dict[str, Digests] = {}
"""By an object's digests after a call, those before it. What a run did to it is no change."""
_first_read: dict[tuple[str, tuple[CodeType, ...]], SourceFile] = {}
"""By file and by calling code. A script that makes many runs may be edited meanwhile."""


class InlineObjects:
    """The objects of one call."""

    def __init__(self) -> None:
        self._given: dict[str, Any] = {}
        self._functions: dict[str, Callable[..., Any]] = {}

    def add_function(self, key: str, function: Callable[..., Any]) -> str:
        """Return its `_target_`."""
        if path := import_path(function):
            user_code.hand_over(function.__module__)
            return path
        name = getattr(function, "__name__", "")
        if not name.isidentifier() or self._functions.get(name, function) is not function:
            name = _name_for(key)
        self._given[key] = self._functions[name] = function
        return f"{MODULE}.{name}"

    def add_value(self, key: str, value: Any) -> str:
        """Return the `_target_` of a function that gives it."""
        name, given = _name_for(key), self._given
        given[key], self._functions[name] = value, lambda: given[key]
        return f"{MODULE}.{name}"

    @contextmanager
    def importable(self) -> Iterator[None]:
        if not self._given:
            yield
            return
        found = {key: Fingerprint(value) for key, value in self._given.items()}
        record = _make_record(found)
        for module in record.modules:
            user_code.hand_over(module)
        defined = {name: item for one in found.values() for name, item in one.definitions.items()}
        seeded = {from_python.HAS_SEED: has_tensorflow_seed()}
        try:
            with from_python.install_objects(
                defined | self._functions | seeded, self._given, record
            ):
                yield
        finally:
            for key, value in self._given.items():
                _before_training[json.dumps(_digests(Fingerprint(value)))] = record.digests[key]
            self._given.clear()  # The functions live on in caches.


def _name_for(key: str) -> str:
    return "given_" + "".join(letter if letter.isalnum() else "_" for letter in key)


def _digests(fingerprint: Fingerprint) -> Digests:
    return {"code": fingerprint.code, "values": fingerprint.values}


def _make_record(found: dict[str, Fingerprint]) -> ObjectsRecord:
    functions = [function for one in found.values() for function in one.functions]
    caller = _find_calling_code()
    files = {code.co_filename for code in (*caller, *(one.__code__ for one in functions))}
    # A cell is in no file, so its entry has no time.
    cells = {
        file: entry
        for file, entry in linecache.cache.items()
        if file in files and entry[1:2] == (None,)
    }
    sources: dict[str, SourceFile] = {}
    for file in sorted(filter(os.path.isfile, files - cells.keys())):
        name = f"{Path(file).stem}.py"
        name = f"{len(sources)}-{name}" if name in sources else name
        sources[name] = _read_script(file, caller, functions)
    if cells:
        text = "\n".join(f"# %%\n{''.join(linecache.getlines(file))}" for file in cells)
        sources["notebook-cells.py"] = SourceFile(text.encode(), None)
    now = {key: _digests(one) for key, one in found.items()}
    # A file that a hook is given is mostly one that it writes.
    held = [text for key in ("model", "data") if key in found for text in found[key].strings]
    return ObjectsRecord(
        sources=sources,
        digests={key: _before_training.get(json.dumps(one), one) for key, one in now.items()},
        modules={module for one in found.values() for module in one.modules},
        paths={*held, *_paths_in(functions)},
        cells=cells,
    )


def _find_calling_code() -> tuple[CodeType, ...]:
    """The innermost code of the user's that is running, if any."""
    frame = inspect.currentframe()
    while frame and not user_code.is_user_module(frame.f_globals.get("__name__", "__main__")):
        frame = frame.f_back
    return (frame.f_code,) if frame else ()


def _read_script(
    file: str, caller: tuple[CodeType, ...], functions: Iterable[FunctionType]
) -> SourceFile:
    present = SourceFile(Path(file).read_bytes(), Path(file))
    first = _first_read.setdefault((file, caller), present)
    if os.stat(file).st_mtime <= psutil.Process().create_time():
        return present
    codes = [one.__code__ for one in functions if one.__code__.co_filename == file]
    for source in (first, present):
        if has_code(source.text, codes):
            return source
    raise ConfigError(
        f"{file} was edited after Python read it, so the run would store other code than it "
        "trains. Run it again, or reload it and pass its new functions."
    )


def _paths_in(functions: Iterable[FunctionType]) -> Iterator[str]:
    for function in functions:
        with suppress(OSError, SyntaxError):  # It has no source.
            text = textwrap.dedent(inspect.getsource(function.__code__))
            yield from user_files.scan(text).paths

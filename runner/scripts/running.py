"""Running a run's copy of a script as `python train.py` would run the user's own."""

import atexit
import builtins
import linecache
import logging
import os
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, chdir, contextmanager
from functools import partial
from importlib.abc import MetaPathFinder
from importlib.machinery import FrozenImporter, ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import decode_source
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, Protocol
from unittest.mock import patch

from runner.errors import TrialrunError
from runner.scripts import hydra_internals
from runner.scripts.constants import replace_constants
from runner.scripts.flag_internals import forget_abseil_flags, setting_flags
from runner.scripts.hydra_internals import spell
from runner.scripts.settings import UNKNOWN, Setting
from runner.scripts.source import Script
from runner.usercode import user_files
from runner.usercode.script_files import NOTEBOOK_NAMES, ScriptFile
from runner.usercode.user_code import is_user_file
from runner.utils.terminal import say, warn

_OUR_PACKAGE = str(Path(__file__).parents[1]) + os.sep


class Invocation(Protocol):
    """A config's section `script`."""

    @property
    def file(self) -> str: ...
    @property
    def folder(self) -> str: ...
    @property
    def args(self) -> Sequence[str]: ...
    @property
    def groups(self) -> Mapping[str, str | None]: ...
    @property
    def values(self) -> Mapping[str, Any]: ...


def open_stored(code: Path, script: Invocation) -> Script:
    return Script(ScriptFile(script.file, script.folder), script.args, code.absolute())


def execute(code: Path, script: Invocation) -> dict[str, Any]:
    """Run the copy under `code` with the config's settings, and return its top-level names."""
    user_files.require_whole(code)
    source = open_stored(code, script)
    place, main = source.place, ModuleType("__main__")
    vars(main).update(NOTEBOOK_NAMES if place.is_notebook else {})
    vars(main).update(__file__=str(place.path), __builtins__=builtins, __cached__=None)
    with _as_main(main, source), _with_settings(source, script), _ending_as_python():
        _show_in_tracebacks(place.path, source.text)
        try:
            exec(compile(source.module, place.path, "exec", dont_inherit=True), vars(main))
        except SystemExit as ending:
            if ending.code not in (None, 0):
                how = f"with code {ending.code}" if isinstance(ending.code, int) else "early"
                why = "" if isinstance(ending.code, int) else f": {ending.code}"
                raise TrialrunError(f"{place.file} exited {how}{why}") from ending
    return vars(main)


def format_traceback(error: BaseException) -> str:
    """As Python would print it: from the script's first line on, and without our frames."""
    report = traceback.TracebackException.from_exception(error)
    parts = [report]
    for part in parts:
        frames = [frame for frame in part.stack if not frame.filename.startswith(_OUR_PACKAGE)]
        while frames and not (frames[0].name == "<module>" and is_user_file(frames[0].filename)):
            del frames[0]
        part.stack[:] = frames or part.stack
        parts += filter(None, (part.__cause__, part.__context__))
    return "".join(report.format()).rstrip()


@contextmanager
def _with_settings(source: Script, script: Invocation) -> Iterator[None]:
    """Whatever the config has as the source has it is left alone."""
    changes: dict[str, tuple[Setting, Any]] = {}
    settings = source.find_settings(script.groups)
    for name, setting in settings.items():
        value: Any = script.values
        for part in name.split("."):
            value = value.get(part, UNKNOWN) if isinstance(value, Mapping) else UNKNOWN
        is_left = value is UNKNOWN or (value is None and not setting.type.endswith(("?", "any")))
        if not is_left and (setting.follows or _differ(value, setting.recorded)):
            changes[name] = setting, value
    # A constant that is its namesake's default changes with it.
    namesakes = [
        (source.constants[name], value)
        for name, (setting, value) in changes.items()
        if name in source.constants and source.constants[name].value == setting.value
    ]
    replace_constants(source.module, [*changes.values(), *namesakes])
    composed = source.compose(script.groups)
    own = {setting.name for setting in composed.settings}
    leaves = dict(hydra_internals.flatten(script.values))
    added = [
        name for name in leaves if not f"{name}.".startswith(tuple(f"{one}." for one in settings))
    ]
    if added and not source.hydra:
        warn(f"{script.file} no longer has script.{', script.'.join(added)}, so that is not used.")
    words = [f"++{name}={spell(leaves[name])}" for name in added]
    words += [f"++{name}={spell(value)}" for name, (_, value) in changes.items() if name in own]
    with ExitStack() as stack:
        flags = {name: value for name, (_, value) in changes.items() if name in source.flags}
        if flags:
            stack.enter_context(setting_flags(flags))
        stack.enter_context(hydra_internals.apart())
        if source.hydra:
            stack.enter_context(
                hydra_internals.overriding(source.hydra_folders, [*composed.words, *words])
            )
        yield


def _differ(value: Any, own: Any) -> bool:
    return bool(value != own) or isinstance(value, bool) != isinstance(own, bool)


@contextmanager
def _as_main(main: ModuleType, source: Script) -> Iterator[None]:
    """The process as Python would set it up. Afterwards it is as it was, for the next run."""
    place, before, ours = source.place, set(sys.modules), sys.modules["__main__"]
    assert source.code
    finder = _StoredModules(source.code, [place.beside, place.working_folder])
    with (
        chdir(place.working_folder),
        patch.object(sys, "argv", [place.file, *source.arguments]),
        patch.object(sys, "path", [str(source.code), str(place.beside), *sys.path]),
        patch.dict(os.environ, MPLBACKEND="agg"),  # Or `plt.show()` would wait for a window.
        patch.object(linecache, "updatecache", partial(_read_lines, linecache.updatecache)),
        warnings.catch_warnings(),
        patch.object(logging.root, "handlers", [*logging.root.handlers]),
        ExitStack() as stack,
    ):
        stack.callback(logging.root.setLevel, logging.root.level)
        warnings.filterwarnings("ignore", "FigureCanvasAgg is non-interactive")
        if matplotlib := sys.modules.get("matplotlib"):
            matplotlib.use("agg")
        sys.modules["__main__"] = main
        sys.meta_path.insert(sys.meta_path.index(FrozenImporter) + 1, finder)
        try:
            yield
        finally:
            imported = finder.found & (sys.modules.keys() - before)
            forget_abseil_flags({place.file, "__main__", *imported})
            sys.meta_path.remove(finder)
            sys.modules["__main__"] = ours
            for name in imported:
                del sys.modules[name]


@contextmanager
def _ending_as_python() -> Iterator[None]:
    """Wait for the script's own threads and call its exit handlers, since this process goes on."""
    handlers: list[partial[Any]] = []
    threads: list[threading.Thread] = []
    register, start = atexit.register, threading.Thread.start

    def is_called_by_user() -> bool:
        return is_user_file(traceback.extract_stack(limit=3)[0].filename)

    def note_handler(function: Callable[..., Any], /, *given: Any, **named: Any) -> Any:
        if not is_called_by_user():
            return register(function, *given, **named)
        handlers.append(partial(function, *given, **named))
        return function

    def note_thread(thread: threading.Thread) -> None:
        start(thread)
        if not thread.daemon and is_called_by_user():
            threads.append(thread)

    with (
        patch.object(atexit, "register", note_handler),
        patch.object(threading.Thread, "start", note_thread),
    ):
        try:
            yield
            for thread in threads:
                thread.join()
        finally:
            for handler in reversed(handlers):
                try:
                    handler()
                except Exception as error:  # As under Python, it does not change how the run ends.
                    say(format_traceback(error))


def _show_in_tracebacks(path: Path, text: bytes) -> None:
    """Without a time, the entry outlasts edits to the file. `inspect` and AutoGraph read it too."""
    lines = [f"{line}\n" for line in decode_source(text).removesuffix("\n").split("\n")]
    linecache.cache[str(path)] = len(text), None, lines, str(path)


def _read_lines(read: Callable[..., list[str]], filename: str, module_globals: Any = None) -> Any:
    """AutoGraph has the file read anew, and would compile a later edit or a notebook's JSON."""
    match linecache.cache.get(filename):
        case (_, None, lines, _):
            return lines
    return read(filename, module_globals)


class _StoredModules(MetaPathFinder):
    """Imports the stored modules under their originals' paths, so `__file__` leads to the data."""

    def __init__(self, code: Path, folders: Sequence[Path]) -> None:
        self._code, self._folders = code, folders
        self.found: set[str] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        # The stored copy comes first, even if the script has put its own folder on the path.
        is_stored = path is None or name.partition(".")[0] in self.found
        folder = self._code.joinpath(*name.split(".")[:-1])
        spec = PathFinder.find_spec(name, [str(folder)], target) if is_stored else None
        if spec:
            self.found.add(name)
        if not (spec and spec.origin):
            return None
        stored = Path(spec.origin)
        originals = [folder / stored.relative_to(self._code) for folder in self._folders]
        original = next(filter(Path.exists, originals), originals[0])

        class Loader(SourceFileLoader):
            def get_code(self, fullname: str) -> CodeType:
                _show_in_tracebacks(original, text := stored.read_bytes())
                return compile(text, original, "exec", dont_inherit=True)

        spec.origin, spec.loader = str(original), Loader(name, str(original))
        if spec.submodule_search_locations is not None:
            spec.submodule_search_locations.append(str(original.parent))
        return spec

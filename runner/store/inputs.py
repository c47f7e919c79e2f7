"""The files that a run's own code names, as they were when the run began.

The record stays on the machine. It tells whether a result is out of date, which files MLflow's copy
lacks, and which no command may overwrite.
"""

import glob
import hashlib
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import cache
from pathlib import Path
from tempfile import gettempdir
from typing import Any, Literal, Self

from pydantic import BaseModel

from runner.config.config import Config
from runner.errors import DataError
from runner.scripts.view import NATIVE_WRITE
from runner.store.folder import Folder
from runner.usercode import from_python, user_code, user_files
from runner.usercode.script_files import ScriptFile
from runner.utils.files import file_sha256, stamp, to_json
from runner.utils.redaction import has_secrets, redact

NamedBy = Literal["module", "script", "setting"]

_RECORD = "input_files.json"
_OUTPUTS = ".outputs"
_SYSTEM = ("/proc", "/sys", "/dev")
_MOST_DIGESTED_BYTES = 64 << 20
_MOST_DIGESTED_FILES = 10_000
# A calling script also names its own outputs, such as an exported model.
_DATA_SUFFIXES = (".csv", ".tsv", ".txt", ".parquet", ".json", ".jsonl", ".xlsx", ".npy", ".npz")

_listeners: list[Callable[[str], None]] = []


class Input(BaseModel):
    """A file, a folder or a pattern."""

    path: str
    """It is absolute."""
    stamp: int
    sha256: str | None
    """None if it takes long to read. Secrets are masked first, so that none can be guessed."""
    is_secret: bool = False
    named_by: NamedBy = "setting"

    @classmethod
    def of(cls, name: str, named_by: NamedBy = "setting") -> Self:
        files = _files(name)
        size = sum(file.stat().st_size for file in files)
        is_secret = os.path.isfile(name) and has_secrets(Path(name))
        is_quick = size <= _MOST_DIGESTED_BYTES and len(files) <= _MOST_DIGESTED_FILES
        sha256 = _digest(name, files) if is_quick and not is_secret else None
        is_secret = is_secret and size <= user_files.LARGEST_FILE
        return cls(
            path=os.path.abspath(name),
            stamp=stamp(*files),
            sha256=_masked_digest(Path(name)) if is_secret else sha256,
            is_secret=is_secret,
            named_by=named_by,
        )

    def differs_from(self, name: str) -> bool:
        """What is gone cannot be compared, and a new password changes no result."""
        files = _files(name)
        if (self.is_secret and not self.sha256) or not files or stamp(*files) == self.stamp:
            return False
        return self.sha256 is None or self.sha256 != Input.of(name).sha256


def record(folder: Folder, configs: Sequence[Config]) -> None:
    """Call it once the folder has its code."""
    if user_code.is_named_in([config.tree for config in configs]):
        named = _find(folder, configs).items()
        found = {name: Input.of(name, by).model_dump() for name, by in named}
        folder.write_checksummed(_RECORD, to_json({"files": found}, indent=2))


def has_record(folder: Folder) -> bool:
    return folder.code.with_name(_RECORD).exists()


def read(folder: Folder) -> dict[str, Input]:
    """Each under the name that the code gives it. Those that the run wrote to are left out."""
    if not has_record(folder):
        return {}
    with (folder.sweep or folder).reading(_RECORD) as text:
        found = {name: Input(**stored) for name, stored in json.loads(text)["files"].items()}
    written = outputs(folder)
    return {name: one for name, one in found.items() if name not in written}


def find_changed_inputs(folder: Folder) -> list[str]:
    """The inputs that have changed. Of a script, the values that it passes are compared instead."""
    named = read(folder).items()
    return [name for name, one in named if one.named_by != "script" and one.differs_from(name)]


def paths(folder: Folder) -> list[Path]:
    """Where the files were, and where the code would find them from this working folder."""
    if has_record(folder):
        with suppress(DataError):
            return [Path(path) for name, one in read(folder).items() for path in (name, one.path)]
    return list(map(Path, _find(folder, [folder.config()])))


def outputs(folder: Folder) -> set[str]:
    """The named files that the run has written to, such as a callback's log."""
    file = folder.code.with_name(_OUTPUTS)
    return set(file.read_text("utf-8").splitlines()) if file.exists() else set()


@contextmanager
def noting_outputs(folder: Folder) -> Iterator[None]:
    """Enter around training, in the process that trains."""
    named = (os.path.realpath(one.path) for one in read(folder).values())
    is_script = bool(ScriptFile.named_in(folder.config().tree))
    stamps = {path: stamp(*_files(path)) for path in named if is_script or os.path.isfile(path)}
    written = set[str]()
    try:
        with noting_writes(written.add) if stamps else nullcontext():
            yield
    finally:
        # A file may be opened for writing and only be read, as `np.memmap` does.
        opened = stamps.keys() & map(os.path.realpath, written)
        if is_script:  # It also fills folders, and has TensorFlow and HDF5 write past Python.
            opened |= {path for path in stamps if not path.endswith(_DATA_SUFFIXES)}
        add_outputs(folder, [path for path in opened if stamp(*_files(path)) != stamps[path]])


def add_outputs(folder: Folder, paths: Iterable[str]) -> None:
    """Note that the run writes to these files, if its code names them."""
    written = set(map(os.path.realpath, paths))
    named = read(folder).items() if written else ()
    if lines := [f"{name}\n" for name, one in named if os.path.realpath(one.path) in written]:
        with folder.code.with_name(_OUTPUTS).open("a", encoding="utf-8") as file:
            file.writelines(lines)


@contextmanager
def noting_writes(listener: Callable[[str], None]) -> Iterator[None]:
    """Tell `listener` of each path, before it is opened for writing or a file is moved there."""
    _watch_opens()
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.pop()


@cache  # An audit hook cannot be removed.
def _watch_opens() -> None:
    def note(event: str, arguments: tuple[Any, ...]) -> None:
        if event == NATIVE_WRITE or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)):
            path = arguments[0]
        elif event == "os.rename":
            path = arguments[1]
        else:
            return
        for listener in () if isinstance(path, int) else _listeners:
            listener(os.fsdecode(path))

    sys.addaudithook(note)


def _find(folder: Folder, configs: Sequence[Config]) -> dict[str, NamedBy]:
    in_scripts, in_modules = set[str](), set[str]()
    for module in folder.code.rglob("*.py"):
        is_script = from_python.is_source(module.relative_to(folder.code).as_posix())
        strings = in_scripts if is_script else in_modules
        strings.update(user_files.scan(module.read_bytes()).paths)
    if passed := from_python.current_record():
        in_modules |= passed.paths
    in_settings = {text for config in configs for text in user_code.arguments_in(config.tree)}
    pins = [config.tree.get("pinned", {}).get("data") or {} for config in configs]
    with_folders = any("is_sampled" in pinned for pinned in pins)  # Else the digest covers it all.
    if script := ScriptFile.named_in(configs[0].tree):
        in_modules.add(os.path.dirname(script.file))  # What it names may lie beside it.
        with_folders = True
    found: dict[str, NamedBy] = {
        name: "script" for name in user_files.find(in_scripts) if name.endswith(_DATA_SUFFIXES)
    }
    found |= dict.fromkeys(user_files.find(in_modules | in_settings, with_folders), "setting")
    found |= {name: "module" for name in user_files.find(in_modules, with_folders) if name in found}
    around = {*folder.path.resolve().parents, Path.cwd(), *Path.cwd().parents, Path(gettempdir())}
    around |= {
        Path.home(),
        *([script.beside, *script.beside.parents, script.path] if script else []),
    }
    around |= {Path(str(config.tree["train"]["export_to"])).resolve() for config in configs}
    places = {name: Path(name).resolve() for name in found}
    return {
        name: by
        for name, by in found.items()
        if places[name] not in around and not any(map(places[name].is_relative_to, _SYSTEM))
    }


def _files(name: str) -> list[Path]:
    """The files that a path or a pattern names. In a folder, hidden ones do not count."""
    found: list[str] = []
    for place in [name] if os.path.exists(name) else glob.glob(name, recursive=True):
        found += [place, *glob.glob(f"{glob.escape(place)}/**/*", recursive=True)]
    files = map(Path, filter(os.path.isfile, sorted(found)))  # `Path.is_file` raises if denied.
    return [file for file in files if file.suffix != ".pyc"]


def _masked_digest(file: Path) -> str | None:
    """None if nothing is masked, since then the whole file may be the secret."""
    masked = redact(text := file.read_bytes().decode(errors="replace"))
    return None if masked == text else hashlib.sha256(masked.encode()).hexdigest()


def _digest(name: str, files: Sequence[Path]) -> str | None:
    try:
        if os.path.isfile(name):
            return file_sha256(Path(name))
        contents = [(os.path.relpath(file, name), file_sha256(file)) for file in files]
    except OSError:
        return None
    return hashlib.sha256(json.dumps(contents).encode()).hexdigest()

"""The files that callbacks write."""

import gc
import io
import os
import shutil
import string
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from weakref import WeakSet

from keras import callbacks as stock

from runner.core.state import State
from runner.scripts.path_internals import folders_asked_for, spell
from runner.scripts.view import find_caches
from runner.store.copies import Copies
from runner.utils.files import file_sha256, stamp

_NEVER_KEPT = (".tfevents.", "/__pycache__/", "/__autograph_generated_", ".trialrun-store/")
"""The last is the temporary store that takes a script's MLflow calls."""
_ATTRIBUTES = {
    stock.ModelCheckpoint: "filepath",
    stock.CSVLogger: "filename",
    stock.TensorBoard: "log_dir",
}


def output_paths(callback: object) -> dict[str, str]:
    """By the attribute that holds each."""
    names = (name for kind, name in _ATTRIBUTES.items() if isinstance(callback, kind))
    return {name: str(getattr(callback, name)) for name in names}


def move_outputs(callback: object, folder: Path) -> None:
    """Have a callback write below `folder` what it would write by a relative name."""
    for name, path in output_paths(callback).items():
        if "://" in path or Path(path).is_absolute():
            continue
        inside, root = Path(*(part for part in Path(path).parts if part != "..")), str(folder)
        if name == "filepath":  # It is a template, and its folders are made as they are needed.
            root = root.replace("{", "{{").replace("}", "}}")
        else:
            (folder / inside).parent.mkdir(parents=True, exist_ok=True)
        setattr(callback, name, str(root / inside))


class CallbackFiles:
    """What a stage's callbacks have written, which the script or another run may replace.

    The state names local copies: first a listing, then the files. So a checkpoint, which may come
    from a server, neither shows a path nor chooses one.
    """

    def __init__(self, callbacks: Mapping[str, object], copies: Copies) -> None:
        self._copies = copies
        self._templates = {
            key: _split_at_fields(path) if name == "filepath" else [spell(path)]
            for key, callback in callbacks.items()
            for name, path in output_paths(callback).items()
        }
        run = copies.folder and (copies.folder.sweep or copies.folder)
        self._own = [str(run.path.absolute()), str(run.path.resolve())] if run else []
        self._working = spell(".")
        self._streams = WeakSet[io.TextIOWrapper]()
        self._seen: dict[str, tuple[int | None, str | None]] = {}
        """Each file's stamp and digest. One that has not changed yet has no digest."""

    def note(self, path: str) -> None:
        """Due before the file is written."""
        path = spell(path)
        if path not in self._seen and not any(part in path for part in _NEVER_KEPT):
            self._seen[path] = _stamp(path), None

    def get(self) -> list[str]:
        self._flush()
        files, shared = {}, [*self._own, *find_caches(may_make=False)]
        shared = [folder for folder in shared if not _is_in(self._working, folder)]
        for path, (before, digest) in self._seen.items():
            if any(_is_in(path, folder) for folder in shared) or (now := _stamp(path)) is None:
                continue
            if now != before:
                self._seen[path] = now, (digest := self._copies.add_file(Path(path)))
            if digest:
                files[path] = digest
        listing = {
            "files": list(files.items()),
            "templates": list(self._templates.items()),
            "folders": sorted(folders_asked_for),
            "working": self._working,
        }
        return [self._copies.add_state(listing), *files.values()] if files else []

    def set(self, state: list[str]) -> list[str]:
        """Put the files back, and follow those that are open. Returns what went wrong."""
        self._find_streams()
        if not state:
            return []
        if not (listing := self._copies.find_state(state[0])):
            return ["the files that callbacks wrote are lost"]
        lost, renamed = {}, _find_renamed(listing["folders"])
        for old, digest in listing["files"]:
            path = self._relocate(old, listing)
            if not self._restore(path, digest):
                lost[path] = f"{path}, which a callback wrote, cannot be put back"
            elif folder := next((one for one in renamed if _is_in(path, one)), None):
                lost[folder] = f"what callbacks wrote is in {folder}, which has a new name now"
        return list(lost.values())

    def _relocate(self, path: str, listing: State) -> str:
        """Keras's own callbacks tell where a name with the time in it leads now."""
        folders = [(listing["working"], self._working)]
        for key, old in listing["templates"]:
            if len(new := self._templates.get(key, [])) != len(old):
                continue
            if path.startswith(old[0]) and path.endswith(old[-1]):
                rest = path.removeprefix(old[0])
                for before, after in zip(old[1:], new[1:], strict=True):
                    rest = rest.replace(before, after, 1)
                return new[0] + rest
            folders.append((os.path.dirname(old[0]), os.path.dirname(new[0])))
        for before, after in sorted(folders, reverse=True):  # The innermost is first.
            if _is_in(path, before):
                return after + path.removeprefix(before)
        return path

    def _restore(self, path: str, digest: str) -> bool:
        file = Path(path)
        with suppress(OSError):
            streams = {one.fileno(): one for one in self._streams if not one.closed}
            holders = _find_descriptors(path)
            if file.is_file() and file_sha256(file) == digest:
                self._copies.add_file(file)
            # Only text can go on after other content. An open archive would be damaged.
            elif (copy := self._copies.find_file(digest)) and all(fd in streams for fd in holders):
                file.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(copy, file)
                for descriptor in holders:
                    streams[descriptor].seek(0, os.SEEK_END)
            else:
                return False
            self._seen[path] = stamp(file), digest
            return True
        return False

    def _find_streams(self) -> None:
        """A log may have been opened long before a callback writes to it."""
        for one in [one for one in gc.get_objects() if type(one) is io.TextIOWrapper]:
            is_file = isinstance(one.buffer, io.BufferedWriter | io.BufferedRandom)
            if is_file and isinstance(name := getattr(one, "name", None), str) and not one.closed:
                self._streams.add(one)
                self._flush()
                self.note(name)

    def _flush(self) -> None:
        for stream in self._streams:
            with suppress(OSError, ValueError):  # It is closed.
                stream.flush()


def _stamp(path: str) -> int | None:
    with suppress(OSError):
        return stamp(Path(path)) if os.path.isfile(path) else None
    return None


def _is_in(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder}/")


def _find_descriptors(path: str) -> list[int]:
    found = []
    for descriptor in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):
            if os.path.samestat(os.fstat(descriptor), os.stat(path)):
                found.append(descriptor)
    return found


def _find_renamed(earlier: list[str]) -> list[str]:
    """The folders that the script has not asked for again, while it has made a new one beside."""

    def with_parents(folders: Iterable[str]) -> set[Path]:
        return {one for folder in map(Path, folders) for one in (folder, *folder.parents)}

    def place(folder: Path) -> tuple[Path, bool]:
        return folder.parent, folder.name.startswith("tmp")  # Libraries make those all the time.

    before, now = (with_parents([*one, spell(".")]) for one in (earlier, folders_asked_for))
    changed = set(map(place, now - before))
    return [str(folder) for folder in before - now if place(folder) in changed]


def _split_at_fields(template: str) -> list[str]:
    """`a-{epoch}.keras` gives `/working/a-` and `.keras`."""
    parts = [""]
    for text, field, *_ in string.Formatter().parse(str(Path(template))):
        parts[-1] += text
        if field is not None:
            parts.append("")
    return [spell(f"{parts[0]}_")[:-1], *parts[1:]]

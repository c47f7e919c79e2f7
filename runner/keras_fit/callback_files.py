"""The files that Keras's own callbacks write."""

import glob
import re
import shutil
import string
from collections.abc import Iterator, Mapping
from pathlib import Path

from keras import callbacks as stock

from runner.core.state import State
from runner.store.copies import Copies
from runner.utils.files import file_sha256, stamp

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
    """What `ModelCheckpoint` and `CSVLogger` have written, which a script's next fold may replace.

    For each callback, the state lists its files: what fills the fields of its path, and a digest.
    """

    def __init__(self, callbacks: Mapping[str, object], copies: Copies) -> None:
        self._copies = copies
        self._templates = {
            key: _split_at_fields(path) if name == "filepath" else [path]
            for key, callback in callbacks.items()
            for name, path in output_paths(callback).items()
            if name != "log_dir"
        }
        self._seen: dict[Path, tuple[int, str | None]] = {
            file: (stamp(file), None) for _, _, file in self._find()
        }
        """Each file's stamp and digest. One that was there before has no digest."""

    def get(self) -> State:
        state: State = {}
        for key, fields, file in self._find():
            if file not in self._seen or self._seen[file][0] != stamp(file):
                self._seen[file] = stamp(file), self._copies.add_file(file)
            if digest := self._seen[file][1]:
                state.setdefault(key, []).append([fields, digest])
        return state

    def set(self, state: State) -> list[str]:
        """Put the files back. Returns the keys of the callbacks for which that was not possible."""
        return [
            key
            for key, files in state.items()
            if [fields for fields, digest in files if not self._restore(key, fields, digest)]
        ]

    def _restore(self, key: str, fields: list[str], digest: str) -> bool:
        parts = self._templates.get(key, [])
        # A checkpoint may come from a server, which must not choose where a file goes.
        if len(parts) != len(fields) + 1 or any("/" in one or one == ".." for one in fields):
            return False
        file = Path("".join(map(str.__add__, parts, [*fields, ""])))
        if file.is_file() and file_sha256(file) == digest:
            self._copies.add_file(file)
        elif copy := self._copies.find_file(digest):
            file.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(copy, file)
        else:
            return False
        self._seen[file] = stamp(file), digest
        return True

    def _find(self) -> Iterator[tuple[str, list[str], Path]]:
        for key, parts in self._templates.items():
            pattern = re.compile("([^/]*)".join(map(re.escape, parts)))
            for path in sorted(glob.glob("*".join(map(glob.escape, parts)))):
                if (found := pattern.fullmatch(path)) and Path(path).is_file():
                    yield key, list(found.groups()), Path(path)


def _split_at_fields(template: str) -> list[str]:
    """`a-{epoch}.keras` gives `a-` and `.keras`."""
    parts = [""]
    for text, field, *_ in string.Formatter().parse(str(Path(template))):
        parts[-1] += text
        if field is not None:
            parts.append("")
    return parts

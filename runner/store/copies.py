"""What a checkpoint names but must not hold, since checkpoints go to MLflow and this stays."""

import re
import secrets
import shutil
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from runner.core.state import State
from runner.store.archive import DamagedError, read_checksums, read_state, write_state
from runner.store.folder import STAGES, Folder
from runner.utils.files import file_sha256, remove, replacing

COPIES = f"{STAGES}/copies"


@dataclass(frozen=True)
class Copies:
    """Without a folder, none is kept or found."""

    folder: Folder | None = None
    may_write: bool = True

    def add_file(self, file: Path) -> str:
        """Returns the copy's name, which is its digest."""
        digest = file_sha256(file)
        if (copy := self._place_for(digest)) and not copy.exists():
            with replacing(copy) as scratch:
                shutil.copyfile(file, scratch)
        return digest

    def add_state(self, state: State) -> str:
        """Returns the copy's name. It is no digest, from which a small value could be guessed."""
        name = secrets.token_hex(32)
        if copy := self._place_for(name):
            write_state(copy, state)
        return name

    def find_file(self, digest: str) -> Path | None:
        copy = self._path(digest)
        return copy if copy and copy.is_file() and file_sha256(copy) == digest else None

    def find_state(self, name: str) -> State | None:
        with suppress(DamagedError):
            return read_state(copy) if (copy := self._path(name)) else None
        return None

    def remove_unused(self, in_use: Iterable[str]) -> None:
        """Keep those, and the ones that a checkpoint or a stage's ending names."""
        if not (self.folder and self.may_write):
            return
        path = self.folder.path
        unused = {copy.name for copy in (path / COPIES).glob("*")}.difference(in_use)
        states = [*self.folder.checkpoints.folder.glob("step-*.npz"), *path.glob(f"{STAGES}/*.npz")]
        for file in states:
            if not unused:
                return
            with suppress(DamagedError, KeyError):
                unused -= set(read_checksums(file)["callbacks"]["copies"])
        for name in unused:
            remove(path / COPIES / name)

    def _path(self, name: str) -> Path | None:
        """The name may come from a server."""
        is_valid = re.fullmatch("[0-9a-f]{64}", name)
        return self.folder.path / COPIES / name if self.folder and is_valid else None

    def _place_for(self, name: str) -> Path | None:
        if not (self.may_write and (copy := self._path(name))):
            return None
        copy.parent.mkdir(0o700, parents=True, exist_ok=True)
        return copy

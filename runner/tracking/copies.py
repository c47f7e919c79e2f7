"""Telling the copies of a folder apart. A run on a server is recorded from only one at a time."""

import json
from dataclasses import dataclass, replace
from uuid import uuid4

from runner.store.folder import Folder
from runner.store.formats import FORMAT, require_known_format
from runner.tracking.transfer import Cursor

_MARK = ".fetched"


@dataclass(frozen=True)
class Copy:
    """The original folder, unless it has a token."""

    token: str = ""
    theirs: Cursor | None = None
    """The server's cursor when the copy was fetched."""
    ours: Cursor | None = None
    """The same place in the copy's journal, which has the same values in other bytes."""

    @classmethod
    def of(cls, folder: Folder) -> "Copy":
        if not (folder.path / _MARK).exists():
            return cls()
        with folder.reading(_MARK) as text:
            stored = json.loads(text)
            require_known_format(stored["format"], folder.path / _MARK)
            return cls(stored["token"], Cursor(**stored["theirs"]), Cursor(**stored["ours"]))

    @staticmethod
    def mark(folder: Folder, theirs: Cursor, ours: Cursor) -> None:
        stored = {
            "format": FORMAT,
            "token": uuid4().hex,
            "theirs": vars(theirs),
            "ours": vars(ours),
        }
        folder.write_checksummed(_MARK, json.dumps(stored, indent=2))

    def claimed(self, cursor: Cursor) -> Cursor:
        """The server's cursor, once the run is recorded from this copy."""
        return replace(
            self.ours if self.ours and cursor == self.theirs else cursor, copy=self.token
        )

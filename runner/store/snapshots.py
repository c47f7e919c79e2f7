"""A folder's small files as one, from which another machine can continue it with a checkpoint.

A snapshot holds no code, only a digest of each file of it.
"""

import hashlib
import os
import re
from pathlib import Path

from pydantic import BaseModel, ValidationError

from runner.errors import DataError
from runner.store.archive import DamagedError, encode, read_state
from runner.store.folder import LOG, Folder, folder_at
from runner.utils.redaction import redact_message

# A trial is asked again to pause or to test, since its model does not come along.
_NAME = re.compile(r"\w[\w-]*\.(json|jsonl|yaml|log)|(?!pause\.|test\.)\w+\.request")
_BYTES_AS_TEXT = {"encoding": "utf-8", "errors": "surrogateescape"}


class _Snapshot(BaseModel):
    code: dict[str, str]
    files: dict[str, object]


def files_of(folder: Folder) -> list[Path]:
    return [folder.path / name for name in os.listdir(folder.path) if _NAME.fullmatch(name)]


def code_digests(code: Path) -> dict[str, str]:
    files = (file for file in code.rglob("*") if file.is_file() and file.suffix != ".pyc")
    return {
        str(file.relative_to(code)): hashlib.sha256(file.read_bytes()).hexdigest() for file in files
    }


def take(folder: Folder) -> bytes:
    # The result first: once it says that the run has ended, the rest is complete.
    files = sorted(files_of(folder), key=lambda file: file.name != folder.result_name)
    texts = {file.name: file.read_text(**_BYTES_AS_TEXT) for file in files}
    if LOG in texts:
        texts[LOG] = redact_message(texts[LOG])
    return encode({"files": texts, "code": {} if folder.sweep else code_digests(folder.code)})


def unpack(file: Path, into: Path, what: str) -> tuple[Folder, dict[str, str]]:
    """Write a snapshot from anywhere into a folder. Returns that, and the code's digests."""
    try:
        snapshot = _Snapshot.model_validate(read_state(file))
        into.mkdir(parents=True, exist_ok=True)
        for name, text in snapshot.files.items():
            if not (_NAME.fullmatch(name) and isinstance(text, str)):
                raise DataError(f"{what} holds {name!r}, which is no file of a run.")
            (into / name).write_text(text, **_BYTES_AS_TEXT)
    except (DamagedError, ValidationError, UnicodeError, KeyError, TypeError) as error:
        raise DataError(f"{what} is damaged.") from error
    if (folder := folder_at(into)) is None:
        raise DataError(f"{what} has no result.")
    return folder, snapshot.code

"""A folder's small files as one, from which another machine can continue it with a checkpoint.

A snapshot holds no code, only a digest of each file of it.
"""

import hashlib
import itertools
import os
import re
from pathlib import Path

from pydantic import BaseModel, ValidationError

from runner.errors import DataError
from runner.store import outgoing
from runner.store.archive import DamagedError, encode, read_state
from runner.store.folder import STAGES, Folder, folder_at
from runner.utils.redaction import screen

# A trial is asked again to pause or to test, since its model does not come along.
_NAME = re.compile(r"\w[\w-]*\.(json|jsonl|yaml|log|gz)|(?!pause\.|test\.)\w+\.request")
_BYTES_AS_TEXT = {"encoding": "utf-8", "errors": "surrogateescape"}


class _Snapshot(BaseModel):
    code: dict[str, str]
    files: dict[str, object]


def files_of(folder: Folder) -> list[Path]:
    names = filter(_NAME.fullmatch, os.listdir(folder.path))
    return [folder.path / one for one in names if one in outgoing.FILES or one.endswith(".request")]


def code_digests(code: Path) -> dict[str, str]:
    """A module's digest is of its screened text, or a secret in it could be guessed."""
    digests = {}
    for file in code.rglob("*"):
        if file.is_file() and file.suffix != ".pyc":
            content = file.read_bytes()
            content = screen(content, file.name) if file.suffix == ".py" else content
            digests[str(file.relative_to(code))] = hashlib.sha256(content).hexdigest()
    return digests


def take(folder: Folder) -> bytes:
    # The result first: once it says that the run has ended, the rest is complete.
    files = sorted(files_of(folder), key=lambda file: file.name != folder.result_name)
    texts = {}
    for file in files:
        content = outgoing.content_of(folder, file.name)
        content = content if isinstance(content, bytes) else content.read_bytes()
        texts[file.name] = content.decode(**_BYTES_AS_TEXT)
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


def stage_endings(folder: Folder) -> list[Path]:
    """How a script's finished calls of `fit` ended. Its checkpoint is of no use without them."""
    files = (ending_file(folder, number) for number in itertools.count(1))
    return list(itertools.takewhile(Path.exists, files))


def ending_file(folder: Folder, number: int) -> Path:
    return folder.path / STAGES / f"{number}.npz"

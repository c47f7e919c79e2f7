"""A state as one file: a zip of `.npy` arrays and the JSON that holds them together.

There is no pickle in it, NumPy opens it as an `.npz`, and each member has a checksum.
"""

import errno
import io
import json
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import numpy as np

from runner.core.state import State
from runner.store.formats import FORMAT, require_known_format
from runner.utils.files import replacing

_INDEX = "state.json"
_ARRAY = "$array"
_SIGNS_OF_DAMAGE = (
    OSError,
    EOFError,
    ValueError,
    KeyError,
    RuntimeError,
    zipfile.BadZipFile,
    zlib.error,
)


class DamagedError(Exception):
    """A file that is missing, cut short or changed."""


def write_state(file: Path, state: State) -> None:
    with replacing(file) as scratch, scratch.open("wb") as stream:
        _write(stream, state)


def read_state(file: Path) -> State:
    return _read(file, file.name)


def read_checksums(file: Path) -> State:
    """The state with each array's checksum and size in its place. No array is read."""
    return _read(file, file.name, _read_checksum)


def encode(state: State) -> bytes:
    stream = io.BytesIO()
    _write(stream, state)
    return stream.getvalue()


def decode(content: bytes, name: str) -> State:
    return _read(io.BytesIO(content), name)


def _write(stream: IO[bytes], state: State) -> None:
    with zipfile.ZipFile(stream, "w") as archive:

        def store(value: object) -> Any:
            if isinstance(value, np.generic):
                return value.item()
            if not isinstance(value, np.ndarray):
                raise TypeError(
                    f"A checkpoint cannot hold a {type(value).__name__}. A state is made of "
                    "numbers, text, NumPy arrays, lists and dictionaries."
                )
            name = f"{len(archive.filelist)}.npy"
            with archive.open(name, "w", force_zip64=True) as member:
                np.save(member, value, allow_pickle=False)
            return {_ARRAY: name}

        archive.writestr(_INDEX, json.dumps({"format": FORMAT, "state": state}, default=store))


def _read_array(archive: zipfile.ZipFile, member: str) -> Any:
    # Reading a member to its end is what makes zipfile check it.
    return np.load(io.BytesIO(archive.read(member)), allow_pickle=False)


def _read_checksum(archive: zipfile.ZipFile, member: str) -> Any:
    entry = archive.getinfo(member)
    return entry.CRC, entry.file_size


def _read(
    source: Path | IO[bytes], name: str, read: Callable[[zipfile.ZipFile, str], Any] = _read_array
) -> State:
    try:
        with zipfile.ZipFile(source) as archive:

            def fetch(node: dict[str, Any]) -> Any:
                return read(archive, node[_ARRAY]) if _ARRAY in node else node

            index = json.loads(archive.read(_INDEX), object_hook=fetch)
    except _SIGNS_OF_DAMAGE as error:
        # Damage can send a seek out of the file. Any other I/O error may pass, and says nothing.
        if isinstance(error, OSError) and error.errno not in (None, errno.ENOENT, errno.EINVAL):
            raise
        raise DamagedError(f"{name} is damaged ({error})") from error
    require_known_format(index["format"], name)
    state: State = index["state"]
    return state

"""A state as one file: a zip of `.npy` arrays and the JSON that holds them together.

There is no pickle in it, NumPy opens it as an `.npz`, and each member has a checksum.
"""

import io
import json
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from runner.files import replacing
from runner.record.formats import FORMAT, require_known_format
from runner.state import State

_INDEX = "state.json"
_ARRAY = "$array"


class DamagedError(Exception):
    """A file that is missing, cut short or changed."""


def write_state(file: Path, state: State) -> None:
    with replacing(file) as scratch, zipfile.ZipFile(scratch, "w") as archive:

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


def read_state(file: Path) -> State:
    try:
        with zipfile.ZipFile(file) as archive:

            def fetch(node: dict[str, Any]) -> Any:
                if _ARRAY not in node:
                    return node
                # Reading a member to its end is what makes zipfile check it.
                return np.load(io.BytesIO(archive.read(node[_ARRAY])), allow_pickle=False)

            index = json.loads(archive.read(_INDEX), object_hook=fetch)
    except PermissionError:
        raise
    except (
        OSError,
        EOFError,
        ValueError,
        KeyError,
        RuntimeError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise DamagedError(f"{file.name} is damaged ({error})") from error
    require_known_format(index["format"], file)
    state: State = index["state"]
    return state

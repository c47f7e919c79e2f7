"""Work on data that is done once, and kept in the user's cache."""

import hashlib
import json
import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from runner.errors import ConfigError
from runner.utils.downloads import cache_folder
from runner.utils.files import PARTIAL, remove, replacing, write_text

_FORMAT = 1
_FACTS = "facts.json"
_MOST_DAYS_UNUSED = 30

Facts = dict[str, Any]


class CacheError(ConfigError):
    """The cache cannot be written to."""


def private_cache(kind: str) -> Path:
    """A folder that only this user can enter, since others may have no right to read the data."""
    folder = cache_folder() / kind
    try:
        folder.mkdir(parents=True, exist_ok=True)
        folder.chmod(0o700)
    except OSError as error:
        raise _unusable(folder, error) from error
    return folder


def _unusable(folder: Path, error: OSError) -> CacheError:
    return CacheError(
        f"The cache {folder} cannot be filled: {error}. Choose another place for it with "
        "$XDG_CACHE_HOME."
    )


def cached(
    kind: str, key: Any, make: Callable[[Path], Facts], most_bytes: int = 50 << 30
) -> tuple[Path, Facts]:
    """The folder that `make` filled for this key, and what it returned. It appears only whole.

    A new entry makes room for itself among those of its kind, which keep to `most_bytes`.
    """
    name = hashlib.sha256(json.dumps([_FORMAT, key], default=str).encode()).hexdigest()[:24]
    folder = private_cache(kind) / name
    try:
        with FileLock(folder.with_name(f".{name}.lock")):
            if (facts := _facts_if_whole(folder)) is None:
                with replacing(folder) as draft:
                    draft.mkdir()
                    facts = make(draft)
                    write_text(draft / _FACTS, json.dumps([facts, _sizes(draft)]))
                trim(folder, most_bytes, _MOST_DAYS_UNUSED)
            os.utime(folder)  # `trim` goes by this.
    except OSError as error:
        raise _unusable(folder.parent, error) from error
    return folder, facts


def trim(used: Path, most_bytes: int, most_days: int) -> None:
    """Remove the folders beside `used` that are stale or have no room, the longest unused first."""
    with suppress(OSError):  # Another process is changing the cache, and will trim it.
        times = {folder: folder.stat().st_mtime for folder in used.parent.glob("*/")}
        total = 0
        for folder in sorted(times, key=times.__getitem__, reverse=True):
            total += sum(_sizes(folder).values())
            unused_days = (time.time() - times[folder]) / 86400
            is_in_use = folder == used or (folder.name.startswith(PARTIAL) and unused_days < 1)
            if (total > most_bytes or unused_days > most_days) and not is_in_use:
                remove(folder)
                remove(folder.with_name(f".{folder.name}.lock"))


def _facts_if_whole(folder: Path) -> Facts | None:
    try:
        facts, sizes = json.loads((folder / _FACTS).read_bytes())
    except (OSError, ValueError):
        return None
    return dict(facts) if sizes == _sizes(folder) else None


def _sizes(folder: Path) -> dict[str, int]:
    return {
        file.name: file.stat().st_size
        for file in folder.rglob("*")
        if file.is_file() and file.name != _FACTS
    }


def stamps(files: Iterable[Path]) -> list[tuple[str, int, int]]:
    """For a key that changes when any of the files does."""
    facts = ((file, file.stat() if file.exists() else file.lstat()) for file in files)
    return [(str(file), stat.st_size, stat.st_ctime_ns) for file, stat in facts]

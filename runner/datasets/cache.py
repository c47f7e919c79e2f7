"""Work on data that is done once, and kept in the user's cache."""

import hashlib
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from filelock import FileLock

from runner.errors import ConfigError
from runner.utils.downloads import cache_folder
from runner.utils.files import replacing, write_text

_FORMAT = 1
_FACTS = "facts.json"

Facts = dict[str, Any]


class CacheError(ConfigError):
    """The cache cannot be written to."""


def cached(kind: str, key: Any, make: Callable[[Path], Facts]) -> tuple[Path, Facts]:
    """The folder that `make` filled for this key, and what it returned. It appears only whole."""
    name = hashlib.sha256(json.dumps([_FORMAT, key], default=str).encode()).hexdigest()[:24]
    folder = cache_folder() / kind / name
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_name(f".{name}.lock")):
            if (facts := _facts_if_whole(folder)) is None:
                with replacing(folder) as draft:
                    draft.mkdir()
                    facts = make(draft)
                    write_text(draft / _FACTS, json.dumps([facts, _sizes(draft)]))
    except OSError as error:
        raise CacheError(
            f"The cache {folder.parent} cannot be filled: {error}. Choose another place for it "
            "with $XDG_CACHE_HOME."
        ) from error
    return folder, facts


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

"""Writing files so that a crash or a full disk leaves the earlier version whole."""

import errno
import json
import math
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

PARTIAL = ".partial-"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path which, once written as a file or a folder, takes the place of `path`."""
    scratch = path.with_name(f"{PARTIAL}{os.getpid()}-{path.name}")
    displaced = scratch.with_name(f"{scratch.name}.old")
    try:
        yield scratch
        is_folder = scratch.is_dir()
        for written in (scratch, *(scratch.rglob("*") if is_folder else ())):
            flush_to_disk(written)
        if is_folder and path.is_dir():  # A rename replaces no folder that holds anything.
            path.rename(displaced)
        scratch.replace(path)
        if is_folder:
            remove(displaced)
    except BaseException:
        remove(scratch)
        raise


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8", errors="backslashreplace")


def to_json(value: Any, indent: int | None = None) -> str:
    """JSON that any parser reads: a number that is not finite becomes null."""
    return json.dumps(_finite(value), indent=indent, allow_nan=False, default=str)


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

"""Writing files so that a crash or a full disk leaves the earlier version whole."""

import errno
import glob
import hashlib
import json
import math
import os
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from runner.errors import ConfigError, TrialrunError

PARTIAL = ".partial-"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path which, once written as a file or a folder, takes the place of `path`."""
    scratch = path.with_name(f"{PARTIAL}{os.getpid()}-{path.name}")
    displaced = scratch.with_name(f"{scratch.name}.old")
    try:
        yield scratch
        is_folder = scratch.is_dir()
        for written in (scratch, *scratch.glob("**/*")):
            flush_to_disk(written)
        if is_folder and path.is_dir():  # A rename replaces no folder that holds anything.
            path.rename(displaced)
        scratch.replace(path)
        if is_folder:
            remove(displaced)
    except BaseException:
        remove(scratch)
        raise


@contextmanager
def replacing_files(folder: Path, *, last: str) -> Iterator[Path]:
    """Yield a scratch path for a folder, whose files then move into `folder`. Its others stay.

    The file `last` is missing until all have moved, so that old and new are never read as one.
    """
    remove_abandoned(folder / last)
    scratch = folder / f"{PARTIAL}{os.getpid()}-{last}"
    try:
        yield scratch
        written = sorted(scratch.rglob("*"), key=lambda path: (path == scratch / last, path))
        for path in written:
            flush_to_disk(path)
        (folder / last).unlink(missing_ok=True)
        for path in written:
            if path.is_dir():
                (folder / path.relative_to(scratch)).mkdir(exist_ok=True)
            else:
                path.replace(folder / path.relative_to(scratch))
    finally:
        remove(scratch)


def link_or_copy(source: Path, path: Path) -> None:
    """Give a file a second name, or copy it if the file system will not."""
    if path.exists() and path.samefile(source):
        return
    remove_abandoned(path)
    with replacing(path) as scratch:  # Never in place, as the old file may have another name too.
        try:
            scratch.hardlink_to(source.resolve())
        except OSError:
            shutil.copy(source, scratch)


def remove_abandoned(path: Path) -> None:
    """Remove what killed processes left of their attempts at `replacing` this path."""
    for leftover in path.parent.glob(f"{PARTIAL}[0-9]*-{glob.escape(path.name)}*"):
        with suppress(ValueError, OSError):
            try:
                os.kill(int(leftover.name.split("-")[1]), 0)
            except ProcessLookupError:
                remove(leftover)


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


def file_sha256(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def stamp(*files: Path) -> int:
    """A number that changes when any of the files is written."""
    stats = [(file.name, file.stat()) for file in files]
    facts = sorted((name, stat.st_size, stat.st_mtime_ns) for name, stat in stats)
    return zlib.crc32(repr(facts).encode())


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


def is_disk_full(error: BaseException | str, *, for_all_files: bool = False) -> bool:
    """Whether an error's text says so. TensorFlow, HDF5 and workers pass on only the text."""
    codes = (errno.ENOSPC, errno.EDQUOT, *([] if for_all_files else [errno.EFBIG]))
    return any(os.strerror(code) in str(error) for code in codes)


@contextmanager
def explaining_the_disk(fix: str = "Free some space, and try again.") -> Iterator[None]:
    """A full or read-only disk is reported as an error that the user can fix."""
    try:
        yield
    except TrialrunError:
        raise
    except Exception as error:
        if is_disk_full(error):
            cause = getattr(error, "strerror", None) or os.strerror(errno.ENOSPC)
            raise TrialrunError(f"The disk is full ({cause}). {fix}") from error
        if isinstance(error, OSError) and error.errno in (errno.EROFS, errno.EACCES):
            raise ConfigError(
                f"{error.filename or 'A file'} cannot be used: {error.strerror}. Change that, or "
                "work on a copy."
            ) from error
        raise

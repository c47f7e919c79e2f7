"""Fetching a file once into the user's cache.

Pooch would not do: it takes no lock, and it retries a 404 as it does a dropped connection.
"""

import hashlib
import http.client
import time
import urllib.request
from collections.abc import Callable
from pathlib import Path
from urllib.error import HTTPError

import platformdirs
from filelock import FileLock
from rich.progress import DownloadColumn, Progress

from runner.errors import DataError
from runner.utils.files import is_disk_full, replacing
from runner.utils.terminal import console, say

_TIMEOUT_SECONDS = 30
_PAUSES_SECONDS = (0.5, 2)
_CHUNK_BYTES = 1 << 20


def cache_folder() -> Path:
    return platformdirs.user_cache_path("trialrun")


def file_sha256(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def download(
    url: str,
    file: Path,
    sha256: str | None,
    *,
    digest: Callable[[Path], str] = file_sha256,
    check: Callable[[Path], None] = lambda file: None,
) -> None:
    """Fetch `url` unless `file` is there. The file appears only once it is whole and checked."""
    if file.exists():
        return
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(file.with_name(f".{file.name}.lock")):
            if not file.exists():  # Another process may have fetched it while we waited.
                with replacing(file) as scratch:
                    _fetch_with_retries(url, scratch)
                    if sha256 and (found := digest(scratch)) != sha256:
                        raise DataError(f"{url} has the SHA-256 {found}, not {sha256}.")
                    check(scratch)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise DataError(f"{url} could not be downloaded: {error}.") from error


def _fetch_with_retries(url: str, file: Path) -> None:
    for pause in _PAUSES_SECONDS:
        try:
            return _fetch(url, file)
        except (OSError, http.client.HTTPException) as error:
            is_refusal = isinstance(error, HTTPError) and error.code < 500 and error.code != 429
            if is_refusal or is_disk_full(error):
                raise
            say(f"Trying again, after: {error}")
            time.sleep(pause)
    return _fetch(url, file)


def _fetch(url: str, file: Path) -> None:
    say(f"Downloading {url}")
    columns = (*Progress.get_default_columns(), DownloadColumn())
    with (
        urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response,
        file.open("wb") as output,
        Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar,
    ):
        task = bar.add_task("", total=response.length)
        while chunk := response.read(_CHUNK_BYTES):
            output.write(chunk)
            bar.advance(task, len(chunk))
        if response.length:
            raise http.client.HTTPException(f"it was cut off {response.length:,} bytes short")

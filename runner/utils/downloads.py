"""Fetching a file into the user's cache.

Pooch would not do: it takes no lock, and it retries a 404 as it does a dropped connection.
"""

import http.client
import json
import time
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import platformdirs
from filelock import FileLock
from rich.progress import DownloadColumn, Progress

from runner.errors import DataError
from runner.utils.files import file_sha256, is_disk_full, replacing, write_text
from runner.utils.terminal import console, say, warn

_TIMEOUT_SECONDS = 30
_PAUSES_SECONDS = (0.5, 2)
_CHUNK_BYTES = 1 << 20
_CONDITIONS = {"ETag": "If-None-Match", "Last-Modified": "If-Modified-Since"}


def cache_folder() -> Path:
    return platformdirs.user_cache_path("trialrun")


def download(
    url: str,
    file: Path,
    sha256: str | None,
    *,
    digest: Callable[[Path], str] = file_sha256,
    check: Callable[[Path], None] = lambda file: None,
) -> None:
    """Make `file` what is at `url`. It appears only once it is whole and checked.

    With a checksum, a file that is there is final. Otherwise the server is asked if it has changed.
    """
    if sha256 and file.exists():
        return
    validators = file.with_name(f".{file.name}.validators")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(file.with_name(f".{file.name}.lock")):
            if sha256 and file.exists():  # Another process fetched it while we waited.
                return
            conditions: dict[str, str] = {}
            with suppress(OSError, ValueError):
                conditions = json.loads(validators.read_bytes()) if file.exists() else {}
            with replacing(file) as scratch:
                conditions = _fetch_with_retries(Request(url, headers=conditions), scratch)
                if sha256 and (found := digest(scratch)) != sha256:
                    raise DataError(f"{url} has the SHA-256 {found}, not {sha256}.")
                check(scratch)
            if not sha256:
                write_text(validators, json.dumps(conditions))
    except (OSError, ValueError, http.client.HTTPException) as error:
        if isinstance(error, HTTPError) and error.code == HTTPStatus.NOT_MODIFIED:
            return
        if not file.exists() or _is_refusal(error):
            raise DataError(f"{url} could not be downloaded: {error}.") from error
        warn(f"{url} could not be checked for changes, so its earlier download is used: {error}.")


def _is_refusal(error: Exception) -> bool:
    return isinstance(error, HTTPError) and error.code < 500 and error.code != 429


def _fetch_with_retries(request: Request, file: Path) -> dict[str, str]:
    for pause in _PAUSES_SECONDS:
        try:
            return _fetch(request, file)
        except (OSError, http.client.HTTPException) as error:
            if _is_refusal(error) or is_disk_full(error):
                raise
            say(f"Trying again, after: {error}")
            time.sleep(pause)
    return _fetch(request, file)


def _fetch(request: Request, file: Path) -> dict[str, str]:
    """Returns the headers that ask for the file only if it has changed."""
    columns = (*Progress.get_default_columns(), DownloadColumn())
    with (
        urlopen(request, timeout=_TIMEOUT_SECONDS) as response,
        file.open("wb") as output,
        Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar,
    ):
        say(f"Downloading {request.full_url}")
        task = bar.add_task("", total=response.length)
        while chunk := response.read(_CHUNK_BYTES):
            output.write(chunk)
            bar.advance(task, len(chunk))
        if response.length:
            raise http.client.HTTPException(f"it was cut off {response.length:,} bytes short")
        headers = response.headers
        return {ask: headers[name] for name, ask in _CONDITIONS.items() if name in headers}

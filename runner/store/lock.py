"""Who holds a folder: a real lock, and beside it the owner's host and a heartbeat.

The lock is on an open descriptor, so it survives the rename that creates a folder and ends with
its process. A file system may not carry it to other hosts, which go by the heartbeat instead.
"""

import fcntl
import json
import os
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path

from runner.errors import ConfigError

_LOCK = ".lock"
_HEARTBEAT_SECONDS = 10
_STALLED_SECONDS = 90
# Long enough to outlast the brief lock that `is_held` takes.
_WAIT_SECONDS = 0.5


class RunLock:
    def __init__(self, folder: Path) -> None:
        self._descriptor = os.open(folder / _LOCK, os.O_RDWR | os.O_CREAT, 0o666)
        deadline = time.monotonic() + _WAIT_SECONDS
        while host_elsewhere(folder) or not _try_lock(self._descriptor, fcntl.LOCK_EX):
            if time.monotonic() > deadline:
                os.close(self._descriptor)
                owner = _owner(folder)
                raise ConfigError(
                    f"{folder} is in use by process {owner.get('pid', '?')} on "
                    f"{owner.get('host', 'this host')}. Wait for it to end, or stop it."
                )
            time.sleep(0.05)
        os.ftruncate(self._descriptor, 0)
        owner = {"host": socket.gethostname(), "pid": os.getpid()}
        with suppress(OSError):  # On a full disk, `delete` must still work.
            os.write(self._descriptor, json.dumps(owner).encode())
        self._released = threading.Event()
        self._heartbeat = threading.Thread(target=self._beat, daemon=True)
        self._heartbeat.start()

    def release(self) -> None:
        self._released.set()
        self._heartbeat.join()
        os.ftruncate(self._descriptor, 0)
        # Explicitly, since a child forked meanwhile has a copy of the descriptor.
        fcntl.flock(self._descriptor, fcntl.LOCK_UN)
        os.close(self._descriptor)

    def _beat(self) -> None:
        while not self._released.wait(_HEARTBEAT_SECONDS):
            with suppress(OSError):
                os.utime(self._descriptor)


def is_held(folder: Path) -> bool:
    """Whether a live process holds the folder. Nothing is written."""
    try:
        with (folder / _LOCK).open("rb") as file:
            return bool(host_elsewhere(folder)) or not _try_lock(file.fileno(), fcntl.LOCK_SH)
    except FileNotFoundError:
        return False


def _try_lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _owner(folder: Path) -> dict[str, object]:
    try:
        return dict(json.loads((folder / _LOCK).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def host_elsewhere(folder: Path) -> str | None:
    """The other host that holds the folder, if its heartbeat is recent."""
    if (host := _owner(folder).get("host")) in (None, socket.gethostname()):
        return None
    return str(host) if time.time() - (folder / _LOCK).stat().st_mtime < _STALLED_SECONDS else None

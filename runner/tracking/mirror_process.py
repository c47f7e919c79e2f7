"""The mirror's process, which keeps MLflow up to date while a run trains, as its parent sees it.

A process and not a thread: MLflow's Python would compete with training for the interpreter, and a
call that hangs on a silent server could not be abandoned.
"""

import math
import re
import shlex
import signal
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

from runner.config.settings import Settings
from runner.core.status import Status
from runner.errors import ConfigError, TemporaryError, TrialrunError
from runner.store import outgoing
from runner.store.folder import Folder, folder_at
from runner.store.home import DATABASE, Home, typed_command
from runner.store.lock import host_elsewhere
from runner.tracking.address import Address, find_ui
from runner.utils.environment import python_command
from runner.utils.terminal import say, say_rows, warn

NO_DATABASE_YET = "--no-database-yet"

_TIMEOUT_SECONDS = 120
_TIMEOUT_AFTER_A_SIGNAL_SECONDS = 6
_SECONDS_TO_CHECK = 5
_SECONDS_BEFORE_A_NOTICE = 5


class MirrorProcess:
    def __init__(self, uri: str | None, connection: Connection | None) -> None:
        """Offline, there is no connection."""
        self._uri, self._connection = uri, connection
        self._folder: Folder | None = None

    @property
    def has_server(self) -> bool:
        with suppress(ConfigError):  # Missing credentials are reported at the end.
            return bool(
                self._connection and self._uri and Address.from_uri(self._uri, Path()).is_server
            )
        return False

    def look_for(self, path: Path, user: str) -> None:
        """Start to look for a user's unfinished runs that would have the folder `path`."""
        self._send("find", path=path, user=user)

    def found(self) -> list[str]:
        """The MLflow ids of those runs, the newest first."""
        try:
            return list(self._receive("find"))
        except ConfigError:
            raise
        except TrialrunError as error:
            raise TemporaryError(
                f"{error} It may have an unfinished run with this id, so nothing was started. Try "
                "again, or start without the server with tracking.mode=offline."
            ) from error

    def fetch_snapshot(self, path: Path, run_id: str, into: Path) -> None:
        self._download("snapshot", path, run_id, into)

    def fetch(self, path: Path, run_id: str, into: Path) -> None:
        """Download what it takes to continue one of them. Raises if it is still alive."""
        self._download("fetch", path, run_id, into)

    def _download(self, request: str, path: Path, run_id: str, into: Path) -> None:
        self._send(request, path=path, run_id=run_id, into=into)
        try:
            self._receive(request)
        except ConfigError:
            raise
        except TrialrunError as error:  # A new run would repeat the work that is there.
            raise TemporaryError(
                f"The unfinished MLflow run {run_id} has this id, but could not be fetched. "
                f"{error} Try again, or choose another id."
            ) from error

    def require_not_elsewhere(self, folder: Folder) -> None:
        """Raise if another machine has taken over a folder's run, and is still at it."""
        if not self.has_server:
            return
        self._send("check", path=folder.path)
        try:
            self._receive("check", _SECONDS_TO_CHECK)
        except ConfigError:
            raise
        except (TimeoutError, TrialrunError):  # A server that is away must not hold up training.
            pass

    def follow(self, folder: Folder) -> None:
        self._folder = folder
        # The folder is held by now, so of two hosts that start at once, one sees the other.
        if self._connection and (host := _other_host_on_sqlite(folder, self._uri)):
            warn(
                f"{host} is running in this home too, and its SQLite store works from only one "
                "host at a time. So this run is offline. For several hosts, use a tracking server."
            )
            self._connection = None
        self._send("follow", path=folder.path)

    def finish(self) -> None:
        """Wait for one last sync. Whatever becomes of it, the run's ending stays what it was."""
        if self._folder is None:
            return
        sync = typed_command(self._folder, f"sync {shlex.quote(self._folder.path.name)}")
        if self._connection is None:
            say(f"Tracking is offline. To put this in MLflow: {sync}")
        elif problem := self._last_sync(self._folder):
            warn(f"{problem} Nothing is lost. To catch up: {sync}")
        elif files := ", ".join(outgoing.unsent_inputs(self._folder)):
            say(f"Not sent to MLflow: {files}. To send one, list it in tracking.files.")

    def _last_sync(self, folder: Folder) -> str | None:
        is_hurried = folder.result().status is Status.INTERRUPTED
        timeout = _TIMEOUT_AFTER_A_SIGNAL_SECONDS if is_hurried else _TIMEOUT_SECONDS
        self._send("finish")
        try:
            answer = self._receive("follow", timeout)
        except TimeoutError:
            return f"MLflow at {Address.of(folder, self._uri)} was not updated within {timeout} s."
        except KeyboardInterrupt:
            return "MLflow was not waited for."
        except TrialrunError as error:
            return str(error)
        for warning in answer["warnings"]:
            warn(warning)
        if view := answer["view"]:
            _say_link(folder, Address.of(folder, self._uri), view)
        return str(answer["problem"]) if answer["problem"] else None

    def _send(self, request: str, **arguments: object) -> None:
        if self._connection:
            with suppress(ConnectionError):  # Its death is reported with the answer.
                self._connection.send((request, arguments | {"uri": self._uri}))

    def _receive(self, request: str, timeout: float | None = None) -> Any:
        """Wait for an answer. `timeout` is how long the process may give no sign of progress."""
        assert self._connection
        notice_due = time.monotonic() + _SECONDS_BEFORE_A_NOTICE
        while self._connection.poll(timeout):
            try:
                kind, content = self._connection.recv()
            except (EOFError, OSError) as error:
                raise TrialrunError("the process that updates MLflow died.") from error
            if kind == "say":
                say(content)
                timeout = timeout and _TIMEOUT_SECONDS
            elif kind == "uploading" and time.monotonic() > notice_due:
                say("Waiting for the uploads to MLflow. Ctrl-C leaves them to a later sync.")
                notice_due = math.inf
            elif kind == request:
                if isinstance(content, TrialrunError):
                    raise content
                return content
        raise TimeoutError


def _other_host_on_sqlite(folder: Folder, uri: str | None) -> str | None:
    """Another host that holds a run with the same SQLite store, whose locks may not reach it."""
    with suppress(TrialrunError):
        if not (file := Address.of(folder, uri).sqlite_file):
            return None
        for path in Home.of(folder).path.glob("*/*"):
            if (host := host_elsewhere(path)) and (other := folder_at(path)):
                theirs = Address.of(other).sqlite_file
                is_live = other.config().value("tracking.mode") == "live"
                if is_live and theirs and theirs.resolve() == file.resolve():
                    return host
    return None


def _say_link(folder: Folder, address: Address, view: str) -> None:
    if address.uri.startswith("http"):
        say_rows(table=re.sub(r"//[^/]*@", "//", address.uri).rstrip("/") + view)
    elif address == Address.from_home(Home(address.home)):
        url = find_ui(address.home)
        say_rows(table=url + view if url else f"{typed_command(folder, 'ui')} prints its link")


@contextmanager
def _running_mirror(settings: Settings) -> Iterator[Connection]:
    ours, theirs = Pipe()
    command = [*python_command("runner.tracking.mirror_main"), str(theirs.fileno())]
    if not (settings.tracking.uri or Path(settings.home, DATABASE).exists()):
        command.append(NO_DATABASE_YET)
    # A machine that shuts down signals every process, and the last checkpoint is still to be sent.
    # The child inherits this mask, so it is safe from its first instruction on.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            start_new_session=True,  # Ctrl-C is for the parent, which asks for a last sync.
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        theirs.close()
    with ours, process:
        try:
            yield ours
        finally:
            process.kill()


@contextmanager
def running_mirror(settings: Settings) -> Iterator[MirrorProcess]:
    """Enter before the run is built, so that MLflow's import overlaps TensorFlow's."""
    with ExitStack() as stack:
        is_live = settings.tracking.mode == "live"
        connection = stack.enter_context(_running_mirror(settings)) if is_live else None
        mirror = MirrorProcess(settings.tracking.uri, connection)
        try:
            yield mirror
        finally:
            with suppress(TrialrunError):
                mirror.finish()

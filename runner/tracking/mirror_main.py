"""The mirror's own process: it syncs a folder every few seconds, and once more at the end.

Before that, it answers its parent's questions about runs on a server. See `mirror_process.py`.
"""

import os
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from mlflow.exceptions import MlflowException

from runner.errors import ConfigError, TrialrunError
from runner.store.folder import Folder, SweepFolder, folder_at
from runner.tracking import fetch
from runner.tracking.address import Address
from runner.tracking.heartbeat import Heartbeat
from runner.tracking.mirror import Mirror, Mirrors
from runner.tracking.mirror_process import NO_DATABASE_YET
from runner.tracking.store import blank_database, is_away
from runner.tracking.views import table_link

_SECONDS_BETWEEN_SYNCS = 2
_LONGEST_WAIT_SECONDS = 15
# A run's syncs are spaced out so that they take about this share of a core from training.
_SHARE_OF_A_CORE = 0.02
_SECONDS_BETWEEN_LOOKS = 0.1


def main() -> None:
    handler = RequestHandler(Connection(int(sys.argv[1])))
    if NO_DATABASE_YET in sys.argv:
        with suppress(Exception):  # It will come up again in the first sync, which reports it.
            blank_database()  # While TensorFlow is imported, and before anything may be written.
    handler.serve()


class RequestHandler:
    def __init__(self, parent: Connection) -> None:
        self._parent, self._mirrors = parent, Mirrors(self._tell_progress)
        self._requests: queue.Queue[tuple[str, dict[str, Any]]] = queue.Queue()
        self._finishing, self._sending = threading.Event(), threading.Lock()
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        with suppress(EOFError, ConnectionError):
            while True:
                request, arguments = self._parent.recv()
                if request == "finish":
                    self._finishing.set()
                else:
                    self._requests.put((request, arguments))
        os._exit(0)  # The parent is gone, and its folder may soon be moved or resumed.

    def serve(self) -> None:
        handlers: dict[str, Callable[..., object]] = {
            "find": self._find,
            "snapshot": self._snapshot,
            "fetch": self._fetch,
            "check": self._check,
            "follow": self._follow,
        }
        while True:
            request, arguments = self._requests.get()
            try:
                answer = handlers[request](**arguments)
            except TrialrunError as error:
                answer = error
            except Exception as error:  # This process has no screen for a traceback.
                answer = TrialrunError(f"the process that updates MLflow failed: {error!r}.")
            self._tell(request, answer)

    def _find(self, uri: str, path: Path, user: str) -> list[str]:
        try:
            with self._server(uri, path) as mirror:
                return fetch.find_unfinished(mirror, path, user, self._say)
        except TrialrunError as error:
            cause = error.__cause__
            status = isinstance(cause, MlflowException) and cause.get_http_status_code()
            if status == HTTPStatus.FORBIDDEN:  # Then no run in that experiment is this login's.
                return []
            if status == HTTPStatus.UNAUTHORIZED:
                raise ConfigError(*error.args) from error  # Trying again would not help.
            raise

    def _snapshot(self, uri: str, path: Path, run_id: str, into: Path) -> None:
        with self._server(uri, path) as mirror:
            fetch.download_snapshot(mirror.client, run_id, into)

    def _fetch(self, uri: str, path: Path, run_id: str, into: Path) -> None:
        with self._server(uri, path) as mirror:
            fetch.take_over(mirror, run_id, into, self._say)

    def _check(self, uri: str, path: Path) -> None:
        with self._server(uri, path) as mirror:
            mirror.require_not_elsewhere(_open_folder(path), self._say)

    @contextmanager
    def _server(self, uri: str, folder: Path) -> Iterator[Mirror]:
        with self._mirrors.at(Address.from_uri(uri, folder.parent.parent)) as mirror:
            mirror.heartbeat = mirror.heartbeat or Heartbeat(mirror.client)
            yield mirror

    def _follow(self, uri: str | None, path: Path) -> dict[str, object]:
        """Keep MLflow up to date until the parent asks to finish."""
        folder, mirrors, uploader = _open_folder(path), self._mirrors, None
        with suppress(TrialrunError):  # It will come up again in each sync.
            if (address := Address.of(folder, uri)).is_server:
                with self._server(address.uri, folder.path) as mirror:
                    uploader = Uploader(mirrors, mirror, folder, uri)
        wait, revive = 0.0, True

        def sync() -> TrialrunError | None:
            send = Mirror.record if uploader else Mirror.sync
            problem = mirrors.attempt(folder, uri, lambda each: send(each, folder, revive=revive))
            if uploader:
                uploader.wake()
            return problem

        while not self._finishing.wait(wait):
            started = time.thread_time()
            # The next pass repeats a failed one. After a success, a deleted run stays deleted.
            if not sync():
                revive = False
            owed = (time.thread_time() - started) / _SHARE_OF_A_CORE
            # A sweep's work would only pile up, and the first pass is the only slow one.
            is_paced = wait and not isinstance(folder, SweepFolder)
            wait = max(_SECONDS_BETWEEN_SYNCS, min(owed, _LONGEST_WAIT_SECONDS) if is_paced else 0)
        problem, view = sync(), None
        if uploader:
            problem = uploader.finish(problem, lambda: self._tell("uploading"))
        if isinstance(folder, SweepFolder) and not problem:
            with suppress(TrialrunError), mirrors.at(Address.of(folder, uri)) as mirror:
                view = (run := mirror.find(folder)) and f"/{table_link(run.experiment, run.id)}"
        return {"problem": problem, "view": view, "warnings": mirrors.warnings}

    def _tell_progress(self) -> None:
        if self._finishing.is_set():  # Until then nobody reads, and the pipe would fill.
            self._tell("progress")

    def _say(self, text: str) -> None:
        self._tell("say", text)

    def _tell(self, kind: str, content: object = None) -> None:
        with self._sending:
            self._parent.send((kind, content))


class Uploader:
    """Sends a server the files from a thread, so that no upload holds up the metrics or status."""

    def __init__(self, mirrors: Mirrors, mirror: Mirror, folder: Folder, uri: str | None) -> None:
        self._mirrors, self._mirror, self._folder, self._uri = mirrors, mirror, folder, uri
        self._is_due, self._is_last = threading.Event(), False
        self._problem: TrialrunError | None = None
        self._thread = threading.Thread(target=self._keep_uploading, daemon=True)
        self._thread.start()

    def wake(self) -> None:
        self._is_due.set()

    def finish(
        self, problem: TrialrunError | None, on_upload: Callable[[], None]
    ) -> TrialrunError | None:
        """Wait for one last pass, unless the `problem` of the last record is an absent server."""
        if problem and is_away(problem):
            return problem
        self._is_last = True
        self.wake()
        while self._thread.is_alive():
            self._thread.join(1)
            if self._mirror.is_uploading:
                on_upload()
        if self._mirror.heartbeat:
            self._mirror.heartbeat.move_to(None)
        return problem or self._problem

    def _keep_uploading(self) -> None:
        sent: list[int] = []
        while True:
            is_due = self._is_due.wait(_SECONDS_BETWEEN_LOOKS)
            newest = self._folder.checkpoints.steps()[-1:]
            # A new checkpoint goes at once, unless the store is failing.
            if is_due or (newest != sent and not self._problem):
                self._is_due.clear()
                is_last, sent = self._is_last, newest
                self._problem = self._mirrors.attempt(
                    self._folder, self._uri, lambda mirror: mirror.upload(self._folder)
                )
                if is_last:
                    return


def _open_folder(path: Path) -> Folder:
    folder = folder_at(path)
    assert folder
    return folder

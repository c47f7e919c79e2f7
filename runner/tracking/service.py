"""What the follower's process does for each of its parent's requests."""

import json
import queue
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from pathlib import Path
from typing import Any

from mlflow.exceptions import MlflowException

from runner.errors import ConfigError, TrialrunError
from runner.store.folder import Folder, SweepFolder, folder_at
from runner.tracking import fetch
from runner.tracking.address import Address
from runner.tracking.heartbeat import Heartbeat
from runner.tracking.mirror import Mirror, Mirrors
from runner.tracking.store import is_away

_SECONDS_BETWEEN_SYNCS = 2
_LONGEST_WAIT_SECONDS = 15
# A run's syncs are spaced out so that they take about this share of a core from training.
_SHARE_OF_A_CORE = 0.02
_SECONDS_BETWEEN_LOOKS = 0.1


class Service:
    def __init__(self, requests: queue.Queue[Any]) -> None:
        self._requests, self._mirrors = requests, Mirrors(self._tell_progress)
        self._printing = threading.Lock()

    def serve(self) -> None:
        handlers: dict[str, Callable[..., object]] = {
            "find": self._find,
            "snapshot": self._snapshot,
            "fetch": self._fetch,
            "check": self._check,
            "follow": self._follow,
        }
        while (request := self._requests.get())[0] != "finish":
            name, arguments = request
            try:
                self._tell(to=name, answer=handlers[name](**arguments))
            except TrialrunError as error:
                self._tell(to=name, problem=str(error), exit_code=error.exit_code)

    def _find(self, uri: str, path: str, user: str) -> list[str]:
        try:
            with self._server(uri, Path(path)) as mirror:
                return fetch.find_unfinished(mirror, Path(path), user, self._say)
        except TrialrunError as error:
            cause = error.__cause__
            status = isinstance(cause, MlflowException) and cause.get_http_status_code()
            if status == HTTPStatus.FORBIDDEN:  # Then no run in that experiment is this login's.
                return []
            if status == HTTPStatus.UNAUTHORIZED:
                raise ConfigError(*error.args) from error  # Trying again would not help.
            raise

    def _snapshot(self, uri: str, path: str, run_id: str, into: str) -> None:
        with self._server(uri, Path(path)) as mirror:
            fetch.download_snapshot(mirror.client, run_id, Path(into))

    def _fetch(self, uri: str, path: str, run_id: str, into: str) -> None:
        with self._server(uri, Path(path)) as mirror:
            fetch.take_over(mirror, run_id, Path(into), self._say)

    def _check(self, uri: str, path: str) -> None:
        with self._server(uri, Path(path)) as mirror:
            mirror.require_not_elsewhere(_folder(path), self._say)

    @contextmanager
    def _server(self, uri: str, folder: Path) -> Iterator[Mirror]:
        with self._mirrors.at(Address.named(uri, folder.parent.parent)) as mirror:
            mirror.heartbeat = mirror.heartbeat or Heartbeat(mirror.client)
            yield mirror

    def _follow(self, uri: str | None, path: str) -> dict[str, object]:
        """Keep MLflow up to date until the next request, which can only be to finish."""
        folder, mirrors, uploader = _folder(path), self._mirrors, None
        with suppress(TrialrunError):  # It will come up again in each sync.
            if (address := Address.of(folder, uri)).is_server:
                with self._server(address.uri, folder.path) as mirror:
                    uploader = Uploader(mirrors, mirror, folder, uri)
        wait, revive = 0.0, True

        def sync() -> str | None:
            if uploader is None:
                return mirrors.sync(folder, uri, revive=revive)
            problem = mirrors.attempt(folder, uri, lambda each: each.record(folder, revive=revive))
            uploader.wake()
            return problem

        while not self._is_told_to_finish(wait):
            started = time.thread_time()
            # The next pass repeats a failed one. After a success, a deleted run stays deleted.
            revive &= bool(sync())
            owed = (time.thread_time() - started) / _SHARE_OF_A_CORE
            # A sweep's work would only pile up, and the first pass is the only slow one.
            is_paced = wait and not isinstance(folder, SweepFolder)
            wait = max(_SECONDS_BETWEEN_SYNCS, min(owed, _LONGEST_WAIT_SECONDS) if is_paced else 0)
        problem, view = sync(), None
        if uploader:
            problem = uploader.finish(problem, self._tell)
        if isinstance(folder, SweepFolder) and not problem:
            with suppress(TrialrunError), mirrors.at(Address.of(folder, uri)) as mirror:
                view = f"/{mirror.table_of(folder)}"
        return {"problem": problem, "view": view, "warnings": mirrors.warnings}

    def _is_told_to_finish(self, seconds: float) -> bool:
        try:
            self._requests.put(self._requests.get(timeout=seconds))
        except queue.Empty:
            return False
        return True

    def _tell_progress(self) -> None:
        if not self._requests.empty():  # Until then nobody reads, and the pipe would fill.
            self._tell()

    def _say(self, text: str) -> None:
        self._tell(say=text)

    def _tell(self, **message: object) -> None:
        with self._printing:
            print(json.dumps(message), flush=True)


class Uploader:
    """Sends a server the files from a thread, so that no upload holds up the metrics or status."""

    def __init__(self, mirrors: Mirrors, mirror: Mirror, folder: Folder, uri: str | None) -> None:
        self._mirrors, self._mirror, self._folder, self._uri = mirrors, mirror, folder, uri
        self._is_due, self._is_last = threading.Event(), False
        self._problem: str | None = None
        self._thread = threading.Thread(target=self._keep_uploading, daemon=True)
        self._thread.start()

    def wake(self) -> None:
        self._is_due.set()

    def finish(self, problem: str | None, tell: Callable[..., None]) -> str | None:
        """Wait for one last pass, unless the `problem` of the last record is an absent server."""
        if problem and is_away(problem):
            return problem
        self._is_last = True
        self.wake()
        while self._thread.is_alive():
            self._thread.join(1)
            if self._mirror.is_uploading:
                tell(is_uploading=True)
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


def _folder(path: str) -> Folder:
    folder = folder_at(Path(path))
    assert folder
    return folder

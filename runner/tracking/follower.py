"""The process that keeps MLflow up to date while a run trains, as its parent sees it.

A process and not a thread: MLflow's Python would compete with training for the interpreter, and a
call that hangs on a silent server could not be abandoned.
"""

import json
import re
import select
import shlex
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from runner.config.settings import Settings, TrackingSettings
from runner.core.status import Status
from runner.errors import TrialrunError
from runner.store.folder import Folder
from runner.store.home import DATABASE, Home, typed_command
from runner.tracking.address import UI_PORT, Address
from runner.utils.environment import python_command
from runner.utils.terminal import say, say_rows, warn

NO_DATABASE_YET = "--no-database-yet"

_TIMEOUT_SECONDS = 120
_TIMEOUT_AFTER_A_SIGNAL_SECONDS = 6


class Follower:
    def __init__(self, settings: TrackingSettings, process: subprocess.Popen[bytes] | None) -> None:
        self._uri = settings.uri
        self._requests = process.stdin if process else None
        self._answers = process.stdout if process else None
        self._folder: Folder | None = None

    def follow(self, folder: Folder) -> None:
        self._folder = folder
        self._send({"folder": str(folder.path), "uri": self._uri})

    def finish(self) -> None:
        """Wait for one last sync. Whatever becomes of it, the run's ending stays what it was."""
        if self._folder is None:
            return
        sync = typed_command(self._folder, f"sync {shlex.quote(self._folder.path.name)}")
        if self._answers is None:
            say(f"Tracking is offline. To put this in MLflow: {sync}")
        elif problem := self._last_sync(self._folder, self._answers):
            warn(f"{problem} Nothing is lost. To catch up: {sync}")

    def _last_sync(self, folder: Folder, answers: IO[bytes]) -> str | None:
        is_hurried = folder.result().status is Status.INTERRUPTED
        timeout = _TIMEOUT_AFTER_A_SIGNAL_SECONDS if is_hurried else _TIMEOUT_SECONDS
        self._send("finish")
        while select.select([answers], [], [], timeout)[0]:
            line = answers.readline()
            if not line:
                return "the process that updates MLflow died."
            if "problem" in (message := json.loads(line)):
                if view := message["view"]:
                    _say_link(Address.of(folder, self._uri), view)
                problem: str | None = message["problem"]
                return problem
        return f"MLflow at {Address.of(folder, self._uri)} was not updated within {timeout} s."

    def _send(self, message: Any) -> None:
        if self._requests:
            with suppress(BrokenPipeError):  # Its death is reported at the end.
                self._requests.write(json.dumps(message).encode() + b"\n")


def _say_link(address: Address, view: str) -> None:
    if address.uri.startswith("http"):
        say_rows(table=re.sub(r"//[^/]*@", "//", address.uri).rstrip("/") + view)
    elif address == Address.embedded(Home(address.home)):
        say_rows(table=f"http://127.0.0.1:{UI_PORT}{view} (while ui runs)")


@contextmanager
def following(settings: Settings) -> Iterator[Follower]:
    """Enter before the run is built, so that MLflow's import overlaps TensorFlow's."""
    with ExitStack() as stack:
        process = None
        if settings.tracking.mode == "live":
            is_new = not (settings.tracking.uri or Path(settings.home, DATABASE).exists())
            process = subprocess.Popen(
                [*python_command("runner.tracking.follow"), *([NO_DATABASE_YET] if is_new else [])],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                bufsize=0,
                start_new_session=True,  # Ctrl-C is for the parent, which asks for a last sync.
            )
            stack.enter_context(process)
            stack.callback(process.kill)
        follower = Follower(settings.tracking, process)
        try:
            yield follower
        finally:
            with suppress(TrialrunError):
                follower.finish()

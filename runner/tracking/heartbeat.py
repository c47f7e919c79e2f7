"""Telling other machines, through a tag on the server, that a run is alive here."""

import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil
from mlflow import MlflowClient
from pydantic import BaseModel, ValidationError

from runner.errors import ConfigError
from runner.tracking.description import HIDDEN_TAG_PREFIX

HEARTBEAT_TAG = f"{HIDDEN_TAG_PREFIX}heartbeat"
WATCH_SECONDS = 30
"""A heartbeat that is seen to stand still for this long has stopped."""
_BEAT_SECONDS = 5
# One that is this old is not watched at all, which trusts the machines' clocks only roughly.
_OLD_SECONDS = 120


class Beat(BaseModel):
    host: str
    machine: str | None
    """Where `pid` has its meaning. Containers and clones of a machine may share a host name."""
    pid: int
    started: float
    time: float

    @classmethod
    def now(cls) -> "Beat":
        return cls(
            host=socket.gethostname(),
            machine=_machine(),
            pid=os.getpid(),
            started=_start_time(psutil.Process()),
            time=time.time(),
        )


class Heartbeat:
    """Beats from a thread of its own, so that no upload holds it up."""

    def __init__(self, client: MlflowClient) -> None:
        self._client, self._lock = client, threading.Lock()
        self._run_id: str | None = None
        threading.Thread(target=self._keep_beating, daemon=True).start()

    def move_to(self, run_id: str | None) -> None:
        """Beat for this run from now on, or for none."""
        if run_id == self._run_id:
            return
        with self._lock, suppress(Exception):
            earlier, self._run_id = self._run_id, run_id
            beat = earlier and _read_beat(self._client, earlier)
            if earlier and beat and _is_ours(beat):
                self._client.delete_tag(earlier, HEARTBEAT_TAG)
        self._beat()

    def _keep_beating(self) -> None:
        while True:
            time.sleep(_BEAT_SECONDS)
            self._beat()

    def _beat(self) -> None:
        with self._lock, suppress(Exception):  # The mirror reports a server that fails.
            if self._run_id:
                beat = Beat.now().model_dump_json()
                self._client.set_tag(self._run_id, HEARTBEAT_TAG, beat, synchronous=True)


def require_not_alive(client: MlflowClient, run_id: str, on_watch: Callable[[str], None]) -> None:
    """Raise if another process beats for a run. `on_watch` is told if finding out takes time."""
    beat = _read_beat(client, run_id)
    if beat and not _is_ours(beat) and _is_alive(beat, client, run_id, on_watch):
        raise ConfigError(
            f"This run is still alive on {beat.host}, as the MLflow run {run_id}. Wait for it to "
            "end, stop it, or choose another id."
        )


def _is_alive(beat: Beat, client: MlflowClient, run_id: str, tell: Callable[[str], None]) -> bool:
    if beat.machine and (beat.host, beat.machine) == (socket.gethostname(), _machine()):
        try:
            process = psutil.Process(beat.pid)
            is_same = abs(_start_time(process) - beat.started) < 1
            return is_same and process.status() != psutil.STATUS_ZOMBIE
        except (psutil.NoSuchProcess, ValueError):
            return False
    if (seconds := min(WATCH_SECONDS, beat.time + _OLD_SECONDS - time.time())) > 0:
        tell(f"It was running on {beat.host} a moment ago. Watching for {seconds:.0f} s…")
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        time.sleep(1)
        if (latest := _read_beat(client, run_id)) != beat:
            return latest is not None
    return False


def _read_beat(client: MlflowClient, run_id: str) -> Beat | None:
    try:
        return Beat.model_validate_json(client.get_run(run_id).data.tags.get(HEARTBEAT_TAG, ""))
    except ValidationError:
        return None


def _is_ours(beat: Beat) -> bool:
    return (beat.host, beat.machine, beat.pid) == (socket.gethostname(), _machine(), os.getpid())


def _start_time(process: psutil.Process) -> float:
    """Counted from the boot, so that setting the clock does not change it."""
    return process.create_time() - psutil.boot_time()


def _machine() -> str | None:
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return None

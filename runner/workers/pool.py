"""The local launcher: warm worker processes, and the fork server that starts them."""

import gc
import importlib
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from multiprocessing.reduction import send_handle
from typing import Any, Self

from runner.errors import TrialrunError
from runner.usercode import from_python
from runner.utils.environment import python_command
from runner.utils.importing import import_tensorflow
from runner.utils.machine import out_of_memory_kills
from runner.workers.jobs import SECONDS_TO_ANSWER, Answer, Declined, Died, Done, Job, Train
from runner.workers.launchers import CacheAffinity

_SERVER = "runner.workers.fork_server"

_started_early: list["ForkServer"] = []

_MOST_KEYS = 16
_SECONDS_TO_SHOW_A_HANG = 2
_OUT_OF_MEMORY = (
    "the kernel killed it for lack of memory. Try fewer sweep.workers, more train.micro_batches, "
    "a smaller train.batch_size, or a smaller model"
)


class ForkServer:
    def __init__(self, module: str = _SERVER) -> None:
        self.control, theirs = Pipe()
        lifeline, self._held = os.pipe()
        self._noise = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [*python_command(module), str(theirs.fileno()), str(lifeline)],
            pass_fds=(theirs.fileno(), lifeline),
            env={"PYTHONHASHSEED": "0", **os.environ},  # A set has one order in every worker.
            stdin=subprocess.DEVNULL,
            stdout=self._noise,
            stderr=self._noise,
            start_new_session=True,  # Ctrl-C is for the parent, which passes it on.
        )
        theirs.close()
        os.close(lifeline)

    @classmethod
    def importing(cls, modules: Iterable[str], passed: bytes) -> "ForkServer":
        server = _started_early.pop() if _started_early else cls()
        path = [entry for entry in sys.path if entry not in ("", os.getcwd())]
        server.control.send((path, list(modules), passed))
        return server

    def call(self, request: str, argument: Any, channel: Connection | None = None) -> int:
        try:
            self.control.send((request, argument))
            if channel:
                send_handle(self.control, channel.fileno(), self._process.pid)
            return int(self.control.recv())
        except (EOFError, OSError) as error:
            self._noise.seek(0)
            output = self._noise.read()[-2000:].decode(errors="replace")
            raise TrialrunError(
                f"The process that starts workers has died. It said:\n{output}"
            ) from error

    def close(self, *, has_workers: bool) -> None:
        if self.control.closed:
            return
        self.control.close()
        if not has_workers:  # It may still be importing, and has nobody to wait for.
            self._process.kill()
        self._process.wait()
        os.close(self._held)
        self._noise.close()


@contextmanager
def head_start() -> Iterator[None]:
    """Start the next pool's server now. Its imports are the longest wait before a first trial."""
    _started_early.append(ForkServer(__name__))
    try:
        yield
    finally:
        while _started_early:
            _started_early.pop().close(has_workers=False)


def main() -> None:
    """A server with a head start imports TensorFlow before it hears what else is wanted."""
    gc.disable()
    import_tensorflow()
    importlib.import_module("runner.workers.worker")
    importlib.import_module(_SERVER).main()


@dataclass(eq=False)
class _Worker:
    pid: int
    connection: Connection
    slot: int
    keys: list[str] = field(default_factory=list)
    """Those of its latest jobs."""
    job: Job | None = None
    deadline: float = math.inf
    overdue: str | None = None
    earlier_kills: int = 0
    """How many processes the kernel had killed for memory when its job began."""


class Pool:
    def __init__(
        self, size: int, gpus: Sequence[str], modules: Iterable[str], passed: bytes = b""
    ) -> None:
        """Start importing TensorFlow and `modules` at once. Workers take turns at the `gpus`.

        They get the `passed` objects, which by default are those of the current call from Python.
        """
        self.size, self._gpus = size, gpus
        self.deadline = math.inf
        """From this moment of `time.monotonic` on, a job has only a few seconds."""
        self._workers: list[_Worker] = []
        self._server = ForkServer.importing(modules, passed or from_python.pack_objects())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        for worker in self._workers:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(worker.pid, signal.SIGKILL)
            worker.connection.close()
        self._server.close(has_workers=bool(self._workers))
        self._workers.clear()

    def count_gpus(self, among: Sequence[str]) -> int:
        """How many of these GPUs TensorFlow can use."""
        return self._server.call("count GPUs", {"CUDA_VISIBLE_DEVICES": ",".join(among)})

    def resize(self, size: int, gpus: Sequence[str]) -> None:
        """Call while no job is running."""
        for worker in [one for one in self._workers if one.slot >= size or gpus != self._gpus]:
            self._retire(worker)
        self.size, self._gpus = size, gpus

    @property
    def running(self) -> int:
        return sum(worker.job is not None for worker in self._workers)

    @property
    def has_room(self) -> bool:
        return self.running < self.size

    def affinity(self, key: str) -> CacheAffinity:
        cached = [worker for worker in self._workers if key in worker.keys]
        if any(worker.job is None for worker in cached):
            return CacheAffinity.IDLE_WORKER
        return CacheAffinity.BUSY_WORKER if cached else CacheAffinity.NONE

    def submit(self, job: Job, key: str, minutes: float | None) -> None:
        """A worker that has had a job with the same `key` comes first."""
        idle = [worker for worker in self._workers if worker.job is None]
        for worker in [worker for worker in idle if worker.connection.poll()]:  # Killed while idle.
            idle.remove(worker)
            self._retire(worker)
        found = next((worker for worker in idle if key in worker.keys), None)
        found = found or (idle[0] if idle else self._fork())
        now = time.monotonic()
        latest = max(self.deadline, now + SECONDS_TO_ANSWER)
        self._send(found, job, key, min(latest, now + 60 * (minutes or math.inf)))

    def _send(self, worker: _Worker, job: Job, key: str, deadline: float) -> None:
        worker.job, worker.deadline = job, deadline
        worker.keys = [*(other for other in worker.keys if other != key), key][-_MOST_KEYS:]
        worker.overdue, worker.earlier_kills = None, out_of_memory_kills()
        with suppress(OSError):  # Its death is found by `answers`.
            worker.connection.send(job)

    def answers(self, timeout: float) -> list[tuple[Job, Answer]]:
        busy = {worker.connection: (worker, worker.job) for worker in self._workers if worker.job}
        ready, news = wait(list(busy), timeout), []
        for connection, (worker, job) in busy.items():
            if connection in ready:
                if isinstance(answer := self._receive(worker), Declined):
                    self._retire(worker)
                    self._send(self._fork(), job, worker.keys[-1], worker.deadline)
                else:
                    news.append((job, answer))
            elif time.monotonic() > worker.deadline:
                limit = "max_minutes" if worker.deadline >= self.deadline else "trial_minutes"
                self._end_overdue(worker, f"it ran past sweep.{limit}")
            elif isinstance(job, Train) and job.is_cancelled and not worker.overdue:
                self._end_overdue(worker, "it did not answer")
        return news

    def answer(self) -> Answer:
        """Wait for the one job that is running."""
        while not (news := self.answers(timeout=1)):
            pass
        return news[0][1]

    def release(self, job: Job) -> None:
        for worker in self._workers:
            if worker.job is job:
                with suppress(OSError):
                    worker.connection.send(None)

    def interrupt(self, number: int) -> None:
        for worker in self._workers:
            if worker.job:
                with suppress(ProcessLookupError):
                    os.kill(worker.pid, number)

    def _receive(self, worker: _Worker) -> Answer | Declined:
        try:
            answer: Answer | Declined = worker.connection.recv()
        except (EOFError, OSError):
            exit_code = self._retire(worker)
            return Died(
                worker.overdue or _describe(exit_code, worker),
                -exit_code if exit_code < 0 else None,
            )
        if isinstance(answer, Done):
            worker.job = None
            if not answer.is_reusable or worker.overdue:
                self._retire(worker)
            if answer.imported:
                self._server.call("import", answer.imported)
        return answer

    def _end_overdue(self, worker: _Worker, reason: str) -> None:
        os.kill(worker.pid, signal.SIGKILL if worker.overdue else signal.SIGUSR1)
        worker.overdue = worker.overdue or reason
        worker.deadline = time.monotonic() + _SECONDS_TO_SHOW_A_HANG

    def _fork(self) -> _Worker:
        slot = min(set(range(self.size)) - {worker.slot for worker in self._workers})
        gpu = {"CUDA_VISIBLE_DEVICES": self._gpus[slot % len(self._gpus)]} if self._gpus else {}
        ours, theirs = Pipe()
        with theirs:
            pid = self._server.call("fork", gpu, theirs)
        self._workers.append(_Worker(pid, ours, slot))
        return self._workers[-1]

    def _retire(self, worker: _Worker) -> int:
        self._workers.remove(worker)
        worker.connection.close()
        return self._server.call("end", worker.pid)


def _describe(exit_code: int, worker: _Worker) -> str:
    if exit_code == -signal.SIGKILL and out_of_memory_kills() > worker.earlier_kills:
        return _OUT_OF_MEMORY
    if exit_code < 0:
        return f"its process was killed by {signal.Signals(-exit_code).name}"
    return f"its process exited with code {exit_code}"

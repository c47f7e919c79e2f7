"""The local launcher: warm worker processes, each refilled as soon as it is free."""

import os
import signal
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from typing import Self

from runner.run.jobs import Answer, Died, Done, Job
from runner.sweep.fork_server import ForkServer

_SECONDS_TO_SHOW_A_HANG = 2


@dataclass(eq=False)
class _Worker:
    pid: int
    connection: Connection
    slot: int
    key: str
    job: Job | None = None
    deadline: float | None = None
    overdue: str | None = None


class Pool:
    def __init__(self, size: int, gpus: Sequence[str], modules: Iterable[str]) -> None:
        """Start importing TensorFlow and `modules` at once. Workers take turns at the `gpus`."""
        self.size, self._gpus = size, gpus
        self._workers: list[_Worker] = []
        self._server = ForkServer.importing(modules)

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

    @property
    def running(self) -> int:
        return sum(worker.job is not None for worker in self._workers)

    @property
    def has_room(self) -> bool:
        return self.running < self.size

    def submit(self, job: Job, key: str, minutes: float | None) -> None:
        """Only a worker whose last job had the same `key` is used again."""
        idle = [worker for worker in self._workers if worker.job is None]
        for worker in [each for each in idle if each.connection.poll()]:  # Killed while idle.
            idle.remove(worker)
            self._retire(worker)
        found = next((worker for worker in idle if worker.key == key), None)
        if found is None:
            if len(self._workers) == self.size:
                self._retire(idle[0])
            found = self._fork(key)
        found.job, found.deadline = job, minutes and time.monotonic() + 60 * minutes
        found.overdue = None
        with suppress(OSError):  # Its death is found by `answers`.
            found.connection.send(job)

    def answers(self, timeout: float) -> list[tuple[Job, Answer]]:
        busy = {worker.connection: (worker, worker.job) for worker in self._workers if worker.job}
        ready, news = wait(list(busy), timeout), []
        for connection, (worker, job) in busy.items():
            if connection in ready:
                news.append((job, self._receive(worker)))
            elif worker.deadline and time.monotonic() > worker.deadline:
                self._end_overdue(worker)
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

    def _receive(self, worker: _Worker) -> Answer:
        try:
            answer: Answer = worker.connection.recv()
        except (EOFError, OSError):
            exit_code = self._retire(worker)
            return Died(_describe(exit_code, worker.overdue), -exit_code if exit_code < 0 else None)
        if isinstance(answer, Done):
            worker.job = None
            if not answer.is_reusable or worker.overdue:
                self._retire(worker)
        return answer

    def _end_overdue(self, worker: _Worker) -> None:
        os.kill(worker.pid, signal.SIGKILL if worker.overdue else signal.SIGUSR1)
        worker.overdue = "it ran past sweep.trial_minutes"
        worker.deadline = time.monotonic() + _SECONDS_TO_SHOW_A_HANG

    def _fork(self, key: str) -> _Worker:
        slot = min(set(range(self.size)) - {worker.slot for worker in self._workers})
        gpu = {"CUDA_VISIBLE_DEVICES": self._gpus[slot % len(self._gpus)]} if self._gpus else {}
        ours, theirs = Pipe()
        with theirs:
            pid = self._server.call("fork", gpu, theirs)
        self._workers.append(_Worker(pid, ours, slot, key))
        return self._workers[-1]

    def _retire(self, worker: _Worker) -> int:
        self._workers.remove(worker)
        worker.connection.close()
        return self._server.call("end", worker.pid)


def _describe(exit_code: int, overdue: str | None) -> str:
    if exit_code < 0:
        return overdue or f"its process was killed by {signal.Signals(-exit_code).name}"
    return overdue or f"its process exited with code {exit_code}"

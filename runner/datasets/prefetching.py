"""Reading the next batches in a thread, while these are trained on."""

import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from queue import SimpleQueue
from threading import Event
from typing import Any, Self

import numpy as np

from runner.core.source import Batch, Stream

# Long enough that the cost of an execution does not count, if reading is the slower part.
_MOST_SECONDS_TO_WAIT = 0.05


class Prefetcher:
    """A stream over an iterator of batches. An error comes up at the step whose batch had it."""

    def __init__(
        self,
        batches: Iterator[Batch],
        *,
        has_varying_shapes: bool = False,
        reader: ThreadPoolExecutor | None = None,
        room: Callable[[int], int] = lambda taken: sys.maxsize,
    ) -> None:
        """`room` tells how many batches may be read ahead, once so many have been taken."""
        self._batches, self._has_varying_shapes = batches, has_varying_shapes
        self._reader = reader or ThreadPoolExecutor(1, "trialrun-data")
        self._queue: SimpleQueue[Batch | BaseException] = SimpleQueue()
        self._last_job: list[Future[None]] = []
        self._room, self._taken, self._requested, self._is_closed = room, 0, 0, Event()

    @classmethod
    def over(cls, stream: Stream, *, has_varying_shapes: bool) -> Self:
        def batches() -> Iterator[Batch]:
            while True:
                yield {key: values[0] for key, values in stream.take(1).items()}

        return cls(batches(), has_varying_shapes=has_varying_shapes)

    def count_ready(self, wanted: int) -> int:
        """How many of the `wanted` batches to take now, and train on while the others are read."""
        self._request(wanted)
        job = self._last_job
        self._request(wanted + min(wanted, self._room(self._taken + wanted)))
        if self._queue.qsize() < wanted:
            wait(job, _MOST_SECONDS_TO_WAIT)
        return max(1, min(wanted, self._queue.qsize()))

    def take(self, count: int) -> Batch:
        # A stream that is opened for one look at a batch should read no further.
        self._request(count + (min(count, self._room(self._taken + count)) if self._taken else 0))
        self._taken += count
        batches = []
        for _ in range(count):
            if isinstance(batch := self._queue.get(), BaseException):
                raise batch
            batches.append(batch)
        join: Any = list if self._has_varying_shapes else np.stack
        return {key: join([batch[key] for batch in batches]) for key in batches[0]}

    def wait(self) -> None:
        """Return once nothing is being read."""
        wait(self._last_job)

    def _request(self, count: int) -> None:
        """Have so many batches read, besides those that have been taken."""
        batches, queue, is_closed = self._batches, self._queue, self._is_closed

        def read(count: int) -> None:
            for _ in range(count):
                try:
                    if not is_closed.is_set():
                        queue.put(next(batches))
                except BaseException as error:
                    queue.put(error)

        if (lacking := self._taken + count - self._requested) > 0:
            self._requested += lacking
            self._last_job = [self._reader.submit(read, lacking)]

    def __del__(self) -> None:
        self._is_closed.set()

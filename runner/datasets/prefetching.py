"""Reading the next batches in a thread, while these are trained on."""

import sys
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, Self

import numpy as np

from runner.core.source import Batch, Stream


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
        self._coming: deque[Future[Batch]] = deque()
        self._room, self._taken = room, 0

    @classmethod
    def over(cls, stream: Stream, *, has_varying_shapes: bool) -> Self:
        def batches() -> Iterator[Batch]:
            while True:
                yield {key: values[0] for key, values in stream.take(1).items()}

        return cls(batches(), has_varying_shapes=has_varying_shapes)

    def take(self, count: int) -> Batch:
        # A stream that is opened for one look at a batch should read no further.
        ahead = min(count, self._room(self._taken + count)) if self._taken else 0
        self._taken += count
        while len(self._coming) < count + ahead:
            self._coming.append(self._reader.submit(next, self._batches))
        batches = [self._coming.popleft().result() for _ in range(count)]
        join: Any = list if self._has_varying_shapes else np.stack
        return {key: join([batch[key] for batch in batches]) for key in batches[0]}

    def wait(self) -> None:
        """Return once nothing is being read."""
        wait(self._coming)

    def __del__(self) -> None:
        for future in self._coming:
            future.cancel()

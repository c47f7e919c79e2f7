"""Reading the next graph call's batches while an accelerator is busy with this one's."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import numpy as np

from runner.core.source import Batch, Stream


class ReadAhead:
    """A stream that gives the same batches as the one that it wraps."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._ready: Batch = {}
        self._coming: Future[Batch] | None = None

    def take(self, count: int) -> Batch:
        if coming := self._coming:  # If it failed, this is the step at which that matters.
            self._coming, self._ready = None, _joined(self._ready, coming.result())
        if (lacking := count - _steps_in(self._ready)) > 0:
            self._ready = _joined(self._ready, self._stream.take(lacking))
        ready = self._ready
        self._ready = {name: values[count:] for name, values in ready.items()}
        return {name: values[:count] for name, values in ready.items()}

    @contextmanager
    def reading(self, count: int) -> Iterator[None]:
        """Get `count` batches ready meanwhile. It ends here, so no hook runs beside the source."""
        with ThreadPoolExecutor(1, "trialrun-read-ahead") as reader:
            if (lacking := count - _steps_in(self._ready)) > 0:
                self._coming = reader.submit(self._stream.take, lacking)
            yield


def _steps_in(batches: Batch) -> int:
    return len(next(iter(batches.values()), ()))


def _joined(first: Batch, second: Batch) -> Batch:
    if not _steps_in(first):
        return second
    return {name: _concatenated(values, second[name]) for name, values in first.items()}


def _concatenated(first: Any, second: Any) -> Any:
    are_stacked = isinstance(first, np.ndarray) and isinstance(second, np.ndarray)
    if are_stacked and (first.dtype, first.shape[1:]) == (second.dtype, second.shape[1:]):
        return np.concatenate([first, second])
    return [*first, *second]

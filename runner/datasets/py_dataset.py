"""A `keras.utils.PyDataset` as a pipeline."""

import itertools
import multiprocessing
import os
import signal
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial

import keras

from runner.core.source import Batch
from runner.datasets.forms import batch_of
from runner.datasets.pipelines import Pipeline, Reopen, draw_seed
from runner.utils.global_draws import GlobalDraws
from runner.utils.randomness import generator

_EPOCHS: "weakref.WeakKeyDictionary[keras.utils.PyDataset, int]" = weakref.WeakKeyDictionary()
"""The epochs that each dataset has ended since it began. A run may open it more than once."""
_forked: keras.utils.PyDataset
"""In a worker process, the dataset that it reads."""


class PyDatasetPipeline(Pipeline):
    """As under `fit`, training takes its batches in a new order in each epoch."""

    def __init__(
        self, data: keras.utils.PyDataset, reopen: Reopen, *, shuffles: bool = True
    ) -> None:
        self._data, self._reopen, self._seed, self.shuffles_batches = data, reopen, 0, shuffles
        self._first_epoch, self.length = _EPOCHS.get(data, 0), data.num_batches
        self.is_endless = self.length is None
        self.has_epoch_hooks = any(
            getattr(type(data), name) is not getattr(keras.utils.PyDataset, name)
            for name in ("on_epoch_begin", "on_epoch_end")
        )
        self.has_repeatable_examples = self.has_repeatable_order = not self.has_epoch_hooks
        if self.has_epoch_hooks:
            self.checksum = ""
            if self._first_epoch:
                self.inexact = ["an earlier run in this process has already changed the PyDataset"]
        if data.workers > 1 and not data.use_multiprocessing and _draws(data):
            reason = "the PyDataset's threads share np.random, as its processes would not"
            self.inexact = [*self.inexact, reason]

    def _advance(self, seed: int, epoch: int) -> None:
        """What `on_epoch_end` does adds up, so an earlier epoch needs a new object."""
        if not self.has_epoch_hooks:
            return
        now = _EPOCHS.get(self._data, 0) - self._first_epoch
        if now and (epoch < now or seed != self._seed):
            self._data = self._reopen()
            self._first_epoch = _EPOCHS.get(self._data, 0)
        self._seed, first = seed, self._first_epoch

        def seed_of(coming: int) -> int:
            return draw_seed(seed, "epoch end", coming - first - 1) if coming else 0

        _advance(self._data, first + epoch, seed_of)

    def batches(self, seed: int, number: int, rows: int) -> Iterator[Batch]:
        return self._read(self._order(seed, number), seed, number)

    def held_out(self, number: int, rows: int) -> Iterator[Batch]:
        return self._read(itertools.islice(itertools.count(), self.length), 0, number)

    def _order(self, seed: int, number: int) -> Iterator[int]:
        if self.length is not None and self.shuffles_batches:
            return map(int, generator(seed, "order", number).permutation(self.length))
        return itertools.islice(itertools.count(), self.length)

    def _read(self, order: Iterable[int], seed: int, epoch: int) -> Iterator[Batch]:
        self._advance(seed, epoch)
        data, seed = self._data, draw_seed(seed, "pass", epoch)
        if data.use_multiprocessing and data.workers:
            fork = multiprocessing.get_context("fork")  # As in Keras, so nothing is pickled.
            processes = ProcessPoolExecutor(data.workers, fork, _start_worker, (data,))
            items = _in_order(processes, partial(_forked_item, seed), order, data.max_queue_size)
        elif data.workers > 1:
            threads = ThreadPoolExecutor(data.workers)
            items = _in_order(threads, data.__getitem__, order, data.max_queue_size)
        else:
            items = GlobalDraws(seed).over(map(data.__getitem__, order))
        return map(batch_of, items)


class FitPyDataset(PyDatasetPipeline):
    """The PyDataset of a call of `fit`. The caller keeps it, so it only ever goes forward."""

    epoch: int | None = None
    """The batches in an epoch, if it is not one pass."""

    def __init__(
        self,
        data: keras.utils.PyDataset,
        seed: int,
        *,
        shuffles: bool,
        validations: Callable[[int], int] | None,
    ) -> None:
        """For validation data, `validations` tells how often it is read in so many epochs."""
        self._hooks_seed, self._validations = seed, validations
        super().__init__(data, lambda: data, shuffles=shuffles)

    def _advance(self, seed: int, epoch: int) -> None:
        seed_of = partial(draw_seed, self._hooks_seed, "epoch end")
        if self._validations:
            epoch = self._validations(epoch + 1) - 1
        _advance(self._data, epoch, seed_of, ends_twice=bool(self._validations))

    def batches(self, seed: int, number: int, rows: int) -> Iterator[Batch]:
        """Its hooks are called for each epoch, of which a pass may have several."""
        order, steps = self._order(seed, number), self.epoch
        first = number * (self.length // steps) if self.length and steps else number
        for epoch in itertools.count(first):
            if not (indices := list(itertools.islice(order, steps))):
                return
            yield from self._read(indices, seed, epoch)

    def end(self, epochs: int) -> None:
        """Leave the dataset as `fit` does after so many epochs, for the next call to begin."""
        self._advance(0, epochs - 1)
        if _EPOCHS.pop(self._data, None) is not None:
            with GlobalDraws(draw_seed(self._hooks_seed, "last epoch end")).entered():
                self._data.on_epoch_end()


def _advance(
    data: keras.utils.PyDataset,
    epoch: int,
    seed_of: Callable[[int], int],
    *,
    ends_twice: bool = False,
) -> None:
    """As in `fit`, an epoch ends before the first, and each validation ends one before its own."""
    for coming in range(_EPOCHS.get(data, -1) + 1, epoch + 1):
        with GlobalDraws(seed_of(coming)).entered():
            if ends_twice and coming:
                data.on_epoch_end()
            data.on_epoch_end()
            data.on_epoch_begin()
        _EPOCHS[data] = coming


def _draws(data: keras.utils.PyDataset) -> bool:
    draws = GlobalDraws(0)
    with draws.entered():
        data[0]
    return draws.has_drawn


def _in_order(
    workers: Executor, read: Callable[[int], object], order: Iterable[int], ahead: int
) -> Iterator[object]:
    coming: deque[Future[object]] = deque()
    try:
        for index in order:
            coming.append(workers.submit(read, index))
            if len(coming) > ahead:
                yield coming.popleft().result()
        while coming:
            yield coming.popleft().result()
    finally:
        workers.shutdown(cancel_futures=True)


def _start_worker(data: keras.utils.PyDataset) -> None:
    global _forked
    _forked = data
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The run decides when to stop.
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """A worker that outlived a killed run would go on holding the run's lock."""
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


def _forked_item(seed: int, index: int) -> object:
    with GlobalDraws(draw_seed(seed, "batch", index)).entered():
        return _forked[index]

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
from runner.datasets.forms import arrays_of
from runner.datasets.pipelines import Pipeline, Reopen, draw_seed
from runner.utils.global_draws import GlobalDraws
from runner.utils.randomness import generator

_BEGUN: "weakref.WeakSet[keras.utils.PyDataset]" = weakref.WeakSet()
_ADVANCED: "weakref.WeakSet[keras.utils.PyDataset]" = weakref.WeakSet()
_forked: keras.utils.PyDataset
"""In a worker process, the dataset that it reads."""


class PyDatasetPipeline(Pipeline):
    """As under `fit`, training takes its batches in a new order in each epoch."""

    def __init__(
        self, data: keras.utils.PyDataset, reopen: Reopen, *, shuffles: bool = True
    ) -> None:
        self._reopen, self._seed, self.shuffles_batches = reopen, 0, shuffles
        self.length = data.num_batches
        self.is_endless = self.length is None
        self.has_epoch_hooks = any(
            getattr(type(data), name) is not getattr(keras.utils.PyDataset, name)
            for name in ("on_epoch_begin", "on_epoch_end")
        )
        self.has_repeatable_examples = self.has_repeatable_order = not self.has_epoch_hooks
        if self.has_epoch_hooks:
            self.checksum = ""
            if data in _ADVANCED:
                self.inexact = ["an earlier run in this process has already changed the PyDataset"]
        self._begin(data)
        if data.workers > 1 and not data.use_multiprocessing and _draws(data):
            reason = "the PyDataset's threads share np.random, as its processes would not"
            self.inexact = [*self.inexact, reason]

    def _begin(self, data: keras.utils.PyDataset) -> None:
        self._data, self._epoch = data, 0
        if data not in _BEGUN:  # A run may open it more than once.
            _BEGUN.add(data)
            with GlobalDraws(0).entered():
                data.on_epoch_end()  # As in `fit`, so a shuffle there mixes the first epoch.
                data.on_epoch_begin()

    def _advance(self, seed: int, epoch: int) -> None:
        """What `on_epoch_end` does adds up, so an earlier epoch needs a new object."""
        if not self.has_epoch_hooks:
            return
        if self._epoch and (epoch < self._epoch or seed != self._seed):
            self._begin(self._reopen())
        self._seed = seed
        while self._epoch < epoch:
            _ADVANCED.add(self._data)
            with GlobalDraws(draw_seed(seed, "epoch end", self._epoch)).entered():
                self._data.on_epoch_end()
                self._data.on_epoch_begin()
            self._epoch += 1

    def batches(self, seed: int, number: int, rows: int) -> Iterator[Batch]:
        order: Iterable[int] = itertools.islice(itertools.count(), self.length)
        if self.length is not None and self.shuffles_batches:
            order = generator(seed, "order", number).permutation(self.length).tolist()
        return self._read(order, seed, number)

    def held_out(self, number: int, rows: int) -> Iterator[Batch]:
        return self._read(itertools.islice(itertools.count(), self.length), 0, number)

    def _read(self, order: Iterable[int], seed: int, number: int) -> Iterator[Batch]:
        self._advance(seed, number)
        data, seed = self._data, draw_seed(seed, "pass", number)
        if data.use_multiprocessing and data.workers:
            fork = multiprocessing.get_context("fork")  # As in Keras, so nothing is pickled.
            processes = ProcessPoolExecutor(data.workers, fork, _start_worker, (data,))
            items = _in_order(processes, partial(_forked_item, seed), order, data.max_queue_size)
        elif data.workers > 1:
            threads = ThreadPoolExecutor(data.workers)
            items = _in_order(threads, data.__getitem__, order, data.max_queue_size)
        else:
            items = GlobalDraws(seed).over(map(data.__getitem__, order))
        return map(arrays_of, items)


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

"""Datasets, `PyDataset`s, generators and arrays, each as passes over batches under a seed."""

import itertools
import random
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from runner.core.source import Batch
from runner.datasets.forms import arrays_of, flat, parts_of, refuse_composite
from runner.datasets.reseeding import DatasetGraph
from runner.errors import ConfigError, DataError
from runner.nn.tensorflow_internals import has_batch_step
from runner.utils.digests import digest_of
from runner.utils.randomness import generator

Reopen = Callable[[], Any]
"""Calls the user's function again, and returns the same split of its result."""

_EXAMPLES_AT_A_TIME = 256
_REMEMBERED_BATCHES = 64
_ADVANCED: "weakref.WeakSet[keras.utils.PyDataset]" = weakref.WeakSet()


class Pipeline:
    length: int | None = None
    """The number of batches in a pass, if that is known without reading them."""
    is_endless = False
    never_restarts = False
    """If so, `batches` goes on from pass to pass by itself."""
    is_batched = True
    is_random = False
    """Whether it is known, without reading it, that its examples change from pass to pass."""
    runs_python = True
    """If so, only reading it can tell whether it is random."""
    has_full_batches = False
    largest_batch = 0
    """Known once the pipeline has been copied."""
    look_ahead: int | None = None
    """The number of batches that can be read again, if there is a limit."""
    checksum: str | None = None
    """Of the data that it starts from, if that can be had without reading it."""
    notes: Sequence[str] = ()
    inexact: Sequence[str] = ()

    def batches(self, seed: int, number: int, rows: int) -> Iterator[Batch]:
        """Pass `number` of a run. `rows` is the batch size, unless it has batches of its own."""
        raise NotImplementedError

    def fixed(self, rows: int) -> Iterator[Batch]:
        """A pass that is the same each time."""
        return self.batches(0, 0, rows)

    def once(self) -> Iterator[Batch]:
        """The pass that is copied, if the pipeline is not live."""
        return self.fixed(_EXAMPLES_AT_A_TIME)

    def may_vary(self, key: str, axis: int) -> bool:
        """Whether an example's size along this axis is declared to vary."""
        return False


def pipeline_of(given: Any, reopen: Reopen, batch_size: int) -> Pipeline:
    if isinstance(given, tf.data.Dataset):
        return _Dataset(given, batch_size)
    if isinstance(given, keras.utils.PyDataset):
        return _PyDataset(given, reopen)
    if isinstance(given, Iterator):
        return _OneShot(given) if reopen() is given else Generated(reopen)
    return Generated(given) if callable(given) else _Arrays(arrays_of(given), batch_size)


class GlobalDraws:
    """A state of its own for `random` and `np.random`, which holds only while it is entered."""

    def __init__(self, seed: int) -> None:
        self._state = random.Random(seed).getstate(), np.random.RandomState(seed).get_state()

    @contextmanager
    def entered(self) -> Iterator[None]:
        outer = self._swap(self._state)
        try:
            yield
        finally:
            self._state = self._swap(outer)

    def over(self, items: Iterable[Any]) -> Iterator[Any]:
        items = iter(items)
        while True:
            with self.entered():
                found = list(itertools.islice(items, 1))
            if not found:
                return
            yield found[0]

    @staticmethod
    def _swap(state: Any) -> Any:
        earlier = random.getstate(), np.random.get_state()
        random.setstate(state[0])
        np.random.set_state(state[1])
        return earlier


def _seed(seed: int, stream: str, *position: int) -> int:
    return int(generator(seed, stream, *position).integers(1, 2**31))


class _Dataset(Pipeline):
    def __init__(self, dataset: tf.data.Dataset, batch_size: int) -> None:
        self._dataset, leaves = dataset, tf.nest.flatten(dataset.element_spec)
        positions = tf.nest.pack_sequence_as(dataset.element_spec, range(len(leaves)))
        keys = {position: key for key, position in flat(parts_of(positions)).items()}
        self._specs = {
            keys[position]: spec
            for position, spec in enumerate(leaves)
            if spec.value_type is not type(None)
        }
        for key, spec in self._specs.items():
            if not isinstance(spec, tf.TensorSpec):
                raise refuse_composite(key, spec.value_type.__name__)
        self.is_batched = self._is_batched()
        count = int(dataset.cardinality())
        self.is_endless = count == tf.data.INFINITE_CARDINALITY
        if count >= 0:
            self.length = count if self.is_batched else -(-count // batch_size)
        self.has_full_batches = (
            all(spec.shape.rank and spec.shape[0] for spec in self._specs.values())
            if self.is_batched
            else self.is_endless or (count >= 0 and count % batch_size == 0)
        )
        self._graph: DatasetGraph | None = None
        self.runs_python = False
        self._analyse(is_length_known=count >= 0)

    def _is_batched(self) -> bool:
        shapes = [spec.shape for spec in self._specs.values()]
        if any(shape.rank == 0 for shape in shapes):
            return False
        sizes = {shape[0] if shape.rank else None for shape in shapes}
        if len(sizes - {None}) > 1:
            return False
        # A fixed first size could be a batch's or an example's. The pipeline's steps tell which.
        is_open = sizes == {None} and all(shape.rank for shape in shapes)
        return is_open or has_batch_step(self._dataset)

    def _analyse(self, *, is_length_known: bool) -> None:
        try:
            self._graph = graph = DatasetGraph(self._dataset)
        except (tf.errors.OpError, ValueError) as error:
            reason = getattr(error, "message", str(error))[:200]
            self.inexact = [f"the dataset cannot be made afresh for each epoch, since {reason}"]
            self.is_random, self.never_restarts, self.checksum = True, True, ""
            return
        self.is_random, self.runs_python = graph.is_random, graph.runs_python
        self.is_endless |= graph.is_endless and not is_length_known
        if graph.is_random or graph.runs_python:
            self.checksum = str(graph.checksum)
        if graph.copies_variables:
            self.notes = ["the variables that the dataset reads keep their first values"]

    def batches(self, seed: int, number: int, rows: int) -> Iterator[Batch]:
        if self._graph is None:
            return self._original(rows, is_repeated=True)
        seed = _seed(seed, "pass", number)
        specs = list(self._specs.values())
        batches = self._read(self._graph.elements(seed, specs, None if self.is_batched else rows))
        return GlobalDraws(seed).over(batches) if self.runs_python else batches

    def fixed(self, rows: int) -> Iterator[Batch]:
        return self.batches(0, 0, rows) if self._graph else self._original(rows)

    def once(self) -> Iterator[Batch]:
        return self._original(_EXAMPLES_AT_A_TIME)

    def _original(self, rows: int, *, is_repeated: bool = False) -> Iterator[Batch]:
        dataset = self._dataset if self.is_batched else self._dataset.batch(rows)
        # Only within one iterator does `tf.random` move on.
        dataset = dataset.repeat() if is_repeated else dataset
        leaves = (tf.nest.flatten(element) for element in dataset)
        return self._read([leaf for leaf in each if leaf is not None] for each in leaves)

    def _read(self, elements: Iterator[Sequence[tf.Tensor]]) -> Iterator[Batch]:
        try:
            for element in elements:
                yield {key: leaf.numpy() for key, leaf in zip(self._specs, element, strict=True)}
        except tf.errors.OpError as error:
            if "Cannot batch" in error.message or "to the batch" in error.message:
                raise DataError(
                    "The dataset's examples differ in shape. Batch them with padded_batch."
                ) from error
            raise DataError(f"The dataset cannot be read: {error.message[:500]}") from error

    def may_vary(self, key: str, axis: int) -> bool:
        shape = self._specs[key].shape[int(self.is_batched) :]
        # A decoded image's channels are often left undeclared, and layers need their number.
        is_channels = shape.rank is not None and axis == shape.rank - 1 > 0
        return shape.rank is not None and shape[axis] is None and not is_channels


class _PyDataset(Pipeline):
    """As under `fit`, its batches come in a new order each epoch, between its two methods."""

    def __init__(self, data: keras.utils.PyDataset, reopen: Reopen) -> None:
        self._reopen, self._seed = reopen, 0
        self.length = data.num_batches
        self.is_endless = self.length is None
        methods = "on_epoch_begin", "on_epoch_end"
        base = keras.utils.PyDataset
        self.is_random = any(
            getattr(type(data), name) is not getattr(base, name) for name in methods
        )
        if self.is_random:
            self.checksum = ""
        if self.is_random and data in _ADVANCED:
            self.inexact = ["an earlier run in this process has already changed the PyDataset"]
        if getattr(data, "_workers", 1) > 1:
            self.notes = ["the PyDataset is read by one background thread, whatever its workers"]
        self._begin(data)

    def _begin(self, data: keras.utils.PyDataset) -> None:
        self._data, self._epoch = data, 0
        with GlobalDraws(0).entered():
            data.on_epoch_begin()

    def _advance(self, seed: int, epoch: int) -> None:
        """What `on_epoch_end` does adds up, so an earlier epoch needs a new object."""
        if self.is_random and self._epoch and (epoch < self._epoch or seed != self._seed):
            self._begin(self._reopen())
        self._seed = seed
        while self.is_random and self._epoch < epoch:
            _ADVANCED.add(self._data)
            with GlobalDraws(_seed(seed, "epoch end", self._epoch)).entered():
                self._data.on_epoch_end()
                self._data.on_epoch_begin()
            self._epoch += 1

    def batches(self, seed: int, number: int, rows: int) -> Iterator[Batch]:
        self._advance(seed, number)
        order: Iterable[int] = itertools.count()
        if self.length is not None:
            order = generator(seed, "order", number).permutation(self.length).tolist()
        return self._items(order, _seed(seed, "pass", number))

    def fixed(self, rows: int) -> Iterator[Batch]:
        return self._items(itertools.islice(itertools.count(), self.length), 0)

    def _items(self, order: Iterable[int], seed: int) -> Iterator[Batch]:
        return GlobalDraws(seed).over(map(arrays_of, map(self._data.__getitem__, order)))


class Generated(Pipeline):
    def __init__(self, start: Callable[[], Iterable[Any]]) -> None:
        self._start = start

    def batches(self, seed: int, number: int, rows: int) -> Iterator[Batch]:
        def items() -> Iterator[Batch]:
            yield from map(arrays_of, self._start())

        return GlobalDraws(_seed(seed, "pass", number)).over(items())


class _OneShot(Generated):
    """A generator that cannot be started again. Its first batches are kept, to be looked at."""

    look_ahead = _REMEMBERED_BATCHES
    checksum = ""
    inexact = ("the generator cannot be started again; give the function that makes it",)

    def __init__(self, items: Iterator[Any]) -> None:
        self._rest = map(arrays_of, items)
        self._head = list(itertools.islice(self._rest, _REMEMBERED_BATCHES))

    def batches(self, seed: int, number: int, rows: int) -> Iterator[Batch]:
        if number and len(self._head) == _REMEMBERED_BATCHES:
            raise ConfigError("The generator has ended. Give the function that makes it instead.")
        return itertools.chain(self._head, self._rest)


class _Arrays(Pipeline):
    """A split that is given as arrays, beside one that is live."""

    runs_python = False

    def __init__(self, arrays: Batch, batch_size: int) -> None:
        self.arrays, self._count = arrays, len(next(iter(arrays.values())))
        self.length, self.is_batched = -(-self._count // batch_size), False
        self.has_full_batches = self._count % batch_size == 0
        self.checksum = digest_of(*arrays.values())

    def batches(self, seed: int, number: int, rows: int) -> Iterator[Batch]:
        return self._in(generator(seed, "order", number).permutation(self._count), rows)

    def fixed(self, rows: int) -> Iterator[Batch]:
        return self._in(np.arange(self._count), rows)

    def _in(self, order: Any, rows: int) -> Iterator[Batch]:
        for start in range(0, self._count, rows):
            chosen = order[start : start + rows]
            yield {key: np.asarray(array[chosen]) for key, array in self.arrays.items()}

"""A source over examples that can be fetched by row number."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from runner.core.source import SPLITS, Array, Batch, SourceExtras, Split, Stream, steps_per_epoch
from runner.core.spec import Spec
from runner.utils.randomness import generator


@dataclass(frozen=True)
class Batching:
    """How Keras's `fit` makes batches of arrays: the last one has the rows that are left."""

    size: int
    shuffle: bool | Literal["batch"] = False

    def order(self, count: int, seed: int, number: int) -> Array:
        """The rows of pass `number`. "batch" shuffles them within each batch."""
        if not self.shuffle:
            return np.arange(count)
        rows = generator(seed, "order", number).permutation(count)
        is_within = self.shuffle == "batch"
        return rows[np.argsort(rows // self.size, kind="stable")] if is_within else rows


@dataclass
class ArraySource(SourceExtras):
    spec: Spec
    digest: str
    rows: Mapping[Split, Array]
    fetch: Callable[[Array], Batch]
    """The inputs and targets for an array of row numbers, of any shape."""

    @property
    def split_codes(self) -> Array:
        rows = [self.rows[split] for split in SPLITS]
        codes = np.repeat(np.arange(len(SPLITS), dtype=np.uint8), list(map(len, rows)))
        return np.asarray(codes[np.argsort(np.concatenate(rows), kind="stable")])

    def size(self, split: Split) -> int:
        return len(self.rows[split])

    def stream(self, *, step: int, batch_size: int, seed: int) -> Stream:
        return _ShuffledStream(self, step, batch_size, seed)

    def batches(self, split: Split, batch_size: int) -> Iterator[Batch]:
        for start in range(0, self.size(split), batch_size):
            yield self.examples(self.rows[split][start : start + batch_size])

    def examples(self, rows: Array) -> Batch:
        return self.fetch(rows) | {"index": rows}


class _ShuffledStream:
    def __init__(self, source: ArraySource, step: int, batch_size: int, seed: int) -> None:
        self._source, self._seed = source, seed
        self._epoch_shape = (steps_per_epoch(source.size("train"), batch_size), batch_size)
        self._epoch, done = divmod(step, self._epoch_shape[0])
        self._waiting = self._order(self._epoch)[done:]

    def take(self, count: int) -> Batch:
        if (lacking := count - len(self._waiting)) > 0:
            epochs = range(self._epoch + 1, self._epoch + 1 + -(-lacking // self._epoch_shape[0]))
            self._waiting = np.concatenate([self._waiting, *map(self._order, epochs)])
            self._epoch = epochs[-1]
        rows, self._waiting = self._waiting[:count], self._waiting[count:]
        return self._source.examples(rows)

    def _order(self, epoch: int) -> Array:
        shuffled = generator(self._seed, "order", epoch).permutation(self._source.rows["train"])
        return np.resize(shuffled, self._epoch_shape)


class BatchedStream:
    """The training batches that a `Batching` makes."""

    def __init__(self, source: ArraySource, batching: Batching, step: int, seed: int) -> None:
        self._source, self._batching, self._seed = source, batching, seed
        self._pass, done = divmod(step, steps_per_epoch(source.size("train"), batching.size))
        self._waiting = self._order()[done * batching.size :]

    def take(self, count: int) -> Batch:
        size = min(self._batching.size, len(self._waiting) or self._source.size("train"))
        while len(self._waiting) < count * size:
            self._pass += 1
            self._waiting = np.concatenate([self._waiting, self._order()])
        rows, self._waiting = np.split(self._waiting, [count * size])
        return self._source.examples(rows.reshape(count, size))

    def _order(self) -> Array:
        rows = self._source.rows["train"]
        return rows[self._batching.order(len(rows), self._seed, self._pass)]


class Joined:
    """Arrays that are indexed as one, without being copied into one."""

    def __init__(self, parts: Sequence[Array]) -> None:
        self.parts, self.shape, self.dtype = parts, parts[0].shape[1:], np.result_type(*parts)
        self._starts = np.cumsum([0, *map(len, parts)])

    def __getitem__(self, rows: Array) -> Array:
        if rows.max(initial=0) < len(self.parts[0]):
            return np.asarray(self.parts[0][rows], self.dtype)
        found = np.empty((*rows.shape, *self.shape), self.dtype)
        for part, start in zip(self.parts, self._starts, strict=False):
            inside = (start <= rows) & (rows < start + len(part))
            found[inside] = part[rows[inside] - start]
        return found

"""A source over records that can only be read in order, and need not fit in memory."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from runner.core.source import SPLITS, Array, Batch, SourceExtras, Split, Stream, steps_per_epoch
from runner.core.spec import Spec
from runner.datasets.prefetching import Prefetcher
from runner.errors import DataError
from runner.utils.randomness import generator

Record = tuple[int, bytes]
"""A record's index in the data set, and its content."""
Shard = Callable[[Split], Iterable[Record]]
"""It must give the records of that split, and may give others."""

_SHARDS_AT_A_TIME = 8
_DRAWS_AT_A_TIME = 4096


@dataclass
class RecordSource(SourceExtras):
    spec: Spec
    digest: str
    shards: Sequence[Shard]
    membership: Array
    """For each record, the index of its split in `SPLITS`."""
    decode: Callable[[Sequence[bytes], Array], Batch]
    """A batch from records and their indices."""
    shuffle_buffer: int
    keep: float = 1.0
    """The share of the training records that an epoch shows. Each epoch draws its own."""

    def __post_init__(self) -> None:
        self._counts = np.bincount(self.membership, minlength=len(SPLITS)).tolist()

    @property
    def split_codes(self) -> Array:
        return self.membership

    def size(self, split: Split) -> int:
        count: int = self._counts[SPLITS.index(split)]
        return round(count * self.keep) if split == "train" else count

    def batches(self, split: Split, batch_size: int) -> Iterator[Batch]:
        records = self._only(split, (record for shard in self.shards for record in shard(split)))
        while chunk := list(itertools.islice(records, batch_size)):
            yield self._batch(chunk)

    def stream(self, *, step: int, batch_size: int, seed: int) -> Stream:
        records = self._training_records(step, batch_size, seed)
        chunks = iter(lambda: list(itertools.islice(records, batch_size)), [])
        return Prefetcher(map(self._batch, chunks))

    def _batch(self, records: Sequence[Record]) -> Batch:
        indices, contents = zip(*records, strict=True)
        index = np.array(indices)
        return self.decode(contents, index) | {"index": index}

    def _only(self, split: Split, records: Iterable[Record]) -> Iterator[Record]:
        wanted, membership = SPLITS.index(split), self.membership.data
        return (record for record in records if membership[record[0]] == wanted)

    def _training_records(self, step: int, batch_size: int, seed: int) -> Iterator[Record]:
        """A resume skips raw records, and only those of the epoch that it is in."""
        steps = steps_per_epoch(self.size("train"), batch_size)
        first, done = divmod(step, steps)
        for epoch in itertools.count(first):
            records = self._epoch(generator(seed, "order", epoch), steps * batch_size, batch_size)
            yield from itertools.islice(records, done * batch_size * (epoch == first), None)

    def _epoch(self, random: np.random.Generator, length: int, batch_size: int) -> Iterator[Record]:
        shards = (self.shards[shard] for shard in random.permutation(len(self.shards)))
        records = self._only("train", _interleaved(shards))
        if self.keep < 1:
            chosen = random.permutation(self._counts[0]) < self.size("train")
            records = itertools.compress(records, chosen.tolist())
        records = _shuffled(records, self.shuffle_buffer, random)
        opening = list(itertools.islice(records, batch_size))
        count = 0
        for count, record in enumerate(itertools.chain(opening, records), 1):  # noqa: B007
            yield record
        if count != self.size("train"):
            raise DataError("The data has changed during training. Restore it, and resume.")
        yield from opening[: length - count]


def membership_of(rows: Mapping[Split, Array]) -> Array:
    membership = np.zeros(sum(map(len, rows.values())), np.uint8)
    for index, split in enumerate(SPLITS):
        membership[rows[split]] = index
    return membership


def _interleaved(shards: Iterator[Shard]) -> Iterator[Record]:
    while group := [shard("train") for shard in itertools.islice(shards, _SHARDS_AT_A_TIME)]:
        yield from filter(None, itertools.chain.from_iterable(itertools.zip_longest(*group)))


def _shuffled(
    records: Iterator[Record], size: int, random: np.random.Generator
) -> Iterator[Record]:
    buffer = list(itertools.islice(records, size))
    draws = (random.integers(size, size=_DRAWS_AT_A_TIME).tolist() for _ in itertools.count())
    for record, slot in zip(records, itertools.chain.from_iterable(draws), strict=False):
        yield buffer[slot]
        buffer[slot] = record
    yield from (buffer[slot] for slot in random.permutation(len(buffer)))

"""Reading a pipeline before training: to copy it, or to learn what a live one holds."""

import hashlib
import itertools
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

import numpy as np

from runner.core.batch import row_count, select
from runner.core.source import Array, Batch, Split
from runner.core.spec import Field
from runner.datasets.forms import describe, field_of
from runner.datasets.pipelines import Pipeline
from runner.errors import DataError
from runner.utils.spool import Spool
from runner.utils.terminal import warn

_SECONDS_BEFORE_A_HINT = 15
_MOST_TARGETS = 20_000


class Passes(StrEnum):
    """How one pass over a pipeline differs from the one before."""

    SAME = "same"
    BATCHES_SHUFFLED = "batches shuffled"
    EXAMPLES_SHUFFLED = "examples shuffled"


class NotCopiedError(Exception):
    """Raised when a pipeline cannot be copied. The message says why, as a clause."""


class EndlessError(NotCopiedError):
    def __init__(self) -> None:
        super().__init__("it does not end")


class RandomError(NotCopiedError):
    def __init__(self) -> None:
        super().__init__("its examples change from one epoch to the next")


def copy_batches(
    split: Split, pipeline: Pipeline, batches: Iterable[Batch], most_batches: int
) -> Spool[Batch]:
    """One pass, on disk, so that it need not fit in memory."""
    if pipeline.is_endless:
        raise EndlessError if split == "train" else NotCopiedError(f"its {split} never ends")
    room, survey = shutil.disk_usage(tempfile.gettempdir()).free // 4, Survey()

    def checked() -> Iterator[Batch]:
        for batch in survey.over(split, pipeline, batches):
            if survey.expected_size(pipeline) > room:
                raise NotCopiedError("it is too large to copy")
            if pipeline.length is None and survey.batches > most_batches:
                raise EndlessError
            yield batch

    return Spool(checked())


def compare_passes(pipeline: Pipeline, first: Spool[Batch], rows: int) -> Passes:
    """Raises if the second pass has other examples than the `first`."""
    if pipeline.is_fixed:
        return Passes.SAME
    before, after = list(map(example_hashes, first)), []
    unseen = Counter(itertools.chain.from_iterable(before))
    new, most_new = 0, len(before[0]) - 1 if pipeline.drops_a_remainder else 0
    for batch in pipeline.held_out(1, rows):
        after.append(example_hashes(batch))
        unseen.subtract(after[-1])
        new += sum(unseen[example] < 0 for example in after[-1])
        if new > most_new:
            raise RandomError
    if unseen.total():
        raise RandomError
    if sorted(before) != sorted(after):
        return Passes.EXAMPLES_SHUFFLED
    if pipeline.has_epoch_hooks:  # What they do may show only in a later epoch.
        raise RandomError
    is_in_order = before == after and not pipeline.shuffles_batches
    return Passes.SAME if is_in_order else Passes.BATCHES_SHUFFLED


def example_hashes(batch: Batch) -> tuple[int, ...]:
    hashes = []
    for parts in itertools.zip_longest(*batch.values()):
        digest = hashlib.blake2b(digest_size=7)
        for part in map(np.asarray, parts):
            digest.update(repr(part.tolist()).encode() if part.dtype == object else part.tobytes())
        hashes.append(int.from_bytes(digest.digest()))
    return tuple(hashes)


def join_batches(split: Split, batches: Spool[Batch], places: Array | None = None) -> Batch:
    """The examples as arrays on disk. `places` has the row for each, if not in their order."""
    count, fields = sum(map(row_count, batches)), fields_of(batches[0])
    arrays, start = {key: _empty(count, field) for key, field in fields.items()}, 0
    for batch in batches:
        rows = np.arange(start, start + row_count(batch))
        start += len(rows)
        for key, (shape, dtype) in fields.items():
            if key not in batch or batch[key].shape != (len(rows), *shape):
                raise NotCopiedError("its batches differ in shape")
            if not np.can_cast(batch[key].dtype, arrays[key].dtype, "same_kind"):
                raise DataError(
                    f"The {split} {describe(key)} were {dtype} at first, and then "
                    f"{batch[key].dtype}. Cast them."
                )
            arrays[key][rows if places is None else places[rows]] = batch[key]
    return arrays


def _empty(count: int, field: Field) -> Array:
    shape: Any = (count, *field.shape)
    if field.dtype == "string":
        return np.empty(shape, object)
    with tempfile.TemporaryFile() as file:
        return np.memmap(file, field.dtype, "w+", shape=shape)


def fields_of(batch: Batch) -> dict[str, Field]:
    return {key: field_of(array) for key, array in batch.items()}


@dataclass
class Survey:
    """What some or all of a pipeline's batches hold."""

    fields: dict[str, Field] = field(default_factory=dict)
    batches: int = 0
    examples: int = 0
    size: int = 0
    """In bytes."""
    largest_batch: int = 0
    targets: list[Array] = field(default_factory=list)
    """The first of them, if each is a value or a row."""
    first: Batch = field(default_factory=dict)
    hashes: int = 0
    """A digest of the examples that were read, which does not depend on their order."""
    contents: int | None = None
    """That digest, if they were all read."""

    def expected_size(self, pipeline: Pipeline) -> int:
        """Of a whole pass, as far as its length and the batches so far tell."""
        return self.size * max(pipeline.length or 0, self.batches) // self.batches

    def take_in(
        self,
        split: Split,
        pipeline: Pipeline,
        batches: Iterable[Batch],
        is_enough: Callable[[], bool],
    ) -> None:
        for batch in self.over(split, pipeline, batches):
            if not pipeline.is_random:
                self.hashes += sum(example_hashes(batch))
            if is_enough():
                return
        self.contents = self.hashes

    def over(self, split: Split, pipeline: Pipeline, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Take in the batches one at a time, so that the caller can stop."""
        for batch in _with_hint(split, pipeline, batches):
            require_batch(split, batch)
            self.first = self.first or batch
            found = fields_of(batch)
            if not self.fields:
                found = {key: _as_declared(pipeline, key, each) for key, each in found.items()}
            self.fields = merged(split, self.fields or found, found)
            targets = batch.get("targets")
            is_few = targets is not None and (self.examples < _MOST_TARGETS or targets.ndim == 1)
            if is_few and batch["targets"].ndim <= 2:
                self.targets.append(batch["targets"])
            self.batches += 1
            self.examples += row_count(batch)
            self.size += sum(array.nbytes for array in batch.values())
            self.largest_batch = max(self.largest_batch, row_count(batch))
            yield batch
        if not self.batches:
            raise DataError(f"The {split} dataset must have examples, and it is empty.")


def merged(
    split: Split, fields: Mapping[str, Field], others: Mapping[str, Field]
) -> dict[str, Field]:
    """`fields`, with None for each size that differs in the `others`."""
    result = dict(fields)
    for key in fields.keys() & others.keys():
        shape, other = fields[key].shape, others[key].shape
        if len(shape) == len(other):
            sizes = tuple(a if a == b else None for a, b in zip(shape, other, strict=True))
            result[key] = Field(sizes, fields[key].dtype)
        elif key != "targets":
            raise DataError(f"The {split} {describe(key)} have the shapes {shape} and {other}.")
    return result


def require_batch(split: Split, batch: Batch) -> None:
    """Its parts may differ in their numbers of rows, as in semi-supervised training."""
    if {array.shape[:1] for array in batch.values()} & {(), (0,)} or not select(batch, "inputs"):
        shapes = ", ".join(f"{describe(key)} {array.shape}" for key, array in batch.items())
        raise DataError(
            f"A {split} batch has the shapes: {shapes}. A generator or a PyDataset must give "
            "batches, with a row for each example, and not single examples."
        )


def _as_declared(pipeline: Pipeline, key: str, found: Field) -> Field:
    sizes = enumerate(found.shape)
    shape = tuple(None if pipeline.may_vary(key, axis) else size for axis, size in sizes)
    return Field(shape, found.dtype)


def _with_hint(split: Split, pipeline: Pipeline, batches: Iterable[Batch]) -> Iterator[Batch]:
    due = time.monotonic() + _SECONDS_BEFORE_A_HINT
    for batch in batches:
        if split == "train" and pipeline.length is None and time.monotonic() > due:
            warn(
                "Still reading the training data to find its length. To skip that, or if it "
                "never ends, set data.steps_per_epoch."
            )
            due = np.inf
        yield batch

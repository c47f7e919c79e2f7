"""Reading a pipeline before training: to copy it, or to learn what a live one holds."""

import itertools
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import IO

import numpy as np

from runner.core.batch import row_count, select
from runner.core.source import Array, Batch, Split
from runner.core.spec import Field
from runner.datasets.forms import describe, field_of
from runner.datasets.pipelines import Pipeline
from runner.errors import DataError
from runner.utils.terminal import warn

_SECONDS_BEFORE_A_HINT = 15
_EXAMPLES_COMPARED = 256
_MOST_TARGETS = 20_000


class NotCopiedError(Exception):
    """Raised when a pipeline cannot be copied. The message says why, as a clause."""


class EndlessError(NotCopiedError):
    def __init__(self) -> None:
        super().__init__("it does not end")


def copied(split: Split, pipeline: Pipeline, most_bytes: int, most_batches: int | None) -> Batch:
    """Every example. Numbers are kept on disk, so that they need not fit in memory."""
    fields: dict[str, Field] = {}
    spools: dict[str, IO[bytes]] = {}
    texts: dict[str, list[Array]] = {}
    size = 0
    with ExitStack() as stack:
        for count, batch in enumerate(_with_hint(split, pipeline, pipeline.once()), 1):
            require_batch(split, batch)
            pipeline.largest_batch = max(pipeline.largest_batch, row_count(batch))
            fields = fields or {key: field_of(array) for key, array in batch.items()}
            if any(key not in batch or batch[key].shape[1:] != fields[key].shape for key in fields):
                raise NotCopiedError("its batches differ in shape")
            for key, array in batch.items():
                if fields[key].dtype == "string":
                    texts.setdefault(key, []).append(array)
                    size += sum(map(len, array.flat))
                    continue
                if not np.can_cast(array.dtype, fields[key].dtype, "same_kind"):
                    raise DataError(_changed_dtype(split, key, fields[key].dtype, array))
                if key not in spools:
                    spools[key] = stack.enter_context(tempfile.TemporaryFile())
                size += spools[key].write(array.astype(fields[key].dtype, copy=False).tobytes())
            # Its length tells early on that a pipeline is too large.
            batches = pipeline.length if pipeline.is_batched and pipeline.length else count
            if size * batches > most_bytes * count:
                raise NotCopiedError("it is too large to copy")
            if most_batches and count > most_batches:
                raise EndlessError
        if not fields:
            raise DataError(f"The {split} dataset must have examples, and it is empty.")
        arrays = {key: np.concatenate(parts) for key, parts in texts.items()}
        for key, spool in spools.items():
            spool.flush()
            arrays[key] = np.memmap(spool, fields[key].dtype, "r").reshape(-1, *fields[key].shape)
    return {key: arrays[key] for key in fields}


def gives_other_examples(pipeline: Pipeline, copy: Batch) -> bool:
    """Whether another pass begins with examples that are not in the copy, in whatever order."""
    known = set(_hashes(copy))
    again = itertools.chain.from_iterable(map(_hashes, pipeline.batches(1, 0, _EXAMPLES_COMPARED)))
    return not known.issuperset(itertools.islice(again, _EXAMPLES_COMPARED))


def _hashes(batch: Batch) -> Iterator[int]:
    columns = [batch[key] for key in sorted(batch)]
    for rows in zip(*columns, strict=True):
        arrays = map(np.asarray, rows)
        yield hash(tuple(repr(a.tolist()) if a.dtype.kind in "OS" else a.tobytes() for a in arrays))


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

    def over(
        self, split: Split, pipeline: Pipeline, batches: Iterable[Batch]
    ) -> Iterator["Survey"]:
        """Take in the batches one at a time, so that the caller can stop."""
        for batch in _with_hint(split, pipeline, batches):
            require_batch(split, batch)
            self.first = self.first or batch
            found = {key: field_of(array) for key, array in batch.items()}
            if not self.fields:
                found = {key: _as_declared(pipeline, key, each) for key, each in found.items()}
            self.fields = merged(split, self.fields or found, found)
            if "targets" in batch and batch["targets"].ndim <= 2 and self.examples < _MOST_TARGETS:
                self.targets.append(batch["targets"])
            self.batches += 1
            self.examples += row_count(batch)
            self.size += sum(array.nbytes for array in batch.values())
            self.largest_batch = max(self.largest_batch, row_count(batch))
            yield self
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
    sizes = {array.shape[:1] for array in batch.values()}
    if len(sizes) > 1 or sizes <= {(), (0,)} or not select(batch, "inputs"):
        shapes = ", ".join(f"{describe(key)} {array.shape}" for key, array in batch.items())
        raise DataError(
            f"A {split} batch has the shapes: {shapes}. Each array must have one row for each "
            "example. A generator or a PyDataset must give batches, not single examples."
        )


def _changed_dtype(split: Split, key: str, dtype: str, array: Array) -> str:
    return f"The {split} {describe(key)} were {dtype} at first, and then {array.dtype}. Cast them."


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

"""A trained model's outputs on a whole split, kept so that they can be scored again and again.

Only a chunk of examples is in memory at a time, since a split's windows, images or probabilities
can be thousands of times the size of its file.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from runner.artifacts.loading import Trained
from runner.artifacts.scoring import Evaluator
from runner.core.batch import flatten, nest, select
from runner.core.source import Array, Batch, Network, Split, source_extras
from runner.core.task import Prediction
from runner.errors import ConfigError
from runner.training.evaluation import Evaluation
from runner.training.scorers import TaskScorer, example_losses
from runner.utils.spool import Spool

_BYTES_IN_A_CHUNK = 1 << 24
_LOSSES = "example_losses"


@dataclass(frozen=True)
class Predictions:
    chunks: Callable[[], Iterator[Batch]]
    """The examples with the network's `outputs`, and with `inputs` if scoring may read them."""
    size: int
    evaluation: Evaluation

    @classmethod
    def of(cls, batches: Iterable[Batch], evaluation: Evaluation) -> Self:
        """Keep batches that have their outputs."""
        # Of our own tasks, only a compiled model's reads the inputs.
        is_ours = type(evaluation.task).__module__.startswith("runner.tasks.")
        if is_ours and evaluation.scorer.is_per_example:
            batches = (without(batch, "inputs") for batch in batches)
        sizes = []

        def count_batches() -> Iterator[Batch]:
            for chunk in in_chunks(batches):
                sizes.append(length_of(chunk))
                yield _with_losses(chunk, evaluation)

        kept = Spool(count_batches())
        return cls(kept.__iter__, sum(sizes), evaluation)

    def __len__(self) -> int:
        return self.size

    @property
    def loss(self) -> float:
        """The mean loss, which is quicker to find than all the `scores`."""
        if not self.evaluation.scorer.is_per_example:
            return self.scores()["loss"]
        losses = [chunk[_LOSSES] for chunk in self.chunks()]
        return float(np.concatenate(losses).mean(dtype=np.float64))

    def scores(self) -> dict[str, float]:
        """The loss and the task's metrics."""
        evaluation = self.evaluation
        if not evaluation.scorer.is_per_example:
            return evaluation.score(rebatch(self.chunks(), evaluation.batch_size))
        scorer = TaskScorer(evaluation.task, _stored_prediction)
        return replace(evaluation, scorer=scorer).score(self.chunks())

    def take(self, rows: Array) -> Self:
        """Those of the examples at some rising positions."""
        return replace(self, chunks=lambda: rows_of(self.chunks(), rows), size=len(rows))

    def partition(self, most: int, *, in_blocks: bool = False) -> list[Array]:
        """The positions of the examples in some parts, which differ only by chance.

        They are dealt in turn, since a file may be sorted by its target. Those that the split kept
        together stay together, as do neighbours `in_blocks`, which is for a series in time.
        """
        units = np.arange(len(self))
        if (blocks := source_extras(self.evaluation.source).blocks) is not None:
            index = np.concatenate([chunk["index"] for chunk in self.chunks()])
            units, in_blocks = np.unique(blocks[index], return_inverse=True)[1].ravel(), True
        count = units.max() + 1
        parts = min(count, most)
        part_of = units * parts // count if in_blocks else units % parts
        return [np.flatnonzero(part_of == part) for part in range(parts)]

    def with_chunks(self, chunks: Callable[[], Iterable[Batch]]) -> Self:
        """Other outputs for as many examples. They are made anew whenever they are scored."""
        return replace(self, chunks=lambda: (_with_losses(c, self.evaluation) for c in chunks()))

    def has_same_examples(self, other: "Predictions") -> bool:
        """Whether both have the same rows and targets. Each may encode the inputs its own way."""
        ours, theirs = (
            rebatch(
                (select(chunk, "index") | select(chunk, "targets") for chunk in each.chunks()),
                self.evaluation.batch_size,
            )
            for each in (self, other)
        )
        return len(self) == len(other) and all(
            a.keys() == b.keys() and all(np.array_equal(a[key], b[key]) for key in a)
            for a, b in zip(ours, theirs, strict=True)
        )


def predictions_of(
    trained: Trained, split: Split = "val", evaluator: Evaluator | None = None
) -> Predictions:
    """Call while the run's code can be imported. An `evaluator` saves opening the data again."""
    if trained.signature.settings.get("own_step"):
        raise ConfigError("A model with its own train_step has no predictions that can be scored.")
    evaluator = evaluator or Evaluator.of(trained)
    source, size = evaluator.source, evaluator.batch_size
    if not source.size(split):
        raise ConfigError(f"The data has no {split} examples.")
    evaluation = evaluator.evaluation(trained)
    batches = with_outputs(source.batches(split, size), trained.network, size)
    return Predictions.of(batches, evaluation)


def with_outputs(examples: Iterable[Batch], network: Network, batch_size: int) -> Iterator[Batch]:
    for batch in rebatch(examples, batch_size):
        yield batch | flatten("outputs", network(nest(batch, "inputs")))


def _with_losses(chunk: Batch, evaluation: Evaluation) -> Batch:
    if not evaluation.scorer.is_per_example:
        return chunk
    losses = example_losses(evaluation.task, without(chunk, _LOSSES), nest(chunk, "outputs"))
    return chunk | {_LOSSES: losses}


def _stored_prediction(chunk: Batch) -> Prediction:
    return Prediction(without(chunk, "outputs", _LOSSES), nest(chunk, "outputs"), chunk[_LOSSES])


def length_of(batch: Batch) -> int:
    return len(next(iter(batch.values())))


def without(batch: Batch, *parts: str) -> Batch:
    return {key: values for key, values in batch.items() if key.partition("/")[0] not in parts}


def rows_of(batches: Iterable[Batch], rows: Array) -> Iterator[Batch]:
    """The examples at some rising positions."""
    start = 0
    for batch in batches:
        end = start + length_of(batch)
        inside = rows[rows.searchsorted(start) : rows.searchsorted(end)] - start
        if len(inside):
            yield {key: values[inside] for key, values in batch.items()}
        start = end


def in_chunks(batches: Iterable[Batch]) -> Iterator[Batch]:
    """The examples in batches that are large enough to be quick, and small enough for memory."""
    rest = iter(batches)
    first = next(rest)
    size = sum(values.nbytes for values in first.values())
    rows = length_of(first) * max(1, _BYTES_IN_A_CHUNK // size)
    return rebatch(itertools.chain([first], rest), rows)


def rebatch(batches: Iterable[Batch], rows: int) -> Iterator[Batch]:
    """The examples in batches of so many rows. The last may be short."""
    parts, room = [], rows
    for batch in batches:
        start, end = 0, length_of(batch)
        while start < end:
            parts.append({key: values[start : start + room] for key, values in batch.items()})
            start, room = start + room, room - (end - start)
            if room <= 0:
                whole, parts, room = join_batches(parts), [], rows
                yield whole
    if parts:
        yield join_batches(parts)


def join_batches(batches: Iterable[Batch]) -> Batch:
    parts = list(batches)
    try:
        return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
    except ValueError as error:
        raise ConfigError(
            "The data's batches differ in shape, so their examples cannot be set side by side. "
            "Pad the held-out batches to one length."
        ) from error

"""A trained model's outputs on a whole split, kept so that they can be scored again and again."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import tensorflow as tf

from runner.artifacts.loading import Trained
from runner.artifacts.scoring import Evaluator
from runner.core.batch import Nested, flatten, nest, row_count, select
from runner.core.source import Array, Batch, Network, Split
from runner.core.task import Prediction
from runner.errors import ConfigError
from runner.training.evaluation import Evaluation


@dataclass(frozen=True)
class Predictions:
    examples: Batch
    """The split as one batch, with its inputs, its targets and each example's `index`."""
    outputs: Nested
    """As the network gives them. `serving.outputs` turns them into probabilities or values."""
    evaluation: Evaluation

    def __len__(self) -> int:
        return row_count(self.examples)

    @property
    def targets(self) -> Nested:
        return nest(self.examples, "targets")

    @property
    def losses(self) -> Array | None:
        """Each example's loss. None for a compiled model, whose loss is about whole batches."""
        if self.evaluation.keras_scoring:
            return None
        tensors = {
            key: tf.constant(values)
            for key, values in (self.examples | flatten("outputs", self.outputs)).items()
        }
        terms = self.evaluation.task.losses(tensors, nest(tensors, "outputs"))
        return np.asarray(tf.add_n(list(terms.values())))

    @property
    def loss(self) -> float:
        """Quicker than all the `scores`."""
        losses = self.losses
        return self.scores()["loss"] if losses is None else float(losses.mean(dtype=np.float64))

    def scores(self) -> dict[str, float]:
        """The loss and the task's metrics."""
        if scoring := self.evaluation.keras_scoring:
            return scoring(self._in_batches(self.examples | flatten("outputs", self.outputs)))
        losses = self.losses
        assert losses is not None
        scores = self.evaluation.task.score([Prediction(self.examples, self.outputs, losses)])
        loss = losses.mean(dtype=np.float64)
        return {name: float(value) for name, value in {"loss": loss, **scores}.items()}

    def take(self, rows: Array) -> Self:
        """Those of some examples, by position. A bootstrap may name one several times."""
        examples, outputs = tf.nest.map_structure(
            lambda values: values[rows], (self.examples, self.outputs)
        )
        return replace(self, examples=examples, outputs=outputs)

    def by(self, network: Network) -> Self:
        """What a network gives for these examples."""
        parts = (network(nest(batch, "inputs")) for batch in self._in_batches(self.examples))
        outputs = _joined(flatten("outputs", part) for part in parts)
        return replace(self, outputs=nest(outputs, "outputs"))

    def has_same_examples(self, other: "Predictions") -> bool:
        """Whether both have the same rows and targets. Each may encode the inputs its own way."""
        ours, theirs = (
            select(each.examples, "index") | select(each.examples, "targets")
            for each in (self, other)
        )
        return ours.keys() == theirs.keys() and all(
            np.array_equal(ours[key], theirs[key]) for key in ours
        )

    def _in_batches(self, arrays: Batch) -> Iterator[Batch]:
        size = self.evaluation.batch_size
        for start in range(0, len(self), size):
            yield {key: values[start : start + size] for key, values in arrays.items()}


def predictions_of(
    trained: Trained, split: Split = "val", evaluator: Evaluator | None = None
) -> Predictions:
    """Call while the run's code can be imported. An `evaluator` saves opening the data again."""
    if trained.signature.settings.get("own_step"):
        raise ConfigError("A model with its own train_step has no predictions that can be scored.")
    evaluator = evaluator or Evaluator.of(trained)
    source, task, size = evaluator.source, evaluator.task, evaluator.batch_size
    if not source.size(split):
        raise ConfigError(f"The data has no {split} examples.")
    assert task
    network = None if trained.signature.decoding.get("compiled") else trained.network
    evaluation = Evaluation.of_network(network, task, source, size)
    examples = _joined(source.batches(split, size))
    return Predictions(examples, None, evaluation).by(trained.network)


def _joined(batches: Iterable[Batch]) -> Batch:
    parts = list(batches)
    try:
        return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
    except ValueError as error:
        raise ConfigError(
            "The data's batches differ in shape, so their examples cannot be set side by side. "
            "Pad the held-out batches to one length."
        ) from error

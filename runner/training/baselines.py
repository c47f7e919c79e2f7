"""The scores of a guess that needs no model, and whether a model is clearly better."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import tensorflow as tf

from runner.core.batch import row_count
from runner.core.source import Array, Batch, Source, Split, source_extras
from runner.core.task import Prediction, Task, task_extras
from runner.datasets.arrays import ArraySource
from runner.tasks.classification import Classification
from runner.tasks.multilabel import Multilabel
from runner.tasks.regression import Regression
from runner.tasks.thresholds import deciding_at
from runner.training.evaluation import Evaluation
from runner.training.scorers import Scores, TaskScorer, example_losses

_NAMES = {
    "class": "the commonest class",
    "pixels": "the commonest class",
    "labels": "each label's commoner value",
    "value": "the mean",
}
_TINY = 1e-7
_VALUES_IN_A_BATCH, _MOST_VALUES_TO_READ, _BATCHES_TO_SAMPLE = 1 << 20, 1 << 26, 100
_PLAIN_NAMES = {
    **dict.fromkeys(("acc", "binaryaccuracy", "categoricalaccuracy"), "accuracy"),
    "sparsecategoricalaccuracy": "accuracy",
    **{f"{kind}crossentropy": "entropy" for kind in ("binary", "categorical", "sparsecategorical")},
    "meansquarederror": "mse",
    "meanabsoluteerror": "mae",
    "rootmeansquarederror": "rmse",
}
# By chance, a model's loss on n examples is seldom below the baseline's by a share of this over n.
_NOISE_MARGIN = 6
_LEAST_GAIN, _GAIN_THAT_IS_ENOUGH = 0.005, 0.25


@dataclass(frozen=True)
class Baseline:
    name: str
    evaluation: Evaluation

    def metrics(self, split: Split) -> Scores:
        """The scores under their logged names, such as `baseline/val/loss`."""
        with deciding_at(self.evaluation.task, None):  # The threshold is no part of the guess.
            metrics = self.evaluation.metrics(split)
        return {f"baseline/{name}": value for name, value in metrics.items()}


def task_baseline(source: Source, task: Task, batch_size: int) -> Baseline | None:
    """The task's own guess, or else the mean training target. None if there is neither."""
    extras, spec = task_extras(task), source.spec
    batch_size = baseline_batch_size(source, task, batch_size)
    prior = Prior(spec.target, source, task, batch_size)
    is_plain = len(task.output_shape) == 1 or (spec.target == "pixels" and spec.frequencies)
    has_prior = is_plain and isinstance(task, Classification | Multilabel | Regression)
    name = extras.baseline_name or (prior.name if has_prior else None)
    if not name:
        return None

    def predict(batch: Batch) -> Prediction:
        if extras.baseline_name:
            scored = for_loss = extras.baseline(batch)
        else:
            shape = (row_count(batch), *task.output_shape)
            scored, for_loss = (
                np.broadcast_to(row, shape).astype("float32") for row in prior.outputs
            )
        return Prediction(batch, scored, example_losses(task, batch, for_loss))

    return Baseline(name, Evaluation(source, task, batch_size, TaskScorer(task, predict)))


def baseline_batch_size(source: Source, task: Task, batch_size: int) -> int:
    """No model runs, so batches of arrays can be large."""
    if not isinstance(source, ArraySource) or source.spec.target == "given":
        return batch_size
    shapes = [task.output_shape, *(field.shape for field in source.spec.input_fields.values())]
    if any(None in shape for shape in shapes):
        return batch_size
    values = sum(math.prod(size or 1 for size in shape) for shape in shapes)
    return max(batch_size, _VALUES_IN_A_BATCH // values)


@dataclass(frozen=True)
class Prior:
    """The mean of the training targets, as the guess for every example."""

    kind: str
    """The kind of target."""
    source: Source
    task: Task
    batch_size: int

    @property
    def name(self) -> str | None:
        """None unless the targets are classes or numbers."""
        return _NAMES.get(self.kind)

    @cached_property
    def mean(self) -> Array:
        """For classes, each one's share."""
        spec = self.source.spec
        known = spec.target_mean if self.kind == "value" else spec.frequencies
        if len(known) == self._width:
            return np.array(known)
        sums, count = np.zeros(self._width), 0
        for rows in map(self.to_rows, self._training_targets()):
            sums, count = sums + rows.sum(0), count + len(rows)
        return sums / count

    @cached_property
    def outputs(self) -> tuple[Array, Array]:
        """The outputs that stand for the mean, and the constant ones with the lowest loss.

        Where they differ, a model that has learned nothing from its inputs finds the second.
        """
        task, mean = self.task, self.mean
        if isinstance(task, Regression):
            outputs = task.standardise(tf.constant(mean, tf.float32)).numpy()
            return outputs, np.where(task.decoding["mean"], 0, outputs)
        best = task.loss_minimising_constant(mean) if isinstance(task, Classification) else mean
        return self._to_outputs(mean), self._to_outputs(best)

    def _to_outputs(self, probs: Array) -> Array:
        width = self.task.output_shape[-1]
        if not task_extras(self.task).decoding["from_logits"]:
            return probs[-width:]
        logs = safe_log(probs)
        if self.kind == "labels" or width == 1:
            return np.asarray(logs - safe_log(1 - probs))[-width:]
        return logs

    def _training_targets(self) -> Iterator[Array]:
        """All of them, unless that would take long."""
        source = self.source
        shapes = (field.shape for field in source.spec.input_fields.values())
        values = sum(math.prod(size or 1024 for size in shape) for shape in shapes)
        if source.size("train") * values <= _MOST_VALUES_TO_READ:
            return (batch["targets"] for batch in source.batches("train", self.batch_size))
        size = source_extras(source).batch_size or self.batch_size
        stream = source.stream(step=0, batch_size=size, seed=0)
        return (stream.take(1)["targets"][0] for _ in range(_BATCHES_TO_SAMPLE))

    @property
    def _width(self) -> int:
        outputs = self.task.output_shape[-1] if self.task.output_shape else 1
        return outputs if self.kind in ("value", "labels") else max(2, outputs)

    def to_rows(self, targets: Array) -> Array:
        """Numbers as they are, and classes as probabilities."""
        rows = targets.reshape(len(targets), -1).astype(np.float64)
        if self.kind in ("value", "labels") or rows.shape[1] > 1:
            return rows
        if self._width == 2:
            return np.hstack([1 - rows, rows])
        return np.asarray(rows == np.arange(self._width), float)


def safe_log(probs: Array) -> Array:
    return np.asarray(np.log(np.maximum(probs, _TINY)))


def plain_name(name: str) -> str:
    """One name for all of Keras's spellings of a loss or a metric."""
    letters = name.partition("(")[0].lower().replace("_", "")
    return _PLAIN_NAMES.get(letters, letters)


def is_beaten(metrics: Mapping[str, float], split: Split, examples: int) -> bool | None:
    """Whether the model's loss, squared error or accuracy is better by more than chance.

    None if the model and the baseline share no such score.
    """
    verdicts = []
    least_gain = np.clip(_NOISE_MARGIN / max(1, examples), _LEAST_GAIN, _GAIN_THAT_IS_ENOUGH)
    for key, score in metrics.items():
        section, _, name = key.partition("/")
        if section != split or (guessed := metrics.get(f"baseline/{key}")) is None:
            continue
        if plain_name(name) == "accuracy":
            verdicts.append(score - guessed > 2 * math.sqrt(guessed * (1 - guessed) / examples))
        elif plain_name(name) in ("loss", "mse", "rmse"):
            power = 2 if plain_name(name) == "rmse" else 1
            verdicts.append(guessed**power - score**power > least_gain * abs(guessed**power))
    return any(verdicts) if verdicts else None

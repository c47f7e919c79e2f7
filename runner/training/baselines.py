"""The scores of a guess that needs no model, and whether a model is clearly better."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import tensorflow as tf

from runner.core.batch import row_count
from runner.core.source import Array, Batch, Source, Split, source_extras
from runner.core.task import Prediction, Task, task_extras
from runner.datasets.arrays import ArraySource
from runner.keras_fit.compiled import Compiled
from runner.tasks.classification import Classification
from runner.tasks.multilabel import Multilabel
from runner.tasks.regression import Regression
from runner.tasks.thresholds import deciding_at
from runner.training.evaluation import Evaluation

Scores = dict[str, float]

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
_LUCK = 6
_LEAST_GAIN, _GAIN_THAT_IS_ENOUGH = 0.005, 0.25


@dataclass(frozen=True)
class Baseline:
    """The task's own guess, or else the usual training target for every example."""

    name: str
    kind: str
    source: Source
    task: Task
    batch_size: int

    @classmethod
    def of(cls, source: Source, task: Task, batch_size: int) -> Self | None:
        """None unless the targets are classes or numbers, or the task has a guess of its own."""
        kind = _kind_of_target(source, task)
        if not (name := task_extras(task).baseline_name or _NAMES.get(kind)):
            return None
        if isinstance(source, ArraySource) and source.spec.target != "given":
            shapes = [task.output_shape, *(one.shape for one in source.spec.input_fields.values())]
            if all(None not in shape for shape in shapes):  # No model runs, so they can be large.
                values = sum(math.prod(size or 1 for size in shape) for shape in shapes)
                batch_size = max(batch_size, _VALUES_IN_A_BATCH // values)
        return cls(name, kind, source, task, batch_size)

    def metrics(self, split: Split) -> Scores:
        """The scores under their logged names, such as `baseline/val/loss`."""
        if not self.source.size(split):
            return {}
        if isinstance(self.task, Compiled):
            scores = self._compiled_scores(self.task, split)
        else:
            evaluation = Evaluation(self.source, self.task, self.batch_size, self._predict)
            with deciding_at(self.task, None):  # The model's threshold is no part of the guess.
                scores = evaluation.scores(split)
        return {f"baseline/{split}/{name}": value for name, value in scores.items()}

    def _predict(self, batch: Batch, largest: int) -> Prediction:
        if (extras := task_extras(self.task)).baseline_name:
            scored = safest = extras.baseline(batch)
        else:
            shape = (row_count(batch), *self.task.output_shape)
            scored, safest = (np.broadcast_to(row, shape).astype("float32") for row in self._rows)
        tensors = {key: tf.constant(values) for key, values in batch.items()}
        losses = self.task.losses(tensors, tf.constant(safest)).values()
        return Prediction(batch, scored, np.sum([loss.numpy() for loss in losses], axis=0))

    @cached_property
    def _rows(self) -> tuple[Array, Array]:
        """The outputs that mean the usual target, and the constant ones with the lowest loss.

        Where they differ, a model that has learned nothing from its inputs finds the second.
        """
        task, usual = self.task, self._usual
        if isinstance(task, Regression):
            outputs = task.standardised(tf.constant(usual, tf.float32)).numpy()
            return outputs, np.where(task.decoding["mean"], 0, outputs)
        safest = task.safest(usual) if isinstance(task, Classification) else usual
        return self._as_outputs(usual), self._as_outputs(safest)

    def _as_outputs(self, probs: Array) -> Array:
        width = self.task.output_shape[-1]
        if not task_extras(self.task).decoding["from_logits"]:
            return probs[-width:]
        logs = np.log(np.maximum(probs, _TINY))
        if self.kind == "labels" or width == 1:
            return np.asarray(logs - np.log(np.maximum(1 - probs, _TINY)))[-width:]
        return np.asarray(logs)

    @cached_property
    def _usual(self) -> Array:
        """The mean of the training targets, which for classes is each one's share."""
        spec = self.source.spec
        known = spec.target_mean if self.kind == "value" else spec.frequencies
        if len(known) == self._width:
            return np.array(known)
        sums, count = np.zeros(self._width), 0
        for rows in map(self._as_rows, self._training_targets()):
            sums, count = sums + rows.sum(0), count + len(rows)
        return sums / count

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

    def _as_rows(self, targets: Array) -> Array:
        """Numbers as they are, and classes as probabilities."""
        rows = targets.reshape(len(targets), -1).astype(np.float64)
        if self.kind in ("value", "labels") or rows.shape[1] > 1:
            return rows
        if self._width == 2:
            return np.hstack([1 - rows, rows])
        return np.asarray(rows == np.arange(self._width), float)

    def _compiled_scores(self, task: Compiled, split: Split) -> Scores:
        """Only the usual scores, since Keras computes a compiled model's own by running it."""
        usual, totals, count = self._usual, dict[str, float](), 0
        for batch in self.source.batches(split, self.batch_size):
            y_true = self._as_rows(batch["targets"])
            if self.kind == "class":
                entropy = _cross_entropy(y_true, usual)
                found = {"accuracy": y_true.argmax(1) == usual.argmax(), "entropy": entropy}
            else:
                errors = y_true - usual
                found = {"mae": np.abs(errors).mean(1), "mse": np.square(errors).mean(1)}
            if (loss := _plain(task.loss_name)) in found:
                losses = found[loss]
                if loss == "entropy":
                    losses = _cross_entropy(y_true, usual, task.label_smoothing)
                found["loss"] = losses * np.ravel(batch.get("weights", 1))
            totals = {name: totals.get(name, 0) + float(x.sum()) for name, x in found.items()}
            count += len(y_true)
        means = {name: total / count for name, total in totals.items()}
        means |= {"rmse": math.sqrt(means["mse"])} if "mse" in means else {}
        names = ["loss", *(task.metrics or ("accuracy", "mae", "rmse"))]
        return {name: means[_plain(name)] for name in names if _plain(name) in means}


def _cross_entropy(y_true: Array, usual: Array, smoothing: float = 0.0) -> Array:
    """Under label smoothing, the best constant guess is smoothed as the labels are."""
    y_true, guess = ((1 - smoothing) * probs + smoothing / len(usual) for probs in (y_true, usual))
    return np.asarray(-y_true @ np.log(np.maximum(guess, _TINY)))


def _kind_of_target(source: Source, task: Task) -> str:
    spec = source.spec
    if not isinstance(task, Compiled):
        is_plain = len(task.output_shape) == 1 or (spec.target == "pixels" and spec.frequencies)
        is_known = isinstance(task, Classification | Multilabel | Regression)
        return spec.target if is_plain and is_known else ""
    output = task.probe.fields.get("outputs")
    if not output or len(output.shape) > 1 or None in output.shape:
        return ""
    if (spec.fields and "targets" not in spec.fields) or not task.is_plain_mean:
        return ""
    if (kind := task.decoding["kind"]) in ("class", "value"):
        return str(kind)
    return "value" if _plain(task.loss_name) in ("mse", "mae", "huber", "logcosh") else ""


def _plain(name: str) -> str:
    """One name for all of Keras's spellings of a loss or a metric."""
    letters = name.partition("(")[0].lower().replace("_", "")
    return _PLAIN_NAMES.get(letters, letters)


def is_beaten(metrics: Mapping[str, float], split: Split, examples: int) -> bool | None:
    """Whether the model's loss, squared error or accuracy is better by more than chance.

    None if the model and the baseline share no such score.
    """
    verdicts, least_gain = [], np.clip(_LUCK / max(1, examples), _LEAST_GAIN, _GAIN_THAT_IS_ENOUGH)
    for key, score in metrics.items():
        section, _, name = key.partition("/")
        if section != split or (guessed := metrics.get(f"baseline/{key}")) is None:
            continue
        if _plain(name) == "accuracy":
            verdicts.append(score - guessed > 2 * math.sqrt(guessed * (1 - guessed) / examples))
        elif _plain(name) in ("loss", "mse", "rmse"):
            power = 2 if _plain(name) == "rmse" else 1
            verdicts.append(guessed**power - score**power > least_gain * abs(guessed**power))
    return any(verdicts) if verdicts else None

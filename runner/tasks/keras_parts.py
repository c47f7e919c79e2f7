"""Keras's losses and metrics, by name or as objects, for `task.loss` and `task.metrics`."""

import inspect
import re
from collections.abc import Sequence
from functools import partial
from typing import Any

import keras
import numpy as np

from runner.core.source import Array
from runner.errors import ConfigError, did_you_mean

_SHORT = {
    "f1": "F1Score",
    "r2": "R2Score",
    "mse": "MeanSquaredError",
    "mae": "MeanAbsoluteError",
    "rmse": "RootMeanSquaredError",
    "mape": "MeanAbsolutePercentageError",
}
_FOR_TWO_CLASSES = re.compile(
    "AUC|Binary|Precision|Recall|Sensitivity|Specificity|FBeta|F1|True|False"
)


def find_class(module: Any, name: str) -> type[Any] | None:
    classes = inspect.getmembers(module, inspect.isclass)
    by_letters = {known.lower(): kind for known, kind in classes}
    return by_letters.get(_SHORT.get(name.lower(), name).lower().replace("_", ""))


def require_class(module: Any, name: str, setting: str) -> type[Any]:
    if found := find_class(module, name):
        return found
    classes = dict(inspect.getmembers(module, inspect.isclass))
    hint = did_you_mean(name, classes, otherwise=f"Name a class in {module.__name__}.")
    raise ConfigError(f"Keras has no {name}, which {setting} names. {hint}")


def make_named_loss(name: str, *, from_logits: bool) -> keras.Loss:
    kind = require_class(keras.losses, name, "task.loss")
    may_take_logits = "from_logits" in inspect.signature(kind).parameters
    return kind(from_logits=from_logits) if may_take_logits else kind()


def keras_loss(given: Any) -> keras.Loss:
    if isinstance(given, str):
        return make_named_loss(given, from_logits=True)
    if isinstance(given, partial):
        return _FunctionLoss(given)
    if not isinstance(given, keras.Loss):
        raise ConfigError(
            "task.loss must be a name, or a _target_ that gives a keras.Loss or is a function "
            "f(y_true, y_pred). A dictionary by output needs task=auto."
        )
    return given


class _FunctionLoss(keras.Loss):  # type: ignore[misc]
    def __init__(self, function: Any) -> None:
        super().__init__(name=function.__name__)
        self._function = function

    def call(self, y_true: Any, y_pred: Any) -> Any:
        losses = self._function(y_true, y_pred)
        if losses.shape.rank == 0:
            raise ConfigError(
                f"This task needs a loss for each example, and {self.name} gives one for the "
                "whole batch. Reduce over the last axis only, or use task=auto."
            )
        return losses


def takes_logits(loss: keras.Loss) -> bool:
    # Some of Keras's losses have it only in their config.
    return bool(getattr(loss, "from_logits", None) or loss.get_config().get("from_logits"))


def takes_class_numbers(part: keras.Loss | keras.Metric) -> bool:
    return type(part).__name__.startswith("Sparse")


def is_for_two_classes(part: keras.Loss | keras.Metric) -> bool:
    return bool(_FOR_TWO_CLASSES.match(type(part).__name__))


# Keras's own pool the classes, and count a prediction only above 0.5. These follow its F1 instead.
class _MeanPrecision(keras.metrics.F1Score):  # type: ignore[misc]
    def result(self) -> Any:
        predicted = self.true_positives + self.false_positives
        return keras.ops.divide_no_nan(self.true_positives, predicted)


class _MeanRecall(keras.metrics.F1Score):  # type: ignore[misc]
    def result(self) -> Any:
        present = self.true_positives + self.false_negatives
        return keras.ops.divide_no_nan(self.true_positives, present)


def _counts_decisions(metric: keras.Metric) -> bool:
    """Whether it is about what is predicted, and has no threshold of the user's choosing."""
    config = metric.get_config()
    return config.get("thresholds", config.get("threshold", "a curve")) in (None, 0.5)


def _decide(metric: keras.Metric, probs: Array) -> Array:
    """Of many classes, the one that is predicted need not reach Keras's threshold of 0.5."""
    if probs.shape[1] == 2 or not _counts_decisions(metric):
        return probs
    return np.asarray(probs.argmax(1)[:, None] == np.arange(probs.shape[1]), np.float32)


def _to_list(given: Any) -> list[Any]:
    if given is None:
        return []
    return given if isinstance(given, list) else [given]


def with_f1(given: Any, threshold: Any) -> Any:
    """`task.metrics`, with the F1 score if there is a `task.threshold`, to show what that does."""
    listed = _to_list(given)
    names = [str(getattr(metric, "name", metric)).lower() for metric in listed]
    return [*listed, "f1"] if threshold is not None and "f1" not in names else given


class KerasMetrics:
    """Keras metrics over rows of y_true and y_pred, averaged over the classes that occur.

    If there is a `positive` class, those that are made for two classes are about it instead.
    """

    def __init__(
        self,
        given: Any,
        own: Sequence[str],
        *,
        columns: int,
        is_exclusive: bool,
        positive: int | None = None,
    ) -> None:
        self._is_exclusive = is_exclusive
        self.positive = 1 if positive is None and is_exclusive and columns == 2 else positive
        self._is_binary = self.positive is not None
        self._positives, self._rows = np.zeros(columns, np.int64), 0
        listed = _to_list(given)
        by_name = {self._name(metric): metric for metric in listed}
        if len(by_name) < len(listed):
            raise ConfigError("Two of task.metrics have the same name. Give each its own.")
        self._metrics = {
            name: self._make_metric(spec) for name, spec in by_name.items() if name not in own
        }
        self.names = tuple(self._metrics)
        try:  # Now, and not at the first evaluation.
            rows = np.eye(min(columns, 16), columns, dtype=np.float32)
            self.update(rows, rows)
        except Exception as error:
            raise ConfigError(f"task.metrics does not fit these targets: {error}") from error
        self.finish()

    @property
    def about_positive(self) -> list[str]:
        """The names of the metrics that are about the positive class."""
        if not self._is_binary:
            return []
        return [name for name, metric in self._metrics.items() if is_for_two_classes(metric)]

    @staticmethod
    def _name(given: Any) -> str:
        if not isinstance(given, str | keras.Metric):
            raise ConfigError(
                "task.metrics must list names, or _target_s that give a keras.Metric."
            )
        if isinstance(given, str):
            return re.sub(r"(?<=[a-z\d])(?=[A-Z])", "_", given).lower()
        unnumbered = re.sub(r"_\d+$", "", given.name)  # Keras numbers the names that it makes up.
        return (
            unnumbered
            if unnumbered.replace("_", "") == type(given).__name__.lower()
            else str(given.name)
        )

    def _make_metric(self, given: Any) -> keras.Metric:
        if not isinstance(given, str):
            return given
        kind = require_class(keras.metrics, given, "task.metrics")
        if kind is keras.metrics.AUC:
            return kind(num_thresholds=2000, multi_label=not self._is_binary)
        if not self._is_binary:
            kind = {"Precision": _MeanPrecision, "Recall": _MeanRecall}.get(kind.__name__, kind)
        if issubclass(kind, keras.metrics.FBetaScore):
            return kind(threshold=None if self._is_exclusive and not self._is_binary else 0.5)
        return kind()

    def update(self, y_true: Array, scores: Array, decisions: Array | None = None) -> None:
        """`decisions` are the classes that are predicted, if a threshold has a say in that."""
        if self._metrics:
            self._positives += np.count_nonzero(y_true, axis=0)
            self._rows += len(y_true)
        for metric in self._metrics.values():
            y_pred = scores
            if decisions is not None and _counts_decisions(metric):
                y_pred = decisions.astype(np.float32)
            if takes_class_numbers(metric):
                metric.update_state(y_true.argmax(-1), y_pred)
            elif self.positive is not None and is_for_two_classes(metric):
                column = [self.positive]
                metric.update_state(y_true[:, column], _decide(metric, y_pred)[:, column])
            else:
                metric.update_state(y_true, y_pred)

    def finish(self) -> dict[str, float]:
        scores = {name: self._score(metric) for name, metric in self._metrics.items()}
        for metric in self._metrics.values():
            metric.reset_state()
        self._positives, self._rows = np.zeros_like(self._positives), 0
        return scores

    def _score(self, metric: keras.Metric) -> float:
        score = float(np.mean(metric.result()))
        scored = self._positives > 0
        weights = np.ones(len(scored))
        if isinstance(metric, keras.metrics.AUC) and metric.multi_label:
            if (config := metric.get_config())["curve"] == "ROC":
                scored &= self._positives < self._rows
            weights *= 1 if config["label_weights"] is None else np.array(config["label_weights"])
        elif not (
            isinstance(metric, keras.metrics.FBetaScore) and metric.average in (None, "macro")
        ):
            return score
        if self._is_binary or not weights[scored].any():
            return score
        # Keras gives a class without examples a score of 0, and counts it in the mean.
        return score * float(weights.sum() / weights[scored].sum())

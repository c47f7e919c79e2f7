from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf

from runner.core.constraints import Fraction
from runner.core.spec import Spec, TargetKind
from runner.core.task import OutputActivation, Prediction, Tensors
from runner.errors import ConfigError
from runner.serving.outputs import decisions
from runner.tasks import keras_parts
from runner.tasks.probabilistic import ClassWeights, Probabilistic, apply_weights
from runner.tasks.thresholds import Threshold


class Multilabel(Probabilistic):
    """Any number of classes for each example: a binary cross-entropy for each."""

    target: ClassVar[TargetKind] = "labels"
    terms: Sequence[str] = ("cross_entropy",)
    metrics: Sequence[str] = ("accuracy", "subset_accuracy")
    train_metrics: Sequence[str] = ("accuracy",)

    def __init__(
        self,
        spec: Spec,
        *,
        label_smoothing: Fraction = 0.0,
        class_weights: ClassWeights = None,
        loss: Any = None,
        metrics: Any = None,
        from_logits: bool | None = None,
        threshold: Any = None,
    ) -> None:
        super().__init__(spec, class_weights, from_logits)
        self.threshold = Threshold.of(threshold, self.target, self._classes)
        self._smoothing = label_smoothing
        self._loss = keras_parts.keras_loss(loss or "BinaryCrossentropy")
        self._more = keras_parts.KerasMetrics(
            keras_parts.with_f1(metrics, threshold),
            self.metrics,
            columns=spec.outputs,
            is_exclusive=False,
        )
        self.metrics = (*self.metrics, *self._more.names)

    @property
    def notes(self) -> list[str]:
        return self._notes(self._loss.name, self._smoothing)

    def adapt(self, shape: tuple[int, ...], ending: OutputActivation) -> None:
        if ending == "softmax":
            raise ConfigError(
                "A softmax allows only one label. End the model in a sigmoid, or nothing."
            )
        super().adapt(shape, ending)

    def logits(self, outputs: tf.Tensor) -> tf.Tensor:
        logits = self._raw_logits(outputs, are_independent=True)
        return tf.stack([tf.zeros_like(logits), logits], -1)

    def losses(self, batch: Tensors, outputs: tf.Tensor) -> Tensors:
        logits = self._raw_logits(outputs, are_independent=True)
        y_pred = logits if keras_parts.takes_logits(self._loss) else tf.sigmoid(logits)
        wanted = batch["targets"] * (1 - self._smoothing) + self._smoothing / 2
        by_label = self._loss.call(wanted[..., None], y_pred[..., None])
        if self._class_weights is not None:
            by_label *= tf.constant(self._class_weights, tf.float32)
        return {"cross_entropy": apply_weights(tf.reduce_mean(by_label, -1), batch)}

    def measure(self, batch: Tensors, outputs: tf.Tensor) -> Tensors:
        hits = tf.equal(outputs > (0.0 if self._from_logits else 0.5), batch["targets"] > 0.5)
        return {"accuracy": tf.reduce_mean(tf.cast(hits, tf.float32))}

    def score(self, predictions: Iterable[Prediction]) -> dict[str, float]:
        parts = []
        for batch, outputs, _ in predictions:
            probs = self._probabilities(outputs)
            y_pred = decisions(probs, self.decoding)
            self._more.update(batch["targets"], probs, y_pred if self.threshold else None)
            parts.append((y_pred == batch["targets"]).sum(1))
        hits, labels = np.concatenate(parts), len(self._classes)
        own = {
            "accuracy": float(hits.sum() / (len(hits) * labels)),
            "subset_accuracy": float((hits == labels).mean()),
        }
        return own | self._more.finish()

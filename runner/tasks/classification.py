from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import tensorflow as tf

from runner.core.constraints import Fraction, Name
from runner.core.source import Array
from runner.core.spec import Spec, TargetKind
from runner.core.task import OutputActivation, Prediction, Tensors
from runner.errors import ConfigError, did_you_mean
from runner.serving.outputs import decisions
from runner.tasks import keras_parts
from runner.tasks.probabilistic import ClassWeights, Probabilistic, apply_weights
from runner.tasks.thresholds import Threshold

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Classification(Probabilistic):
    """One class for each example, or for each position in it: cross-entropy, scored by accuracy.

    A batch's targets are class numbers, or soft labels: a row of probabilities for each.
    """

    target: ClassVar[TargetKind] = "class"
    terms: Sequence[str] = ("cross_entropy",)
    metrics: Sequence[str] = ("accuracy",)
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
        positive: Name | None = None,
        auc: bool | None = None,
        threshold: Any = None,
    ) -> None:
        super().__init__(spec, class_weights, from_logits)
        self._smoothing = label_smoothing
        self._has_several_sigmoids = False
        self._loss = None if loss is None else keras_parts.keras_loss(loss)
        if self._loss and label_smoothing and keras_parts.takes_class_numbers(self._loss):
            raise ConfigError("A sparse task.loss cannot smooth labels. Name its dense form.")
        chosen = None if positive is None else _index_of(positive, self._classes)
        metrics = metrics or (None if chosen is None else ["precision", "recall"])
        self._more = keras_parts.KerasMetrics(
            keras_parts.with_f1(metrics, threshold),
            self.metrics,
            columns=spec.outputs,
            is_exclusive=True,
            positive=chosen,
        )
        self.positive = self._more.positive
        """The index of the class that precision and recall are about. None for a mean over all."""
        self.threshold = Threshold.of(threshold, self.target, self._classes, self.positive)
        self._has_auc = (
            (bool(spec.table) if auc is None else auc)
            and (self.target, spec.outputs) == ("class", 2)
            and "auc" not in self._more.names
        )
        own = (*self.metrics, "auc") if self._has_auc else self.metrics
        self.metrics = (*own, *self._more.names, *self._metrics_by_class())

    def _metrics_by_class(self) -> list[str]:
        return []

    @property
    def notes(self) -> list[str]:
        notes = self._notes(self._loss.name if self._loss else "cross-entropy", self._smoothing)
        if name := self.decoding.get("positive"):
            notes.append(f"the positive class is {name} (task.positive chooses it)")
        return notes

    @property
    def decoding(self) -> dict[str, Any]:
        if self.positive is None or not (self._has_auc or self._more.about_positive):
            return super().decoding
        return super().decoding | {"positive": self._classes[self.positive]}

    def adapt(self, shape: tuple[int, ...], ending: OutputActivation) -> None:
        super().adapt(shape, ending)
        if len(self._classes) == 2 and shape == (*self.output_shape[:-1], 1):
            if ending == "softmax":
                raise ConfigError(
                    "A softmax over one unit is always 1. End in a sigmoid, or nothing."
                )
            self.output_shape = shape
        self._has_several_sigmoids = ending == "sigmoid" and shape[-1] > 1

    def logits(self, outputs: tf.Tensor) -> tf.Tensor:
        is_single = outputs.shape[-1] == 1
        if self._has_several_sigmoids and not self._from_logits:
            # The classes share one probability in proportion to their outputs, as in Keras.
            return tf.math.log_sigmoid(self._raw_logits(outputs, are_independent=True))
        logits = self._raw_logits(outputs, are_independent=is_single)
        return tf.concat([tf.zeros_like(logits), logits], -1) if is_single else logits

    def losses(self, batch: Tensors, outputs: tf.Tensor) -> Tensors:
        targets = batch["targets"]
        loss = self._loss_by_position(targets, self.logits(outputs))
        if self._class_weights is not None:
            table = tf.constant(self._class_weights, tf.float32)
            if self._are_soft(targets):
                loss *= tf.reduce_sum(targets * table, -1)
            else:
                loss *= tf.gather(table, tf.maximum(targets, 0))
        return {"cross_entropy": apply_weights(self._over_positions(loss, targets), batch)}

    def loss_minimising_constant(self, shares: Array) -> Array:
        """The probabilities with the lowest loss, if all that is known is each class's share."""
        weighted_shares = shares * np.array(self._class_weights or 1.0)
        probs = weighted_shares / weighted_shares.sum()
        return np.asarray(probs * (1 - self._smoothing) + self._smoothing / len(probs))

    def measure(self, batch: Tensors, outputs: tf.Tensor) -> Tensors:
        targets = batch["targets"]
        y_true = tf.argmax(targets, -1) if self._are_soft(targets) else targets
        scores = self.logits(outputs) if outputs.shape[-1] == 1 else outputs
        hits = tf.equal(tf.argmax(scores, -1, tf.int32), tf.cast(y_true, tf.int32))
        return {"accuracy": self._share_of(tf.cast(hits, tf.float32), y_true)}

    def _share_of(self, hits: tf.Tensor, y_true: tf.Tensor) -> tf.Tensor:
        return tf.reduce_mean(hits)

    def _are_soft(self, targets: tf.Tensor | Array) -> bool:
        return len(targets.shape) > len(self.output_shape)

    def _harden_labels(self, prediction: Prediction) -> Prediction:
        """With the likeliest class in place of each soft label."""
        if not self._are_soft(targets := prediction.batch["targets"]):
            return prediction
        return prediction._replace(batch=prediction.batch | {"targets": targets.argmax(-1)})

    def _loss_by_position(self, targets: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        spread = self._smoothing / len(self._classes)
        if are_soft := self._are_soft(targets):
            wanted = targets * (1 - self._smoothing) + spread
        else:
            wanted = tf.one_hot(targets, len(self._classes), 1 - self._smoothing + spread, spread)
        if (loss := self._loss) is None:
            if len(logits.shape) == 2:  # The op alone, without a dozen others that reshape for it.
                return tf.raw_ops.SoftmaxCrossEntropyWithLogits(features=logits, labels=wanted)[0]
            return tf.nn.softmax_cross_entropy_with_logits(wanted, logits)
        y_pred = logits if keras_parts.takes_logits(loss) else tf.nn.softmax(logits)
        if keras_parts.takes_class_numbers(loss):
            if are_soft:
                raise ConfigError(
                    "A sparse task.loss cannot take soft labels. Name its dense form."
                )
            return loss.call(tf.maximum(targets, 0), y_pred)
        if len(self._classes) == 2 and keras_parts.is_for_two_classes(loss):
            second = y_pred[..., 1:]
            if keras_parts.takes_logits(loss):
                second -= y_pred[..., :1]
            return loss.call(wanted[..., 1:], second)
        return loss.call(wanted, y_pred)

    def _over_positions(self, losses: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        return losses

    def score(self, predictions: Iterable[Prediction]) -> dict[str, float]:
        hits, probs, y_true = [], [], []
        for scored in map(self._harden_labels, predictions):
            hits.append(self._predicted_classes(scored) == scored.batch["targets"])
            if self._has_auc:  # In float32, confident predictions would all tie at 1.
                probs.append(self._probabilities(scored.outputs.astype(np.float64))[..., 1])
                y_true.append(scored.batch["targets"])
        own = {"accuracy": float(np.concatenate(hits).mean())}
        if self._has_auc:
            own |= _auc(np.concatenate(y_true), np.concatenate(probs))
        return own | self._more.finish()

    def _predicted_classes(self, prediction: Prediction) -> Array:
        """The class at each position. This also updates Keras's metrics."""
        outputs, targets = prediction.outputs, prediction.batch["targets"]
        if "threshold" in self.decoding:
            probs = self._probabilities(outputs)
            y_true = (targets[..., None] == np.arange(probs.shape[1])).astype(np.float32)
            y_pred = decisions(probs, self.decoding)
            self._more.update(y_true, probs, y_pred)
            return np.asarray(y_pred.argmax(-1))
        if self._more.names:
            scored = targets >= 0
            y_true = targets[scored][:, None] == np.arange(len(self._classes))
            self._more.update(y_true.astype(np.float32), self._probabilities(outputs)[scored])
        is_single = outputs.shape[-1] == 1
        return np.asarray((self._probabilities(outputs) if is_single else outputs).argmax(-1))

    def pictures(self, predictions: Iterable[Prediction]) -> dict[str, "Figure"]:
        from runner.tasks.classification_plots import pictures

        probs = (
            scored._replace(outputs=self._probabilities(scored.outputs))
            for scored in map(self._harden_labels, predictions)
        )
        return pictures(probs, self._classes, self.decoding)


def _index_of(positive: str, classes: Sequence[str]) -> int:
    alike = [name for name in classes if name.lower() == positive.lower()]
    if positive not in classes and len(alike) != 1:
        hint = did_you_mean(positive, classes)
        raise ConfigError(f"task.positive={positive} is not one of the classes. {hint}")
    return classes.index(positive if positive in classes else alike[0])


def _auc(y_true: Array, probs: Array) -> dict[str, float]:
    """The exact area, where Keras's is by thresholds. A split with one class has none."""
    negatives, positives = np.sort(probs[y_true == 0]), probs[y_true == 1]
    if not (len(negatives) and len(positives)):
        return {}
    below, up_to = negatives.searchsorted(positives), negatives.searchsorted(positives, "right")
    return {"auc": float((below + up_to).mean() / 2 / len(negatives))}

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np
import tensorflow as tf

from runner.core.source import Array
from runner.core.spec import Spec, TargetKind
from runner.core.task import OutputActivation, Prediction, TaskExtras, Tensors
from runner.errors import ConfigError
from runner.serving.outputs import LARGEST_LOG, values
from runner.tasks import keras_parts
from runner.tasks.probabilistic import apply_weights, logits_of, require_target

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_POINTS = 2000
_MOST_PANELS = 4

TargetTransform = Literal["log"] | None


class Regression(TaskExtras):
    """Predicting numbers. The loss uses standardised targets, and metrics the original units."""

    target: ClassVar[TargetKind] = "value"
    terms: Sequence[str] = ("error",)
    metrics: Sequence[str] = ("mae", "rmse", "r2")
    train_metrics: Sequence[str] = ("mae",)

    def __init__(
        self,
        spec: Spec,
        *,
        loss: Any = None,
        metrics: Any = None,
        target_transform: TargetTransform = None,
        non_negative: bool | None = None,
    ) -> None:
        require_target(spec, self.target)
        self.output_shape = spec.output_shape
        self._names = spec.classes or tuple(map(str, range(spec.outputs)))
        self._mean, self._scale = spec.target_mean or (0.0,), spec.target_scale or (1.0,)
        self._log_shift: tuple[float, ...] = ()
        if target_transform == "log":
            self._require_logarithms(spec)
            self._log_shift, self._mean, self._scale = spec.log_shift, spec.log_mean, spec.log_scale
            # A held-out target may be zero or less, although none was in training.
            self._smallest = np.float32(np.add(spec.target_min, spec.log_shift) / 2)
        is_bounded = bool(spec.table) if non_negative is None else non_negative
        self._non_negative = [is_bounded and low >= 0 for low in spec.target_min]
        self._loss = keras_parts.keras_loss(loss or "mse")
        self._more = keras_parts.KerasMetrics(
            metrics, self.metrics, columns=spec.outputs, is_exclusive=False
        )
        self.metrics = (*self.metrics, *self._more.names)
        # Standardised targets are negative half of the time, which these losses cannot take.
        if any(word in self._loss.name for word in ("poisson", "logarithmic", "percentage")):
            if self._log_shift:
                raise ConfigError(
                    f"task.loss={self._loss.name} is made for targets in their own units. Leave "
                    "out either it or task.target_transform."
                )
            self._mean = (0.0,)
        self._compares_probabilities = any(
            word in self._loss.name for word in ("crossentropy", "divergence")
        )
        self._ending: OutputActivation = None

    def _require_logarithms(self, spec: Spec) -> None:
        if not spec.target_min:
            raise ConfigError(
                "task.target_transform=log needs data that knows its targets' range, such as a "
                "table or arrays. Leave it out, and take the logarithm in the data."
            )
        if not spec.log_shift:
            raise ConfigError(
                "task.target_transform=log needs targets of 0 or more, and these go down to "
                f"{min(spec.target_min):g}. Leave it out."
            )

    @property
    def notes(self) -> list[str]:
        changes = ["centred"] if any(self._mean) else []
        if set(self._scale) != {1.0}:
            changes.append("scaled to unit size")
        targets = (
            f"{' and '.join(changes)} (predictions are changed back)" if changes else "unscaled"
        )
        notes = [f"{self._loss.name}, on targets that are {targets}"]
        if self._log_shift:
            logs = (f"log(y + {shift:g})" if shift else "log(y)" for shift in self._log_shift)
            notes.append(f"it learns {', '.join(logs)}, and predicts and scores y")
        if any(self._non_negative):
            notes.append("a target that was never negative is never predicted below 0")
        return notes

    @property
    def decoding(self) -> dict[str, Any]:
        decoding: dict[str, Any] = {"kind": "value", "names": self._names}
        decoding |= {"mean": self._mean, "scale": self._scale}
        if self._log_shift:
            decoding["log_shift"] = self._log_shift
        if any(self._non_negative):
            decoding["non_negative"] = self._non_negative
        return decoding | {"ending": self._ending} if self._compares_probabilities else decoding

    def restore(self, shape: tuple[int, ...], decoding: dict[str, Any]) -> None:
        self._mean, self._scale = (tuple(decoding[key]) for key in ("mean", "scale"))
        self._ending = decoding.get("ending")
        self._compares_probabilities = "ending" in decoding

    def adapt(self, shape: tuple[int, ...], ending: OutputActivation) -> None:
        self._ending = ending
        if ending and self._log_shift:
            raise ConfigError(
                f"The model ends in a {ending}, which cannot reach every logarithm. End it in "
                "nothing, or leave out task.target_transform."
            )
        if ending:  # It could not reach standardised targets, half of which are negative.
            self._mean, self._scale = (0.0,), self._scale if ending == "rectifier" else (1.0,)
        if ending == "softmax" and shape[-1] == 1:
            raise ConfigError("A softmax over one unit is always 1. End the model in nothing.")

    def losses(self, batch: Tensors, outputs: tf.Tensor) -> Tensors:
        wanted = self.standardise(batch["targets"])
        return {"error": apply_weights(self._loss.call(wanted, self._for_loss(outputs)), batch)}

    def standardise(self, targets: tf.Tensor) -> tf.Tensor:
        """The outputs that would predict these targets."""
        if self._log_shift:
            targets = tf.math.log(tf.maximum(targets + self._log_shift, self._smallest))
        return (targets - tf.constant(self._mean)) / tf.constant(self._scale)

    def _for_loss(self, outputs: tf.Tensor) -> tf.Tensor:
        if not self._compares_probabilities:
            return outputs
        if self._ending not in ("sigmoid", "softmax"):
            raise ConfigError(
                f"task.loss={self._loss.name} compares probabilities, but these targets are "
                "numbers to predict and the model does not end in a sigmoid or a softmax. End it "
                "in one, or compile it with that loss."
            )
        if keras_parts.takes_logits(self._loss):
            return logits_of(outputs, are_independent=self._ending == "sigmoid")
        return outputs

    def measure(self, batch: Tensors, outputs: tf.Tensor) -> Tensors:
        y_pred = in_own_units(outputs, self.decoding)
        return {"mae": tf.reduce_mean(tf.abs(y_pred - batch["targets"]))}

    def score(self, predictions: Iterable[Prediction]) -> dict[str, float]:
        y_true, y_pred = _pairs(predictions, self.decoding)
        self._more.update(y_true, y_pred)
        errors = y_pred.astype(np.float64) - y_true
        with np.errstate(all="ignore"):
            unexplained = np.square(errors).mean(0) / y_true.var(0, np.float64)
            own = np.abs(errors).mean(), np.sqrt(np.square(errors).mean()), 1 - unexplained.mean()
        return dict(zip(self.metrics, map(float, own), strict=False)) | self._more.finish()

    def pictures(self, predictions: Iterable[Prediction]) -> dict[str, "Figure"]:
        return plot_numbers(predictions, self.decoding, self._names)


def _pairs(predictions: Iterable[Prediction], decoding: dict[str, Any]) -> tuple[Array, Array]:
    pairs = [
        (prediction.batch["targets"], values(prediction.outputs, decoding))
        for prediction in predictions
    ]
    y_true, y_pred = map(np.concatenate, zip(*pairs, strict=True))
    return y_true.reshape(len(y_true), -1), y_pred


def plot_numbers(
    predictions: Iterable[Prediction], decoding: dict[str, Any], names: Sequence[str]
) -> dict[str, "Figure"]:
    from matplotlib.figure import Figure

    y_true, y_pred = (column[:_MOST_POINTS] for column in _pairs(predictions, decoding))
    names = (names or list(map(str, range(y_true.shape[1]))))[:_MOST_PANELS]
    figure = Figure((1.5 + 4 * len(names), 4.5), layout="constrained")
    figure.suptitle("Predicted against true")
    for column, axes in enumerate(figure.subplots(1, len(names), squeeze=False)[0]):
        axes.scatter(y_true[:, column], y_pred[:, column], 10, alpha=0.6)
        axes.axline((y_true[0, column],) * 2, slope=1, color="grey", linewidth=0.8)
        axes.set(xlabel="true", ylabel="predicted", title=names[column] if len(names) > 1 else "")
    return {"predicted_against_true": figure}


def in_own_units(outputs: tf.Tensor, decoding: dict[str, Any]) -> tf.Tensor:
    """`serving.outputs.values`, in a graph."""
    found = outputs * np.float32(decoding["scale"]) + np.float32(decoding["mean"])
    if "log_shift" in decoding:
        found = tf.exp(tf.minimum(found, LARGEST_LOG)) - np.float32(decoding["log_shift"])
    if "non_negative" in decoding:
        found = tf.where(decoding["non_negative"], tf.nn.relu(found), found)
    return found

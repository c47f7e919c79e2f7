from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import tensorflow as tf

from runner.core.source import Array, Batch, ShowRows
from runner.core.spec import Spec, TargetKind
from runner.core.task import OutputActivation, Prediction, TaskExtras, Tensors
from runner.errors import ConfigError
from runner.tasks import keras_parts
from runner.tasks.probabilistic import require_target

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Forecast(TaskExtras):
    """The next steps of series. The loss is in standardised units, and metrics in the original.

    A batch's targets are standardised by its `mean` and `scale`, and count only where `observed`.
    """

    target: ClassVar[TargetKind] = "future"
    terms: Sequence[str] = ("error",)
    metrics: Sequence[str] = ("mae", "rmse")
    baseline_name = "the last value"

    def __init__(self, spec: Spec, *, loss: Any = None, non_negative: bool = True) -> None:
        require_target(spec, self.target)
        self.output_shape, self._names = spec.output_shape, spec.classes
        self._non_negative = [non_negative and low >= 0 for low in spec.target_min]
        self._loss = keras_parts.keras_loss(loss or "mse")
        if any(
            word in self._loss.name for word in ("poisson", "logarithmic", "percentage", "entropy")
        ):
            raise ConfigError(
                f"task.loss={self._loss.name} cannot take standardised targets, which are "
                "negative half of the time. Try mse, mae or huber."
            )

    @property
    def notes(self) -> list[str]:
        notes = [f"{self._loss.name}, on targets standardised by each series' training period"]
        if any(self._non_negative):
            notes.append("a target that is never negative in the file is never forecast below 0")
        return notes

    @property
    def decoding(self) -> dict[str, Any]:
        return {"kind": self.target, "non_negative": self._non_negative}

    def restore(self, shape: tuple[int, ...], decoding: dict[str, Any]) -> None:
        self._non_negative = decoding["non_negative"]

    def adapt(self, shape: tuple[int, ...], ending: OutputActivation) -> None:
        if ending:
            raise ConfigError(
                f"The model ends in a {ending}, so it cannot reach standardised targets, which "
                "are negative half of the time. End it in no activation."
            )

    def losses(self, batch: Tensors, outputs: tf.Tensor) -> Tensors:
        observed = batch["observed"]
        errors = self._loss.call(batch["targets"][..., None], outputs[..., None]) * observed
        return {
            "error": tf.reduce_sum(errors, (1, 2)) / tf.maximum(tf.reduce_sum(observed, (1, 2)), 1)
        }

    def baseline(self, batch: Batch) -> Array:
        last = batch["inputs"][:, -1:, : len(self._names)]
        return last.repeat(self.output_shape[0], axis=1)

    def _with_floor(self, prediction: Prediction) -> Prediction:
        batch, outputs, _ = prediction
        floor = np.where(self._non_negative, -batch["mean"] / batch["scale"], -np.inf)
        return prediction._replace(outputs=np.maximum(outputs, floor[:, None]))

    def score(self, predictions: Iterable[Prediction]) -> dict[str, float]:
        sums = np.zeros(3)
        for batch, outputs, _ in map(self._with_floor, predictions):
            errors = (
                (outputs - batch["targets"])
                * batch["observed"]
                * batch["scale"][:, None].astype(float)
            )
            sums += np.abs(errors).sum(), np.square(errors).sum(), batch["observed"].sum()
        return {"mae": float(sums[0] / sums[2]), "rmse": float(np.sqrt(sums[1] / sums[2]))}

    def pictures(
        self, predictions: Iterable[Prediction], show_rows: ShowRows | None = None
    ) -> dict[str, "Figure"]:
        from runner.workloads.forecasts.plots import pictures

        return pictures(map(self._with_floor, predictions), self._names, show_rows)

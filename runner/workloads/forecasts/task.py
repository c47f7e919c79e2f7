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
from runner.workloads.forecasts.encoder import select_network

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# With more zeros than this, the median that an absolute error leads to is no useful forecast.
_MOST_ZEROS_FOR_MASE = 0.2


class Forecast(TaskExtras):
    """The next steps of series. The loss is in standardised units, and metrics in the original.

    A batch's targets are standardised by its `mean` and `scale`, and count only where `observed`.
    """

    target: ClassVar[TargetKind] = "future"
    terms: Sequence[str] = ("error",)
    metrics: Sequence[str] = ("mae", "rmse", "mase")
    baseline_name = "the seasonal naive forecast"

    def __init__(self, spec: Spec, *, loss: Any = None, non_negative: bool = True) -> None:
        require_target(spec, self.target)
        self.output_shape, self._names = spec.output_shape, spec.classes
        if spec.table:
            self.output_shape = (2, *spec.output_shape)
            is_dense = spec.table["zeros"] <= _MOST_ZEROS_FOR_MASE * spec.table["values"]
            loss = loss or ("mase" if spec.table["series"] > 1 and is_dense else None)
        self._is_mase = loss == "mase"
        self._non_negative = [non_negative and low >= 0 for low in spec.target_min]
        self._loss = keras_parts.keras_loss("mae" if self._is_mase else loss or "mse")
        if any(
            word in self._loss.name for word in ("poisson", "logarithmic", "percentage", "entropy")
        ):
            raise ConfigError(
                f"task.loss={self._loss.name} cannot take standardised targets, which are "
                "negative half of the time. Try mse, mase, mae or huber."
            )

    @property
    def notes(self) -> list[str]:
        notes = [f"{self._loss.name}, on targets standardised by each series' training period"]
        if self._is_mase:
            notes = ["mase: the absolute error, over that of each series' seasonal naive forecast"]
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
        targets, weights = batch["targets"][:, None], batch["observed"][:, None]
        if "networks" in batch:
            weights *= batch["networks"][..., None]
        else:
            outputs = outputs[:, None]
        targets = tf.broadcast_to(targets, tf.shape(outputs))
        errors = self._loss.call(targets[..., None], outputs[..., None]) * weights
        if self._is_mase:
            errors /= batch["mase_unit"][:, None, None]
        total, count = (tf.reduce_sum(part, (1, 2, 3)) for part in (errors, weights))
        return {"error": total / tf.maximum(count, 1)}

    def baseline(self, batch: Batch) -> Array:
        return np.stack([batch["naive"]] * 2, 1) if "networks" in batch else batch["naive"]

    def _with_floor(self, prediction: Prediction) -> Prediction:
        batch, outputs, _ = prediction
        floor = np.where(self._non_negative, -batch["mean"] / batch["scale"], -np.inf)
        return prediction._replace(
            outputs=np.maximum(select_network(batch, outputs), floor[:, None])
        )

    def score(self, predictions: Iterable[Prediction]) -> dict[str, float]:
        sums = np.zeros(4)
        for batch, outputs, _ in map(self._with_floor, predictions):
            errors = np.abs(outputs - batch["targets"], dtype=float) * batch["observed"]
            mase, errors = errors / batch["mase_unit"][:, None], errors * batch["scale"][:, None]
            sums += errors.sum(), np.square(errors).sum(), mase.sum(), batch["observed"].sum()
        mae, mse, mase = (sums[:3] / sums[3]).tolist()
        return {"mae": mae, "rmse": mse**0.5, "mase": mase}

    def pictures(
        self, predictions: Iterable[Prediction], show_rows: ShowRows | None = None
    ) -> dict[str, "Figure"]:
        from runner.workloads.forecasts.plots import pictures

        return pictures(map(self._with_floor, predictions), self._names, show_rows)

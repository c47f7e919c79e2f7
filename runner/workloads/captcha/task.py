from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, ClassVar

import numpy as np
import tensorflow as tf

from runner.core.spec import TargetKind
from runner.core.task import Prediction
from runner.tasks.classification import Classification

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_ACROSS, _DOWN = 6, 3


class Characters(Classification):
    """A string of fixed length: the sum of a cross-entropy for each character."""

    target: ClassVar[TargetKind] = "characters"
    metrics: Sequence[str] = ("accuracy", "string_accuracy")

    def _over_positions(self, losses: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(losses, 1)

    def score(self, predictions: Iterable[Prediction]) -> dict[str, float]:
        hits = np.concatenate(
            [
                self._predicted_classes(prediction) == prediction.batch["targets"]
                for prediction in predictions
            ]
        )
        own = {"accuracy": float(hits.mean()), "string_accuracy": float(hits.all(1).mean())}
        return own | self._more.finish()

    def pictures(self, predictions: Iterable[Prediction]) -> dict[str, "Figure"]:
        from matplotlib.figure import Figure

        batch, outputs, losses = next(iter(predictions))
        figure = Figure((1.9 * _ACROSS, 0.5 + 1.15 * _DOWN), layout="constrained")
        figure.suptitle("Readings of one batch, the least sure first")
        grid, letters = figure.subplots(_DOWN, _ACROSS).ravel(), np.array(self._classes)
        for axes in grid:
            axes.set_axis_off()
        for axes, row in zip(grid, np.argsort(-losses), strict=False):
            read, truth = (
                "".join(letters[indices])
                for indices in (outputs[row].argmax(-1), batch["targets"][row])
            )
            axes.imshow(batch["inputs"][row], cmap="gray")
            axes.set_title(
                read if read == truth else f"{read}, not {truth}",
                color="black" if read == truth else "red",
            )
        return {"readings": figure}

import itertools
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, ClassVar

import numpy as np
import tensorflow as tf

from runner.core.source import Array
from runner.core.spec import TargetKind
from runner.core.task import Prediction
from runner.tasks.classification import Classification
from runner.workloads.segmentation.masks import colours

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_IMAGES_SHOWN = 6
_OPACITY = 0.5


class Segmentation(Classification):
    """A class for each pixel. A void pixel, of target -1, is in no loss and no score."""

    target: ClassVar[TargetKind] = "pixels"
    metrics: Sequence[str] = ("mean_iou", "accuracy")

    def _metrics_by_class(self) -> list[str]:
        return [f"iou/{name}" for name in self._classes]

    def _over_positions(self, losses: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        return tf.reduce_mean(tf.where(targets >= 0, losses, 0.0), [1, 2])

    def _share_of(self, hits: tf.Tensor, y_true: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(hits) / tf.reduce_sum(tf.cast(y_true >= 0, tf.float32))

    def score(self, predictions: Iterable[Prediction]) -> dict[str, float]:
        counts = np.zeros((3, len(self._classes)), np.int64)
        for prediction in predictions:
            targets = prediction.batch["targets"]
            y_true, y_pred = (
                targets[targets >= 0],
                self._predicted_classes(prediction)[targets >= 0],
            )
            for row, found in zip(counts, (y_true, y_pred, y_true[y_true == y_pred]), strict=True):
                row += np.bincount(found, minlength=len(row))
        present, predicted, hits = counts
        unions = present + predicted - hits
        # A class that is in neither the truth nor the prediction has no IoU.
        ious = {
            name: hit / union
            for name, hit, union in zip(self._metrics_by_class(), hits, unions, strict=True)
            if union
        }
        occurs = present > 0
        own = {
            "mean_iou": float(np.mean(hits[occurs] / unions[occurs])),
            "accuracy": hits.sum() / max(1, present.sum()),
        }
        return own | ious | self._more.finish()

    def pictures(self, predictions: Iterable[Prediction]) -> dict[str, "Figure"]:
        from matplotlib.figure import Figure

        examples = (
            example
            for batch, outputs, _ in predictions
            for example in zip(batch["inputs"], batch["targets"], outputs, strict=True)
        )
        shown = list(itertools.islice(examples, _IMAGES_SHOWN))
        figure = Figure((0.5 + 1.9 * len(shown), 6.2), layout="constrained")
        figure.suptitle("Masks over their images")
        grid = figure.subplots(
            3, len(shown), squeeze=False, subplot_kw={"xticks": [], "yticks": []}
        )
        for column, (image, truth, outputs) in zip(grid.T, shown, strict=True):
            masks = (np.zeros_like(truth), truth, self._probabilities(outputs).argmax(-1))
            for axes, mask in zip(column, masks, strict=True):
                axes.imshow(self._overlay(image, mask))
        for axes, label in zip(grid[:, 0], ("image", "true", "predicted"), strict=True):
            axes.set_ylabel(label)
        return {"overlays": figure}

    def _overlay(self, image: Array, mask: Array) -> Array:
        image = (image - image.min()) / (np.ptp(image) or 1)
        tinted = (1 - _OPACITY) * image + _OPACITY * colours(len(self._classes))[mask] / 255
        return np.asarray(np.where(mask[..., None] > 0, tinted, image))

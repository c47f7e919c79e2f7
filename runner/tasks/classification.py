from collections.abc import Iterable, Sequence

import numpy as np
import tensorflow as tf
from matplotlib.figure import Figure

from runner.constraints import Fraction, NonNegative
from runner.errors import ConfigError
from runner.spec import Spec
from runner.tasks import classification_pictures
from runner.tasks.task import Prediction, Tensors


class Classification:
    """One class for each example: cross-entropy on logits, scored by accuracy."""

    terms: Sequence[str] = ("cross_entropy",)
    metrics: Sequence[str] = ("accuracy",)

    def __init__(
        self,
        spec: Spec,
        *,
        label_smoothing: Fraction = 0.0,
        class_weights: list[NonNegative] | None = None,
    ) -> None:
        if class_weights is not None and len(class_weights) != spec.outputs:
            raise ConfigError(
                f"task.class_weights has {len(class_weights)} values, but the data has "
                f"{spec.outputs} classes. Give one for each of: {', '.join(spec.classes)}."
            )
        self.output_shape: tuple[int, ...] = (spec.outputs,)
        self._classes = spec.classes or [str(index) for index in range(spec.outputs)]
        self._smoothing, self._class_weights = label_smoothing, class_weights

    def losses(self, batch: Tensors, outputs: tf.Tensor) -> Tensors:
        classes = self.output_shape[0]
        spread = self._smoothing / classes
        wanted = tf.one_hot(batch["targets"], classes, 1 - self._smoothing + spread, spread)
        loss = tf.nn.softmax_cross_entropy_with_logits(wanted, outputs)
        if self._class_weights is not None:
            loss *= tf.gather(tf.constant(self._class_weights, tf.float32), batch["targets"])
        return {"cross_entropy": loss}

    def score(self, predictions: Iterable[Prediction]) -> dict[str, float]:
        hits = [each.outputs.argmax(-1) == each.batch["targets"] for each in predictions]
        return {"accuracy": float(np.concatenate(hits).mean())}

    def pictures(self, predictions: Iterable[Prediction]) -> dict[str, Figure]:
        return classification_pictures.pictures(predictions, self._classes)

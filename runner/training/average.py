"""A moving average of the weights. Keras's own has no warm-up and no batch-norm statistics."""

from collections.abc import Sequence

import keras
import numpy as np
import tensorflow as tf

from runner.core.source import Array
from runner.nn.variables import variables_like


def warmed_up_decay(decay: float, updates: Array) -> Array:
    """The decay after so many updates: low at first, so that the start is soon forgotten."""
    return np.asarray(np.minimum(decay, (1 + updates) / (10 + updates)))


class WeightAverage:
    def __init__(self, weights: Sequence[keras.Variable]) -> None:
        self._weights = weights
        self.shadows = variables_like(weights)

    def update(self, decay: tf.Tensor) -> None:
        for shadow, weight in zip(self.shadows, self._weights, strict=True):
            if shadow.dtype.is_floating:
                # In this form the shadow of a frozen weight stays exactly equal to it.
                shadow.assign_sub(tf.cast(1 - decay, shadow.dtype) * (shadow - weight.value))
            else:
                shadow.assign(weight.value)

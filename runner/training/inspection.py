"""What one step did to each tensor. The tensors stay on the device, and only summaries leave it.

The step itself is the one that always runs, so looking at it does not change the weights.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import keras
import tensorflow as tf

from runner.nn.variables import unique_names

_BINS = 64


class Histogram(NamedTuple):
    """Counts in bins of equal width."""

    low: float
    high: float
    counts: list[int]


@dataclass(frozen=True)
class Inspection:
    names: list[str]
    before: list[tf.Tensor]
    after: list[tf.Tensor]
    gradients: list[tf.Tensor]
    """The gradients of the total loss, before any clipping. A model's own step shows none."""

    @classmethod
    def of(
        cls,
        variables: Sequence[keras.Variable],
        before: list[tf.Tensor],
        gradients: list[tf.Tensor],
    ) -> "Inspection":
        dense = list(map(tf.convert_to_tensor, gradients))
        return cls(unique_names(variables), before, snapshot(variables), dense)

    def gradient_norms(self) -> dict[str, float]:
        return dict(zip(self.names, map(_norm, self.gradients), strict=True))

    def update_ratios(self) -> dict[str, float]:
        """The norm of each update over that of its tensor. A tensor of zeros has no ratio."""
        tensors = zip(self.names, self.before, self.after, strict=True)
        return {name: _norm(new - old) / size for name, old, new in tensors if (size := _norm(old))}

    def histograms(self) -> dict[str, Histogram]:
        return {
            f"{kind}/{name}": _histogram(tensor)
            for kind, tensors in {"weights": self.after, "gradients": self.gradients}.items()
            for name, tensor in zip(self.names, tensors, strict=False)
            if tf.reduce_all(tf.math.is_finite(tensor))
        }


def snapshot(variables: Sequence[keras.Variable]) -> list[tf.Tensor]:
    return [tf.identity(tf.convert_to_tensor(variable)) for variable in variables]


def _norm(tensor: tf.Tensor) -> float:
    return float(tf.sqrt(2 * tf.nn.l2_loss(tensor)))


def _histogram(tensor: tf.Tensor) -> Histogram:
    low, high = float(tf.reduce_min(tensor)), float(tf.reduce_max(tensor))
    # Scaled first, so that neither a constant nor a huge tensor makes a bin of impossible width.
    size = max(abs(low), abs(high)) or 1.0
    bounds = [low / size, max(high / size, low / size + 1e-4)]
    counts = tf.histogram_fixed_width(tensor / size, bounds, _BINS)
    return Histogram(low, high, counts.numpy().tolist())

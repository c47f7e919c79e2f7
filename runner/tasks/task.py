"""What the runner asks of a task."""

from collections.abc import Iterable, Sequence
from typing import Protocol

import tensorflow as tf

from runner.source import Array, Batch

Tensors = dict[str, tf.Tensor]
Predictions = Iterable[tuple[Batch, Array]]


class Task(Protocol):
    terms: Sequence[str]
    """The names of the losses. Their sum is the data loss."""
    metrics: Sequence[str]
    """The names of the scores, `loss` among them."""
    output_shape: tuple[int, ...]
    """What the model must give for one example."""

    def losses(self, batch: Tensors, outputs: tf.Tensor) -> Tensors:
        """Each term, for each example."""

    def score(self, predictions: Predictions) -> dict[str, float]:
        """Each metric, over a whole split."""

"""What the runner asks of a task."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

import tensorflow as tf
from matplotlib.figure import Figure

from runner.source import Array, Batch

Tensors = dict[str, tf.Tensor]


class Prediction(NamedTuple):
    batch: Batch
    outputs: Array
    losses: Array
    """Each example's data loss."""


class Task(Protocol):
    terms: Sequence[str]
    """The names of the losses. Their sum is the data loss."""
    metrics: Sequence[str]
    """The names of the scores."""
    output_shape: tuple[int, ...]
    """What the model must give for one example."""

    def losses(self, batch: Tensors, outputs: tf.Tensor) -> Tensors:
        """Each term, for each example."""

    def score(self, predictions: Iterable[Prediction]) -> dict[str, float]:
        """Each metric, over a whole split."""

    def pictures(self, predictions: Iterable[Prediction]) -> dict[str, Figure]:
        """What a person should look at, by name, for a whole split."""

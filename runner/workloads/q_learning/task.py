from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, ClassVar

import keras
import tensorflow as tf

from runner.core.constraints import Count, Factor
from runner.core.source import Array
from runner.core.spec import Spec, TargetKind
from runner.core.task import Prediction, TaskExtras, Tensors
from runner.nn.variables import forward, variables_like
from runner.tasks import keras_parts
from runner.tasks.probabilistic import require_target


class QLearning(TaskExtras):
    """Q-learning: fits an action's value to its reward plus a target network's next value."""

    target: ClassVar[TargetKind] = "actions"
    terms: Sequence[str] = ("td_loss",)
    metrics: Sequence[str] = ("return", "episode_length")

    def __init__(
        self, spec: Spec, *, discount: Factor = 0.99, target_every: Count = 128, loss: Any = None
    ) -> None:
        require_target(spec, self.target)
        self.output_shape, self.update_every = spec.output_shape, target_every
        self._discount, self._loss = discount, keras_parts.keras_loss(loss or "huber")

    @property
    def decoding(self) -> dict[str, Any]:
        return {"kind": "actions"}

    def attach(self, model: keras.Model) -> list[tf.Variable]:
        self._copies = variables_like(model.weights)
        self._target_network: Callable[[Any], Any] = partial(forward, model, self._copies)
        return self._copies

    def score_with(self, network: Callable[[Array], Array]) -> None:
        self._target_network = lambda inputs: network(inputs.numpy())

    def update(self, weights: Sequence[tf.Variable]) -> None:
        for copy, weight in zip(self._copies, weights, strict=True):
            copy.assign(weight)

    def losses(self, batch: Tensors, outputs: tf.Tensor) -> Tensors:
        # An episode that was only cut off by a time limit would have gone on, so it has a future.
        future = tf.where(
            batch["terminated"], 0.0, tf.reduce_max(self._target_network(batch["next_inputs"]), -1)
        )
        wanted = tf.stop_gradient(batch["rewards"] + self._discount * future)
        taken = tf.reduce_sum(outputs * tf.one_hot(batch["targets"], outputs.shape[-1]), -1)
        return {"td_loss": self._loss.call(wanted[:, None], taken[:, None])}

    def score(self, predictions: Iterable[Prediction]) -> dict[str, float]:
        earned, steps, episodes = 0.0, 0, 0
        for batch, _, _ in predictions:
            earned += float(batch["rewards"].sum(dtype=float))
            steps, episodes = steps + len(batch["ended"]), episodes + int(batch["ended"].sum())
        return {"return": earned / episodes, "episode_length": steps / episodes}

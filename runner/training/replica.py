"""What one replica computes from its share of a batch. It changes no variable."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import keras
import tensorflow as tf

from runner.tasks.task import Task, Tensors

REGULARISATION = "reg_loss"


class Proposal(NamedTuple):
    """Summed over the replicas, the losses and gradients are those of the whole batch."""

    losses: Tensors
    gradients: list[tf.Tensor]
    statistics: dict[int, tf.Tensor]
    """New values of non-trainable weights, by their place in `model.weights`."""


@dataclass(frozen=True)
class Replica:
    model: keras.Model
    task: Task
    trainable: Sequence[keras.Variable]
    micro_batches: int
    replicas: int
    seed_states: Sequence[keras.Variable]

    def propose(
        self, share: Tensors, key: tf.Tensor, replica: tf.Tensor, scale: tf.Tensor | None = None
    ) -> Proposal:
        """The gradients are those of the loss times `scale`."""
        if self.micro_batches == 1:
            return self._micro_batch(share, key, replica, scale, {})
        parts = {
            name: tf.reshape(values, [self.micro_batches, -1, *values.shape[1:]])
            for name, values in share.items()
        }

        def compute(index: tf.Tensor, statistics: dict[int, tf.Tensor]) -> Proposal:
            part = {name: values[index] for name, values in parts.items()}
            return self._micro_batch(part, key, replica + index * self.replicas, scale, statistics)

        def accumulate(index: tf.Tensor, total: Proposal) -> tuple[tf.Tensor, Proposal]:
            new = compute(index, total.statistics)
            losses, gradients = tf.nest.map_structure(tf.add, total[:2], new[:2])
            return index + 1, Proposal(losses, gradients, new.statistics)

        first = compute(tf.constant(0, tf.int64), {})
        # One after the other, or they would save no memory.
        with tf.control_dependencies(first.gradients):
            second = tf.identity(tf.constant(1, tf.int64))
        total: Proposal = tf.while_loop(
            lambda index, _: index < self.micro_batches,
            accumulate,
            (second, first),
            parallel_iterations=1,
        )[1]
        return total

    def _micro_batch(
        self,
        batch: Tensors,
        key: tf.Tensor,
        part: tf.Tensor,
        scale: tf.Tensor | None,
        statistics: dict[int, tf.Tensor],
    ) -> Proposal:
        weights = self.model.weights
        sources = [variable.value for variable in self.trainable]
        with tf.GradientTape() as tape:
            values = [statistics.get(index, weight.value) for index, weight in enumerate(weights)]
            given = [*zip(weights, values, strict=True), *self._seeds(key, part)]
            with keras.StatelessScope(given, collect_losses=True) as scope:
                before = list(map(scope.get_current_value, weights))
                losses = self._losses(batch)
            total = tf.add_n(list(losses.values()))
        gradients = tape.gradient(total, sources, scale, unconnected_gradients="zero")
        after = enumerate(map(scope.get_current_value, weights))
        return Proposal(
            losses,
            [tf.convert_to_tensor(gradient) for gradient in gradients],
            {index: value for index, value in after if value is not before[index]},
        )

    def _losses(self, batch: Tensors) -> Tensors:
        """This part's share of each mean loss over the global batch."""
        outputs = tf.cast(self.model(batch["inputs"], training=True), tf.float32)
        means = {
            name: tf.reduce_mean(each) for name, each in self.task.losses(batch, outputs).items()
        }
        own = [tf.reduce_sum(tf.cast(loss, tf.float32)) for loss in self.model.losses]
        means[REGULARISATION] = tf.add_n(own) if own else tf.zeros([])
        parts = self.micro_batches * self.replicas
        return means if parts == 1 else {name: mean / parts for name, mean in means.items()}

    def _seeds(self, key: tf.Tensor, part: tf.Tensor) -> list[tuple[keras.Variable, tf.Tensor]]:
        """A distinct seed for each random layer, in each part of the batch, at each step."""
        states = self.seed_states
        return [
            (state, tf.cast(key + tf.stack([part * len(states) + index, 0]), state.dtype))
            for index, state in enumerate(states)
        ]

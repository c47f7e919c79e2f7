"""What one replica computes from its shard of a batch. It changes no variable."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import keras
import tensorflow as tf

from runner.core.source import Augment
from runner.core.task import Task, Tensors
from runner.learners.learner import Learner
from runner.nn.rnn_state import RnnState

DISTILLATION = "distill_loss"

REGULARISATION = "reg_loss"
ROW = "step/row"


@dataclass(frozen=True)
class Distillation:
    teacher: Callable[[tf.Tensor], tf.Tensor]
    """From inputs to logits."""
    student: Callable[[tf.Tensor], tf.Tensor]
    """From the model's outputs to logits."""
    weight: float
    temperature: float

    def soft_targets(self, inputs: tf.Tensor) -> tf.Tensor:
        return tf.nn.softmax(self.teacher(inputs) / self.temperature)

    def loss(self, soft_targets: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        logits = self.student(outputs) / self.temperature
        return self.weight * tf.nn.softmax_cross_entropy_with_logits(soft_targets, logits)


@dataclass(frozen=True)
class Method:
    """What a run adds to plain training."""

    augment: Augment | None = None
    learner: Learner = field(default_factory=Learner)
    distillation: Distillation | None = None


class ReplicaOutput(NamedTuple):
    """Summed over the replicas, all but the statistics are those of the whole batch."""

    losses: Tensors
    gradients: list[tf.Tensor]
    rnn_state: list[tf.Tensor]
    """The RNN state that this part's rows ended in, with zeros for the other rows."""
    statistics: dict[int, tf.Tensor]
    """New values of non-trainable weights, by their index in `model.weights`."""

    def with_mean_statistics(self, parts: int) -> "ReplicaOutput":
        """Turn the statistics of a sum of `parts` outputs into means."""
        sums = self.statistics.items()
        means = {index: tf.cast(total / parts, total.dtype) for index, total in sums}
        return self._replace(statistics=means)


@dataclass(frozen=True)
class Replica:
    model: keras.Model
    task: Task
    method: Method
    trainable: Sequence[keras.Variable]
    micro_batches: int
    batch_shards: int
    replicas: int
    seed_states: Sequence[keras.Variable]
    rnn_state: Sequence[tf.Variable]

    def propose(
        self, share: Tensors, key: tf.Tensor, replica: tf.Tensor, scale: tf.Tensor | None = None
    ) -> ReplicaOutput:
        """The losses and gradients of a share of the batch. The gradients are times `scale`."""
        if self.batch_shards > 1:
            return self._in_batch_shards(share, key, scale)
        if self.micro_batches > 1:
            return self._in_micro_batches(share, key, replica, scale)
        return self._part(share, key, replica, scale, {})

    def _in_batch_shards(
        self, batch: Tensors, key: tf.Tensor, scale: tf.Tensor | None
    ) -> ReplicaOutput:
        count = self.batch_shards
        split = {name: tf.split(values, count) for name, values in batch.items()}
        shards = ({name: split[name][index] for name in split} for index in range(count))
        outputs = [
            self._part(shard, key, tf.constant(index, tf.int64), scale, {})
            for index, shard in enumerate(shards)
        ]
        total: ReplicaOutput = tf.nest.map_structure(lambda *parts: tf.add_n(parts), *outputs)
        return total.with_mean_statistics(count)

    def _in_micro_batches(
        self, share: Tensors, key: tf.Tensor, replica: tf.Tensor, scale: tf.Tensor | None
    ) -> ReplicaOutput:
        parts = {
            name: tf.reshape(values, [self.micro_batches, -1, *values.shape[1:]])
            for name, values in share.items()
        }

        def compute(index: tf.Tensor, statistics: dict[int, tf.Tensor]) -> ReplicaOutput:
            part = {name: values[index] for name, values in parts.items()}
            return self._part(part, key, replica + index * self.replicas, scale, statistics)

        def accumulate(index: tf.Tensor, total: ReplicaOutput) -> tuple[tf.Tensor, ReplicaOutput]:
            new = compute(index, total.statistics)
            losses, gradients, rnn_state = tf.nest.map_structure(tf.add, total[:3], new[:3])
            return index + 1, ReplicaOutput(losses, gradients, rnn_state, new.statistics)

        first = compute(tf.constant(0, tf.int64), {})
        # Otherwise the first two would overlap, and save no memory.
        with tf.control_dependencies(first.gradients):
            second = tf.identity(tf.constant(1, tf.int64))
        total: ReplicaOutput = tf.while_loop(
            lambda index, _: index < self.micro_batches,
            accumulate,
            (second, first),
            parallel_iterations=1,
        )[1]
        return total

    def _part(
        self,
        batch: Tensors,
        key: tf.Tensor,
        part: tf.Tensor,
        scale: tf.Tensor | None,
        statistics: dict[int, tf.Tensor],
    ) -> ReplicaOutput:
        weights, distillation = self.model.weights, self.method.distillation
        sources = [variable.value for variable in self.trainable]
        soft_targets = distillation.soft_targets(batch["inputs"]) if distillation else None
        initial = [tf.gather(state, batch[ROW]) for state in self.rnn_state]
        with tf.GradientTape() as tape, RnnState(self.model).starting_from(initial) as final:
            values = [statistics.get(index, weight.value) for index, weight in enumerate(weights)]
            values = self.method.learner.constrained(values)
            given = [*zip(weights, values, strict=True), *self._seeds(key, part)]
            with keras.StatelessScope(given, collect_losses=True) as scope:
                before = list(map(scope.get_current_value, weights))
                losses = self._losses(batch, soft_targets)
            total = tf.add_n(list(losses.values()))
        gradients = tape.gradient(total, sources, scale, unconnected_gradients="zero")
        after = enumerate(map(scope.get_current_value, weights))
        return ReplicaOutput(
            losses,
            [tf.convert_to_tensor(gradient) for gradient in gradients],
            [
                tf.scatter_nd(batch[ROW][:, None], state, whole.shape)
                for state, whole in zip(final, self.rnn_state, strict=True)
            ],
            {index: value for index, value in after if value is not before[index]},
        )

    def _losses(self, batch: Tensors, soft_targets: tf.Tensor | None) -> Tensors:
        """This part's share of each mean loss over the global batch."""
        outputs = tf.cast(self.model(batch["inputs"], training=True), tf.float32)
        own = [tf.reduce_sum(tf.cast(loss, tf.float32)) for loss in self.model.losses]
        terms = self.task.losses(batch, outputs)
        if self.method.distillation:
            terms = terms | {DISTILLATION: self.method.distillation.loss(soft_targets, outputs)}
        means = {name: tf.reduce_mean(losses) for name, losses in terms.items()}
        means[REGULARISATION] = tf.add_n(own) if own else tf.zeros([])
        parts = self.micro_batches * self.batch_shards * self.replicas
        return means if parts == 1 else {name: mean / parts for name, mean in means.items()}

    def _seeds(self, key: tf.Tensor, part: tf.Tensor) -> list[tuple[keras.Variable, tf.Tensor]]:
        """A distinct seed for each random layer, in each part of the batch, at each step."""
        states = self.seed_states
        return [
            (state, tf.cast(key + tf.stack([part * len(states) + index, 0]), state.dtype))
            for index, state in enumerate(states)
        ]

"""What one replica computes from its shard of a batch. It changes no weight."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from runner.core.batch import Nested, nest, select
from runner.core.source import Augment
from runner.core.task import Task, Tensors
from runner.learners.learner import Learner
from runner.nn.gradients import Gradient, add_gradients, is_sparse
from runner.nn.op_internals import is_in_control_flow, join_outputs
from runner.nn.rnn_state import RnnState
from runner.nn.row_mixing import keeps_rows_apart, with_plain_ops
from runner.nn.variables import in_float32
from runner.training.adapter import adapter_of

DISTILLATION = "distill_loss"
REGULARISATION = "reg_loss"
ROW = "step/row"

Assignment = tuple[keras.Variable, tf.Tensor]


@dataclass(frozen=True)
class Distillation:
    teacher: Callable[[Nested], tf.Tensor]
    """From inputs to logits."""
    student: Callable[[tf.Tensor], tf.Tensor]
    """From the model's outputs to logits."""
    weight: float
    temperature: float

    def soft_targets(self, inputs: Nested) -> tf.Tensor:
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
    metrics: Tensors
    gradients: list[Gradient]
    rnn_state: list[tf.Tensor]
    """The RNN state that this part's rows ended in, with zeros for the other rows."""
    statistics: dict[int, tf.Tensor]
    """New values of the variables that the model assigned, by their index in `assignable`."""
    metric_state: list[tf.Tensor]
    """What the Keras metrics have summed up in this epoch."""

    def with_mean_statistics(self, parts: int) -> "ReplicaOutput":
        """Turn the statistics of a sum of `parts` outputs into means."""
        sums = self.statistics.items()
        means = {index: tf.cast(total / parts, total.dtype) for index, total in sums}
        return self._replace(statistics=means)

    def plus(self, other: "ReplicaOutput") -> "ReplicaOutput":
        """With a later micro-batch added, which began from this one's statistics and sums."""
        total = tf.nest.map_structure(lambda *parts: add_gradients(parts), self[:-2], other[:-2])
        return ReplicaOutput._make([*total, *other[-2:]])


@dataclass(frozen=True)
class Replica:
    model: keras.Model
    task: Task
    method: Method
    trainable: Sequence[keras.Variable]
    micro_batches: int
    batch_shards: int
    """The parts in which the model is called. The losses see them joined again."""
    replicas: int
    seed_states: Sequence[keras.Variable]
    rnn_state: Sequence[tf.Variable]
    metric_state: Sequence[tf.Variable]
    assignable: list[keras.Variable]
    """The model's weights, and then any other variable that the step turns out to assign."""
    keeps_sparse: bool = False
    """Whether an embedding's gradient stays sparse, as under `fit`."""
    unconnected: set[int] = field(default_factory=set)
    """The indices in `trainable` of those that turn out to have no gradient."""

    @property
    def parts(self) -> int:
        return self.micro_batches * self.replicas

    def compute_gradients(
        self, share: Tensors, key: tf.Tensor, replica: tf.Tensor, scale: tf.Tensor | None = None
    ) -> ReplicaOutput:
        """The losses and gradients of a share of the batch. The gradients are times `scale`."""
        sums = list(map(tf.convert_to_tensor, self.metric_state))
        if self.replicas > 1:  # Theirs are added up, so only one brings the earlier steps'.
            sums = [tf.where(tf.equal(replica, 0), each, tf.zeros_like(each)) for each in sums]
        if self.micro_batches > 1:
            return self._in_micro_batches(share, key, replica, scale, sums)
        return self._compute_part(share, key, replica, scale, {}, sums)

    def keeps_rows_apart(self, batch: Tensors, key: tf.Tensor) -> bool:
        """Whether the model may be called on shards. Call it in a trace with an open batch size."""
        ops = tf.compat.v1.get_default_graph().get_operations
        with _StepScope([], self._seeds(key, key[0])) as scope, with_plain_ops():
            first = len(ops())
            results = self._call_model(batch)
            inside = ops()[first:]
            assigns = scope.assigned.keys() - map(id, self.seed_states)
            outputs, _ = tf.nest.map_structure(
                lambda whole: join_outputs([whole], tf.identity), results
            )
            first = len(ops())
            self._compute_losses(batch, outputs, None)
        # A loss might read what a layer has kept of its last call, which is only one shard.
        read = [tensor for op in ops()[first:] for tensor in op.inputs]
        is_reached = set(inside) & {each.op for each in read if not each.shape.is_fully_defined()}
        return not (assigns or is_reached) and keeps_rows_apart(inside, tf.nest.flatten(results))

    def _in_micro_batches(
        self,
        share: Tensors,
        key: tf.Tensor,
        replica: tf.Tensor,
        scale: tf.Tensor | None,
        sums: list[tf.Tensor],
    ) -> ReplicaOutput:
        parts = {name: _split_rows(values, self.micro_batches) for name, values in share.items()}

        def compute(index: tf.Tensor, *carried: Any) -> ReplicaOutput:
            part = {name: values[index] for name, values in parts.items()}
            return self._compute_part(part, key, replica + index * self.replicas, scale, *carried)

        def accumulate(index: tf.Tensor, total: ReplicaOutput) -> tuple[tf.Tensor, ReplicaOutput]:
            return index + 1, total.plus(compute(index, total.statistics, total.metric_state))

        def after(total: ReplicaOutput, index: int) -> tf.Tensor:
            # Otherwise two micro-batches would overlap, and save no memory.
            with tf.control_dependencies(tf.nest.flatten(total.gradients, expand_composites=True)):
                return tf.identity(tf.constant(index, tf.int64))

        total: ReplicaOutput = compute(tf.constant(0, tf.int64), {}, sums)
        if any(map(is_sparse, total.gradients)):  # They grow, which a loop's variables may not.
            for index in range(1, self.micro_batches):
                _, total = accumulate(after(total, index), total)
            return total
        accumulated: ReplicaOutput = tf.while_loop(
            lambda index, _: index < self.micro_batches,
            accumulate,
            (after(total, 1), total),
            parallel_iterations=1,
        )[1]
        return accumulated

    def _compute_part(
        self,
        batch: Tensors,
        key: tf.Tensor,
        part: tf.Tensor,
        scale: tf.Tensor | None,
        statistics: dict[int, tf.Tensor],
        sums: list[tf.Tensor],
    ) -> ReplicaOutput:
        weights, distillation = self.model.weights, self.method.distillation
        summing = [variable for variable, _ in adapter_of(self.task).metric_state]
        sources = [variable.value for variable in self.trainable]
        soft_targets = distillation.soft_targets(nest(batch, "inputs")) if distillation else None
        with tf.GradientTape() as tape:
            values = [
                _as_assigned(weight, statistics[index]) if index in statistics else weight.value
                for index, weight in enumerate(weights)
            ]
            values = self.method.learner.constrain(values)
            latest = statistics | dict(enumerate(values))
            given = [(self.assignable[index], value) for index, value in latest.items()]
            given += zip(summing, sums, strict=True)
            with _StepScope(given, self._seeds(key, part)) as scope:
                outputs, final = _in_shards(self._call_model, batch, self.batch_shards)
                losses, metrics = self._compute_losses(batch, outputs, soft_targets)
            total = tf.add_n(list(losses.values()))
        known = set(map(id, [*self.assignable, *summing, *self.seed_states]))
        self.assignable.extend(new for new in scope.assigned.values() if id(new) not in known)
        gradients = tape.gradient(total, sources, scale)
        for index, source in enumerate(sources):
            if gradients[index] is None:
                self.unconnected.add(index)
                gradients[index] = tf.zeros_like(source)
            elif not is_sparse(gradients[index]):
                # Flattening inputs of a free length loses it, and a loop's variables must keep it.
                gradients[index].set_shape(source.shape)
        return ReplicaOutput(
            losses,
            metrics,
            gradients if self.keeps_sparse else list(map(tf.convert_to_tensor, gradients)),
            [
                tf.scatter_nd(batch[ROW][:, None], state, whole.shape)
                for state, whole in zip(final, self.rnn_state, strict=True)
            ],
            {
                index: scope.get_current_value(variable)
                for index, variable in enumerate(self.assignable)
                if id(variable) in scope.assigned
            },
            list(map(scope.get_current_value, summing)),
        )

    def _call_model(self, batch: Tensors) -> tuple[Nested, list[tf.Tensor]]:
        """The model's outputs, and the RNN state that it ends in."""
        initial = [tf.gather(state, batch[ROW]) for state in self.rnn_state]
        with RnnState(self.model).starting_from(initial) as final:
            return self.model(nest(batch, "inputs"), training=True), final

    def _compute_losses(
        self, batch: Tensors, outputs: Nested, soft_targets: tf.Tensor | None
    ) -> tuple[Tensors, Tensors]:
        """This part's share of each mean loss and of each metric, over the global batch."""
        terms, regularisation, metrics = adapter_of(self.task).step_losses(
            self.model, batch, outputs, self.parts
        )
        if (distillation := self.method.distillation) and soft_targets is not None:
            terms = terms | {DISTILLATION: distillation.loss(soft_targets, in_float32(outputs))}
        means = {name: tf.reduce_mean(losses) for name, losses in terms.items()}
        return self._divide_among_parts(
            means | {REGULARISATION: regularisation}
        ), self._divide_among_parts(metrics)

    def _divide_among_parts(self, means: Tensors) -> Tensors:
        parts = self.parts
        return means if parts == 1 else {name: mean / parts for name, mean in means.items()}

    def _seeds(self, key: tf.Tensor, part: tf.Tensor) -> list[Assignment]:
        """A distinct seed for each random layer, in each part of the batch, at each step."""
        states = self.seed_states
        return [
            (state, tf.cast(key + tf.stack([part * len(states) + index, 0]), state.dtype))
            for index, state in enumerate(states)
        ]


class _StepScope(keras.StatelessScope):  # type: ignore[misc]
    """Collects what the model assigns, so that a step which is not finite changes nothing.

    Only a real variable carries a seed from one turn of a loop to the next, so a seed that is drawn
    in a loop or a branch is handed to its variable.
    """

    def __init__(self, given: list[Assignment], seeds: list[Assignment]) -> None:
        super().__init__([*given, *seeds], collect_losses=True)
        self.assigned: dict[int, keras.Variable] = {}
        self._graph = tf.compat.v1.get_default_graph()
        self._seeds = {id(state) for state, _ in seeds}

    def get_current_value(self, variable: keras.Variable) -> Any:
        key = id(variable)
        if key in self._seeds and key in self.state_mapping and is_in_control_flow(self._graph):
            seed = self.state_mapping.pop(key)
            with self._graph.as_default():
                variable.value.assign(seed)
        return super().get_current_value(variable)

    def add_update(self, update: Assignment) -> None:
        variable, value = update
        if id(variable) in self._seeds and id(variable) not in self.state_mapping:
            variable.value.assign(value)
        else:
            self.assigned[id(variable)] = variable
            super().add_update((variable, _as_assigned(variable, value)))


def _as_assigned(variable: keras.Variable, value: tf.Tensor) -> tf.Tensor:
    """As after a real assignment, a gradient goes to the variable, not to what made the value."""
    value = tf.stop_gradient(value)
    if not (variable.trainable and value.dtype.is_floating):
        return value
    earlier = tf.cast(variable.value, value.dtype)
    return value + (earlier - tf.stop_gradient(earlier))


def _in_shards(call: Callable[[Tensors], Any], batch: Tensors, count: int) -> Any:
    """What `call` gives for the batch, from `count` calls that TensorFlow can run side by side."""
    if count == 1:
        return call(batch)
    batch = select(batch, "inputs") | select(batch, ROW)
    rows = keras.ops.shape(next(iter(batch.values())))[0]
    is_even = isinstance(rows, int) and rows % count == 0
    if not is_even:
        batch = topped_up(batch, count)
    split = {name: tf.split(values, count) for name, values in batch.items()}
    results = [call({name: split[name][index] for name in split}) for index in range(count)]

    def keep(joined: tf.Tensor) -> tf.Tensor:
        if is_even:
            return joined
        return joined[: keras.ops.shape(joined)[0] * rows // (rows + -rows % count)]

    return tf.nest.map_structure(lambda *parts: join_outputs(parts, keep), *results)


def topped_up(batch: Tensors, parts: int) -> Tensors:
    """The batch with its own first rows added, until it divides evenly into `parts`."""
    count = keras.ops.shape(next(iter(select(batch, "inputs").values())))[0]
    rows = tf.range(count + -count % parts) % count
    return {name: tf.gather(values, rows) for name, values in batch.items()}


def _split_rows(values: tf.Tensor, count: int) -> tf.Tensor:
    """The rows in `count` equal parts, along a new first axis."""
    sizes = keras.ops.shape(values)
    return tf.reshape(values, [count, sizes[0] // count, *sizes[1:]])

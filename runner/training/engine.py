"""Running N steps on the training state as one graph call."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from runner.backends.backend import Backend
from runner.core.source import Array, Batch
from runner.core.task import Task, Tensors
from runner.nn.fast_paths import convolving_in_lanes, faster_on_cpu, fused
from runner.nn.graphs import Graph
from runner.nn.variables import all_layers, seed_states, takes_l2
from runner.training.replica import (
    DISTILLATION,
    REGULARISATION,
    ROW,
    Method,
    Replica,
    ReplicaOutput,
)
from runner.training.state import StepConfig, TrainingState
from runner.utils.buffers import filled

GRADIENT_NORM = "gradient_norm"

_NUMBERS, _KEY, _COUNT = "step/numbers", "step/key", "step/count"
_AUGMENTATION = (1 << 30, 0)  # Added to a step's key, it gives a seed that no layer has.
_MOST_BUFFER_BYTES = 16 << 20


class StepInputs(NamedTuple):
    """The numbers that a step is given besides its batch. Each has a row for every step."""

    rate: Any
    average_decay: Any
    l2: Any
    clip_norm: Any
    key: Any


class Steps(NamedTuple):
    """What one graph call did. It ends early, and changes nothing more, at a non-finite step."""

    values: dict[str, Array]
    """Each loss term and the gradient norm, for every step that was made or skipped."""
    refused: dict[str, float] | None
    """The same for the non-finite step."""
    gradients: list[tf.Tensor]
    """The last step's, before clipping and still on the device."""


class Engine(TrainingState):
    def __init__(
        self,
        backend: Backend,
        model: keras.Model,
        trainable: Sequence[keras.Variable],
        task: Task,
        optimizer: keras.Optimizer,
        step_config: StepConfig,
        method: Method | None = None,
    ) -> None:
        method = method or Method()
        super().__init__(backend, model, trainable, task, optimizer, step_config, method)
        self.terms = [*task.terms, *[DISTILLATION] * bool(method.distillation)]
        self._columns = [*self.terms, REGULARISATION, GRADIENT_NORM]
        has_batch_norm = keras.layers.BatchNormalization in map(type, all_layers(model))
        self.replica = Replica(
            model,
            task,
            method,
            trainable,
            step_config.micro_batches,
            1 if has_batch_norm else step_config.lanes,
            backend.replicas,
            seed_states(model),
            self._others["carry"],
        )
        # XLA compiles for one device. With several, each replica's part is compiled instead.
        is_single = backend.replicas == 1
        self._graph = Graph(self._steps, xla=step_config.xla and is_single)
        self._propose = self.replica.propose
        self.steps_per_second = 0.0
        """As last measured by whoever feeds it, which tells them how many to ask for at once."""
        if step_config.xla and not is_single:
            self._propose = tf.function(self._propose, jit_compile=True, autograph=False)

    def capacity(self, batch: Batch) -> int:
        """The most steps in one call, for batches like this one."""
        size = sum(values.nbytes for values in batch.values())
        return max(1, min(self.step_config.steps_per_call, _MOST_BUFFER_BYTES // size))

    def trace(self, batches: Batch, step_inputs: StepInputs) -> Any:
        """Build the graph, so that a model which cannot train says so before a run begins."""
        return self._graph.traced or self._graph.trace(self._graph_inputs(batches, step_inputs))

    def run(self, batches: Batch, step_inputs: StepInputs) -> Steps:
        tried, finite, table, gradients = self._graph(self._graph_inputs(batches, step_inputs))
        self.refresh_evaluated()
        rows = table.numpy()[: tried.numpy()]
        refused = None
        if not finite.numpy():
            rows, refused = rows[:-1], dict(zip(self._columns, rows[-1].tolist(), strict=True))
        return Steps(dict(zip(self._columns, rows.T, strict=True)), refused, gradients)

    def prepared(self, batch: Tensors, key: tf.Tensor) -> Tensors:
        """A step's whole batch as the replicas get it, so that their number changes no draw."""
        if self.method.augment:
            batch = self.method.augment(batch, key + _AUGMENTATION)
        return batch | {ROW: tf.range(batch["inputs"].shape[0])} if self._others["carry"] else batch

    def _graph_inputs(self, batches: Batch, step_inputs: StepInputs) -> dict[str, Array]:
        # Every call has the same shapes, because XLA would compile again for each new one.
        rows = self.capacity({name: values[0] for name, values in batches.items()})
        by_step = batches | {_NUMBERS: np.stack(step_inputs[:-1], axis=1), _KEY: step_inputs.key}
        arrays = {name: filled(values, rows) for name, values in by_step.items()}
        return arrays | {_COUNT: np.array(len(step_inputs.rate), np.int32)}

    def _steps(self, inputs: Tensors) -> Any:
        count, step = inputs.pop(_COUNT), self._step
        is_on_plain_cpu = self.backend.device_kind == "CPU" and not self.step_config.xla
        is_on_one_cpu = is_on_plain_cpu and self.backend.replicas == 1
        if is_on_one_cpu and keras.layers.MaxPooling2D in map(type, all_layers(self.model)):
            # Inside a loop, whether oneDNN takes over a pooling's gradient is left to chance.
            step = tf.function(step, autograph=False, experimental_attributes={"_noinline": True})

        def body(index: tf.Tensor, _: tf.Tensor, table: tf.Tensor, __: Any) -> tuple[Any, ...]:
            batch = {name: tf.gather(rows, index) for name, rows in inputs.items()}
            control = StepInputs._make([*tf.unstack(batch.pop(_NUMBERS)), batch.pop(_KEY)])
            finite, row, gradients = step(batch, control)
            return (
                index + 1,
                finite,
                tf.tensor_scatter_nd_update(table, [[index]], [row]),
                gradients,
            )

        table = tf.zeros([inputs[_KEY].shape[0], len(self._columns)])
        gradients = [tf.zeros(variable.shape, variable.dtype) for variable in self.trainable]
        with ExitStack() as stack:
            if is_on_plain_cpu:
                stack.enter_context(faster_on_cpu(self.model))
            if self.step_config.lanes > self.replica.lanes:
                stack.enter_context(convolving_in_lanes(self.model, self.step_config.lanes))
            if is_on_one_cpu:
                stack.enter_context(fused(self._optimizer))
            return tf.while_loop(
                lambda index, finite, *_: tf.logical_and(index < count, finite),
                body,
                (tf.constant(0), tf.constant(True), table, gradients),
                parallel_iterations=1,
            )

    def _step(self, batch: Tensors, control: StepInputs) -> tuple[tf.Tensor, tf.Tensor, Any]:
        # All but the proposals happens outside `strategy.run`. Inside it, Keras would clip on each
        # replica apart, and a NaN would reach the batch-norm statistics before it was noticed.
        losses, gradients, carry, statistics = self._gather_proposals(batch, control.key)
        if self.step_config.l2:
            penalty, gradients = self._with_l2(gradients, control.l2)
            losses[REGULARISATION] += penalty
        norm = tf.linalg.global_norm(gradients)
        row = tf.stack([(losses | {GRADIENT_NORM: norm})[name] for name in self._columns])
        floats = [value for value in statistics.values() if value.dtype.is_floating]
        is_sound = tf.math.is_finite(
            tf.add_n([tf.reduce_sum(each) for each in (row[:-1], *floats)])
        )
        finite = tf.logical_and(is_sound, tf.math.is_finite(norm * control.rate))

        def commit() -> None:
            clipped = gradients
            if self.step_config.clip:
                clipped, _ = tf.clip_by_global_norm(gradients, control.clip_norm, norm)
            self._optimizer.learning_rate.assign(control.rate)
            self._optimizer.apply(clipped, self.trainable)
            for index, value in statistics.items():
                self.model.weights[index].assign(value)
            for variable, value in zip(self._others["carry"], carry, strict=True):
                variable.assign(value)
            if self._average:
                self._average.update(control.average_decay)

        tf.cond(finite, commit, lambda: None)
        if self._scaling is None:
            return finite, row, gradients
        skipped = tf.logical_and(tf.logical_not(finite), self._scaling.excuses(is_sound))
        self._scaling.update(finite, skipped)
        return tf.logical_or(finite, skipped), row, gradients

    def _gather_proposals(self, batch: Tensors, key: tf.Tensor) -> ReplicaOutput:
        shares, replica = self.backend.shard_batch(self.prepared(batch, key))
        scale = tf.identity(self._scaling.scale) if self._scaling else None
        losses, gradients, carry, statistics = self.backend.sum_over_replicas(
            self._propose, shares, key, replica, scale
        )
        if scale is not None:
            gradients = [gradient / scale for gradient in gradients]
        if (replicas := self.backend.replicas) > 1:
            statistics = {
                index: tf.cast(total / replicas, total.dtype) for index, total in statistics.items()
            }
        return ReplicaOutput(losses, gradients, carry, statistics)

    def _with_l2(self, gradients: list[tf.Tensor], l2: tf.Tensor) -> tuple[tf.Tensor, Any]:
        pairs = list(zip(gradients, self.trainable, strict=True))
        halved_squares = [tf.nn.l2_loss(each.value) for each in self.trainable if takes_l2(each)]
        return (
            l2 * tf.add_n([0.0, *halved_squares]),
            [
                gradient + l2 * each.value if takes_l2(each) else gradient
                for gradient, each in pairs
            ],
        )

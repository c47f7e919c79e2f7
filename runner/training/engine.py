"""Running N steps on the training state as one graph call."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from runner.backends.backend import Backend
from runner.core.source import Array, Batch
from runner.core.task import Task, Tensors
from runner.nn.fast_paths import convolving_in_shards, faster_on_cpu, fused_adam
from runner.nn.graphs import Graph
from runner.nn.keras_internals import all_layers, seed_states
from runner.nn.tensorflow_internals import never_inlined
from runner.nn.variables import forward, takes_l2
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
    """The numbers that a step is given besides its batch, named as their settings are.

    Each has a row for every step. They are inputs of the graph, so changing one needs no new trace.
    """

    lr: Any
    ema: Any
    l2: Any
    clip_norm: Any
    key: Any


class StepResults(NamedTuple):
    """What one graph call did. It ends early, and changes nothing more, at a non-finite step."""

    values: dict[str, Array]
    """Each loss term and the gradient norm, for every step that was made or skipped."""
    lr: Array
    """The learning rate of each of those steps."""
    non_finite: dict[str, float] | None
    """The values of the step after those, if it was not finite."""
    gradients: list[tf.Tensor]
    """The last step's gradients, before clipping and still on the device."""

    @property
    def steps(self) -> int:
        return len(self.lr)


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
        self.terms = [*task.terms, DISTILLATION] if method.distillation else [*task.terms]
        self._columns = [*self.terms, REGULARISATION, GRADIENT_NORM]
        # Batch norm must see the whole batch, so then only the convolutions are sharded.
        has_batch_norm = any(
            isinstance(layer, keras.layers.BatchNormalization) for layer in all_layers(model)
        )
        self.replica = Replica(
            model,
            task,
            method,
            trainable,
            step_config.micro_batches,
            1 if has_batch_norm else step_config.batch_shards,
            backend.replicas,
            seed_states(model),
            self.rnn_state,
        )
        # XLA compiles for one device. With several, each replica's part is compiled instead.
        is_single = backend.replicas == 1
        self._is_on_plain_cpu = backend.device_kind == "CPU" and not step_config.xla
        self._graph = Graph(
            self._steps, xla=step_config.xla and is_single, fast_paths=step_config.fast_paths
        )
        self._propose = self.replica.propose
        self.steps_per_second = 0.0
        """The speed that a trainer last measured, from which it sizes the next graph call."""
        if step_config.xla and not is_single:
            self._propose = tf.function(self._propose, jit_compile=True, autograph=False)

    def capacity(self, batch: Batch) -> int:
        """The most steps in one call, for batches like this one."""
        size = sum(values.nbytes for values in batch.values())
        return max(1, min(self.step_config.steps_per_call, _MOST_BUFFER_BYTES // size))

    def trace(self, batches: Batch, step_inputs: StepInputs) -> Any:
        """Build the graph, so that a model which cannot train says so before a run begins."""
        return self._graph.traced or self._graph.trace(self._graph_inputs(batches, step_inputs))

    def run(self, batches: Batch, step_inputs: StepInputs) -> StepResults:
        tried, finite, table, gradients = self._graph(self._graph_inputs(batches, step_inputs))
        self.refresh_evaluated()
        rows = table.numpy()[: tried.numpy()]
        non_finite = None
        if not finite.numpy():
            rows, non_finite = rows[:-1], dict(zip(self._columns, rows[-1].tolist(), strict=True))
        values = dict(zip(self._columns, rows.T, strict=True))
        return StepResults(values, step_inputs.lr[: len(rows)], non_finite, gradients)

    def predict(self, inputs: tf.Tensor) -> tf.Tensor:
        """The model's outputs in inference, with the evaluated weights."""
        count = self.step_config.batch_shards
        shards = [inputs] if inputs.shape[0] % count else tf.split(inputs, count)
        return tf.concat([forward(self.model, self.evaluated, shard) for shard in shards], 0)

    def prepared(self, batch: Tensors, key: tf.Tensor) -> Tensors:
        """A step's whole batch as the replicas get it, so that their number changes no draw."""
        if self.method.augment:
            batch = self.method.augment(batch, key + _AUGMENTATION)
        return batch | {ROW: tf.range(batch["inputs"].shape[0])} if self.rnn_state else batch

    def _graph_inputs(self, batches: Batch, step_inputs: StepInputs) -> dict[str, Array]:
        # Every call has the same shapes, because XLA would compile again for each new one.
        rows = self.capacity({name: values[0] for name, values in batches.items()})
        by_step = batches | {_NUMBERS: np.stack(step_inputs[:-1], axis=1), _KEY: step_inputs.key}
        arrays = {name: filled(values, rows) for name, values in by_step.items()}
        return arrays | {_COUNT: np.array(len(step_inputs.lr), np.int32)}

    def _steps(self, inputs: Tensors) -> Any:
        count, step = inputs.pop(_COUNT), self._step
        is_on_one_cpu = self._is_on_plain_cpu and self.backend.replicas == 1
        if is_on_one_cpu and keras.layers.MaxPooling2D in map(type, all_layers(self.model)):
            # Inside a loop, whether oneDNN takes over a pooling's gradient is left to chance.
            step = never_inlined(step)

        def body(index: tf.Tensor, _: tf.Tensor, table: tf.Tensor, __: Any) -> tuple[Any, ...]:
            batch = {name: tf.gather(rows, index) for name, rows in inputs.items()}
            step_inputs = StepInputs._make([*tf.unstack(batch.pop(_NUMBERS)), batch.pop(_KEY)])
            finite, row, gradients = step(batch, step_inputs)
            table = tf.tensor_scatter_nd_update(table, [[index]], [row])
            return index + 1, finite, table, gradients

        table = tf.zeros([inputs[_KEY].shape[0], len(self._columns)])
        gradients = [tf.zeros(variable.shape, variable.dtype) for variable in self.trainable]
        with self._fast_paths():
            return tf.while_loop(
                lambda index, finite, *_: tf.logical_and(index < count, finite),
                body,
                (tf.constant(0), tf.constant(True), table, gradients),
                parallel_iterations=1,
            )

    @contextmanager
    def _fast_paths(self) -> Iterator[None]:
        """Swap in faster layers and a fused optimizer while the step is traced."""
        shards = self.step_config.batch_shards
        with ExitStack() as stack:
            if self.step_config.fast_paths and self._is_on_plain_cpu:
                stack.enter_context(faster_on_cpu(self.model))
                if self.backend.replicas == 1:
                    stack.enter_context(fused_adam(self._optimizer))
            if shards > self.replica.batch_shards:
                stack.enter_context(convolving_in_shards(self.model, shards))
            yield

    def _step(self, batch: Tensors, step_inputs: StepInputs) -> tuple[tf.Tensor, tf.Tensor, Any]:
        # Only the gradients are computed inside `strategy.run`. There, Keras would clip on each
        # replica alone, and a NaN would reach the batch-norm statistics before it was noticed.
        losses, gradients, rnn_state, statistics = self._sum_over_replicas(batch, step_inputs.key)
        if self.step_config.l2:
            penalty, gradients = self._with_l2(gradients, step_inputs.l2)
            losses[REGULARISATION] += penalty
        norm = tf.linalg.global_norm(gradients)
        row = tf.stack([(losses | {GRADIENT_NORM: norm})[name] for name in self._columns])
        floats = [value for value in statistics.values() if value.dtype.is_floating]
        losses_are_finite = tf.math.is_finite(
            tf.add_n([tf.reduce_sum(value) for value in (row[:-1], *floats)])
        )
        finite = tf.logical_and(losses_are_finite, tf.math.is_finite(norm * step_inputs.lr))

        def commit() -> None:
            clipped = gradients
            if self.step_config.clip:
                clipped, _ = tf.clip_by_global_norm(gradients, step_inputs.clip_norm, norm)
            # The one place where the learning rate is applied.
            self._optimizer.learning_rate.assign(step_inputs.lr)
            self._optimizer.apply(clipped, self.trainable)
            for index, value in statistics.items():
                self.model.weights[index].assign(value)
            for variable, value in zip(self.rnn_state, rnn_state, strict=True):
                variable.assign(value)
            if self._average:
                self._average.update(step_inputs.ema)

        tf.cond(finite, commit, lambda: None)
        if self._scaling is None:
            return finite, row, gradients
        skipped = tf.logical_and(
            tf.logical_not(finite), self._scaling.explains_overflow(losses_are_finite)
        )
        self._scaling.update(finite, skipped)
        return tf.logical_or(finite, skipped), row, gradients

    def _sum_over_replicas(self, batch: Tensors, key: tf.Tensor) -> ReplicaOutput:
        shares, replica = self.backend.shard_batch(self.prepared(batch, key))
        scale = tf.identity(self._scaling.scale) if self._scaling else None
        total: ReplicaOutput = self.backend.sum_over_replicas(
            self._propose, shares, key, replica, scale
        )
        if scale is not None:
            total = total._replace(gradients=[gradient / scale for gradient in total.gradients])
        replicas = self.backend.replicas
        return total.with_mean_statistics(replicas) if replicas > 1 else total

    def _with_l2(self, gradients: list[tf.Tensor], l2: tf.Tensor) -> tuple[tf.Tensor, Any]:
        halved_squares = [
            tf.nn.l2_loss(weight.value) for weight in filter(takes_l2, self.trainable)
        ]
        return l2 * tf.add_n([0.0, *halved_squares]), [
            gradient + l2 * weight.value if takes_l2(weight) else gradient
            for gradient, weight in zip(gradients, self.trainable, strict=True)
        ]

"""Running N steps on the training state as one execution of a graph, like `steps_per_execution`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from itertools import chain
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from runner.backends.backend import Backend
from runner.core.batch import Nested, select
from runner.core.source import Batch, Source
from runner.core.spec import Spec
from runner.core.task import Task, Tensors, task_extras
from runner.nn.dropout import HashedMasks
from runner.nn.fast_paths import convolving_in_shards, faster_on_cpu, faster_updates, reading_rows
from runner.nn.gradients import Gradient, divide_gradient, is_sparse
from runner.nn.graph_cache import Numbers, Outline, digest_of
from runner.nn.graphs import input_specs
from runner.nn.internals import swapping
from runner.nn.keras_internals import all_layers, seed_states
from runner.nn.optimizers import capturing_decay, current_rate, rebuilding, scaling_rates
from runner.nn.rnn_state import state_rows
from runner.nn.tensorflow_internals import never_inlined
from runner.nn.variables import forward, takes_l2
from runner.training.adapter import adapter_of
from runner.training.evaluation import Evaluation
from runner.training.feed import Feed, Steps
from runner.training.interface import (
    AUGMENTATION_OFFSET,
    GRADIENT_NORM,
    Batches,
    StepInputs,
    StepResults,
)
from runner.training.replica import (
    DISTILLATION,
    REGULARISATION,
    ROW,
    Method,
    Replica,
    ReplicaOutput,
    topped_up,
)
from runner.training.state import StepConfig, TrainingState


class Engine(TrainingState):
    """Runs our step, which differentiates a task's losses and applies the gradients."""

    shows_gradients = True

    def __init__(
        self,
        backend: Backend,
        model: keras.Model,
        trainable: Sequence[keras.Variable],
        task: Task,
        optimizer: keras.Optimizer,
        step_config: StepConfig,
        method: Method | None = None,
        *,
        stock_key: str | None = None,
        is_shared: bool = False,
    ) -> None:
        """`stock_key` tells all that shapes the graphs, if none of the user's code takes part.

        `is_shared` says that other runs in this process probably have the same step.
        """
        method, self._stock_key, self._is_shared = method or Method(), stock_key, is_shared
        super().__init__(backend, model, trainable, task, optimizer, step_config, method)
        self.terms = [*task.terms, DISTILLATION] if method.distillation else [*task.terms]
        self._columns = [*self.terms, REGULARISATION, GRADIENT_NORM]
        self.has_running_metrics = adapter_of(task).is_models_own
        self.steps_per_second = 0.0
        """The speed that a trainer last measured, from which it sizes the next execution."""
        self.masks = HashedMasks(step_config.fast_paths and backend.device_kind == "CPU")
        self._numbers = Numbers()
        self._left_out = set(map(id, model.trainable_variables)) - set(map(id, trainable))
        self._sample: Batch | None = None
        """With batch shards, a batch to trace the model on."""
        self._make_step()

    def retrace(self) -> None:
        self.trainable = [v for v in self.model.trainable_variables if id(v) not in self._left_out]
        with self.backend.strategy.scope():
            with rebuilding(self.optimizers):
                self.optimizer.build(self.trainable)
            if self._summed is not adapter_of(self.task).metric_state:
                self._make_metric_state()
        self._make_step()

    def set_xla(self, xla: bool) -> None:
        self.step_config = replace(self.step_config, xla=xla)
        self._make_step()

    def shard(self, sample: Batch) -> None:
        """Make the step anew, in batch shards."""
        step_config, self._sample = self.step_config, sample
        self.step_config = replace(
            step_config, batch_shards=step_config.most_batch_shards, may_switch_xla=False
        )
        self._make_step()

    def keeps_rows_apart(self, sample: Batch) -> bool:
        """Whether the graph shows that the model computes each row of a batch on its own."""
        answers = []

        def trace(batch: Tensors, key: tf.Tensor) -> None:
            batch = {
                name: tf.compat.v1.placeholder(values.dtype, (None, *values.shape[1:]))
                for name, values in self._prepare_batch(batch, key).items()
            }
            answers.append(self.replica.keeps_rows_apart(batch, key))

        specs = {name: tf.TensorSpec(values.shape, values.dtype) for name, values in sample.items()}
        try:
            function = tf.function(trace, autograph=False)
            function.get_concrete_function(specs, tf.TensorSpec([2], tf.int64))
        except Exception:  # The user's code needs the batch size as a number.
            return False
        return answers[-1]

    def _make_step(self) -> None:
        model, task, backend, step_config = self.model, self.task, self.backend, self.step_config
        self.metrics = list(task_extras(task).train_metrics)
        self.replica = Replica(
            model,
            task,
            self.method,
            self.trainable,
            step_config.micro_batches,
            1,
            backend.replicas,
            seed_states(model),
            self.rnn_state,
            self._metric_state,
            list(model.weights),
            step_config.sparse_gradients,
        )
        if self._sample and self.keeps_rows_apart(self._sample):  # Else only convolutions are.
            self.replica = replace(self.replica, batch_shards=step_config.batch_shards)
        # XLA compiles for one device. With several, each replica's part is compiled instead.
        is_single = backend.replicas == 1
        self._is_on_one_cpu = backend.device_kind == "CPU" and is_single
        self._is_on_plain_cpu = backend.device_kind == "CPU" and not step_config.xla
        self.feed = Feed(
            self._steps,
            steps_per_call=step_config.steps_per_call,
            xla=step_config.xla and is_single,
            fast_paths=step_config.fast_paths,
            one_thread_per_op=step_config.batch_shards > 1,
            rows=state_rows(self.model),
            outliner=self._outline_step,
            on_trace=self.capture,
        )
        self._compute_gradients = self.replica.compute_gradients
        if step_config.xla and not is_single:
            self._compute_gradients = tf.function(
                self._compute_gradients, jit_compile=True, autograph=False
            )

    @property
    def logged_names(self) -> list[str]:
        terms = self.terms if len(self.terms) > 1 else []
        return ["loss", "data_loss", REGULARISATION, "lr", *terms, *self.metrics]

    def run(self, batches: Batches, step_inputs: StepInputs) -> StepResults:
        tried, finite, table, gradients = self.feed(batches, step_inputs)
        self.refresh_eval_weights()
        rows, width = table.numpy()[: tried.numpy()], len(self._columns)
        non_finite = None
        if not finite.numpy():
            last = rows[-1, :width].tolist()
            rows, non_finite = rows[:-1], dict(zip(self._columns, last, strict=True))
        values = dict(zip(self._columns, rows.T[:width], strict=True))
        metrics = dict(zip(self.metrics, rows.T[width:], strict=False))
        lr = rows[:, -1] if self._full_rate else step_inputs.lr[: len(rows)]
        return StepResults(values, lr, non_finite, gradients, metrics)

    def predict(self, inputs: Nested) -> Nested:
        """The model's outputs in inference, with the evaluated weights."""
        return forward(self.model, self.eval_weights, inputs)

    def make_evaluation(self, backend: Backend, source: Source, batch_size: int) -> Evaluation:
        return adapter_of(self.task).engine_evaluation(self, backend, source, batch_size)

    def debug_step(self, batch: Tensors, key: tf.Tensor) -> Iterator[ReplicaOutput]:
        whole, replicas = self._prepare_batch(batch, key), self.backend.replicas
        for replica in range(replicas):
            share = {name: tf.split(values, replicas)[replica] for name, values in whole.items()}
            with self.masks.in_place():
                output = self.replica.compute_gradients(share, key, tf.constant(replica, tf.int64))
            yield output

    def trace_model(self, spec: Spec) -> Any:
        call = tf.function(lambda inputs: self.model(inputs, training=False), autograph=False)
        return call.get_concrete_function(input_specs(spec, state_rows(self.model)))

    @contextmanager
    def expose_optimizer(self, rate: float, set_rate: Callable[[float], None]) -> Iterator[None]:
        optimizer, is_plain = self.optimizer, not self._full_rate
        if is_plain:  # Past Keras's conversions, since this may happen at every step.
            optimizer.learning_rate.value.assign(np.float32(rate))
        with swapping(self.model, {"optimizer": optimizer}):
            yield
        if is_plain and (wanted := optimizer.learning_rate.numpy()) != np.float32(rate):
            set_rate(float(wanted))

    def _prepare_batch(self, batch: Tensors, key: tf.Tensor) -> Tensors:
        """A step's whole batch as the replicas get it, so that their number changes no draw."""
        if self.method.augment:
            batch = self.method.augment(batch, key + AUGMENTATION_OFFSET)
        first, parts = next(iter(select(batch, "inputs").values())), self.replica.parts
        if parts > 1 and (first.shape[0] or 1) % parts:
            batch = topped_up(batch, parts)
        return batch | {ROW: tf.range(first.shape[0])} if self.rnn_state else batch

    def stock_outline(self, purpose: str) -> Outline | None:
        """That of one of this engine's graphs, if the settings alone decide it."""
        if self._stock_key is None:
            return None
        held = chain(self.model.variables, self.replica.seed_states, *self._variables().values())
        key = repr((purpose, self._stock_key, self.step_config, self._full_rate))
        return Outline(key, [variable.handle for variable in held], lacks_numbers=True)

    def _outline_step(self, trace: Callable[[Callable[[Steps], Any]], Any]) -> Outline | None:
        """A single step has all of the user's code. What `_steps` puts around it is ours alone."""
        if self._stock_key or not self._is_shared or self.backend.replicas > 1:
            return self.stock_outline("step")

        def one_step(steps: Steps) -> Any:
            with self._fast_paths(is_outline=True), self.backend.on_first_replica():
                return self._step(*steps.at(tf.constant(0)), cond=lambda _, update, __: update())

        if (digest := digest_of(traced := trace(one_step))) is None:
            return None
        return Outline(repr((digest, self.step_config, self._is_apart)), traced.captured_inputs)

    @property
    def _is_apart(self) -> bool:
        """Inside a loop, whether oneDNN takes over a pooling's gradient is left to chance."""
        is_plain = self._is_on_one_cpu and self._is_on_plain_cpu
        return is_plain and keras.layers.MaxPooling2D in map(type, all_layers(self.model))

    def _steps(self, steps: Steps) -> Any:
        step = never_inlined(self._step) if self._is_apart else self._step

        def body(index: tf.Tensor, _: tf.Tensor, table: tf.Tensor, kept: Any) -> tuple[Any, ...]:
            finite, row, gradients = step(*steps.at(index))
            table = tf.tensor_scatter_nd_update(table, [[index]], [row])
            if any(map(is_sparse, gradients)):
                # They are only looked at after a call of one step, and a table may be huge.
                gradients = tf.cond(
                    tf.equal(steps.count, 1),
                    lambda: list(map(tf.convert_to_tensor, gradients)),
                    lambda: kept,
                )
                gradients = list(map(tf.ensure_shape, gradients, (old.shape for old in kept)))
            return index + 1, finite, table, gradients

        width = len(self._columns) + len(self.metrics) + bool(self._full_rate)
        table = tf.zeros([steps.capacity, width])
        gradients = [tf.zeros(variable.shape, variable.dtype) for variable in self.trainable]
        with self._fast_paths(), self.backend.on_first_replica():
            return tf.while_loop(
                lambda index, finite, *_: tf.logical_and(index < steps.count, finite),
                body,
                (tf.constant(0), tf.constant(True), table, gradients),
                parallel_iterations=1,
            )

    @contextmanager
    def _fast_paths(self, *, is_outline: bool = False) -> Iterator[None]:
        """Swap in cheap masks, faster layers and shareable numbers, for the trace."""
        shards = self.step_config.batch_shards
        with ExitStack() as stack:
            stack.enter_context(self.masks.in_place(is_outline=is_outline))
            if self.step_config.fast_paths and self.backend.replicas == 1:
                stack.enter_context(capturing_decay(self.optimizers, self._numbers))
            if self.step_config.fast_paths and self._is_on_plain_cpu:
                stack.enter_context(faster_on_cpu(self.model))
                stack.enter_context(reading_rows(self.optimizer))
            if shards > self.replica.batch_shards:
                stack.enter_context(convolving_in_shards(self.model, shards))
            yield

    def _step(
        self, batch: Tensors, step_inputs: StepInputs, cond: Callable[..., Any] = tf.cond
    ) -> tuple[tf.Tensor, tf.Tensor, Any]:
        # Only the gradients are computed inside `strategy.run`. There, Keras would clip on each
        # replica alone, and a NaN would reach the batch-norm statistics before it was noticed.
        total = self._sum_over_replicas(batch, step_inputs.key)
        losses, metrics, gradients, rnn_state, statistics, sums = total
        if self.replica.parts > 1:  # Each part knew only some of the batch.
            metrics |= adapter_of(self.task).metric_results(sums)
        if self.step_config.l2:
            penalty, gradients = self._with_l2(gradients, step_inputs.l2)
            losses[REGULARISATION] += penalty
        norm = tf.linalg.global_norm(gradients)
        terms = [losses[name] for name in self._columns[:-1]]
        factor = step_inputs.lr / self._full_rate if self._full_rate else None
        own_rate = [] if factor is None else [current_rate(self.optimizer) * factor]
        row = tf.stack([*terms, norm, *(metrics[name] for name in self.metrics), *own_rate])
        floats = [value for value in statistics.values() if value.dtype.is_floating]
        losses_are_finite = tf.math.is_finite(
            tf.add_n([tf.reduce_sum(value) for value in (tf.stack(terms), *floats)])
        )
        finite = tf.logical_and(losses_are_finite, tf.math.is_finite(norm * step_inputs.lr))

        def apply_update() -> None:
            # First, since the update adds to what the model assigned, as in spectral normalisation.
            for index, value in statistics.items():
                self.replica.assignable[index].assign(value)
            clipped = gradients
            if self.step_config.clip:
                clipped, _ = tf.clip_by_global_norm(gradients, step_inputs.clip_norm, norm)
            if adapter_of(self.task).is_models_own:  # As under `fit`, they do not even decay.
                left_out = self.replica.unconnected
                clipped = [None if at in left_out else each for at, each in enumerate(clipped)]
            # The one place where the learning rate is applied.
            if factor is None:
                self.optimizer.learning_rate.assign(step_inputs.lr)
            is_fused = self.step_config.fast_paths and self._is_on_one_cpu
            with (
                scaling_rates([] if factor is None else self.optimizers, factor),
                faster_updates(self.optimizer) if is_fused else nullcontext(),
            ):
                self.optimizer.apply(clipped, self.trainable)
            carried = [*self.rnn_state, *self._metric_state]
            for variable, value in zip(carried, [*rnn_state, *sums], strict=True):
                variable.assign(value)
            if self._average:
                self._average.update(step_inputs.ema)

        cond(finite, apply_update, lambda: None)
        if self._scaling is None:
            return finite, row, gradients
        skipped = tf.logical_and(
            tf.logical_not(finite), self._scaling.explains_overflow(losses_are_finite)
        )
        self._scaling.update(finite, skipped)
        return tf.logical_or(finite, skipped), row, gradients

    def _sum_over_replicas(self, batch: Tensors, key: tf.Tensor) -> ReplicaOutput:
        shares, replica = self.backend.shard_batch(self._prepare_batch(batch, key))
        scale = tf.identity(self._scaling.scale) if self._scaling else None
        with self.step_config.checking_indices():
            total: ReplicaOutput = self.backend.sum_over_replicas(
                self._compute_gradients, shares, key, replica, scale
            )
        if scale is not None:
            total = total._replace(
                gradients=[divide_gradient(each, scale) for each in total.gradients]
            )
        replicas = self.backend.replicas
        return total.with_mean_statistics(replicas) if replicas > 1 else total

    def _with_l2(self, gradients: list[Gradient], l2: tf.Tensor) -> tuple[tf.Tensor, Any]:
        halved_squares = [
            tf.nn.l2_loss(weight.value) for weight in filter(takes_l2, self.trainable)
        ]
        return l2 * tf.add_n([0.0, *halved_squares]), [
            tf.convert_to_tensor(gradient) + l2 * weight.value if takes_l2(weight) else gradient
            for gradient, weight in zip(gradients, self.trainable, strict=True)
        ]

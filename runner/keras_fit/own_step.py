"""The engine for a model with its own `train_step`: it calls that method N times per execution.

Such a step changes variables as it goes. So each call also returns the state that it started from,
and after a non-finite step the engine goes back to that and replays the good steps.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from runner.backends.backend import Backend
from runner.core.source import Array
from runner.core.spec import Field, Spec
from runner.core.state import State
from runner.core.task import Task, Tensors
from runner.keras_fit.own_state import OwnState, rate_variable
from runner.keras_fit.own_test_step import as_data, scalars
from runner.nn.keras_internals import seed_states
from runner.nn.variables import unique_names, values_of
from runner.training.feed import Feed, Steps
from runner.training.interface import AUGMENTATION_OFFSET, Batches, StepInputs, StepResults
from runner.training.replica import Method, ReplicaOutput
from runner.training.state import StepConfig

WEIGHTS = "weights"
"""Stands among a bad step's values if those were finite, and the variables after it were not."""


class OwnStepEngine:
    has_running_metrics = True
    shows_gradients = False

    def __init__(
        self,
        backend: Backend,
        model: keras.Model,
        task: Task,
        step_config: StepConfig,
        method: Method,
        sample: Batches,
        fields: Mapping[str, Field],
        *,
        eager: bool = False,
    ) -> None:
        """`sample` is one step's batch, with which the step builds its layers and optimizers."""
        self.backend, self.model, self.task = backend, model, task
        self.step_config, self.method = step_config, method
        self.terms: list[str] = []
        self.steps_per_second = 0.0
        self.notes: dict[str, str] = {}
        """Rows for the run's header."""
        self.used: dict[str, Any] = {}
        """The settings that the model decided, by their dotted names."""
        self.full_rate: float | None = None
        """If set, each optimizer's own rate is scaled by a step's `lr` over this."""
        self.feed = Feed(
            self._steps,
            steps_per_call=step_config.steps_per_call,
            xla=step_config.xla,
            fast_paths=step_config.fast_paths,
            eager=eager,
        )
        self.feed.expect(fields)
        self._shared_seed = seed_states(model)[-1]
        traced = tf.function(self.train_step, autograph=False)
        self._step: Any = self.train_step if eager else traced
        self.metrics: list[str] = []
        key = tf.zeros([2], tf.int64)
        if eager:
            batch = {name: tf.constant(values[0]) for name, values in sample.items()}
            self._state = OwnState.from_eager_step(model, lambda: self._step(batch, key))
        else:
            shapes = self.feed.layout(sample).shapes
            specs = {name: tf.TensorSpec(shapes[name], sample[name][0].dtype) for name in shapes}
            graph = traced.get_concrete_function(specs, tf.TensorSpec.from_tensor(key))
            self._state = OwnState.from_graph(model, graph)
        self.named_optimizers = self._state.optimizers
        self.trainable = list(model.trainable_variables)
        self.train_weights = self.eval_weights = [weight.value for weight in model.weights]

    @property
    def optimizers(self) -> list[keras.Optimizer]:
        return list(self.named_optimizers.values())

    @property
    def _rates(self) -> list[str]:
        """The name under which each optimizer's rate is logged."""
        names = list(self.named_optimizers)
        return ["lr"] if len(names) == 1 else [f"lr/{name}" for name in names]

    @property
    def logged_names(self) -> list[str]:
        return [*self.metrics, *self._rates]

    def start_epoch(self) -> None:
        self.model.reset_metrics()

    def run(self, batches: Batches, step_inputs: StepInputs) -> StepResults:
        rows, is_finite = self._attempt(batches, step_inputs)
        if not is_finite and len(rows) > 1:
            rows, is_finite = self._one_at_a_time(batches, step_inputs)
        non_finite = None
        if not is_finite:
            rows, bad = rows[:-1], rows[-1, : len(self.metrics)]
            non_finite = dict(zip(self.metrics, bad.tolist(), strict=True))
            if np.isfinite(bad).all():
                non_finite[WEIGHTS] = np.nan
        metrics = dict(zip(self.metrics, rows.T, strict=False))
        rates = dict(zip(self._rates, rows.T[len(self.metrics) :], strict=True))
        return StepResults(rates, step_inputs.lr[: len(rows)], non_finite, [], metrics)

    def _attempt(self, batches: Batches, step_inputs: StepInputs) -> tuple[Array, bool]:
        """A row for each step that was tried. Unless all were finite, they are all undone."""
        tried, finite, table, before = self.feed(batches, step_inputs)
        is_finite = bool(finite.numpy())
        if not is_finite:
            for variable, value in zip(self._state.variables, before, strict=True):
                variable.assign(value)
        return table.numpy()[: tried.numpy()], is_finite

    def _one_at_a_time(self, batches: Batches, step_inputs: StepInputs) -> tuple[Array, bool]:
        rows, is_finite = [], True
        for index in range(len(step_inputs.lr)):
            one = slice(index, index + 1)
            row, is_finite = self._attempt(
                {name: values[one] for name, values in batches.items()},
                StepInputs._make(values[one] for values in step_inputs),
            )
            rows.append(row)
            if not is_finite:
                break
        return np.concatenate(rows), is_finite

    def _steps(self, steps: Steps) -> Any:
        before = [variable.read_value() for variable in self._state.variables]
        scaled = [] if self.full_rate is None else list(map(rate_variable, self.optimizers))
        own_rates = [(rate, tf.convert_to_tensor(rate)) for rate in scaled if rate is not None]

        def body(index: tf.Tensor, _: tf.Tensor, table: tf.Tensor) -> tuple[Any, ...]:
            batch, step_inputs = steps.at(index)
            for rate, own in own_rates:
                rate.assign(own * (step_inputs.lr / self.full_rate))
            rates = [tf.cast(optimizer.learning_rate, tf.float32) for optimizer in self.optimizers]
            values = self._step(batch, step_inputs.key)
            table = tf.tensor_scatter_nd_update(table, [[index]], [tf.concat([values, rates], 0)])
            return index + 1, tf.reduce_all(tf.math.is_finite(values)), table

        table = tf.zeros([steps.capacity, len(self.metrics) + len(self.optimizers)])
        tried, finite, table = tf.while_loop(
            lambda index, finite, _: tf.logical_and(index < steps.count, finite),
            body,
            (tf.constant(0), tf.constant(True), table),
            parallel_iterations=1,
        )
        for rate, own in own_rates:  # Between calls, a callback sees and sets the optimizer's own.
            rate.assign(own)
        return tried, tf.logical_and(finite, self._state.is_finite()), table, before

    def train_step(self, batch: Tensors, key: tf.Tensor) -> tf.Tensor:
        """One step, with no check and no way back. It returns the value of each of `metrics`."""
        if self.method.augment:
            batch = self.method.augment(batch, key + AUGMENTATION_OFFSET)
        # Every `keras.random` call without a seed draws from this state.
        self._shared_seed.assign(tf.cast(key, self._shared_seed.dtype))
        logs = scalars(self.model.train_step(as_data(batch)), "train_step")
        self.metrics = self.metrics or list(logs)
        return tf.convert_to_tensor([logs[name] for name in self.metrics], tf.float32)

    def debug_step(self, batch: Tensors, key: tf.Tensor) -> list[ReplicaOutput]:
        self.train_step(batch, key)
        return []

    def trace_model(self, spec: Spec) -> None:
        """Such a model may have no `call`."""

    def expose_optimizer(
        self, rate: float, set_rate: Callable[[float], None]
    ) -> AbstractContextManager[None]:
        """The step reads the model's own optimizers."""
        return nullcontext()

    def refresh_eval_weights(self) -> None:
        """The evaluated weights are the model's own."""

    def set_eval_weights(self, weights: Sequence[Array]) -> None:
        self.model.set_weights(weights)

    def get_state(self) -> State:
        values = {group: values_of(variables) for group, variables in self._state.groups.items()}
        return values | {"names": unique_names(self.model.weights), "average": []}

    def set_state(self, state: State) -> None:
        self._state.assign(state)

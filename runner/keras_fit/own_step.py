"""The engine for a model with its own `train_step`: it calls that method N times per execution.

Such a step changes variables as it goes. So each call also returns the state that it started from,
and after a non-finite step the engine goes back to that and replays the good steps.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from runner.backends.backend import Backend
from runner.core.source import Array, Source
from runner.core.spec import Field, Spec
from runner.core.state import State
from runner.core.task import Task, Tensors
from runner.keras_fit.own_state import OwnState, optimizers_of
from runner.keras_fit.own_test_step import OwnStepScorer, as_data, scalars
from runner.nn.dropout import HashedMasks
from runner.nn.graph_cache import Numbers
from runner.nn.keras_internals import moving_averages, seed_states
from runner.nn.optimizers import (
    capturing_decay,
    current_rate,
    inner_optimizers,
    rebuilding,
    scaling_rates,
)
from runner.nn.rnn_state import state_rows
from runner.nn.variables import unique_names, values_of
from runner.training.evaluation import Evaluation
from runner.training.feed import Feed, Steps
from runner.training.interface import AUGMENTATION_OFFSET, Batches, StepInputs, StepResults
from runner.training.replica import Method, ReplicaOutput
from runner.training.state import StepConfig, showing

WEIGHTS = "weights"
"""Stands among a bad step's values if those were finite, and the variables after it were not."""


class _Scorer(OwnStepScorer):
    """Scores the engine's `eval_weights`."""

    weights: Callable[[], AbstractContextManager[None]]

    @contextmanager
    def start(self) -> Iterator[None]:
        with self.weights(), super().start():
            yield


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
        do_rows_vary: bool = False,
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
        self._sample, self._fields, self._is_eager = sample, fields, eager
        self._do_rows_vary = do_rows_vary
        self.eval_weights: list[Any] = []
        self.masks = HashedMasks(step_config.fast_paths and backend.device_kind == "CPU")
        self._numbers = Numbers()
        self._make_step()

    def retrace(self) -> None:
        with rebuilding(list(optimizers_of(self.model).values())):
            self._make_step()

    def set_xla(self, xla: bool) -> None:
        self.step_config = replace(self.step_config, xla=xla)
        self._make_step()

    def scale_rates(self, full_rate: float) -> None:
        self.full_rate = full_rate
        self._make_step()

    def _make_step(self) -> None:
        model, step_config = self.model, self.step_config
        sample, eager = self._sample, self._is_eager
        self.feed = Feed(
            self._steps,
            steps_per_call=step_config.steps_per_call,
            xla=step_config.xla,
            fast_paths=step_config.fast_paths,
            eager=eager,
            rows=state_rows(model),
        )
        self.feed.expect(self._fields, do_rows_vary=self._do_rows_vary)
        self._shared_seed = seed_states(model)[-1]
        traced = tf.function(self.train_step, autograph=False)
        self._step: Any = self.train_step if eager else traced
        self.metrics: list[str] = []
        key, factor = tf.zeros([2], tf.int64), tf.ones([])
        if eager:
            batch = {name: tf.constant(values[0]) for name, values in sample.items()}
            self._state = OwnState.from_eager_step(model, lambda: self._step(batch, key, factor))
        else:
            shapes = self.feed.layout(sample).shapes
            specs = {name: tf.TensorSpec(shapes[name], sample[name][0].dtype) for name in shapes}
            graph = traced.get_concrete_function(
                specs, *map(tf.TensorSpec.from_tensor, (key, factor))
            )
            self._state = OwnState.from_graph(model, graph)
        self.named_optimizers = self._state.optimizers
        self.trainable = list(model.trainable_variables)
        self.train_weights = [weight.value for weight in model.weights]
        averages: dict[int, keras.Variable] = {}
        for optimizer in self.optimizers:
            for inner in inner_optimizers(optimizer):
                averages |= moving_averages(inner)
        self.eval_weights[:] = [averages.get(id(weight), weight).value for weight in model.weights]

    def make_evaluation(self, backend: Backend, source: Source, batch_size: int) -> Evaluation:
        scorer = _Scorer(self.model, source, batch_size, eager=self._is_eager)
        scorer.weights = self.expose_eval_weights
        return Evaluation(source, self.task, batch_size, scorer)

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

        def body(index: tf.Tensor, _: tf.Tensor, table: tf.Tensor) -> tuple[Any, ...]:
            batch, step_inputs = steps.at(index)
            factor = step_inputs.lr / self.full_rate if self.full_rate else tf.ones([])
            rates = [current_rate(optimizer) * factor for optimizer in self.optimizers]
            values = self._step(batch, step_inputs.key, factor)
            table = tf.tensor_scatter_nd_update(table, [[index]], [tf.concat([values, rates], 0)])
            return index + 1, tf.reduce_all(tf.math.is_finite(values)), table

        table = tf.zeros([steps.capacity, len(self.metrics) + len(self.optimizers)])
        tried, finite, table = tf.while_loop(
            lambda index, finite, _: tf.logical_and(index < steps.count, finite),
            body,
            (tf.constant(0), tf.constant(True), table),
            parallel_iterations=1,
        )
        return tried, tf.logical_and(finite, self._state.is_finite()), table, before

    def train_step(self, batch: Tensors, key: tf.Tensor, factor: tf.Tensor) -> tf.Tensor:
        """One step, with no check and no way back. It returns the value of each of `metrics`."""
        if self.method.augment:
            batch = self.method.augment(batch, key + AUGMENTATION_OFFSET)
        # Every `keras.random` call without a seed draws from this state.
        self._shared_seed.assign(tf.cast(key, self._shared_seed.dtype))
        optimizers = optimizers_of(self.model).values()
        with (
            scaling_rates(optimizers if self.full_rate else [], factor),
            capturing_decay(optimizers if self.step_config.fast_paths else [], self._numbers),
            self.masks.in_place(),
            self.step_config.checking_indices(),
        ):
            logs = scalars(self.model.train_step(as_data(batch)), "train_step")
        self.metrics = self.metrics or list(logs)
        return tf.convert_to_tensor([logs[name] for name in self.metrics], tf.float32)

    def debug_step(self, batch: Tensors, key: tf.Tensor) -> list[ReplicaOutput]:
        self.train_step(batch, key, tf.ones([]))
        return []

    def trace_model(self, spec: Spec) -> None:
        """Such a model may have no `call`."""

    def expose_optimizer(
        self, rate: float, set_rate: Callable[[float], None]
    ) -> AbstractContextManager[None]:
        """The step reads the model's own optimizers."""
        return nullcontext()

    def expose_eval_weights(self) -> AbstractContextManager[None]:
        return showing(self.model, self.eval_weights, self.eval_weights)

    def refresh_eval_weights(self) -> None:
        """The step keeps them up to date."""

    def set_eval_weights(self, weights: Sequence[Array]) -> None:
        self.model.set_weights(weights)
        for variable, value in zip(self.eval_weights, weights, strict=True):
            variable.assign(value)

    def get_state(self) -> State:
        values = {group: values_of(variables) for group, variables in self._state.groups.items()}
        return values | {"names": unique_names(self.model.weights), "average": []}

    def set_state(self, state: State) -> None:
        self._state.assign(state)

"""All the variables of a training run, and which of them are scored and exported."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import chain
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from runner.backends.backend import Backend
from runner.core.source import Array
from runner.core.state import State
from runner.core.task import Task, task_extras
from runner.errors import WeightsError
from runner.nn.index_checks import checking_indices
from runner.nn.optimizers import has_plain_rate, peak_rate
from runner.nn.rnn_state import RnnState
from runner.nn.variables import unique_names, values_of, variables_like
from runner.training.adapter import adapter_of
from runner.training.captured import CapturedVariables, variables_of
from runner.training.replica import Method

_FIRST_SCALE = 2.0**15
_STEPS_BEFORE_DOUBLING = 2000.0


def warm_up_ema(ema: float, updates: Array) -> Array:
    """`train.ema` after so many updates: low at first, so that the start is soon forgotten."""
    return np.asarray(np.minimum(ema, (1 + updates) / (10 + updates)))


@contextmanager
def showing(model: keras.Model, shown: Sequence[Any], sources: Sequence[Any]) -> Iterator[None]:
    """Give the model the values of `shown` for a while. What is changed goes to `sources` too."""
    triples = zip(model.weights, shown, sources, strict=True)
    swapped = [triple for triple in triples if triple[0].value is not triple[1]]
    own = values_of([weight for weight, _, _ in swapped])
    for weight, other, _ in swapped:
        weight.assign(other)
    try:
        yield
    finally:
        for (weight, other, source), value in zip(swapped, own, strict=True):
            now, before = values_of([weight, other])
            if now.tobytes() == before.tobytes():
                weight.assign(value)
            else:
                source.assign(now)


class WeightAverage:
    """A moving average. Keras's own has no warm-up and no batch-norm statistics."""

    def __init__(self, weights: Sequence[keras.Variable]) -> None:
        self._weights = weights
        self.shadows = variables_like(weights)

    def update(self, ema: tf.Tensor) -> None:
        for shadow, weight in zip(self.shadows, self._weights, strict=True):
            if shadow.dtype.is_floating:
                # In this form the shadow of a frozen weight stays exactly equal to it.
                shadow.assign_sub(tf.cast(1 - ema, shadow.dtype) * (shadow - weight.value))
            else:
                shadow.assign(weight.value)


class LossScale:
    """Dynamic loss scaling, which keeps small float16 gradients from rounding to zero.

    Keras's own wraps the optimizer, and so would unscale only after the engine has clipped.
    """

    def __init__(self) -> None:
        self.scale = tf.Variable(_FIRST_SCALE, trainable=False)
        self._finite_steps = tf.Variable(0.0, trainable=False)
        self.variables = [self.scale, self._finite_steps]

    def explains_overflow(self, losses_are_finite: tf.Tensor) -> tf.Tensor:
        """Whether a gradient that overflowed is due to the scale, and not to the model."""
        return tf.logical_and(losses_are_finite, self.scale > 1)

    def update(self, applied: tf.Tensor, skipped: tf.Tensor) -> None:
        streak = tf.where(skipped, 0.0, self._finite_steps + tf.cast(applied, tf.float32))
        doubles = streak >= _STEPS_BEFORE_DOUBLING
        self.scale.assign(self.scale * tf.where(skipped, 0.5, tf.where(doubles, 2.0, 1.0)))
        self._finite_steps.assign(tf.where(doubles, 0.0, streak))


@dataclass(frozen=True)
class StepConfig:
    """The choices that shape the graph. The numbers that go with them are its inputs."""

    micro_batches: int = 1
    batch_shards: int = 1
    """The parts of a batch that are computed in parallel, on one thread each."""
    most_batch_shards: int = 1
    """What `batch_shards` becomes, if the traced step calls for them."""
    fast_paths: bool = True
    l2: bool = False
    clip: bool = False
    ema: bool = False
    loss_scaling: bool = False
    xla: bool = False
    may_switch_xla: bool = False
    """Whether `xla` is to be chosen from the traced step."""
    sparse_gradients: bool = False
    rnn_state_rows: int = 0
    """The number of batch rows whose RNN state is kept from one step to the next."""
    steps_per_call: int = 50

    def checking_indices(self) -> AbstractContextManager[None]:
        """For the trace of the user's part of the step."""
        return checking_indices(is_strict=self.may_switch_xla) if self.xla else nullcontext()


class TrainingState:
    """The variables of our step: the weights, the optimizer's, and what a run adds to them."""

    def __init__(
        self,
        backend: Backend,
        model: keras.Model,
        trainable: Sequence[keras.Variable],
        task: Task,
        optimizer: keras.Optimizer,
        step_config: StepConfig,
        method: Method,
    ) -> None:
        self.backend, self.model, self.trainable = backend, model, list(trainable)
        self.task, self.step_config, self.method = task, step_config, method
        self.use_optimizer(optimizer)
        rows, learner = step_config.rnn_state_rows, method.learner
        with backend.strategy.scope():
            optimizer.build(self.trainable)
            self._average = WeightAverage(model.weights) if step_config.ema else None
            self._scaling = LossScale() if step_config.loss_scaling else None
            self._make_metric_state()
            self.rnn_state = variables_like(RnnState(model).zeros(rows) if rows else [])
            # The keys are those of the checkpoint.
            self._others = {
                "task": task_extras(task).attach(model),
                "learner": learner.attach(model),
                "carry": self.rnn_state,
                "constrained": variables_like(model.weights if learner.constrains else []),
            }
        latest = [weight.value for weight in model.weights]
        self._unmasked_weights = self._average.shadows if self._average else latest
        self.train_weights = self._others["constrained"] or latest
        """The weights that a source or a task computes with: after a learner's masks, if any."""
        self.eval_weights = self._others["constrained"] or self._unmasked_weights
        """The weights to score and to export: averaged and constrained, if the run does either."""
        self._captured = CapturedVariables()
        self._constrain = tf.function(self._assign_constrained, autograph=False)
        self.refresh_eval_weights()

    def use_optimizer(self, optimizer: keras.Optimizer) -> None:
        self.optimizer = optimizer
        self._full_rate = None if has_plain_rate(optimizer) else peak_rate(optimizer)
        """If set, the optimizer has rates of its own, which are scaled by `lr` over this."""
        adapter_of(self.task).train_with(optimizer)

    def _make_metric_state(self) -> None:
        self._summed = adapter_of(self.task).metric_state
        self._metric_state = variables_like([first for _, first in self._summed])

    def start_epoch(self) -> None:
        for variable, (_, first) in zip(self._metric_state, self._summed, strict=True):
            variable.assign(first)

    def expose_eval_weights(self) -> AbstractContextManager[None]:
        return showing(self.model, self.eval_weights, self._unmasked_weights)

    def capture(self, graph: Any) -> None:
        """Add to the state whatever other variables the traced step uses."""
        held = chain(self.model.variables, *self._variables().values())
        known = {id(one.value if isinstance(one, keras.Variable) else one) for one in held}
        used = map(self.backend.strategy.extended.value_container, variables_of(graph))
        self._captured.add(variable for variable in used if id(variable) not in known)

    def refresh_eval_weights(self) -> None:
        if self.method.learner.constrains:
            self._constrain()

    def _assign_constrained(self) -> None:
        values = self.method.learner.constrain(
            list(map(tf.convert_to_tensor, self._unmasked_weights))
        )
        for variable, value in zip(self.eval_weights, values, strict=True):
            variable.assign(value)

    def set_eval_weights(self, weights: Sequence[Array]) -> None:
        """Put other weights in place, to score and to export. Training cannot go on from there."""
        self.model.set_weights(weights)
        for variable, value in zip(self.eval_weights, weights, strict=True):
            variable.assign(value)
        task_extras(self.task).update(self.eval_weights)

    @property
    def optimizers(self) -> list[keras.Optimizer]:
        return [self.optimizer]

    def get_state(self) -> State:
        # The layers' seed states are left out: each step sets them afresh.
        values = {group: values_of(variables) for group, variables in self._variables().items()}
        state: State = {**values, "names": unique_names(self.model.weights)}
        if changed := self._captured.get_state():
            state["captured"] = changed
        return state

    def set_state(self, state: State) -> None:
        for group, variables in self._variables().items():
            if group == "loss_scale" and len(state[group]) != len(variables):
                continue  # The precision has changed.
            if group == "metrics" and group not in state:
                self.start_epoch()
                continue
            _require_same_shapes(group, variables, state[group])
            for variable, value in zip(variables, state[group], strict=True):
                variable.assign(value)
        self._captured.set_state(state.get("captured", {}))

    def _variables(self) -> dict[str, Sequence[Any]]:
        optional = self._others | {"metrics": self._metric_state}
        return {
            "weights": self.model.weights,
            "optimizer": self.optimizer.variables,
            "average": self._average.shadows if self._average else [],
            "loss_scale": self._scaling.variables if self._scaling else [],
        } | {group: variables for group, variables in optional.items() if variables}


def _require_same_shapes(group: str, variables: Sequence[Any], values: Sequence[Array]) -> None:
    fix = "Its code must have changed: restore that, or start a new run with rerun."
    if len(variables) != len(values):
        raise WeightsError(
            f"The checkpoint has {len(values)} tensors of {group}, and the model {len(variables)}. "
            f"{fix}"
        )
    for variable, value in zip(variables, values, strict=True):
        if tuple(variable.shape) != value.shape:
            raise WeightsError(
                f"{getattr(variable, 'path', group)} has the shape {value.shape} in the "
                f"checkpoint, and {tuple(variable.shape)} in the model. {fix}"
            )

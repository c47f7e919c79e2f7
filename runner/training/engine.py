"""The training state, and "run N steps" as one graph call."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from runner.backends.backend import Backend
from runner.errors import WeightsError
from runner.source import Array, Batch
from runner.state import State
from runner.tasks.task import Task, Tensors
from runner.training.average import WeightAverage
from runner.training.graphs import Graph, filled
from runner.training.loss_scale import LossScale
from runner.training.replica import REGULARISATION, Proposal, Replica
from runner.training.variables import seed_states, takes_l2, unique_names, values_of

GRADIENT_NORM = "gradient_norm"

_NUMBERS, _KEY, _COUNT = "step/numbers", "step/key", "step/count"
_MOST_STEPS_PER_CALL = 50
_MOST_BUFFER_BYTES = 16 << 20


@dataclass(frozen=True)
class Structure:
    """The choices that shape the graph. The numbers that go with them are its inputs."""

    micro_batches: int = 1
    l2: bool = False
    clip: bool = False
    average: bool = False
    loss_scaling: bool = False
    xla: bool = False


class Controls(NamedTuple):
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


class Engine:
    def __init__(
        self,
        backend: Backend,
        model: keras.Model,
        trainable: Sequence[keras.Variable],
        task: Task,
        optimizer: keras.Optimizer,
        structure: Structure,
    ) -> None:
        self.backend, self.model, self.trainable = backend, model, list(trainable)
        self.task, self.structure = task, structure
        self.replica = Replica(
            model, task, trainable, structure.micro_batches, backend.replicas, seed_states(model)
        )
        self._optimizer = optimizer
        self._columns = [*task.terms, REGULARISATION, GRADIENT_NORM]
        with backend.strategy.scope():
            optimizer.build(self.trainable)
            self._average = WeightAverage(model.weights) if structure.average else None
            self._scaling = LossScale() if structure.loss_scaling else None
        self.evaluated = (
            self._average.shadows if self._average else [each.value for each in model.weights]
        )
        """The weights to score and to export: their average, if one is kept."""
        # XLA compiles for one device. With several, each replica's part is compiled instead.
        is_single = backend.replicas == 1
        self._graph = Graph(self._steps, xla=structure.xla and is_single)
        self._propose = self.replica.propose
        if structure.xla and not is_single:
            self._propose = tf.function(self._propose, jit_compile=True, autograph=False)

    @staticmethod
    def capacity(batch: Batch) -> int:
        """The most steps in one call, for batches like this one."""
        size = sum(values.nbytes for values in batch.values())
        return max(1, min(_MOST_STEPS_PER_CALL, _MOST_BUFFER_BYTES // size))

    def trace(self, batches: Batch, controls: Controls) -> Any:
        """Build the graph, so that a model which cannot train says so before a run begins."""
        return self._graph.trace(self._graph_inputs(batches, controls))

    def run(self, batches: Batch, controls: Controls) -> Steps:
        tried, finite, table, gradients = self._graph(self._graph_inputs(batches, controls))
        rows = table.numpy()[: tried.numpy()]
        refused = None
        if not finite.numpy():
            rows, refused = rows[:-1], dict(zip(self._columns, rows[-1].tolist(), strict=True))
        return Steps(dict(zip(self._columns, rows.T, strict=True)), refused, gradients)

    def _graph_inputs(self, batches: Batch, controls: Controls) -> dict[str, Array]:
        # Every call has the same shapes, because XLA would compile again for each new one.
        rows = self.capacity({name: values[0] for name, values in batches.items()})
        by_step = batches | {_NUMBERS: np.stack(controls[:-1], axis=1), _KEY: controls.key}
        arrays = {name: filled(values, rows) for name, values in by_step.items()}
        return arrays | {_COUNT: np.array(len(controls.rate), np.int32)}

    def _steps(self, inputs: Tensors) -> Any:
        count = inputs.pop(_COUNT)

        def body(index: tf.Tensor, _: tf.Tensor, table: tf.Tensor, __: Any) -> tuple[Any, ...]:
            batch = {name: tf.gather(rows, index) for name, rows in inputs.items()}
            control = Controls._make([*tf.unstack(batch.pop(_NUMBERS)), batch.pop(_KEY)])
            finite, row, gradients = self._step(batch, control)
            return (
                index + 1,
                finite,
                tf.tensor_scatter_nd_update(table, [[index]], [row]),
                gradients,
            )

        table = tf.zeros([inputs[_KEY].shape[0], len(self._columns)])
        gradients = [tf.zeros(variable.shape, variable.dtype) for variable in self.trainable]
        return tf.while_loop(
            lambda index, finite, *_: tf.logical_and(index < count, finite),
            body,
            (tf.constant(0), tf.constant(True), table, gradients),
            parallel_iterations=1,
        )

    def _step(self, batch: Tensors, control: Controls) -> tuple[tf.Tensor, tf.Tensor, Any]:
        # All but the proposals happens outside `strategy.run`. Inside it, Keras would clip on each
        # replica apart, and a NaN would reach the batch-norm statistics before it was noticed.
        losses, gradients, statistics = self._gather_proposals(batch, control.key)
        if self.structure.l2:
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
            if self.structure.clip:
                clipped, _ = tf.clip_by_global_norm(gradients, control.clip_norm, norm)
            self._optimizer.learning_rate.assign(control.rate)
            self._optimizer.apply(clipped, self.trainable)
            for index, value in statistics.items():
                self.model.weights[index].assign(value)
            if self._average:
                self._average.update(control.average_decay)

        tf.cond(finite, commit, lambda: None)
        if self._scaling is None:
            return finite, row, gradients
        skipped = tf.logical_and(tf.logical_not(finite), self._scaling.excuses(is_sound))
        self._scaling.update(finite, skipped)
        return tf.logical_or(finite, skipped), row, gradients

    def _gather_proposals(self, batch: Tensors, key: tf.Tensor) -> Proposal:
        shares, replica = self.backend.share_out(batch)
        scale = tf.identity(self._scaling.scale) if self._scaling else None
        losses, gradients, statistics = self.backend.sum_over_replicas(
            self._propose, shares, key, replica, scale
        )
        if scale is not None:
            gradients = [gradient / scale for gradient in gradients]
        if (replicas := self.backend.replicas) > 1:
            statistics = {
                index: tf.cast(total / replicas, total.dtype) for index, total in statistics.items()
            }
        return Proposal(losses, gradients, statistics)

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

    def set_evaluated(self, weights: Sequence[Array]) -> None:
        """Put other weights in place, to score and to export. Training cannot go on from there."""
        self.model.set_weights(weights)
        for variable, value in zip(self.evaluated, weights, strict=True):
            variable.assign(value)

    def get_state(self) -> State:
        # The layers' seed states are left out: each step sets them afresh.
        values = {group: values_of(variables) for group, variables in self._variables().items()}
        return values | {"names": unique_names(self.model.weights)}

    def set_state(self, state: State) -> None:
        for group, variables in self._variables().items():
            if group == "loss_scale" and len(state[group]) != len(variables):
                continue  # The precision has changed.
            _require_fit(group, variables, state[group])
            for variable, value in zip(variables, state[group], strict=True):
                variable.assign(value)

    def _variables(self) -> dict[str, Sequence[Any]]:
        return {
            "weights": self.model.weights,
            "optimizer": self._optimizer.variables,
            "average": self._average.shadows if self._average else [],
            "loss_scale": self._scaling.variables if self._scaling else [],
        }


def _require_fit(group: str, variables: Sequence[Any], values: Sequence[Array]) -> None:
    mend = "Its code must have changed: restore that, or start a new run with rerun."
    if len(variables) != len(values):
        raise WeightsError(
            f"The checkpoint has {len(values)} tensors of {group}, and the model {len(variables)}. "
            f"{mend}"
        )
    for variable, value in zip(variables, values, strict=True):
        if tuple(variable.shape) != value.shape:
            raise WeightsError(
                f"{getattr(variable, 'path', group)} has the shape {value.shape} in the "
                "checkpoint, "
                f"and {tuple(variable.shape)} in the model. {mend}"
            )

"""Why a run diverged: replay it to its bad step, and run that step op by op."""

from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from runner.config.settings import DiagnosticsSettings
from runner.core.hook import Report
from runner.core.source import Batch
from runner.core.status import Status
from runner.errors import TrialrunError
from runner.hooks.debugging import eagerly
from runner.nn.internals import overriding
from runner.nn.keras_internals import all_layers
from runner.nn.variables import values_of
from runner.run.build import Build, build
from runner.run.cluster import in_one_process
from runner.run.default_hooks import DefaultHooks
from runner.store.archive import DamagedError
from runner.store.folder import Folder
from runner.training.engine import GRADIENT_NORM, Engine
from runner.training.loop import Scheduled, train
from runner.utils.terminal import say

Cause = Literal["data", "rate", "layer", "loss"]

_LEAD_UP_STEPS = 10
_SHORT_REPLAY_STEPS = 1000
# No healthy run comes near these.
_EXPLOSIVE_GROWTH = 1e3
_ABSURD_WEIGHT = 1e4


@dataclass(frozen=True)
class Culprit:
    layer: str
    kind: str
    """The layer's class."""
    what: Literal["output", "gradient"]
    input_range: tuple[float, float] | None
    """The range of the layer's inputs, if those were finite."""


def first_non_finite(engine: Engine, batch: Batch, key: Any) -> Culprit | None:
    """The first layer with a bad output, or else the first to pass back a bad gradient.

    None means that the layers are finite, and the fault is in the loss or in a sum that overflows.
    """
    watch, replicas = _Watch(), engine.backend.replicas
    with eagerly(), ExitStack() as stack:
        for layer in all_layers(engine.model):
            stack.enter_context(overriding(layer, "call", partial(watch.call, layer)))
        whole = engine.prepared(tf.nest.map_structure(tf.constant, batch), tf.constant(key))
        for replica in range(replicas):
            share = {name: tf.split(values, replicas)[replica] for name, values in whole.items()}
            output = engine.replica.propose(share, tf.constant(key), tf.constant(replica, tf.int64))
            if watch.forward or not _is_finite(list(output.losses.values())):
                return next(iter(watch.forward), None)
            for variable, gradient in reversed(
                list(zip(engine.trainable, output.gradients, strict=True))
            ):
                if not _is_finite(gradient):
                    return next(iter(watch.backward), None) or watch.blame_owner(variable)
    return None


class _Watch:
    def __init__(self) -> None:
        self.forward: list[Culprit] = []
        self.backward: list[Culprit] = []
        self._ranges: dict[keras.Layer, tuple[float, float] | None] = {}

    def call(
        self, layer: keras.Layer, call: Callable[..., Any], *arguments: Any, **options: Any
    ) -> Any:
        self._ranges[layer] = _range(arguments)
        outputs = call(*_map_floats(self._tap(layer), arguments), **options)
        if not _is_finite(outputs):
            self.forward.append(self._culprit(layer, "output"))
        return outputs

    def _tap(self, layer: keras.Layer) -> Callable[[tf.Tensor], tf.Tensor]:
        """The identity, which looks at the gradient that `layer` passes back."""

        def gradient(passed: tf.Tensor) -> tf.Tensor:
            if not _is_finite(passed):
                self.backward.append(self._culprit(layer, "gradient"))
            return passed

        tap: Callable[[tf.Tensor], tf.Tensor] = tf.custom_gradient(
            lambda x: (tf.identity(x), gradient)
        )
        return tap

    def blame_owner(self, variable: keras.Variable) -> Culprit | None:
        owners = [
            layer for layer in self._ranges if any(weight is variable for weight in layer.weights)
        ]
        return self._culprit(owners[-1], "gradient") if owners else None

    def _culprit(self, layer: keras.Layer, what: Literal["output", "gradient"]) -> Culprit:
        return Culprit(layer.name, type(layer).__name__, what, self._ranges[layer])


def _is_float(value: Any) -> bool:
    return isinstance(value, tf.Tensor) and value.dtype.is_floating


def _map_floats(function: Callable[[tf.Tensor], tf.Tensor], structure: Any) -> Any:
    return tf.nest.map_structure(
        lambda value: function(value) if _is_float(value) else value, structure
    )


def _is_finite(structure: Any) -> bool:
    return all(
        tf.reduce_all(tf.math.is_finite(tensor))
        for tensor in filter(_is_float, tf.nest.flatten(structure))
    )


def _range(structure: Any) -> tuple[float, float] | None:
    tensors = list(filter(_is_float, tf.nest.flatten(structure)))
    if not tensors or not _is_finite(tensors):
        return None
    values = tf.concat([tf.reshape(tf.cast(tensor, tf.float64), [-1]) for tensor in tensors], 0)
    return float(tf.reduce_min(values)), float(tf.reduce_max(values))


class Moment(NamedTuple):
    step: int
    lr: float
    loss: float
    gradient_norm: float


@dataclass(frozen=True)
class Findings:
    step: int
    cause: Cause
    bad_examples: dict[str, list[int]]
    """For each key of the batch, the data indices of its non-finite examples."""
    culprit: Culprit | None
    largest_weight: float
    lead_up: list[Moment]
    """The last steps, the bad one included."""


def examine(folder: Folder) -> Findings:
    built = build(in_one_process(folder.config()), is_at_start=True)
    lead_up = _replay(folder, built)
    trainer = built.trainer
    batch, key = trainer.next_batch(), trainer.hyperparams.step_inputs(trainer.step, 1).key[0]
    bad_examples, culprit = _bad_examples(batch), first_non_finite(trainer.engine, batch, key)
    largest = max(float(np.abs(values).max()) for values in values_of(trainer.engine.trainable))
    norms = [moment.gradient_norm for moment in lead_up[:-1]]
    has_exploded = not largest < _ABSURD_WEIGHT or (
        bool(norms) and norms[-1] > _EXPLOSIVE_GROWTH * min(norms) > 0
    )
    cause: Cause = (
        "data" if bad_examples else "rate" if has_exploded else "layer" if culprit else "loss"
    )
    return Findings(trainer.step + 1, cause, bad_examples, culprit, largest, lead_up)


def _replay(folder: Folder, built: Build) -> list[Moment]:
    """Bring the trainer to just before the bad step. Nothing is written."""
    trainer, reached = built.trainer, folder.result().step
    default_hooks = DefaultHooks(built, DiagnosticsSettings.all_off())
    steps = folder.checkpoints.steps()
    # The run's last checkpoint is at its last good step, too late to show what led up to it.
    early_enough = [step for step in steps if step <= reached - _LEAD_UP_STEPS]
    if not early_enough and reached > _SHORT_REPLAY_STEPS:
        early_enough = steps[:-1][:1]
    for step in reversed(early_enough):
        with suppress(DamagedError):
            default_hooks.state.set_state(folder.checkpoints.load(step, with_best=False).state)
            break
    say(f"Replaying {folder.ref} from step {trainer.step:,}…")
    lead_up: deque[Moment] = deque(maxlen=_LEAD_UP_STEPS)

    def note(step: int, values: dict[str, float]) -> None:
        loss = sum(value for name, value in values.items() if name != GRADIENT_NORM)
        lr = trainer.hyperparams.lr_at(step - 1)
        lead_up.append(Moment(step, lr, loss, values[GRADIENT_NORM]))

    def watch(report: Report) -> None:
        results = trainer.latest
        first = report.step - results.steps + 1
        for row in range(results.steps):
            note(first + row, {name: float(column[row]) for name, column in results.values.items()})
        if results.non_finite:
            note(report.step + 1, results.non_finite)

    hooks = default_hooks.followed_by(Scheduled(watch, always=True))
    stop = train(trainer, reached + _LEAD_UP_STEPS, hooks)
    if stop.status is not Status.DIVERGED:
        raise TrialrunError(
            f"The replay went past step {reached + 1:,} without diverging. The hardware, the "
            "libraries or a random op outside Keras's seeds must differ. Try rerun with "
            "debug=numerics."
        )
    return list(lead_up)


def _bad_examples(batch: Batch) -> dict[str, list[int]]:
    found = {}
    for name, values in batch.items():
        is_bad = ~np.isfinite(values).reshape(len(values), -1).all(axis=1)
        if is_bad.any():
            found[name] = sorted(set(batch["index"][is_bad].tolist()))
    return found

"""Why a run diverged: replay it to its bad step, and run that step op by op."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from runner.config.settings import DiagnosticsSettings
from runner.core.batch import row_count
from runner.core.hook import Report
from runner.core.source import Batch
from runner.core.status import Status
from runner.errors import TrialrunError
from runner.hooks.debugging import eagerly
from runner.nn.internals import overriding
from runner.nn.keras_internals import all_layers
from runner.nn.optimizers import current_rate
from runner.nn.variables import values_of
from runner.run.build import Build, build
from runner.run.cluster import in_one_process
from runner.run.default_hooks import DefaultHooks
from runner.store.archive import DamagedError
from runner.store.folder import Folder
from runner.training.interface import GRADIENT_NORM, AnyEngine
from runner.training.loop import Scheduled, train
from runner.training.replica import REGULARISATION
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


def first_non_finite(engine: AnyEngine, batch: Batch, key: Any) -> Culprit | None:
    """The first layer with a bad output, or else the first to pass back a bad gradient.

    None means that the layers are finite, and the fault is in the loss or in a sum that overflows.
    """
    tensors = tf.nest.map_structure(tf.constant, batch)
    with _watching(engine.model) as watch:
        for output in engine.debug_step(tensors, tf.constant(key)):
            if watch.first("output") or not _is_finite(list(output.losses.values())):
                return watch.first("output")
            for variable, gradient in reversed(
                list(zip(engine.trainable, output.gradients, strict=True))
            ):
                if not _is_finite(gradient):
                    return watch.first("gradient") or watch.blame_owner(variable)
    if engine.shows_gradients:
        return None
    # A step with several updates may pass back a bad gradient before any bad output.
    return next(iter(watch.culprits), None)


@contextmanager
def _watching(model: keras.Model) -> Iterator["_Watch"]:
    watch = _Watch()
    with eagerly(), ExitStack() as stack:
        for layer in all_layers(model):
            stack.enter_context(overriding(layer, "call", partial(watch.call, layer)))
        yield watch


class _Watch:
    def __init__(self) -> None:
        self.culprits: list[Culprit] = []
        self._ranges: dict[keras.Layer, tuple[float, float] | None] = {}

    def first(self, what: Literal["output", "gradient"]) -> Culprit | None:
        return next((culprit for culprit in self.culprits if culprit.what == what), None)

    def call(
        self, layer: keras.Layer, call: Callable[..., Any], *arguments: Any, **options: Any
    ) -> Any:
        self._ranges[layer] = _range(arguments)
        outputs = call(*_map_floats(self._tap(layer), arguments), **options)
        if not _is_finite(outputs):
            self.culprits.append(self._culprit(layer, "output"))
        return outputs

    def _tap(self, layer: keras.Layer) -> Callable[[tf.Tensor], tf.Tensor]:
        """The identity, which looks at the gradient that `layer` passes back."""

        def gradient(passed: tf.Tensor) -> tf.Tensor:
            if not _is_finite(passed):
                self.culprits.append(self._culprit(layer, "gradient"))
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
        for tensor in filter(_is_float, tf.nest.flatten(structure, expand_composites=True))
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
    gradient_norm: float | None
    """None for a model's own step, which does not show its gradients."""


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
    lr: float | None
    """The run's `optimizer.lr`. None if the model's own step has several rates."""
    has_own_step: bool


def examine(folder: Folder) -> Findings:
    built = build(in_one_process(folder.config()), is_at_start=True)
    built.trace()  # Only the graph knows all the variables that a checkpoint fills.
    lead_up = _replay(folder, built)
    trainer, engine = built.trainer, built.trainer.engine
    batch, key = trainer.next_batch(), trainer.hyperparams.step_inputs(trainer.step, 1).key[0]
    bad_examples = _bad_examples(batch)
    largest = max(float(np.abs(values).max()) for values in values_of(engine.trainable))
    lr: float | None = trainer.hyperparams.lr
    has_own_step = not engine.shows_gradients
    if has_own_step:
        lr = float(current_rate(engine.optimizers[0])) if len(engine.optimizers) == 1 else None
    culprit = first_non_finite(engine, batch, key)
    norms = [norm for moment in lead_up[:-1] if (norm := moment.gradient_norm) is not None]
    has_exploded = not largest < _ABSURD_WEIGHT or (
        bool(norms) and norms[-1] > _EXPLOSIVE_GROWTH * min(norms) > 0
    )
    cause: Cause
    if bad_examples:
        cause = "data"
    elif has_exploded:
        cause = "rate"
    else:
        cause = "layer" if culprit else "loss"
    step = trainer.step + 1
    return Findings(step, cause, bad_examples, culprit, largest, lead_up, lr, has_own_step)


def _replay(folder: Folder, built: Build) -> list[Moment]:
    """Bring the trainer to just before the bad step. Nothing is written."""
    trainer, reached = built.trainer, folder.result().step
    default_hooks = DefaultHooks(built, DiagnosticsSettings.all_off(), folder=folder)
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

    def note(step: int, values: Mapping[str, float]) -> None:
        engine = trainer.engine
        if not engine.shows_gradients:
            names = set(engine.logged_names) - set(engine.metrics)
            rates = [value for name, value in values.items() if name in names]
            lr = max(rates, default=lead_up[-1].lr if lead_up else math.nan)
            losses = [value for name, value in values.items() if "loss" in name]
            lead_up.append(Moment(step, lr, values.get("loss", sum(losses)), None))
        else:
            loss = sum(values[name] for name in (*engine.terms, REGULARISATION))
            lr = trainer.hyperparams.lr_at(step - 1)
            lead_up.append(Moment(step, lr, loss, values[GRADIENT_NORM]))

    def watch(report: Report) -> None:
        results = trainer.latest
        first = report.step - results.steps + 1
        columns = {**results.metrics, **results.values}
        for row in range(results.steps):
            note(first + row, {name: float(column[row]) for name, column in columns.items()})
        if results.non_finite:
            note(report.step + 1, results.non_finite)

    hooks = default_hooks.make_hooks(Scheduled(watch, always=True))
    stop = train(trainer, reached + _LEAD_UP_STEPS, hooks)
    if stop.status is not Status.DIVERGED:
        raise TrialrunError(
            f"The replay went past step {reached + 1:,} without diverging. The hardware, the "
            "libraries or a random op outside Keras's seeds must differ. Try rerun with "
            "debug=numerics."
        )
    return list(lead_up)


def _bad_examples(batch: Batch) -> dict[str, list[int]]:
    """A source that does not number its examples leaves only their rows in the batch."""
    found, indices = {}, batch.get("index", np.arange(row_count(batch)))
    for name, values in batch.items():
        if np.issubdtype(values.dtype, np.floating) and values.shape[:1] == indices.shape:
            is_bad = ~np.isfinite(values).reshape(len(values), -1).all(axis=1)
            if is_bad.any():
                found[name] = sorted(set(indices[is_bad].tolist()))
    return found

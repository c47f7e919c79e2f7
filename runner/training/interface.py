"""What the trainer, the hooks and a run ask of an engine, whichever step it runs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import keras
import numpy as np
import tensorflow as tf

from runner.backends.backend import Backend
from runner.core.source import Array, Source
from runner.core.spec import Spec
from runner.core.state import State
from runner.core.task import Task, Tensors
from runner.nn.dropout import HashedMasks

if TYPE_CHECKING:
    from runner.training.evaluation import Evaluation
    from runner.training.feed import Feed
    from runner.training.replica import Method, ReplicaOutput
    from runner.training.state import StepConfig

GRADIENT_NORM = "gradient_norm"
AUGMENTATION_OFFSET = (1 << 30, 0)
"""Added to a step's key, it gives a seed that the step does not use."""

Batches = Mapping[str, Any]
"""The batches of several steps. Each key has a stacked array, or a list if the shapes vary."""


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
    """What one execution did. It ends early, and changes nothing more, at a non-finite step."""

    values: dict[str, Array]
    """Each loss term and the gradient norm, for every step that was made or skipped."""
    lr: Array
    """The learning rate of each of those steps."""
    non_finite: dict[str, float] | None
    """The values of the step after those, if it was not finite."""
    gradients: list[tf.Tensor]
    """The last step's gradients, before clipping and still on the device."""
    metrics: Mapping[str, Array] = MappingProxyType({})
    """Each of the engine's `metrics`, for each of those steps."""

    @property
    def steps(self) -> int:
        return len(self.lr)

    def followed_by(self, later: "StepResults") -> "StepResults":
        values, lr, metrics = tf.nest.map_structure(
            lambda *parts: np.concatenate(parts),
            *((each.values, each.lr, dict(each.metrics)) for each in (self, later)),
        )
        return later._replace(values=values, lr=lr, metrics=metrics)


class AnyEngine(Protocol):
    """`Engine` runs our step on a model's outputs, and `OwnStepEngine` a model's `train_step`."""

    backend: Backend
    model: keras.Model
    trainable: list[keras.Variable]
    task: Task
    step_config: "StepConfig"
    method: "Method"
    feed: "Feed"
    masks: HashedMasks
    terms: list[str]
    """The names of the losses that add up to the data loss."""
    metrics: list[str]
    """The names of what else each step measures. They are logged as `train/NAME`."""
    has_running_metrics: bool
    """Whether `metrics` are results over the epoch so far, and not about one step."""
    shows_gradients: bool
    """Whether the results have the gradients, their norm and each loss term."""
    train_weights: list[Any]
    """The weights that a source or a task computes with."""
    eval_weights: list[Any]
    """The weights to score and to export, in the order of `model.weights`."""
    steps_per_second: float
    """The speed that a trainer last measured, from which it sizes the next execution."""

    @property
    def optimizers(self) -> list[keras.Optimizer]:
        """Those that make updates."""

    @property
    def logged_names(self) -> list[str]:
        """The names of the losses, rates and metrics that are logged as `train/NAME`."""

    def start_epoch(self) -> None: ...

    def retrace(self) -> None:
        """Make the step anew, for the variables that are trainable now."""

    def set_xla(self, xla: bool) -> None:
        """Make the step anew, with or without XLA."""

    def make_evaluation(self, backend: Backend, source: Source, batch_size: int) -> "Evaluation":
        """It scores `eval_weights`, as they are at each call."""

    def run(self, batches: Batches, step_inputs: StepInputs) -> StepResults:
        """Make a step for each batch. The state afterwards is that of the last finite one."""

    def debug_step(self, batch: Tensors, key: tf.Tensor) -> Iterable["ReplicaOutput"]:
        """Run one step with no checks, and give each replica's output if it `shows_gradients`."""

    def trace_model(self, spec: Spec) -> Any:
        """The graph of the model's forward pass, or None if it may have none."""

    def expose_optimizer(
        self, rate: float, set_rate: Callable[[float], None]
    ) -> AbstractContextManager[None]:
        """Within this, `model.optimizer` is the one that trains, whose coming rate is `rate`.

        `set_rate` is told of a new rate that the step would not find by itself.
        """

    def expose_eval_weights(self) -> AbstractContextManager[None]:
        """Within this, the model has `eval_weights`. Training goes on from any that are changed."""

    def refresh_eval_weights(self) -> None:
        """Bring `eval_weights` up to date, after something else has changed the weights."""

    def set_eval_weights(self, weights: Sequence[Array]) -> None:
        """Put other weights in place, to score and to export. Training cannot go on from there."""

    def get_state(self) -> State: ...

    def set_state(self, state: State) -> None: ...

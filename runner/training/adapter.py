"""How a task is trained and scored: on a model's outputs, or by the model's own loss."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import keras
import tensorflow as tf

from runner.backends.backend import Backend
from runner.core.batch import Nested, nest
from runner.core.source import Batch, Network, Source, source_extras
from runner.core.task import Prediction, Task, Tensors, task_extras
from runner.nn.variables import in_float32
from runner.training.baselines import Baseline, task_baseline
from runner.training.evaluation import Evaluation
from runner.training.scorers import EngineScorer, TaskScorer, example_losses

if TYPE_CHECKING:
    from runner.training.engine import Engine


class StepLosses(NamedTuple):
    terms: Tensors
    regularisation: tf.Tensor
    """The sum of the losses that the layers added."""
    metrics: Tensors


class TaskAdapter(ABC):
    """What an engine and a run ask of a task. `adapter_of` gives one for any task."""

    is_models_own = False
    """Whether the loss is the model's own. It may then compare a batch's rows, or use any op."""
    metric_state: Sequence[tuple[keras.Variable, Any]] = ()
    """The variables of Keras's metrics, with the values from which each epoch starts."""

    @property
    def used(self) -> dict[str, str]:
        """What the model supplied in place of a setting, by the setting's name."""
        return {}

    def train_with(self, optimizer: keras.Optimizer) -> None:  # noqa: B027
        """Called with the optimizer that makes the updates."""

    def metric_results(self, sums: Sequence[tf.Tensor]) -> Tensors:
        """The metrics, given a value for each variable of `metric_state`."""
        return {}

    @abstractmethod
    def step_losses(
        self, model: keras.Model, batch: Tensors, outputs: Nested, parts: int
    ) -> StepLosses:
        """Call right after the model, in the same scope. The batch is one of `parts` equal ones."""

    @abstractmethod
    def engine_evaluation(
        self, engine: "Engine", backend: Backend, source: Source, batch_size: int
    ) -> Evaluation:
        """For a model in training, with the engine's weights as they are at each call."""

    @abstractmethod
    def network_evaluation(
        self, network: Network | None, source: Source, batch_size: int
    ) -> Evaluation:
        """For a network in any format. If the loss is a model's own, None means that model."""

    @abstractmethod
    def make_baseline(self, source: Source, batch_size: int) -> Baseline | None:
        """None if there is no guess whose scores compare with the model's."""


class _OnOutputs(TaskAdapter):
    """For a task that computes its losses and scores from the model's outputs."""

    def __init__(self, task: Task) -> None:
        self._task = task

    def step_losses(
        self, model: keras.Model, batch: Tensors, outputs: Nested, parts: int
    ) -> StepLosses:
        outputs = in_float32(outputs)
        sums = [tf.reduce_sum(tf.cast(loss, tf.float32)) for loss in model.losses]
        regularisation = tf.add_n(sums) if sums else tf.zeros([])
        terms = self._task.losses(batch, outputs)
        return StepLosses(terms, regularisation, task_extras(self._task).measure(batch, outputs))

    def engine_evaluation(
        self, engine: "Engine", backend: Backend, source: Source, batch_size: int
    ) -> Evaluation:
        scorer = EngineScorer(engine, backend, source.spec, batch_size)
        return Evaluation(source, self._task, batch_size, scorer)

    def network_evaluation(
        self, network: Network | None, source: Source, batch_size: int
    ) -> Evaluation:
        assert network is not None
        task_extras(self._task).score_with(network)
        source_extras(source).follow(network, network)

        def predict(batch: Batch) -> Prediction:
            outputs = network(nest(batch, "inputs"))
            return Prediction(batch, outputs, example_losses(self._task, batch, outputs))

        return Evaluation(source, self._task, batch_size, TaskScorer(self._task, predict))

    def make_baseline(self, source: Source, batch_size: int) -> Baseline | None:
        return task_baseline(source, self._task, batch_size)


def adapter_of(task: Task) -> TaskAdapter:
    return task if isinstance(task, TaskAdapter) else _OnOutputs(task)

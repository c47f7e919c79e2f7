"""What the runner asks of a task, and what one may offer besides."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from inspect import isfunction
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, cast, runtime_checkable

from runner.core.source import Array, Batch, Network, Source

if TYPE_CHECKING:
    import keras
    import tensorflow as tf
    from matplotlib.figure import Figure

Tensors = dict[str, "tf.Tensor"]
OutputActivation = Literal["softmax", "sigmoid", "rectifier"] | None


class Prediction(NamedTuple):
    batch: Batch
    outputs: Array
    losses: Array
    """Each example's data loss."""


@runtime_checkable
class Task(Protocol):
    terms: Sequence[str]
    """The names of the losses. Their sum is the data loss."""
    metrics: Sequence[str]
    """The names of the scores."""
    output_shape: tuple[int, ...]
    """What the model must give for one example."""

    def losses(self, batch: Tensors, outputs: "tf.Tensor") -> Tensors:
        """Each term, for each example."""

    def score(self, predictions: Iterable[Prediction]) -> dict[str, float]:
        """Each metric, over a whole split."""


class TaskExtras:
    """The optional parts of a task, with their defaults. A task need not subclass this."""

    stateful_rnn = False
    """Whether each row continues that row of the previous batch, so that RNN state is kept."""
    update_every: int | None = None
    train_metrics: Sequence[str] = ()
    """The names of what `measure` returns. They are logged as `train/NAME`."""

    baseline_name: str | None = None
    """What `baseline` predicts, such as "the last value". None if the task does not define it."""

    @property
    def notes(self) -> list[str]:
        """Lines for the header that state the loss, and any scaling of the targets."""
        return []

    def measure(self, batch: Tensors, outputs: "tf.Tensor") -> Tensors:
        """A number for each of `train_metrics`, from one training batch. It changes no weight."""
        return {}

    def baseline(self, batch: Batch) -> Array:
        """Outputs that take no model, whose scores a model should beat."""
        raise NotImplementedError

    @property
    def decoding(self) -> dict[str, Any]:
        """What the outputs mean, as `serving.outputs` reads it."""
        return {"kind": "outputs"}

    def adapt(self, shape: tuple[int, ...], ending: OutputActivation) -> None:
        """Adapt to the output shape of a user's model, and to its final activation."""

    def restore(self, shape: tuple[int, ...], decoding: dict[str, Any]) -> None:
        """Adapt again as for a saved model, from its signature."""
        ending: OutputActivation = None if decoding.get("from_logits", True) else "sigmoid"
        self.adapt(shape, ending)

    def logits(self, outputs: "tf.Tensor") -> "tf.Tensor | None":
        """The class logits along the last axis, for distillation. None if there are none."""
        return None

    def attach(self, model: "keras.Model") -> list["tf.Variable"]:
        """Make any state that the losses read. It is saved with the model's."""
        return []

    def score_with(self, network: Network) -> None:
        """Called instead of `attach` for a network that is only scored."""

    def update(self, weights: Sequence["tf.Variable"]) -> None:
        """Called with the model's weights after every `update_every` steps."""

    def sampler(
        self, model: "keras.Model", weights: Sequence[Any], source: Source
    ) -> Callable[[int], str] | None:
        """A function from the step to some text that shows what the model has learned by then."""
        return None

    def pictures(self, predictions: Iterable[Prediction]) -> dict[str, "Figure"]:
        """Plots of the predictions for a whole split, by name."""
        return {}


class NoTask:
    """Stands in for the task of a model whose own `train_step` computes its losses."""

    terms: Sequence[str] = ()
    metrics: Sequence[str] = ()
    output_shape: tuple[int, ...] = ()

    def losses(self, batch: Tensors, outputs: "tf.Tensor") -> Tensors:
        return {}

    def score(self, predictions: Iterable[Prediction]) -> dict[str, float]:
        return {}


class _TaskWithDefaults:
    """A task's own attributes, and the defaults of `TaskExtras` for those that it lacks."""

    def __init__(self, task: Task) -> None:
        self._task = task

    def __getattr__(self, name: str) -> Any:
        if hasattr(self._task, name):
            return getattr(self._task, name)
        default = getattr(TaskExtras, name)
        return partial(default, self) if isfunction(default) else getattr(TaskExtras(), name)


def task_extras(task: Task) -> TaskExtras:
    return task if isinstance(task, TaskExtras) else cast(TaskExtras, _TaskWithDefaults(task))

"""Checks that the parts of a run fit each other, which no one of them can tell alone."""

from collections.abc import Sequence
from functools import partial

import keras
import tensorflow as tf

from runner.backends.backend import Backend
from runner.config.objective import MODEL_SIZES
from runner.config.settings import Settings, TrainSettings
from runner.config.targets import as_config_error
from runner.core.source import Source
from runner.core.spec import Spec
from runner.core.task import Ending, Task, task_extras
from runner.errors import ConfigError, DataError, did_you_mean
from runner.learners.learner import Learner
from runner.nn.keras_internals import all_layers
from runner.training.schedules import Schedule

_ENDINGS: dict[str, Ending] = {
    "Softmax": "softmax",
    "Sigmoid": "sigmoid",
    "Relu": "rectifier",
    "Softplus": "rectifier",
    "Exp": "rectifier",
}


def require_even_shares(train: TrainSettings, backend: Backend) -> None:
    parts = backend.replicas * train.micro_batches
    if spare := train.batch_size % parts:
        detail = (
            f", with {train.micro_batches} micro-batches each" if train.micro_batches > 1 else ""
        )
        raise ConfigError(
            f"train.batch_size={train.batch_size} does not split evenly over {backend.replicas} "
            f"devices{detail}. Try train.batch_size={train.batch_size + parts - spare}."
        )


def require_usable(settings: Settings, source: Source) -> None:
    if settings.pinned.data_digest not in (None, source.digest):
        raise ConfigError(
            f"The data has changed: its digest was {settings.pinned.data_digest:.12} and is now "
            f"{source.digest:.12}. Name the original with data.path, or start a new run."
        )
    if (examples := source.size("train")) < settings.train.batch_size:
        raise DataError(
            f"There are {examples} training examples, too few for one batch of "
            f"train.batch_size={settings.train.batch_size}. Use a smaller batch, or more data."
        )


def require_objectives(settings: Settings, known: list[str]) -> None:
    first, *others = settings.objective.metric
    if first in MODEL_SIZES:
        raise ConfigError(
            f"{first} is measured once, so it cannot choose a checkpoint. Put a score before it: "
            f"objective.metric=[val/loss,{first}]."
        )
    for metric in (first, *others):
        if metric not in (*known, *MODEL_SIZES):
            hint = did_you_mean(metric, known)
            if settings.hooks:
                hint += " If a hook logs it, list it in that hook's attribute `metrics`."
            raise ConfigError(f"objective.metric={metric} is not a metric of this run. {hint}")


def require_time_to_learn(learner: Learner, length: int) -> None:
    if length < learner.ready_at:
        raise ConfigError(
            f"The learner reaches its target at step {learner.ready_at}, after the run's last. "
            f"Try train.steps={learner.ready_at} or more."
        )


def require_validation(settings: Settings, source: Source, decay: Schedule) -> None:
    metric = settings.objective.first.metric
    followers = {
        "train.patience": settings.train.patience,
        "decay=plateau": hasattr(decay, "observe"),
        "A sweep": settings.sweep,
    }
    follower = next(filter(followers.get, followers), None)
    if follower and metric.startswith("val/") and not source.size("val"):
        raise ConfigError(
            f"{follower} follows {metric}, but there are no validation examples. Raise "
            "data.val_fraction, or set objective.metric=train/loss."
        )


def require_callable(model: object, spec: Spec) -> None:
    """Calling it is also what builds a subclassed model."""
    if not isinstance(model, keras.Model):
        raise ConfigError(
            f"model._target_ returned a {type(model).__name__}. It must return a keras.Model."
        )
    _output_shape(model, spec)
    make_savable(model)


def _output_shape(model: keras.Model, spec: Spec) -> tuple[int, ...] | None:
    inputs = model.inputs if isinstance(model, keras.Function) else []
    if [(tensor.shape[1:], tensor.dtype) for tensor in inputs] == [
        (spec.input_shape, spec.input_dtype)
    ]:
        outputs = model.output
    else:
        with as_config_error(
            f"The model does not take the data's inputs of shape {spec.input_shape}"
        ):
            outputs = model(keras.Input(spec.input_shape, dtype=spec.input_dtype))
    return tuple(outputs.shape[1:]) if isinstance(outputs, keras.KerasTensor) else None


def require_fit(model: keras.Model, spec: Spec, task: Task, *, may_end_in_activation: bool) -> None:
    found = _output_shape(model, spec)
    if found and may_end_in_activation:
        with as_config_error("The model cannot be run on this data"):
            task_extras(task).adapt(found, ending_of(model, spec.input_shape, spec.input_dtype))
    if found != task.output_shape:
        raise ConfigError(
            f"For each example the model gives {found or 'several tensors'}, but the data needs "
            f"{task.output_shape}. Give its last layer spec.outputs units."
        )


def ending_of(model: keras.Model, shape: Sequence[int], dtype: str) -> Ending:
    """From the last op of its graph, so that it does not matter how the model is written."""
    last_op = ""

    def run(inputs: tf.Tensor) -> None:
        nonlocal last_op
        op = model(inputs, training=False).op
        while op.type in ("Identity", "Cast", "Reshape", "Squeeze", "ExpandDims"):
            op = op.inputs[0].op
        last_op = op.type

    tf.function(run, autograph=False).get_concrete_function(tf.TensorSpec([2, *shape], dtype))
    return _ENDINGS.get(last_op)


def make_savable(model: keras.Model) -> None:
    """Keras saves no layer whose arguments it cannot write down, such as a `Spec` or an array.

    Such a layer is saved with only its name and its weights, which is all that a warm start reads.
    A run builds it again from its config, and everyone else gets the SavedModel.
    """
    for layer in reversed([model, *all_layers(model)]):
        if not type(layer).__module__.startswith("keras."):
            try:
                keras.saving.serialize_keras_object(layer)
            except (NotImplementedError, TypeError):
                layer.get_config = partial(dict, name=layer.name)

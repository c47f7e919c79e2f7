"""Checks that the parts of a run fit each other, which no one of them can tell alone."""

from contextlib import suppress
from functools import partial
from typing import Any

import keras

from runner.backends.backend import Backend
from runner.config.objective import MODEL_SIZES
from runner.config.settings import Settings, TrainSettings
from runner.config.targets import as_config_error
from runner.core.batch import name_of
from runner.core.source import Source, source_extras
from runner.core.spec import GIVEN, Spec
from runner.core.task import Task, task_extras
from runner.errors import ConfigError, DataError, ReasonCode, describe_data, did_you_mean
from runner.learners.learner import Learner
from runner.nn.keras_internals import all_layers, overrides
from runner.nn.preprocessing import preprocesses
from runner.nn.probing import Probe, probe
from runner.nn.rnn_state import stateful_layers
from runner.store import migrate
from runner.tasks.thresholds import threshold_of
from runner.training.schedules import Schedule
from runner.usercode.user_code import is_ours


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
    if not migrate.is_same_data(settings.pinned.data_digest, source):
        data = describe_data(settings.data.target, settings.data.arguments)
        raise ConfigError(
            f"The data has changed: {data} does not give the examples that the run began with. "
            "Name the original with data.path, or start a new run.",
            reason_code=ReasonCode.DATA_CHANGED,
        )
    if source_extras(source).batch_size:  # Its size may then be only an estimate.
        return
    if (examples := source.size("train")) < settings.train.batch_size:
        raise DataError(
            f"There are {examples} training examples, too few for one batch of "
            f"train.batch_size={settings.train.batch_size}. Use a smaller batch, or more data."
        )


def check_objective(settings: Settings, source: Source, decay: Schedule, known: list[str]) -> None:
    """`known` are the names of the run's metrics."""
    if not settings.script:  # Any of its calls of `fit` may log it, or the script itself.
        _require_known_metrics(settings, known)
    metric, follower = settings.objective.first.metric, objective_follower(settings, decay)
    if follower and metric.startswith("val/") and not source.size("val"):
        raise ConfigError(
            f"{follower} follows {metric}, but there are no validation examples. Raise "
            "data.val_fraction, or set objective.metric=train/loss."
        )


def objective_follower(settings: Settings, decay: Schedule) -> str | None:
    """The name of something that cannot work without the objective."""
    if settings.train.patience:
        return "train.patience"
    if hasattr(decay, "observe"):
        return "decay=plateau"
    return "A sweep" if settings.sweep else None


def _require_known_metrics(settings: Settings, known: list[str]) -> None:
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


def require_rate_to_go_on(schedule: Schedule, first_length: int, length: int) -> None:
    if length > first_length and not schedule(length - 1):
        raise ConfigError(
            f"The learning rate is 0 before step {length:,}, so a longer run would learn nothing. "
            "Use rerun with a longer schedule, or start a new run with train.init_from."
        )


def require_examples_to_tune_on(task: Task, source: Source) -> None:
    if (threshold := threshold_of(task)) and threshold.metric and not source.size("val"):
        raise ConfigError(
            f"task.threshold={threshold.metric} is chosen on validation examples, and there are "
            "none. Raise data.val_fraction, or give the threshold as a number."
        )


def require_model(model: object) -> keras.Model:
    if not isinstance(model, keras.Model):
        raise ConfigError(
            f"model._target_ returned a {type(model).__name__}. It must return a keras.Model."
        )
    return model


def require_callable(model: keras.Model, spec: Spec, batch_size: int = 1) -> None:
    """Calling it is also what builds a subclassed model."""
    if overrides(model, "train_step") or preprocesses(model):
        # Its own code may never call it, or may do so with something other than the data's inputs.
        with suppress(ConfigError, NotImplementedError):
            probe_model(model, spec, batch_size)
    else:
        _output_shape(model, spec, batch_size)
    make_savable(model)


def require_whole_batches_in_order(
    settings: Settings, backend: Backend, model: keras.Model, source: Source
) -> None:
    """Only a stateful RNN needs them."""
    if not (layers := stateful_layers(model)):
        return
    cause = f"The layer {layers[0].name} has stateful=True"
    if is_ours(settings.data.target) and "state_rows" not in (source_extras(source).pins or {}):
        raise ConfigError(
            f"{cause}, but this data is shuffled. Give arrays or a dataset of your own, which then "
            "keep their order, or leave that out and use longer windows."
        )
    if backend.replicas * settings.train.micro_batches > 1:
        raise ConfigError(
            f"{cause}, so a batch cannot be divided. Use one device and train.micro_batches=1."
        )


def probe_model(model: keras.Model, spec: Spec, batch_size: int) -> Probe:
    with as_config_error(_does_not_take(spec)):
        return probe(model, spec, batch_size)


def _does_not_take(spec: Spec) -> str:
    fields = spec.input_fields.items()
    shapes = ", ".join(f"{name_of(key)} of shape {field.shape}" for key, field in fields)
    return f"The model does not take the data's {shapes}"


def _output_shape(model: keras.Model, spec: Spec, batch_size: int) -> tuple[Any, ...] | None:
    """None if there are several outputs. A simple case is told without the cost of a trace."""
    if spec.target == GIVEN or "inputs" not in spec.input_fields or None in spec.input_shape:
        field = probe_model(model, spec, batch_size).fields.get("outputs")
        return field.shape if field else None
    inputs = model.inputs if isinstance(model, keras.Function) else []
    if [(tensor.shape[1:], tensor.dtype) for tensor in inputs] == [
        (spec.input_shape, spec.input_dtype)
    ]:
        outputs = model.output
    else:
        with as_config_error(_does_not_take(spec)):
            outputs = model(keras.Input(spec.input_shape, dtype=spec.input_dtype))
    return tuple(outputs.shape[1:]) if isinstance(outputs, keras.KerasTensor) else None


def require_fit(
    model: keras.Model, spec: Spec, task: Task, *, may_end_in_activation: bool, batch_size: int = 2
) -> None:
    found = _output_shape(model, spec, batch_size)
    if found and may_end_in_activation:
        with as_config_error("The model cannot be run on this data"):
            task_extras(task).adapt(found, probe(model, spec, batch_size).endings["outputs"])
    # A task of the user's that takes the targets as they are may take any outputs too.
    if found != task.output_shape and (task.output_shape or spec.target != GIVEN):
        fix = (
            "Give its last layer spec.outputs units, or compile it with a loss."
            if found
            else "Compile it with a loss, or set task.loss to a dictionary by output."
        )
        raise ConfigError(
            f"For each example the model gives {'several tensors' if found is None else found}, "
            f"but the data needs {task.output_shape}. {fix}"
        )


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

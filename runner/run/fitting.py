"""Checks that the parts of a run fit each other, which no one of them can tell alone."""

import keras

from runner.backends.backend import Backend
from runner.config.settings import Settings, TrainSettings
from runner.errors import ConfigError, DataError, did_you_mean
from runner.source import Source
from runner.targets import blamed_on
from runner.tasks.task import Task
from runner.training.schedules import Schedule


def require_even_shares(train: TrainSettings, backend: Backend) -> None:
    parts = backend.replicas * train.micro_batches
    if spare := train.batch_size % parts:
        each = f", with {train.micro_batches} micro-batches each" if train.micro_batches > 1 else ""
        raise ConfigError(
            f"train.batch_size={train.batch_size} does not split evenly over {backend.replicas} "
            f"devices{each}. Try train.batch_size={train.batch_size + parts - spare}."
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
    for metric in settings.objective.metric:
        if metric not in known:
            hint = did_you_mean(metric, known)
            if settings.hooks:
                hint += " If a hook logs it, list it in that hook's attribute `metrics`."
            raise ConfigError(f"objective.metric={metric} is not a metric of this run. {hint}")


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


def require_fit(model: object, source: Source, task: Task) -> None:
    if not isinstance(model, keras.Model):
        raise ConfigError(
            f"model._target_ returned a {type(model).__name__}. It must return a keras.Model."
        )
    spec = source.spec
    with blamed_on(f"The model does not take the data's inputs of shape {spec.input_shape}"):
        outputs = model(keras.Input(spec.input_shape, dtype=spec.input_dtype))
    found = outputs.shape[1:] if isinstance(outputs, keras.KerasTensor) else "several tensors"
    if found != task.output_shape:
        raise ConfigError(
            f"For each example the model gives {found}, but the data needs {task.output_shape}. "
            "Give its last layer spec.outputs units."
        )

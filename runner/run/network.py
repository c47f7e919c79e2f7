"""Making the model and its optimizer, and the engine around them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import keras

from runner.backends import xla
from runner.backends.backend import Backend
from runner.config.settings import OptimizerSettings, Settings
from runner.errors import raise_all
from runner.record.origin import processor
from runner.run.fitting import require_fit
from runner.source import Source
from runner.targets import instantiate
from runner.tasks.task import Task
from runner.training.engine import Engine, Structure
from runner.training.variables import select_trainable

_DONE_BY_THE_ENGINE = {
    "learning_rate": "optimizer.lr",
    "use_ema": "train.ema",
    "ema_momentum": "train.ema",
    "ema_overwrite_frequency": "train.ema",
    "gradient_accumulation_steps": "train.micro_batches",
    "loss_scale_factor": "backend.precision",
}


def new_engine(
    settings: Settings, backend: Backend, source: Source, task: Task, length: int
) -> Engine:
    with _building_model(settings.seed, settings.backend.precision), backend.strategy.scope():
        model = instantiate("model", settings.model, spec=source.spec)
        require_fit(model, source, task)
        optimizer = _optimizer(settings.optimizer)
    trainable = select_trainable(model, settings.train.trainable)
    structure = replace(_structure(settings), xla=_uses_xla(settings, backend, model, length))
    return Engine(backend, model, trainable, task, optimizer, structure)


def float32_twin(settings: Settings, source: Source, task: Task, model: keras.Model) -> keras.Model:
    """A model with the same weights that computes in float32, whatever this one was trained in."""
    if settings.backend.precision == "float32":
        return model
    with _building_model(settings.seed, "float32"):
        twin = instantiate("model", settings.model, spec=source.spec)
        require_fit(twin, source, task)
    twin.set_weights(model.get_weights())
    return twin


@contextmanager
def _building_model(seed: int, precision: str) -> Iterator[None]:
    # Layer names and initial weights must not depend on what this process built before.
    keras.backend.clear_session(free_memory=False)
    keras.utils.set_random_seed(seed)
    keras.config.set_dtype_policy(precision)
    try:
        yield
    finally:
        keras.config.set_dtype_policy("float32")


def _optimizer(settings: OptimizerSettings) -> keras.Optimizer:
    raise_all(
        f"optimizer.{argument} would work against the training step, which does this itself. Use "
        f"{setting}."
        for argument, setting in _DONE_BY_THE_ENGINE.items()
        if argument in settings.arguments
    )
    return instantiate("optimizer", settings)


def _structure(settings: Settings) -> Structure:
    train = settings.train
    return Structure(
        micro_batches=train.micro_batches,
        l2=train.l2 > 0,
        clip=train.clip_norm is not None,
        average=train.ema is not None,
        loss_scaling=settings.backend.precision == "mixed_float16",
    )


def _uses_xla(settings: Settings, backend: Backend, model: keras.Model, length: int) -> bool:
    pinned = settings.pinned
    if settings.debugs("eager", "numerics"):
        return False
    if settings.backend.xla != "auto":
        return settings.backend.xla
    is_same_hardware = pinned.processor == processor() and pinned.devices == backend.devices
    if pinned.xla is not None and is_same_hardware:
        return pinned.xla
    return xla.pays_off(model, backend, length)

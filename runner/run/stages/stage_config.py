"""How a run's settings meet the arguments of a call of `fit`: only those that were typed apply."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import keras

from runner.config.config import Config
from runner.config.settings import Settings
from runner.config.tree import Tree, is_under
from runner.keras_fit.fit_call import FitCall
from runner.keras_fit.own_state import optimizers_of
from runner.nn.optimizers import has_plain_rate
from runner.run.stages.stage import StageStart
from runner.utils.randomness import generator

DEFAULT_OBJECTIVE, WITHOUT_VALIDATION = "val/loss", "train/loss"
_PER_STAGE_PINS = ("data", "data_digest", "plan", "schedule_steps", "xla", "batch_shards")
_OF_THE_ENGINE = "steps l2 clip_norm ema trainable init_from patience eval_every"


def with_typed_lengths(call: FitCall, settings: Settings) -> FitCall:
    train = settings.train
    if "train.batch_size" in settings.pinned.given and call.has_arrays:
        call = replace(call, batch_size=train.batch_size)
    if isinstance(train.epochs, int | float):
        call = replace(call, epochs=call.initial_epoch + math.ceil(train.epochs))
    return call


def make_stage_config(run: Config, start: StageStart, call: FitCall, own_seed: int) -> Config:
    settings, train = run.settings, run.settings.train
    seed = generator(settings.seed, "stage", start.number, own_seed).integers(2**31)
    own_pins = {name: pin for name, pin in start.pinned.items() if name in _PER_STAGE_PINS}
    values: dict[str, Any] = {"seed": int(seed), "pinned": shared_pins(run) | own_pins}
    if not (train.steps or train.epochs):
        values["train.epochs"] = call.epochs_to_train
    if "train.batch_size" not in settings.pinned.given:
        values["train.batch_size"] = int(call.batch_size or 32)
    if (policy := keras.config.dtype_policy().name).startswith("mixed"):
        values["backend.precision"] = policy
    metric = settings.objective.first.metric
    if metric == DEFAULT_OBJECTIVE or metric.startswith("script/"):
        is_validated = call.validation_data is not None or call.validation_split
        metric = DEFAULT_OBJECTIVE if is_validated else WITHOUT_VALIDATION
        values["objective"] = {"metric": metric, "mode": "min"}
    return run.with_values(values)


def shared_pins(config: Config) -> Tree:
    pins = config.tree.get("pinned", {}).items()
    return {name: pin for name, pin in pins if name not in _PER_STAGE_PINS}


def find_training_settings(settings: Settings) -> Iterator[str]:
    """Those that were typed, and that do nothing but change a call of `fit`."""
    train, given = settings.train, settings.pinned.given
    yield from (key for key in given if is_under(key, "optimizer", "decay", "task", "train"))
    yield from (
        f"train.{key}" for key in ("epochs", *_OF_THE_ENGINE.split()) if getattr(train, key)
    )
    others = {
        "train.micro_batches": train.micro_batches > 1,
        "learner": settings.choices.get("learner") != "plain",
        "distill.teacher": settings.distill.teacher,
        "hooks": settings.hooks,
    }
    yield from (key for key, is_set in others.items() if is_set)


def find_engine_settings(settings: Settings, model: keras.Model, call: FitCall) -> list[str]:
    """The typed settings that Keras's own `fit` would not follow in this call."""
    followed = ["train.epochs", "train.batch_size"] if call.has_arrays else ["train.epochs"]
    if len(optimizers_of(model)) == 1 and has_plain_rate(model.optimizer):
        followed.append("optimizer")
    return [key for key in find_training_settings(settings) if not is_under(key, *followed)]

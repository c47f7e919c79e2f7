"""Making the optimizer: the one of the settings, or a copy of a compiled model's."""

from dataclasses import dataclass, field
from functools import cache
from typing import Any
from weakref import WeakSet

import keras

from runner.config.settings import OptimizerSettings, Settings
from runner.config.targets import as_config_error, instantiate
from runner.errors import ConfigError, did_you_mean, raise_all
from runner.nn.keras_internals import given_learning_rate, optimizer_map
from runner.nn.optimizers import has_plain_rate, inner_optimizers, peak_rate
from runner.usercode.user_code import is_stock

KerasSchedule = keras.optimizers.schedules.LearningRateSchedule

_DONE_BY_THE_ENGINE = {
    "learning_rate": "optimizer.lr",
    "use_ema": "train.ema",
    "ema_momentum": "train.ema",
    "ema_overwrite_frequency": "train.ema",
    "gradient_accumulation_steps": "train.micro_batches",
    "loss_scale_factor": "backend.precision",
}
_CLIPPING = ("clipnorm", "clipvalue", "global_clipnorm")
_SHOWN = ("momentum", "weight_decay", *_CLIPPING)

_given_to_scripts: "WeakSet[keras.Optimizer]" = WeakSet()


@dataclass(frozen=True)
class Optimization:
    """The optimizer, and what the step does on its behalf."""

    optimizer: keras.Optimizer
    lr: float
    ema: float | None
    notes: list[str]
    """Lines for the header."""
    schedule: Any = None
    """A compiled optimizer's Keras schedule, if it is followed."""
    peak: float = 1.0
    """The schedule's highest rate, which `lr` takes the place of."""
    scales_loss: bool = False
    used: dict[str, Any] = field(default_factory=dict)


def choose_optimization(settings: Settings, model: keras.Model, replicas: int) -> Optimization:
    """Call in the strategy's scope."""
    if settings.script:
        return _in_place(settings, model, replicas)
    compiled = model.optimizer if model.compiled else None
    if compiled is not None and not _is_chosen(settings, "optimizer"):
        return _from_compiled(settings, model, replicas)
    optimizer, lr = new_optimizer(settings.optimizer), settings.optimizer.lr
    notes = [_describe(optimizer, lr)]
    if compiled is not None:
        notes.append(f"it replaces the compiled {type(compiled).__name__}")
    return Optimization(optimizer, lr, settings.train.ema, notes)


def _is_chosen(settings: Settings, group: str) -> bool:
    return bool({group, f"{group}._target_"} & {*settings.pinned.given})


def give_typed_optimizer(settings: Settings, model: keras.Model) -> None:
    """Make a script's model hold the optimizer that was typed. One fitted twice keeps its state."""
    if _is_chosen(settings, "optimizer"):
        if model.optimizer not in _given_to_scripts:
            model.optimizer = new_optimizer(settings.optimizer)
            _given_to_scripts.add(model.optimizer)
        model.optimizer.learning_rate = settings.optimizer.lr
        return
    if model.optimizer is None:
        return
    has_schedule = isinstance(given_learning_rate(model.optimizer), KerasSchedule)
    if has_schedule and _is_chosen(settings, "decay"):
        model.optimizer = _copy_without_state(model.optimizer, peak_rate(model.optimizer))
    for inner in inner_optimizers(model.optimizer):
        _apply_given_settings(inner, settings)
    if "optimizer.lr" in settings.pinned.given and has_plain_rate(model.optimizer):
        model.optimizer.learning_rate = settings.optimizer.lr


def _in_place(settings: Settings, model: keras.Model, replicas: int) -> Optimization:
    """The model's own optimizer, whose state, schedule and average work as they do under `fit`."""
    scales_loss = isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer)
    optimizer = model.optimizer.inner_optimizer if scales_loss else model.optimizer
    given = settings.pinned.given
    lr = settings.optimizer.lr if "optimizer.lr" in given else peak_rate(optimizer)
    notes = [_describe(optimizer, lr), *_accumulation_notes(optimizer, replicas)]
    used = {} if _is_chosen(settings, "optimizer") else _used_settings(optimizer, lr)
    if isinstance(rate := given_learning_rate(optimizer), KerasSchedule):
        used["decay"] = type(rate).__name__
        notes.append(f"the rate follows its {used['decay']}")
    used = {key: value for key, value in used.items() if key not in given}
    return Optimization(optimizer, lr, settings.train.ema, notes, None, 1.0, scales_loss, used)


def new_optimizer(settings: OptimizerSettings) -> keras.Optimizer:
    _refuse_what_the_engine_does(settings.arguments)
    # The step sets the learning rate. This is only for a user's function that asks for it.
    offered = {} if is_stock(settings.target) else {"lr": settings.lr, "learning_rate": settings.lr}
    optimizer = instantiate("optimizer", settings, **offered)
    if not has_plain_rate(optimizer):
        raise ConfigError(
            f"optimizer._target_ returned a {type(optimizer).__name__}. It must return a "
            "keras.Optimizer with a plain number as its rate. A schedule goes in decay."
        )
    return optimizer


def _refuse_what_the_engine_does(arguments: dict[str, Any]) -> None:
    raise_all(
        f"optimizer.{argument} would work against the training step, which does this itself. Use "
        f"{setting}."
        for argument, setting in _DONE_BY_THE_ENGINE.items()
        if argument in arguments
    )


def _from_compiled(settings: Settings, model: keras.Model, replicas: int) -> Optimization:
    compiled = model.optimizer
    given, notes, ema = settings.pinned.given, [], settings.train.ema
    scales_loss = isinstance(compiled, keras.optimizers.LossScaleOptimizer)
    if scales_loss:
        compiled = compiled.inner_optimizer
    rate = given_learning_rate(compiled)
    schedule = rate if isinstance(rate, KerasSchedule) else None
    if isinstance(compiled, keras.optimizers.MultiOptimizer):
        compiled = optimizer = _copy_each_without_state(compiled, model)
    else:
        optimizer = _copy_without_state(compiled, rate if callable(rate) and not schedule else 1.0)
    with as_config_error("The compiled optimizer's learning_rate cannot be called"):
        peak = peak_rate(compiled)
    lr = settings.optimizer.lr if "optimizer.lr" in given else peak
    for inner in inner_optimizers(optimizer):
        _apply_given_settings(inner, settings)
    used = _used_settings(optimizer, lr)
    if schedule and _is_chosen(settings, "decay"):
        notes.append(f"decay={settings.choices['decay']} replaces its {type(schedule).__name__}")
        schedule = None
    elif schedule:
        used["decay"] = type(schedule).__name__
        scaled = f", scaled by {lr / peak:.3g}" if lr != peak else ""
        notes.append(f"the rate follows its {used['decay']}{scaled}")
    if momenta := [each.ema_momentum for each in inner_optimizers(compiled) if each.use_ema]:
        if ema is None:
            used["train.ema"] = ema = max(momenta)
        notes.append(f"use_ema becomes train.ema={ema}: the average is what is scored and saved")
    notes += _accumulation_notes(compiled, replicas)
    if model.optimizer.iterations.numpy():
        notes.append("it starts afresh, without the state of its earlier training")
    notes.insert(0, f"{_describe(optimizer, lr)}, as compiled")
    used = {key: value for key, value in used.items() if key not in given}
    return Optimization(optimizer, lr, ema, notes, schedule, peak, scales_loss, used)


def _accumulation_notes(optimizer: keras.Optimizer, replicas: int) -> list[str]:
    steps = max(each.gradient_accumulation_steps or 0 for each in inner_optimizers(optimizer))
    if steps and replicas > 1:
        raise ConfigError(
            "Keras's gradient_accumulation_steps does not work on several devices. Leave it "
            f"out, and set train.micro_batches={steps} with a batch {steps} times as large."
        )
    return [f"it updates the weights once in {steps} steps"] if steps else []


def _copy_each_without_state(compiled: keras.Optimizer, model: keras.Model) -> keras.Optimizer:
    """A `MultiOptimizer` of copies, which keep their own rates."""

    @cache
    def copy(inner: keras.Optimizer) -> keras.Optimizer:
        rate = given_learning_rate(inner)
        copied = _copy_without_state(inner, rate if callable(rate) else float(rate.numpy()))
        copied.use_ema = inner.use_ema
        return copied

    choose = optimizer_map(compiled)
    optimizer = keras.optimizers.MultiOptimizer(lambda variable: copy(choose(variable)))
    inner = [*compiled.optimizers, *map(choose, model.trainable_variables)]
    optimizer.optimizers.extend([*map(copy, dict.fromkeys(inner))])
    return optimizer


def _copy_without_state(compiled: keras.Optimizer, rate: Any) -> keras.Optimizer:
    """A copy with this rate and no state. The model's own optimizer is left as it is.

    A config would lose `exclude_from_weight_decay`, and whatever a subclass does not put in it.
    """
    kept = ("name", "weight_decay", *_CLIPPING, "gradient_accumulation_steps", "ema_momentum")
    overwrites = compiled.ema_overwrite_frequency if compiled.use_ema else None
    optimizer = object.__new__(type(compiled))
    keras.Optimizer.__init__(
        optimizer,
        learning_rate=rate,
        use_ema=bool(overwrites),
        ema_overwrite_frequency=overwrites,
        **{name: getattr(compiled, name) for name in kept},
    )
    for name, value in vars(compiled).items():
        vars(optimizer).setdefault(name, value)
    return optimizer


def _apply_given_settings(optimizer: keras.Optimizer, settings: Settings) -> None:
    """Apply the settings that were typed, and not the defaults of the optimizer that was not."""
    typed = {
        name: value
        for name, value in settings.optimizer.arguments.items()
        if f"optimizer.{name}" in settings.pinned.given
    }
    _refuse_what_the_engine_does(typed)
    known = _config(optimizer)
    raise_all(
        f"The compiled {type(optimizer).__name__} has no optimizer.{name}. "
        + did_you_mean(name, known, "optimizer.", otherwise="Choose another with optimizer=NAME.")
        for name in typed
        if name not in known
    )
    if any(typed.get(name) for name in _CLIPPING):  # Keras clips in only one way.
        typed = dict.fromkeys(_CLIPPING) | typed
    for name, value in typed.items():
        setattr(optimizer, name, value)


def _config(optimizer: keras.Optimizer) -> dict[str, Any]:
    if isinstance(optimizer, keras.optimizers.MultiOptimizer):
        return {}
    return {
        name: value
        for name, value in optimizer.get_config().items()
        if name not in ("name", *_DONE_BY_THE_ENGINE)
        and isinstance(value, bool | int | float | str | None)
    }


def _used_settings(optimizer: keras.Optimizer, lr: float) -> dict[str, Any]:
    kind = type(optimizer)
    module = "keras.optimizers" if kind.__module__.startswith("keras.") else kind.__module__
    config = {"_target_": f"{module}.{kind.__name__}", "lr": lr} | _config(optimizer)
    return {"optimizer": "compiled"} | {f"optimizer.{key}": value for key, value in config.items()}


def _describe(optimizer: keras.Optimizer, lr: float) -> str:
    shown = [f"{name} {value:g}" for name in _SHOWN if (value := getattr(optimizer, name, None))]
    return ", ".join([type(optimizer).__name__, f"lr {lr:g}", *shown])

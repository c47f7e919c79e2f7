"""Setting up a run of a model that has its own `train_step`, and refusing what cannot apply."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import keras

from runner.backends.backend import Backend
from runner.config.settings import Settings
from runner.config.targets import as_config_error
from runner.config.tree import is_under
from runner.core.source import Source, source_extras
from runner.core.task import Task
from runner.errors import ConfigError, raise_all
from runner.factory.optimizers import new_optimizer
from runner.factory.task import can_test
from runner.factory.validation import check_objective, objective_follower
from runner.hooks.debugging import debugging
from runner.hooks.summary import train_metric_names
from runner.keras_fit.own_state import optimizers_of
from runner.keras_fit.own_step import OwnStepEngine
from runner.keras_fit.schedule import KerasSchedule
from runner.nn.keras_internals import given_learning_rate
from runner.nn.optimizers import has_plain_rate, inner_optimizers, peak_rate
from runner.training.evaluation import Evaluation
from runner.training.replica import Method
from runner.training.schedules import Schedule
from runner.training.state import StepConfig

_DEFAULT_OBJECTIVE = "val/loss"


def set_up_own_step(
    settings: Settings,
    backend: Backend,
    model: keras.Model,
    source: Source,
    task: Task,
    step_config: StepConfig,
    decay: Schedule,
    declared: Sequence[str],
) -> tuple[OwnStepEngine, Evaluation]:
    """The engine and the evaluation. `declared` are the metrics that the user's hooks log."""
    raise_all(
        f"{setting} cannot apply to a model with its own train_step. {fix}"
        for setting, fix in _inapplicable_settings(settings, backend, source)
    )
    is_ours = _give_optimizer(settings, model)
    eager = settings.debugs("eager") or model.run_eagerly
    if eager:
        step_config = replace(step_config, xla=False, may_switch_xla=False)
    batch_size = settings.train.batch_size
    sample = source.stream(step=0, batch_size=batch_size, seed=settings.seed).take(1)
    method = Method(source_extras(source).augment or None)
    with debugging(settings):
        with as_config_error("The model's train_step cannot run on this data"):
            engine = OwnStepEngine(
                backend,
                model,
                task,
                step_config,
                method,
                sample,
                source.spec.fields,
                eager=eager,
                do_rows_vary=bool(source_extras(source).short_every),
            )
        with as_config_error("The model's test_step cannot run on this data"):
            evaluation = engine.make_evaluation(backend, source, batch_size)
        _apply_rates(settings, engine, decay, is_ours=is_ours)
    if type(model).build is keras.Model.build:
        model.built = True  # Its step has built its layers, and it may have no `call` to do so.
    if not can_test(model) and (source.size("val") or source.size("test")):
        engine.notes["scores"] = "none, since the model has no test_step"
    engine.notes["loss"] = (
        f"its own train_step, which returns {', '.join(engine.metrics) or 'nothing'}"
    )
    _describe_optimizers(settings, engine, is_ours=is_ours)
    _check_objective(settings, source, engine, evaluation.scorer.names, decay, declared)
    return engine, evaluation


def _inapplicable_settings(
    settings: Settings, backend: Backend, source: Source
) -> Iterator[tuple[str, str]]:
    train, diagnostics = settings.train, settings.diagnostics
    in_the_step = "Do that in the step, or leave the setting out."
    candidates = [
        ("train.micro_batches", train.micro_batches > 1, in_the_step),
        ("train.l2", train.l2, "Give its optimizer a weight_decay."),
        ("train.clip_norm", train.clip_norm, "Give its optimizer a global_clipnorm."),
        ("train.ema", train.ema is not None, in_the_step),
        ("train.trainable", train.trainable, "Set `trainable` on its layers."),
        ("distill.teacher", settings.distill.teacher, in_the_step),
        ("learner", settings.choices.get("learner") != "plain", "Use learner=plain."),
        ("backend", backend.replicas > 1, "It runs on one device: use backend=cpu or backend=gpu."),
        (
            "backend.precision=mixed_float16",
            settings.backend.precision == "mixed_float16",
            "That needs a scaled loss. Use mixed_bfloat16, or set the policy in the model's code.",
        ),
        ("diagnostics.gradient_norms", diagnostics.gradient_norms is True, in_the_step),
        ("diagnostics.loss_averages", diagnostics.loss_averages is True, in_the_step),
    ]
    yield from ((setting, fix) for setting, is_set, fix in candidates if is_set)
    for key in _given_keys(settings, "task"):
        if key != "task" or settings.choices.get("task") != "auto":
            yield key, "The step computes its own loss, so leave the setting out."


def _given_keys(settings: Settings, group: str) -> list[str]:
    return [key for key in settings.pinned.given if is_under(key, group)]


def _give_optimizer(settings: Settings, model: keras.Model) -> bool:
    """Make the settings' optimizer `model.optimizer`, if it was asked for or there is none."""
    is_chosen = any(key != "optimizer.lr" for key in _given_keys(settings, "optimizer"))
    if not is_chosen and optimizers_of(model):
        return False
    if model.compiled or type(model).compile is not keras.Model.compile:
        model.optimizer = new_optimizer(settings.optimizer)
    else:
        model.compile(new_optimizer(settings.optimizer))
    return True


def _apply_rates(
    settings: Settings, engine: OwnStepEngine, decay: Schedule, *, is_ours: bool
) -> None:
    """`optimizer.lr` sets the rate of the only optimizer, and `decay` scales that of each."""
    named, given = engine.named_optimizers, _given_keys(settings, "optimizer")
    found = f"it has {', '.join(named)}" if named else "none was found among its attributes"
    only = engine.optimizers[0] if len(named) == 1 else None
    takes_ours = is_ours and only is engine.model.optimizer
    setters = [*given, "decay"] if isinstance(decay, KerasSchedule) else given
    if setters and (only is None or (is_ours and not takes_ours)):
        raise ConfigError(
            f"{setters[0]} needs a train_step whose one optimizer is self.optimizer, and {found}. "
            "Make the rates arguments of the model's function, and set or sweep model.NAME."
        )
    warms_up = settings.decay.warmup_steps or settings.decay.warmup_epochs
    decays = settings.choices.get("decay") != "constant" or warms_up
    has_own_rates = only is not None and not has_plain_rate(only)
    if (decays and not named) or (has_own_rates and isinstance(decay, KerasSchedule)):
        why = "it has a schedule or several rates of its own" if named else found
        raise ConfigError(
            f"decay cannot set the rate of the model's optimizer: {why}. Leave the setting out."
        )
    if only is not None and (setters or takes_ours):
        if has_own_rates:
            engine.scale_rates(peak_rate(only))
            return
        only.learning_rate = settings.optimizer.lr
    if decays:
        engine.scale_rates(settings.optimizer.lr)


def _describe_optimizers(settings: Settings, engine: OwnStepEngine, *, is_ours: bool) -> None:
    named, texts = engine.named_optimizers, []
    for name, optimizer in named.items():
        inner = inner_optimizers(optimizer)
        given = given_learning_rate(inner[0])
        rate = type(given).__name__ if callable(given) else peak_rate(optimizer)
        kind = type(optimizer).__name__
        texts.append(f"{kind}, rate {rate}" if len(named) == 1 else f"{name}: {kind}, rate {rate}")
        key = "optimizer" if len(named) == 1 else f"optimizer.{name}"
        engine.used |= {f"{key}._target_": kind, f"{key}.lr": rate}
        if any(each.use_ema for each in inner):
            texts[-1] += ", whose average is what is scored and saved"
    engine.notes["optimizer"] = "; ".join(texts) or "whatever the train_step uses"
    is_settings = is_ours and engine.optimizers == [engine.model.optimizer]
    used = {} if is_settings else {"optimizer": "compiled"} | engine.used
    used["task.loss"] = "train_step"
    engine.used = {key: value for key, value in used.items() if key not in settings.pinned.given}


def _check_objective(
    settings: Settings,
    source: Source,
    engine: OwnStepEngine,
    names: Sequence[str],
    decay: Schedule,
    declared: Sequence[str],
) -> None:
    scores = [f"val/{name}" for name in names if source.size("val")]
    logged = [f"train/{name}" for name in engine.metrics]
    if settings.objective.metric != [_DEFAULT_OBJECTIVE] or _DEFAULT_OBJECTIVE in scores:
        check_objective(settings, source, decay, [*scores, *train_metric_names(engine), *declared])
        return
    if scores:
        why = "the model's test_step returns no loss"
    elif can_test(engine.model):
        why = "there are no validation examples"
    else:
        why = "the model has no test_step"
    if follower := objective_follower(settings, decay):
        raise ConfigError(
            f"{follower} follows {_DEFAULT_OBJECTIVE}, but {why}. Set objective.metric to one of: "
            f"{', '.join([*scores, *logged, *declared]) or 'the metrics of a hook'}."
        )
    engine.notes["objective"] = f"none, as {why}: the last weights are kept"

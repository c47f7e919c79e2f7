"""From a config to the parts of a run. Below this step there are only plain, typed arguments."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self, cast

import keras
import numpy as np

from runner.artifacts import adapted, storable
from runner.artifacts.references import with_references_pinned
from runner.artifacts.signature import signature_of
from runner.backends.backend import Backend
from runner.backends.collective import Collective
from runner.config.config import Config
from runner.config.given import given_in
from runner.config.settings import Pinned, Settings
from runner.config.targets import as_config_error, instantiate
from runner.core.source import Source, source_extras
from runner.core.task import NoTask, Task, task_extras
from runner.errors import ConfigError, ReasonCode, TrialrunError
from runner.factory import validation
from runner.factory.network import default_arguments, in_precision
from runner.factory.optimizers import Optimization, choose_optimization
from runner.factory.task import has_own_loss
from runner.hooks.debugging import debugging, repeat_first_batch
from runner.hooks.summary import train_metric_names
from runner.hooks.users import UserHook
from runner.keras_fit.callbacks import check_callback
from runner.keras_fit.fit_call import FitCall
from runner.keras_fit.own_step_setup import set_up_own_step
from runner.keras_fit.schedule import KerasSchedule, to_schedule
from runner.learners.learner import Learner
from runner.learners.zeros import KeepingZeros
from runner.nn.graphs import network_of
from runner.nn.keras_internals import compile_arguments, overrides
from runner.nn.variables import select_trainable
from runner.run.cache import BuildCache
from runner.run.exactness import environment_digest
from runner.run.hardware import Hardware, translate_kernel_errors
from runner.run.memory import require_memory, translate_memory_errors
from runner.run.multi_worker import require_same_run, translate_worker_errors
from runner.run.seen_examples import require_unseen
from runner.run.starting import Start, apply_warm_start, prepare_model
from runner.run.step_choice import choose_step
from runner.run.teacher import Teacher
from runner.serving.signature import Signature
from runner.store.folder import Folder
from runner.training.adapter import adapter_of
from runner.training.engine import Engine
from runner.training.evaluation import Evaluation
from runner.training.interface import AnyEngine
from runner.training.replica import Method
from runner.training.schedules import Schedule, Timeline, with_warmup
from runner.training.state import StepConfig
from runner.training.trainer import Hyperparams, Trainer
from runner.usercode.user_code import seeded_imports

UNTRAINABLE = "The model cannot be trained on this data"

# Evaluation keeps no activations, so it has room for larger batches than training.
_EVALUATION_BATCH_FACTOR = 4
_NOT_FROM_COMPILE = {"run_eagerly": "debug=eager", "jit_compile": "backend.xla=true"}


@dataclass(frozen=True)
class Build:
    """The parts of a run."""

    config: Config
    """The config, with everything that was decided here in its `pinned` section."""
    hardware: Hardware
    trainer: Trainer
    evaluation: Evaluation
    start: Start
    signature: Signature
    decay: Schedule
    hooks: list[UserHook]
    length: int
    steps_per_epoch: int
    notes: dict[str, list[str]]
    """Lines for the header, by their label."""
    sharing: int
    """How many runs are expected to share its compiled step."""
    call: FitCall | None = None
    """In a script, the call of `fit` that this build stands in for."""
    first_step: int = 0
    """The steps of the calls before it."""

    @property
    def step(self) -> int:
        """How far the run has come."""
        return self.first_step + self.trainer.step

    @property
    def backend(self) -> Backend:
        return self.hardware.backend

    @property
    def task(self) -> Task:
        return self.start.task

    def chief_evaluation(self) -> Evaluation:
        """An evaluation that needs no other worker."""
        if self.backend.collective.size == 1:
            return self.evaluation
        engine = cast(Engine, self.trainer.engine)  # A model's own step runs on one worker.
        return engine.make_evaluation(
            self.backend.alone(), self.trainer.source, self.evaluation.batch_size
        )

    def trace(self) -> Self:
        """Build the step's graph now, so that a model that cannot train fails up front.

        The result's config also has the pins that follow from the graph.
        """
        settings, engine = self.config.settings, self.trainer.engine
        if not settings.debugs("eager"):
            with as_config_error(UNTRAINABLE):
                steps, shards = self.length * self.sharing, settings.backend.batch_shards
                choose_step(self.trainer, steps, shards, settings.pinned)
                self.trainer.trace()
        chosen = engine.step_config
        pins = {"pinned.xla": chosen.xla, "pinned.batch_shards": chosen.batch_shards}
        return replace(self, config=self.config.with_values(pins))


@dataclass(frozen=True)
class _Run:
    """What is known of a run before it has an engine."""

    config: Config
    hardware: Hardware
    source: Source
    learner: Learner
    decay: Schedule
    teacher: Teacher | None
    is_at_start: bool
    resumed: Path | None
    hooks: list[UserHook]
    stock_key: str | None
    sharing: int

    @property
    def hook_metrics(self) -> list[str]:
        return [name for hook in self.hooks for name in hook.metrics]

    def step_config(self, model: keras.Model, task: Task) -> StepConfig:
        return self.hardware.step_config(self.config.settings, model, task, self.source)


@dataclass(frozen=True)
class _Setup:
    """An engine, and what was decided along with it."""

    engine: AnyEngine
    evaluation: Evaluation
    start: Start
    signature: Signature
    lr: float
    ema: float | None
    decay: Schedule
    notes: dict[str, list[str]]
    used: dict[str, Any]
    """What the user's code supplied in place of a setting."""


@contextmanager
def ready(
    config: Config,
    *,
    is_at_start: bool,
    cache: BuildCache | None = None,
    sharing: int = 1,
    folder: Path | None = None,
) -> Iterator[Build]:
    """A traced build, to be trained while this is entered."""
    with (
        translate_worker_errors(config),
        translate_memory_errors(config.settings, is_training=False),
    ):
        built = build(config, is_at_start=is_at_start, cache=cache, sharing=sharing, folder=folder)
        with debugging(config.settings), translate_kernel_errors():
            yield built.trace()


def build(
    config: Config,
    *,
    is_at_start: bool,
    cache: BuildCache | None = None,
    sharing: int = 1,
    folder: Path | None = None,
) -> Build:
    """Make every part of a run. Unless `is_at_start`, a checkpoint in `folder` is to fill it.

    `sharing` is how many runs are expected to share its compiled step.
    """
    asked = config = with_references_pinned(config, is_at_start=is_at_start)
    settings, cache = config.settings, cache or BuildCache()
    seeded_imports.seed = settings.seed
    hardware = cache.claim_hardware(settings)
    backend = hardware.backend
    validation.require_even_shares(settings.train, backend)

    # The data and the model.
    source = _open_data(settings, backend.collective, cache, folder)
    teacher = Teacher.load(settings, backend) if settings.distill.teacher else None
    model, source = cache.make_model(settings, backend, source)
    config = _with_batch_size_of(source, config)
    settings = config.settings
    validation.require_usable(settings, source)
    if is_at_start:
        require_unseen(settings, source)
    require_memory(settings, backend, model)
    require_same_run(asked, source.digest, backend.collective)
    if settings.debugs("overfit"):
        source = repeat_first_batch(source)

    # What depends on the run's length.
    length, timeline = _timeline(settings, source, backend.collective)
    learner: Learner = instantiate("learner", settings.learner, steps=timeline.total)
    if settings.train.init_from and not learner.is_plain:
        learner = KeepingZeros(learner)
    validation.require_time_to_learn(learner, length)
    hooks = _make_hooks(settings, source, model)
    decay, first_length = _make_decay(settings, timeline), timeline.total
    may_stretch = length > first_length and learner.is_plain  # A learner's stages cannot move.
    if may_stretch and not with_warmup(decay, timeline.warmup)(length - 1):
        timeline = replace(timeline, total=length)
        decay = _make_decay(settings, timeline)

    # The engine.
    run = _Run(
        config,
        hardware,
        source,
        learner,
        decay,
        teacher,
        is_at_start=is_at_start,
        resumed=None if is_at_start else folder,
        hooks=hooks,
        stock_key=cache.stock_key(config),
        sharing=sharing,
    )
    set_up = _set_up_own_step if overrides(model, "train_step") else _set_up_our_step
    setup = set_up(run, model)
    if setup.engine.model is not model and any(hook.takes_model for hook in hooks):
        hooks = _make_hooks(settings, source, setup.engine.model)
    require_memory(settings, backend, setup.engine.model, setup.engine.optimizers)

    trainer = _make_trainer(settings, setup, source, timeline)
    validation.require_rate_to_go_on(trainer.hyperparams.schedule, first_length, length)
    return Build(
        config=_pin_decisions(asked, hardware, trainer, timeline, setup, teacher),
        hardware=hardware,
        trainer=trainer,
        evaluation=setup.evaluation,
        start=setup.start,
        signature=setup.signature,
        decay=setup.decay,
        hooks=hooks,
        length=length,
        steps_per_epoch=timeline.steps_per_epoch,
        notes=setup.notes,
        sharing=sharing,
    )


def _with_batch_size_of(source: Source, config: Config) -> Config:
    settings, own = config.settings, source_extras(source).batch_size
    if own is None and "train.batch_size" not in settings.pinned.given:
        own = source_extras(source).default_batch_size
    if own in (None, settings.train.batch_size):
        return config
    if "train.batch_size" in settings.pinned.given:
        raise ConfigError(
            f"train.batch_size={settings.train.batch_size} would have no effect, because the data "
            f"makes its own batches of {own}. Leave the setting out, or leave the data unbatched."
        )
    return config.with_values({"train.batch_size": own})


def _open_data(
    settings: Settings, collective: Collective, cache: BuildCache, folder: Path | None
) -> Source:
    """The chief goes first: it fills any cache, and decides what a source pins."""
    stored = Folder(folder).split_codes() if folder else None
    codes = collective.broadcast(b"" if stored is None else stored.tobytes())

    def open_with(pins: dict[str, Any] | None) -> Source:
        try:
            return cache.open_data(
                settings, pins, np.frombuffer(codes, np.uint8) if codes else None
            )
        except TrialrunError as error:
            if settings.pinned.data_digest:
                raise type(error)(
                    f"The data can no longer be read. {error}", reason_code=ReasonCode.DATA_CHANGED
                ) from error
            raise

    source = open_with(settings.pinned.data) if collective.is_chief else None
    pins = b"" if source is None else json.dumps(source_extras(source).pins).encode()
    pins = collective.broadcast(pins)
    return open_with(json.loads(pins)) if source is None else source


def _make_decay(settings: Settings, timeline: Timeline) -> Schedule:
    offered = {"total_steps": timeline.total, "steps_per_epoch": timeline.steps_per_epoch}
    decay: Schedule = instantiate("decay", settings.decay, timeline=timeline, **offered)
    with as_config_error("decay._target_ must return a function from the step to a number"):
        float(decay(0))
    pinned, lr = settings.pinned, settings.optimizer.lr
    return to_schedule(decay, lr=lr, is_lr_given="optimizer.lr" in pinned.given)


def _timeline(settings: Settings, source: Source, collective: Collective) -> tuple[int, Timeline]:
    """The run's length, and the schedule's timeline, which an extended run keeps if it can."""
    epoch = source_extras(source).steps_per_epoch(settings.train.batch_size)
    length = settings.train.length(epoch)
    # Only the chief is sure to see the folder, and so the length that the schedule was made for.
    total, *_ = collective.gather(settings.pinned.schedule_steps or length)
    warmup = settings.decay.warmup_steps or round((settings.decay.warmup_epochs or 0) * epoch)
    return length, Timeline(total, epoch, warmup)


def _make_hooks(settings: Settings, source: Source, model: keras.Model) -> list[UserHook]:
    hooks = []
    for name, hook_settings in settings.hooks.items():
        hook = UserHook.build(name, hook_settings, source.spec, lambda: model)
        if hook.is_callback:
            check_callback(hook.key, hook.hook, hook_settings.every)
        hooks.append(hook)
    return hooks


def _set_up_own_step(run: _Run, model: keras.Model) -> _Setup:
    settings, source, task = run.config.settings, run.source, NoTask()
    if run.resumed:
        adapted.restore(model, adapted.at_start_of(run.resumed))
    elif run.is_at_start and any(adapted.layers_of(model)):
        apply_warm_start(model, settings, run.learner)  # A vocabulary becomes part of the graph.
    # Tracing the step is what builds its layers, so this comes before any use of the weights.
    with in_precision(settings.backend.precision):
        step_config, backend = run.step_config(model, task), run.hardware.backend
        engine, evaluation = set_up_own_step(
            settings, backend, model, source, task, step_config, run.decay, run.hook_metrics
        )
    storage = storable.prepare(model, settings, source.spec, None)
    notes = apply_warm_start(model, settings, run.learner) if run.is_at_start else []
    return _Setup(
        engine,
        evaluation,
        Start(model, task, notes=notes, storage=storage),
        signature_of(run.config, source, None, model),
        lr=settings.optimizer.lr,
        ema=None,
        decay=run.decay,
        notes={label: [line] for label, line in engine.notes.items()},
        used=engine.used,
    )


def _set_up_our_step(run: _Run, model: keras.Model) -> _Setup:
    settings, backend, source = run.config.settings, run.hardware.backend, run.source
    with backend.strategy.scope():
        optimization = choose_optimization(settings, model, backend.replicas)
    start = prepare_model(
        settings,
        backend,
        model,
        source,
        run.learner,
        is_at_start=run.is_at_start,
        resumed=run.resumed,
        logged=run.hook_metrics,
    )
    task = start.task
    signature = signature_of(run.config, source, task, start.model)
    engine = _make_engine(run, start, signature, optimization)
    evaluation = engine.make_evaluation(backend, source, _evaluation_batch_size(settings, task))

    decay = _decay_under(optimization, run.decay, settings)
    scores = [f"val/{name}" for name in evaluation.scorer.names]
    known = [*train_metric_names(engine), *scores, *run.hook_metrics]
    validation.check_objective(settings, source, decay, known)
    validation.require_examples_to_tune_on(task, source)
    return _Setup(
        engine,
        evaluation,
        start,
        signature,
        lr=optimization.lr,
        ema=optimization.ema,
        decay=decay,
        notes={"loss": _loss_notes(model, task), "optimizer": optimization.notes},
        used=optimization.used | adapter_of(task).used,
    )


def _make_engine(
    run: _Run, start: Start, signature: Signature, optimization: Optimization
) -> Engine:
    settings, backend = run.config.settings, run.hardware.backend
    model, task, teacher = start.model, start.task, run.teacher
    distillation = teacher.make_distillation(settings.distill, signature, task) if teacher else None
    method = Method(source_extras(run.source).augment or None, run.learner, distillation)
    step_config = run.step_config(model, task)
    step_config = replace(
        step_config,
        ema=optimization.ema is not None,
        loss_scaling=step_config.loss_scaling or optimization.scales_loss,
    )
    trainable = select_trainable(model, settings.train.trainable)
    # These put more into a graph than the settings tell.
    has_more = teacher or not run.learner.is_plain or any(adapted.layers_of(model))
    return Engine(
        backend,
        model,
        trainable,
        task,
        optimization.optimizer,
        step_config,
        method,
        stock_key=None if has_more or backend.replicas > 1 else run.stock_key,
        is_shared=run.sharing > 1,
    )


def _decay_under(optimization: Optimization, decay: Schedule, settings: Settings) -> Schedule:
    """The schedule as a multiple of the rate that the optimizer has, which may be compiled."""
    if isinstance(decay, KerasSchedule):  # It was made for the rate of the settings.
        scale = settings.optimizer.lr / optimization.lr
        return decay if scale == 1 else lambda step: decay(step) * scale
    schedule = optimization.schedule
    return decay if schedule is None else KerasSchedule(schedule, optimization.peak)


def _evaluation_batch_size(settings: Settings, task: Task) -> int:
    train = settings.train
    if adapter_of(task).is_models_own:  # As under `fit`, since its loss may depend on the batch.
        return train.batch_size
    return _EVALUATION_BATCH_FACTOR * train.batch_size // train.micro_batches


def _loss_notes(model: keras.Model, task: Task) -> list[str]:
    """`model` is as the user's function made it."""
    notes = [*task_extras(task).notes] or [" + ".join(task.terms).replace("_", " ")]
    if has_own_loss(model) and not adapter_of(task).is_models_own:
        notes.append("the task replaces the model's own loss and metrics")
    compiled = compile_arguments(model)
    return notes + [
        f"compile's {name} is not used: for that, set {setting}"
        for name, setting in _NOT_FROM_COMPILE.items()
        if compiled.get(name)
    ]


def _make_trainer(settings: Settings, setup: _Setup, source: Source, timeline: Timeline) -> Trainer:
    engine = setup.engine
    network = partial(network_of, engine.model, fast_paths=settings.backend.fast_paths)
    source_extras(source).follow(network(engine.train_weights), network(engine.eval_weights))
    hyperparams = Hyperparams(
        seed=settings.seed,
        batch_size=settings.train.batch_size,
        lr=setup.lr,
        schedule=with_warmup(setup.decay, timeline.warmup),
        l2=settings.train.l2,
        clip_norm=settings.train.clip_norm,
        ema=setup.ema,
    )
    return Trainer(engine, source, hyperparams)


def _pin_decisions(
    config: Config,
    hardware: Hardware,
    trainer: Trainer,
    timeline: Timeline,
    setup: _Setup,
    teacher: Teacher | None,
) -> Config:
    settings, used = config.settings, {**setup.used, **source_extras(trainer.source).used}
    if trainer.hyperparams.batch_size != settings.train.batch_size:
        used["train.batch_size"] = trainer.hyperparams.batch_size
    used |= {} if settings.script else default_arguments(settings)
    pinned = Pinned(
        earlier_defaults=settings.pinned.earlier_defaults,
        script=settings.pinned.script,
        given=given_in(config.tree),
        used={key: value for key, value in used.items() if key not in settings.pinned.given},
        data_digest=settings.pinned.data_digest or trainer.source.digest,
        steps_per_epoch=timeline.steps_per_epoch,
        schedule_steps=timeline.total,
        precision=settings.backend.precision,
        **hardware.pins,
        environment=environment_digest(config),
        **hardware.earlier_choices(settings),
        data=source_extras(trainer.source).pins,
        plan=setup.start.plan,
        init_from=settings.pinned.init_from,
        teacher=settings.pinned.teacher,
        teacher_digest=teacher.digest if teacher else None,
    )
    return config.with_values({"pinned": pinned.to_stored()})

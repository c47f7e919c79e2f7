"""From a config to the parts of a run. Below this step there are only plain, typed arguments."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from runner.artifacts.references import with_references_pinned
from runner.backends.backend import Backend
from runner.backends.collective import Collective
from runner.config.config import Config
from runner.config.given import given_in
from runner.config.settings import Pinned, Settings
from runner.config.targets import as_config_error, instantiate
from runner.core.source import Source, source_extras
from runner.core.task import Task
from runner.errors import ConfigError, ReasonCode, TrialrunError
from runner.factory.network import default_arguments
from runner.factory.validation import (
    check_objective,
    require_even_shares,
    require_examples_to_tune_on,
    require_time_to_learn,
    require_usable,
)
from runner.hooks.debugging import debugging, on_one_batch
from runner.hooks.summary import train_metric_names
from runner.hooks.users import UserHook
from runner.keras_fit.callbacks import check_callback
from runner.keras_fit.schedule import settled
from runner.learners.learner import Learner
from runner.nn.graphs import network_of
from runner.run.engines import Engines, Setup
from runner.run.exactness import environment_digest
from runner.run.hardware import Hardware, translate_kernel_errors
from runner.run.memory import require_memory, translate_memory_errors
from runner.run.multi_worker import require_same_run, translate_worker_errors
from runner.run.starting import Start
from runner.run.teacher import Teacher
from runner.serving.signature import Signature
from runner.store.folder import Folder
from runner.training.adapter import adapter_of
from runner.training.engine import Engine
from runner.training.schedules import Schedule, Timeline, with_warmup
from runner.training.trainer import Hyperparams, Trainer
from runner.workers.data_reuse import KeptData, OpenedData
from runner.workers.warm import Warm


@dataclass(frozen=True)
class Build:
    config: Config
    """The config, with everything that was decided here in its `pinned` section."""
    hardware: Hardware
    trainer: Trainer
    setup: Setup
    hooks: list[UserHook]
    length: int
    steps_per_epoch: int

    @property
    def backend(self) -> Backend:
        return self.hardware.backend

    @property
    def start(self) -> Start:
        return self.setup.start

    @property
    def task(self) -> Task:
        return self.setup.start.task

    @property
    def evaluation(self) -> Any:
        return self.setup.evaluation

    @property
    def decay(self) -> Schedule:
        return self.setup.decay

    @property
    def signature(self) -> Signature:
        return self.setup.signature

    def chief_evaluation(self) -> Any:
        """An evaluation that needs no other worker."""
        engine, source = self.trainer.engine, self.trainer.source
        if self.backend.collective.size == 1 or not isinstance(engine, Engine):
            return self.evaluation
        return adapter_of(self.task).engine_evaluation(
            engine, self.backend.alone(), source, self.evaluation.batch_size
        )

    def trace(self) -> None:
        """Build the step's graph now, so that a model that cannot train fails up front."""
        if not self.config.settings.debugs("eager"):
            with as_config_error("The model cannot be trained on this data"):
                self.trainer.trace()


@contextmanager
def ready(
    config: Config,
    *,
    is_at_start: bool,
    warm: Warm | None = None,
    sharing: int = 1,
    folder: Path | None = None,
) -> Iterator[Build]:
    """A traced build, to be trained while this is entered."""
    with (
        translate_worker_errors(config),
        translate_memory_errors(config.settings, is_training=False),
    ):
        built = build(config, is_at_start=is_at_start, warm=warm, sharing=sharing, folder=folder)
        with debugging(config.settings), translate_kernel_errors():
            built.trace()
            yield built


def build(
    config: Config,
    *,
    is_at_start: bool,
    warm: Warm | None = None,
    sharing: int = 1,
    folder: Path | None = None,
) -> Build:
    """Make every part of a run. Unless `is_at_start`, a checkpoint in `folder` is to fill it.

    `warm` has the data and the engines of earlier builds, and gets this one's. `sharing` is how
    many runs are expected to use the same engine.
    """
    asked = config = with_references_pinned(config, is_at_start=is_at_start)
    settings, warm = config.settings, warm or Warm()
    hardware = warm.claim(settings)
    backend = hardware.backend
    require_even_shares(settings.train, backend)
    data = _data(settings, backend.collective, warm.data, folder)
    teacher = Teacher.load(settings, backend) if settings.distill.teacher else None
    model, source = warm.model_and_source(settings, data)
    config = _with_batch_size_of(source, config)
    settings = config.settings
    require_usable(settings, source)
    require_memory(settings, backend, model)
    require_same_run(asked, source.digest, backend.collective)
    if settings.debugs("overfit"):
        source = on_one_batch(source)

    length, timeline = _timeline(settings, source, backend.collective)
    learner: Learner = instantiate("learner", settings.learner, steps=timeline.total)
    require_time_to_learn(learner, length)
    hooks = [UserHook.build(name, hook, source.spec) for name, hook in settings.hooks.items()]
    for hook in hooks:
        if hook.is_callback:
            check_callback(
                hook.key, hook.hook, settings.hooks[hook.key.removeprefix("hooks.")].every
            )
    logged = [name for hook in hooks for name in hook.metrics]
    decay, resumed = _decay(settings, timeline), None if is_at_start else folder
    steps = length * sharing
    engines = Engines(
        config,
        hardware,
        source,
        learner,
        decay,
        teacher,
        steps,
        is_at_start,
        resumed,
        logged,
        warm.engines,
    )
    setup = engines.set_up(model)
    if is_at_start and learner.is_plain and setup.engine.model is not model:
        warm.spare(settings, model, source)
    require_memory(settings, backend, setup.engine.model, setup.engine.optimizers)
    if isinstance(setup.engine, Engine):
        _check_objective(settings, source, setup, logged)
    trainer = _trainer(settings, setup, source, timeline)
    pinned = _pinned(asked, hardware, trainer, timeline, setup, teacher)
    return Build(pinned, hardware, trainer, setup, hooks, length, timeline.steps_per_epoch)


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
    return config.updated({"train.batch_size": own})


def _data(
    settings: Settings, collective: Collective, kept: KeptData, folder: Path | None
) -> OpenedData:
    """The chief goes first: it fills any cache, and decides what a source pins."""
    stored = Folder(folder).split_codes() if folder else None
    codes = collective.broadcast(b"" if stored is None else stored.tobytes())

    def opened(pins: dict[str, Any] | None) -> OpenedData:
        try:
            return kept.open(settings, pins, np.frombuffer(codes, np.uint8) if codes else None)
        except TrialrunError as error:
            if settings.pinned.data_digest:
                raise type(error)(
                    f"The data can no longer be read. {error}", reason_code=ReasonCode.DATA_CHANGED
                ) from error
            raise

    data = opened(settings.pinned.data) if collective.is_chief else None
    pins = json.dumps(source_extras(data.source).pins).encode() if data else b""
    pins = collective.broadcast(pins)
    return data or opened(json.loads(pins))


def _decay(settings: Settings, timeline: Timeline) -> Schedule:
    offered = {"total_steps": timeline.total, "steps_per_epoch": timeline.steps_per_epoch}
    decay: Schedule = instantiate("decay", settings.decay, timeline=timeline, **offered)
    with as_config_error("decay._target_ must return a function from the step to a number"):
        float(decay(0))
    pinned, lr = settings.pinned, settings.optimizer.lr
    return settled(decay, lr=lr, is_lr_given="optimizer.lr" in pinned.given)


def _timeline(settings: Settings, source: Source, collective: Collective) -> tuple[int, Timeline]:
    """The run's length, and the schedule's timeline, which an extended run keeps as it was."""
    epoch = source_extras(source).steps_per_epoch(settings.train.batch_size)
    length = settings.train.length(epoch)
    # Only the chief is sure to see the folder, and so the length that the schedule was made for.
    total, *_ = collective.gather(settings.pinned.schedule_steps or length)
    warmup = settings.decay.warmup_steps or round((settings.decay.warmup_epochs or 0) * epoch)
    return length, Timeline(total, epoch, warmup)


def _check_objective(settings: Settings, source: Source, setup: Setup, logged: list[str]) -> None:
    scores = [f"val/{name}" for name in ("loss", *setup.start.task.metrics)]
    check_objective(
        settings, source, setup.decay, [*train_metric_names(setup.engine), *scores, *logged]
    )
    require_examples_to_tune_on(setup.start.task, source)


def _trainer(settings: Settings, setup: Setup, source: Source, timeline: Timeline) -> Trainer:
    engine = setup.engine
    network = partial(network_of, engine.model, fast_paths=settings.backend.fast_paths)
    source_extras(source).follow(network(engine.acting), network(engine.evaluated))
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


def _pinned(
    config: Config,
    hardware: Hardware,
    trainer: Trainer,
    timeline: Timeline,
    setup: Setup,
    teacher: Teacher | None,
) -> Config:
    settings, used = config.settings, dict(setup.used)
    if trainer.hyperparams.batch_size != settings.train.batch_size:
        used["train.batch_size"] = trainer.hyperparams.batch_size
    used |= default_arguments(settings)
    pinned = Pinned(
        earlier_defaults=settings.pinned.earlier_defaults,
        given=given_in(config.tree),
        used={key: value for key, value in used.items() if key not in settings.pinned.given},
        data_digest=settings.pinned.data_digest or trainer.source.digest,
        steps_per_epoch=timeline.steps_per_epoch,
        schedule_steps=timeline.total,
        precision=settings.backend.precision,
        **hardware.pins,
        environment=environment_digest(config),
        xla=trainer.engine.step_config.xla,
        data=source_extras(trainer.source).pins,
        plan=setup.start.plan,
        init_from=settings.pinned.init_from,
        teacher=settings.pinned.teacher,
        teacher_digest=teacher.digest if teacher else None,
    )
    return config.updated({"pinned": pinned.stored()})

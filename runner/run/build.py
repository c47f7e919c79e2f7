"""From a config to the parts of a run. Below this step there are only plain, typed arguments."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from runner.artifacts.references import with_references_pinned
from runner.artifacts.signature import signature_of
from runner.backends.backend import Backend
from runner.backends.collective import Collective
from runner.config.config import Config
from runner.config.settings import Pinned, Settings
from runner.config.targets import as_config_error, instantiate
from runner.core.source import Source, source_extras, steps_per_epoch
from runner.core.task import Task
from runner.factory.network import new_engine
from runner.factory.parts import context_of, new_task, open_source
from runner.factory.validation import (
    require_even_shares,
    require_objectives,
    require_time_to_learn,
    require_usable,
    require_validation,
)
from runner.hooks.debugging import debugging, on_one_batch
from runner.hooks.summary import Summary
from runner.hooks.users import UserHook
from runner.learners.learner import Learner
from runner.nn.graphs import network_of
from runner.run.engine_reuse import EngineReuse
from runner.run.exactness import environment_digest
from runner.run.hardware import Hardware, translate_kernel_errors
from runner.run.multi_worker import require_same_run, translate_worker_errors
from runner.run.starting import Start, starting_model
from runner.run.teacher import Teacher
from runner.serving.signature import Signature
from runner.training.engine import Engine
from runner.training.evaluation import Evaluation
from runner.training.replica import Method
from runner.training.schedules import Schedule, Timeline, with_warmup
from runner.training.trainer import Hyperparams, Trainer
from runner.utils.terminal import warn

# Evaluation keeps no activations, so it has room for larger batches than training.
_EVALUATION_BATCH_FACTOR = 4


@dataclass(frozen=True)
class Build:
    config: Config
    """The config, with everything that was decided here in its `pinned` section."""
    hardware: Hardware
    trainer: Trainer
    task: Task
    evaluation: Evaluation
    decay: Schedule
    hooks: list[UserHook]
    length: int
    start: Start
    signature: Signature
    engine_reuse: EngineReuse

    @property
    def backend(self) -> Backend:
        return self.hardware.backend

    @property
    def steps_per_epoch(self) -> int:
        return steps_per_epoch(
            self.trainer.source.size("train"), self.config.settings.train.batch_size
        )

    def chief_evaluation(self) -> Evaluation:
        """An evaluation that needs no other worker."""
        if self.backend.collective.size == 1:
            return self.evaluation
        engine, source = self.trainer.engine, self.trainer.source
        return Evaluation.of_engine(
            engine, self.backend.alone(), source, self.evaluation.batch_size
        )

    def trace(self) -> None:
        """Build the step's graph now, so that a model that cannot train fails up front."""
        if not self.config.settings.debugs("eager"):
            with as_config_error("The model cannot be trained on this data"):
                self.trainer.trace()


@contextmanager
def ready(
    config: Config, *, is_at_start: bool, warm: Build | None = None, sharing: int = 1
) -> Iterator[Build]:
    """A traced build, to be trained while this is entered."""
    with translate_worker_errors(config):
        built = build(config, is_at_start=is_at_start, warm=warm, sharing=sharing)
        with debugging(config.settings), translate_kernel_errors():
            built.trace()
            yield built


def build(
    config: Config, *, is_at_start: bool, warm: Build | None = None, sharing: int = 1
) -> Build:
    """Make every part of a run. Unless `is_at_start`, a checkpoint is to be loaded into it.

    `warm` is an earlier build that differed only in the graph's inputs, whose data and compiled
    graphs are taken over. `sharing` is how many runs are expected to do so.
    """
    config = with_references_pinned(config, is_at_start=is_at_start)
    settings = config.settings
    hardware = warm.hardware if warm else Hardware.claim(settings)
    backend = hardware.backend
    require_even_shares(settings.train, backend)
    source = _checked_source(config, backend.collective, warm)
    length, timeline = _timeline(settings, source, backend.collective)
    decay = _decay(settings, timeline)
    task = new_task(settings.task, source.spec)
    learner: Learner = instantiate("learner", settings.learner, steps=timeline.total)
    require_time_to_learn(learner, length)
    hooks = [UserHook.build(name, hook, source.spec) for name, hook in settings.hooks.items()]
    _check_objective(settings, source, task, hooks, decay)
    teacher = Teacher.load(settings) if settings.distill.teacher else None

    new_start = partial(
        starting_model, settings, backend, source, task, learner, is_at_start=is_at_start
    )
    step_config = partial(
        hardware.step_config, settings, task=task, learner=learner, steps=length * sharing
    )
    if warm and (engine := warm.trainer.engine).step_config == step_config(engine.model):
        evaluation, reuse = warm.evaluation, warm.engine_reuse
        start = reuse.restart(config, new_start)
        signature = signature_of(config, source, task)
    else:
        start = new_start()
        signature = signature_of(config, source, task)  # The task has adapted to the model by now.
        distillation = teacher.teaching(settings.distill, signature, task) if teacher else None
        method = Method(source_extras(source).augment or None, learner, distillation)
        engine = new_engine(settings, backend, start.model, task, method, step_config(start.model))
        evaluation, reuse = _evaluation(settings, engine, source), EngineReuse(engine)
    trainer = _trainer(settings, engine, source, with_warmup(decay, timeline.warmup))

    config = _pinned(config, hardware, trainer, timeline, start, teacher)
    return Build(
        config, hardware, trainer, task, evaluation, decay, hooks, length, start, signature, reuse
    )


def _checked_source(config: Config, collective: Collective, warm: Build | None) -> Source:
    settings = config.settings
    source = warm.trainer.source if warm else _source(settings, collective)
    require_usable(settings, source)
    require_same_run(config, source.digest, collective)
    return on_one_batch(source) if settings.debugs("overfit") and not warm else source


def _source(settings: Settings, collective: Collective) -> Source:
    """The chief goes first: it fills any cache, and decides what a source pins."""

    def opened(pins: dict[str, Any] | None) -> Source:
        return open_source(settings.data, context_of(settings, pins))

    source = opened(settings.pinned.data) if collective.is_chief else None
    pins = collective.broadcast(json.dumps(source_extras(source).pins).encode() if source else b"")
    return source or opened(json.loads(pins))


def _decay(settings: Settings, timeline: Timeline) -> Schedule:
    offered = {"total_steps": timeline.total, "steps_per_epoch": timeline.steps_per_epoch}
    decay: Schedule = instantiate("decay", settings.decay, timeline=timeline, **offered)
    with as_config_error("decay._target_ must return a function from the step to a number"):
        float(decay(0))
    return decay


def _timeline(settings: Settings, source: Source, collective: Collective) -> tuple[int, Timeline]:
    """The run's length, and the schedule's timeline, which an extended run keeps as it was."""
    epoch = steps_per_epoch(source.size("train"), settings.train.batch_size)
    length = settings.train.length(epoch)
    # Only the chief is sure to see the folder, and so the length that the schedule was made for.
    total, *_ = collective.gather(settings.pinned.schedule_steps or length)
    warmup = settings.decay.warmup_steps or round((settings.decay.warmup_epochs or 0) * epoch)
    return length, Timeline(total, epoch, warmup)


def _check_objective(
    settings: Settings, source: Source, task: Task, hooks: list[UserHook], decay: Schedule
) -> None:
    scores = [f"val/{name}" for name in ("loss", *task.metrics)]
    declared = [name for hook in hooks for name in hook.metrics]
    require_objectives(settings, [*Summary.metrics, *scores, *declared])
    require_validation(settings, source, decay)
    if warning := source_extras(source).objective_warnings.get(settings.objective.first.metric):
        warn(warning)


def _evaluation(settings: Settings, engine: Engine, source: Source) -> Evaluation:
    rows = _EVALUATION_BATCH_FACTOR * settings.train.batch_size // settings.train.micro_batches
    return Evaluation.of_engine(engine, engine.backend, source, rows)


def _trainer(settings: Settings, engine: Engine, source: Source, schedule: Schedule) -> Trainer:
    network = partial(network_of, engine.model, fast_paths=settings.backend.fast_paths)
    source_extras(source).follow(network(engine.acting), network(engine.evaluated))
    hyperparams = Hyperparams(
        seed=settings.seed,
        batch_size=settings.train.batch_size,
        lr=settings.optimizer.lr,
        schedule=schedule,
        l2=settings.train.l2,
        clip_norm=settings.train.clip_norm,
        ema=settings.train.ema,
    )
    return Trainer(engine, source, hyperparams)


def _pinned(
    config: Config,
    hardware: Hardware,
    trainer: Trainer,
    timeline: Timeline,
    start: Start,
    teacher: Teacher | None,
) -> Config:
    settings = config.settings
    pinned = Pinned(
        rules=settings.pinned.rules,
        data_digest=trainer.source.digest,
        steps_per_epoch=timeline.steps_per_epoch,
        schedule_steps=timeline.total,
        precision=settings.backend.precision,
        **hardware.pins,
        environment=environment_digest(config),
        xla=trainer.engine.step_config.xla,
        data=source_extras(trainer.source).pins,
        plan=start.plan,
        init_from=settings.pinned.init_from,
        teacher=settings.pinned.teacher,
        teacher_digest=teacher.digest if teacher else None,
    )
    return config.updated({"pinned": pinned.stored()})

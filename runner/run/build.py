"""From a config to the parts of a run. Below this step there are only plain, typed arguments."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import keras

from runner.artifacts.references import with_references_pinned
from runner.artifacts.signature import signature_of
from runner.backends.backend import Backend
from runner.backends.collective import Collective
from runner.config.config import Config
from runner.config.settings import Pinned, Settings
from runner.config.targets import as_config_error, instantiate
from runner.core.source import Interactive, Source, source_extras, steps_per_epoch
from runner.core.task import Task
from runner.factory.network import new_engine, step_config_of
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
from runner.training.evaluation import Evaluation, Predictor
from runner.training.replica import Method
from runner.training.schedules import Schedule, Timeline, with_warmup
from runner.training.state import StepConfig
from runner.training.trainer import Hyperparams, Trainer
from runner.utils.terminal import warn

# Evaluation keeps no activations, so it has room for larger batches than training.
_EVALUATION_BATCH_FACTOR = 4


@dataclass(frozen=True)
class Build:
    config: Config
    """With all that was worked out here pinned in it."""
    hardware: Hardware
    trainer: Trainer
    task: Task
    evaluation: Evaluation
    decay: Schedule
    hooks: list[UserHook]
    length: int
    steps_per_epoch: int
    start: Start
    signature: Signature
    engine_reuse: EngineReuse

    @property
    def backend(self) -> Backend:
        return self.hardware.backend

    def trace(self) -> None:
        """Build the step's graph now, so that a model that cannot train is refused up front."""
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
    settings, train = config.settings, config.settings.train
    hardware = warm.hardware if warm else Hardware.claim(settings)
    backend = hardware.backend
    require_even_shares(train, backend)
    source = warm.trainer.source if warm else _source(settings, backend.collective)
    require_usable(settings, source)
    require_same_run(config, source.digest, backend.collective)
    if settings.debugs("overfit") and not warm:
        source = on_one_batch(source)
    epoch = steps_per_epoch(source.size("train"), train.batch_size)
    length = train.length(epoch)
    # Only the chief is sure to see the folder, and so the length that the schedule was made for.
    schedule_steps, *_ = backend.collective.gather(settings.pinned.schedule_steps or length)
    timeline = _timeline(settings, schedule_steps, epoch)
    decay = _decay(settings, timeline)
    task = new_task(settings.task, source.spec)
    learner: Learner = instantiate("learner", settings.learner, steps=timeline.total)
    require_time_to_learn(learner, length)
    hooks = [UserHook.build(name, each, source.spec) for name, each in settings.hooks.items()]
    require_objectives(settings, _metrics(task, hooks))
    require_validation(settings, source, decay)

    if isinstance(source, Interactive) and settings.objective.first.metric == "val/loss":
        warn("val/loss favours an untrained Q-learner. Try objective.metric=val/return.")
    teacher = Teacher.load(settings) if settings.distill.teacher else None

    def new_start() -> Start:
        return starting_model(settings, backend, source, task, learner, is_at_start=is_at_start)

    def step_config_for(model: keras.Model) -> StepConfig:
        xla = hardware.uses_xla(settings, model, learner, length * sharing)
        return step_config_of(settings, task, lanes=hardware.lanes, xla=xla)

    if warm and (engine := warm.trainer.engine).step_config == step_config_for(engine.model):
        evaluation, engine_reuse = warm.evaluation, warm.engine_reuse
        start = engine_reuse.restart(config, new_start)
        signature = signature_of(config, source, task)
    else:
        start = new_start()
        signature = signature_of(config, source, task)  # The task has adapted to the model by now.
        distillation = teacher.teaching(settings.distill, signature, task) if teacher else None
        method = Method(source_extras(source).augment or None, learner, distillation)
        engine = new_engine(
            settings, backend, start.model, task, method, step_config_for(start.model)
        )
        batch_size = _EVALUATION_BATCH_FACTOR * train.batch_size // train.micro_batches
        evaluation = Evaluation(Predictor(engine, backend, batch_size), source)
        engine_reuse = EngineReuse(engine)
    if isinstance(source, Interactive):
        source.follow(
            *(network_of(engine.model, each) for each in (engine.acting, engine.evaluated))
        )
    trainer = Trainer(engine, source, _hyperparams(settings, with_warmup(decay, timeline.warmup)))

    pinned = Pinned(
        data_digest=source.digest,
        steps_per_epoch=epoch,
        schedule_steps=timeline.total,
        precision=settings.backend.precision,
        **hardware.pins,
        environment=environment_digest(config),
        xla=engine.step_config.xla,
        data=source_extras(source).pins,
        plan=start.plan,
        init_from=settings.pinned.init_from,
        teacher=settings.pinned.teacher,
        teacher_digest=teacher.digest if teacher else None,
    )
    config = config.updated({"pinned": pinned.stored()})
    return Build(
        config,
        hardware,
        trainer,
        task,
        evaluation,
        decay,
        hooks,
        length,
        epoch,
        start,
        signature,
        engine_reuse,
    )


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


def _metrics(task: Task, hooks: list[UserHook]) -> list[str]:
    scores = [f"val/{name}" for name in ("loss", *task.metrics)]
    return [*Summary.metrics, *scores, *(name for hook in hooks for name in hook.metrics)]


def _timeline(settings: Settings, total: int, epoch: int) -> Timeline:
    decay = settings.decay
    warmup = decay.warmup_steps or round((decay.warmup_epochs or 0) * epoch)
    return Timeline(total, epoch, warmup)


def _hyperparams(settings: Settings, schedule: Schedule) -> Hyperparams:
    train = settings.train
    return Hyperparams(
        seed=settings.seed,
        batch_size=train.batch_size,
        lr=settings.optimizer.lr,
        schedule=schedule,
        l2=train.l2,
        clip_norm=train.clip_norm,
        average_decay=train.ema,
    )

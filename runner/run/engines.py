"""Choosing a run's engine: a warm one, a new one for our step, or one for the model's own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import keras

from runner.artifacts import adapted, storable
from runner.artifacts.signature import signature_of
from runner.config.config import Config
from runner.core.source import Source, source_extras
from runner.core.task import NoTask, Task, task_extras
from runner.factory.network import in_precision, model_and_source, new_engine
from runner.factory.optimizers import Optimization, chosen_optimization, new_optimizer, of_settings
from runner.factory.task import has_own_loss
from runner.learners.learner import Learner
from runner.nn.keras_internals import compile_arguments, overrides
from runner.run import own_step
from runner.run.engine_reuse import EngineReuse
from runner.run.hardware import Hardware
from runner.run.starting import Start, starting_model, warm_started
from runner.run.teacher import Teacher
from runner.serving.signature import Signature
from runner.tasks.compiled import Compiled
from runner.training.engine import Engine
from runner.training.evaluation import Evaluation
from runner.training.interface import AnyEngine
from runner.training.keras_schedule import KerasSchedule, as_multiple
from runner.training.replica import Method
from runner.training.schedules import Schedule
from runner.training.state import StepConfig

# Evaluation keeps no activations, so it has room for larger batches than training.
_EVALUATION_BATCH_FACTOR = 4
_NOT_FROM_COMPILE = {"run_eagerly": "debug=eager", "jit_compile": "backend.xla=true"}


@dataclass(frozen=True)
class Setup:
    """An engine, and what was decided along with it."""

    engine: AnyEngine
    evaluation: Any
    """An `Evaluation`, or for a model with its own step a `TestStep`."""
    start: Start
    signature: Signature
    lr: float
    ema: float | None
    decay: Schedule
    notes: dict[str, list[str]]
    """Lines for the header, by their label."""
    used: dict[str, Any] = field(default_factory=dict)
    """What the user's code supplied in place of a setting."""
    reuse: EngineReuse | None = None


@dataclass(frozen=True)
class Engines:
    config: Config
    hardware: Hardware
    source: Source
    learner: Learner
    decay: Schedule
    teacher: Teacher | None
    steps: int
    """The steps of every run that will share the engine."""
    is_at_start: bool
    resumed: Path | None
    logged: Sequence[str]
    """The metrics of the user's hooks."""

    def set_up(self, model: keras.Model | None, warm: Setup | None) -> Setup:
        """There is a `model` or a `warm` setup."""
        if warm and (reused := self._reused(warm)):
            return reused
        model = model or self._new_model()
        if self.config.settings.pinned.rules >= 2 and overrides(model, "train_step"):
            return self._for_own_step(model)
        return self._for_our_step(model)

    def _reused(self, warm: Setup) -> Setup | None:
        engine = warm.engine
        if not (warm.reuse and isinstance(engine, Engine) and engine.can_start_again):
            return None
        if engine.step_config != self._step_config(engine.model, engine.task):
            return None
        start = warm.reuse.restart(self.config, lambda: self._start(self._new_model()))
        optimization = of_settings(self.config.settings, engine.optimizer)
        return replace(
            warm,
            start=start,
            signature=signature_of(self.config, self.source, start.task, engine.model),
            lr=optimization.lr,
            ema=optimization.ema,
            decay=self.decay,
            notes=warm.notes | {"optimizer": optimization.notes},
        )

    def _for_our_step(self, model: keras.Model) -> Setup:
        settings, backend, source = self.config.settings, self.hardware.backend, self.source
        start = self._start(model)
        task, teacher = start.task, self.teacher
        signature = signature_of(self.config, source, task, start.model)
        distillation = teacher.teaching(settings.distill, signature, task) if teacher else None
        method = Method(source_extras(source).augment or None, self.learner, distillation)
        with backend.strategy.scope():
            optimization = chosen_optimization(settings, model, backend.replicas)
        step_config = self._step_config(start.model, task)
        step_config = replace(
            step_config,
            ema=optimization.ema is not None,
            loss_scaling=step_config.loss_scaling or optimization.scales_loss,
        )
        engine = new_engine(
            settings, backend, start.model, task, optimization.optimizer, method, step_config
        )
        used: dict[str, Any] = task.used if isinstance(task, Compiled) else {}
        return Setup(
            engine,
            Evaluation.of_engine(engine, backend, source, self._evaluation_rows(task)),
            start,
            signature,
            optimization.lr,
            optimization.ema,
            self._decay(optimization),
            {"loss": self._loss_notes(model, task), "optimizer": optimization.notes},
            optimization.used | used,
            EngineReuse(engine),
        )

    def _for_own_step(self, model: keras.Model) -> Setup:
        settings, source, task = self.config.settings, self.source, NoTask()
        optimizer: Callable[[], keras.Optimizer] = partial(new_optimizer, settings.optimizer)
        if self.resumed:
            adapted.restore(model, adapted.at_start_of(self.resumed))
        elif self.is_at_start and any(adapted.layers_of(model)):
            warm_started(model, settings, self.learner)  # A vocabulary becomes part of the graph.
        # Tracing the step is what builds its layers, so this comes before any use of the weights.
        with in_precision(settings.backend.precision):
            engine, evaluation = own_step.parts(
                self.config,
                self.hardware.backend,
                model,
                source,
                task,
                self._step_config(model, task),
                self.decay,
                optimizer,
                self.logged,
            )
        storage = storable.prepare(model, settings, source.spec, None)
        notes = warm_started(model, settings, self.learner) if self.is_at_start else []
        return Setup(
            engine,
            evaluation,
            Start(model, task, notes=notes, storage=storage),
            signature_of(self.config, source, None, model),
            settings.optimizer.lr,
            None,
            self.decay,
            {label: [line] for label, line in engine.notes.items()},
            engine.used,
        )

    def _new_model(self) -> keras.Model:
        settings, backend = self.config.settings, self.hardware.backend
        return model_and_source(settings, backend, self.source, is_told=True)[0]

    def _start(self, model: keras.Model) -> Start:
        return starting_model(
            self.config.settings,
            self.hardware.backend,
            model,
            self.source,
            self.learner,
            is_at_start=self.is_at_start,
            resumed=self.resumed,
            logged=self.logged,
        )

    def _step_config(self, model: keras.Model, task: Task) -> StepConfig:
        return self.hardware.step_config(
            self.config.settings, model, task, self.learner, self.source, self.steps
        )

    def _decay(self, optimization: Optimization) -> Schedule:
        if isinstance(self.decay, KerasSchedule):  # It was made for the rate of the settings.
            decay, scale = self.decay, self.config.settings.optimizer.lr / optimization.lr
            return decay if scale == 1 else lambda step: decay(step) * scale
        schedule = optimization.schedule
        return self.decay if schedule is None else as_multiple(schedule, optimization.peak)

    def _evaluation_rows(self, task: Task) -> int:
        train = self.config.settings.train
        if isinstance(task, Compiled):  # As under `fit`, since its loss may depend on the batch.
            return train.batch_size
        return _EVALUATION_BATCH_FACTOR * train.batch_size // train.micro_batches

    def _loss_notes(self, model: keras.Model, task: Task) -> list[str]:
        notes = [*task_extras(task).notes] or [" + ".join(task.terms).replace("_", " ")]
        if has_own_loss(model) and not isinstance(task, Compiled):
            notes.append("the task replaces the model's own loss and metrics")
        compiled = compile_arguments(model)
        return notes + [
            f"compile's {name} is not used: for that, set {setting}"
            for name, setting in _NOT_FROM_COMPILE.items()
            if compiled.get(name)
        ]

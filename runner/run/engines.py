"""Choosing a run's engine: a kept one, a new one for our step, or one for the model's own."""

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
from runner.factory.network import in_precision, new_engine
from runner.factory.optimizers import Optimization, chosen_optimization, new_optimizer
from runner.factory.task import has_own_loss, new_task
from runner.keras_fit import own_step_setup as own_step
from runner.keras_fit.compile_arguments import loss_weights_in
from runner.keras_fit.schedule import KerasSchedule, as_multiple
from runner.learners.learner import Learner
from runner.nn.keras_internals import compile_arguments, overrides
from runner.nn.structure import Structure, structure_of
from runner.run.hardware import Hardware
from runner.run.starting import Start, starting_model, warm_started
from runner.run.teacher import Teacher
from runner.serving.signature import Signature
from runner.training.adapter import adapter_of
from runner.training.engine import Engine
from runner.training.evaluation import Evaluation
from runner.training.interface import AnyEngine
from runner.training.replica import Method
from runner.training.schedules import Schedule
from runner.training.state import StepConfig
from runner.workers.engine_reuse import Baselines, Blueprint, KeptEngine, KeptEngines, graph_inputs

# Evaluation keeps no activations, so it has room for larger batches than training.
_EVALUATION_BATCH_FACTOR = 4
_NOT_FROM_COMPILE = {"run_eagerly": "debug=eager", "jit_compile": "backend.xla=true"}


@dataclass(frozen=True)
class Setup:
    """An engine, and what was decided along with it."""

    engine: AnyEngine
    evaluation: Evaluation
    start: Start
    signature: Signature
    lr: float
    ema: float | None
    decay: Schedule
    notes: dict[str, list[str]]
    """Lines for the header, by their label."""
    used: dict[str, Any] = field(default_factory=dict)
    """What the user's code supplied in place of a setting."""
    structure: Structure | None = None
    """That of the model and the optimizer, if they and the task are known to be stock."""
    baselines: Baselines = field(default_factory=dict)
    """Those that earlier runs on this engine have found."""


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
    kept: KeptEngines

    def set_up(self, model: keras.Model) -> Setup:
        settings, backend = self.config.settings, self.hardware.backend
        if overrides(model, "train_step"):
            self.kept.make_room(model)
            return self._for_own_step(model)
        with backend.strategy.scope():
            optimization = chosen_optimization(settings, model, backend.replicas)
        blueprint = self._blueprint(model, optimization)
        setup = blueprint and self._on_any_kept_engine(blueprint, model, optimization)
        setup = setup or self._on_new_engine(blueprint, model, optimization)
        return replace(setup, structure=blueprint.structure if blueprint else None)

    def _blueprint(self, model: keras.Model, optimization: Optimization) -> Blueprint | None:
        if not self.learner.is_plain:
            return None
        also: list[Any] = [self.logged, self.teacher and self.teacher.digest]
        if any(adapted.layers_of(model)):  # What they take from there becomes part of the graph.
            also += [self.config.settings.pinned.init_from, self.config.settings.train.init_from]
            also.append(self.resumed and adapted.in_folder(self.resumed))
        structure = structure_of(model, optimization.optimizer)
        return Blueprint.of(self.config, self.source, structure, also)

    def _has_inputs(self, step_config: StepConfig) -> bool:
        """On a CPU, XLA folds a step's constants together, and would round otherwise without."""
        backend = self.hardware.backend
        is_suited = backend.device_kind == "GPU" or (backend.device_kind, step_config.xla) == (
            "CPU",
            False,
        )
        return step_config.fast_paths and is_suited and backend.replicas == 1

    def _on_any_kept_engine(
        self, blueprint: Blueprint, model: keras.Model, optimization: Optimization
    ) -> Setup | None:
        for kept in self.kept:
            engine, task = kept.engine, kept.engine.task
            values = kept.values_for(blueprint, partial(self._task_numbers, model, task))
            if values is None or engine.step_config != self._config_of(model, task, optimization):
                continue
            self.kept.use(kept)
            start = replace(self._start(model, task), model=engine.model)
            kept.start_as(blueprint, model, optimization.optimizer, values)
            signature = signature_of(self.config, self.source, task, model, kept.outputs)
            setup = self._setup(engine, kept.evaluation, start, signature, model, optimization)
            return replace(setup, baselines=kept.baselines)
        return None

    def _task_numbers(self, model: keras.Model, like: Task) -> dict[str, float]:
        if adapter_of(like).is_models_own:
            return loss_weights_in(compile_arguments(model))
        settings = self.config.settings
        return task_extras(new_task(settings.task, self.source.spec)).numbers

    def _on_new_engine(
        self, blueprint: Blueprint | None, model: keras.Model, optimization: Optimization
    ) -> Setup:
        settings, backend, source = self.config.settings, self.hardware.backend, self.source
        self.kept.make_room(model)
        start = self._start(model)
        task, teacher = start.task, self.teacher
        signature = signature_of(self.config, source, task, start.model)
        distillation = teacher.teaching(settings.distill, signature, task) if teacher else None
        method = Method(source_extras(source).augment or None, self.learner, distillation)
        step_config = self._config_of(start.model, task, optimization)
        structure = blueprint.structure if blueprint and self._has_inputs(step_config) else None
        inputs = graph_inputs(structure, task) if structure else None
        engine = new_engine(
            settings,
            backend,
            start.model,
            task,
            optimization.optimizer,
            method,
            step_config,
            inputs,
        )
        evaluation = adapter_of(task).engine_evaluation(
            engine, backend, source, self._evaluation_rows(task)
        )
        if blueprint and engine.can_start_again:
            self.kept.use(KeptEngine(blueprint, engine, evaluation, signature.outputs))
        return self._setup(engine, evaluation, start, signature, model, optimization)

    def _setup(
        self,
        engine: Engine,
        evaluation: Evaluation,
        start: Start,
        signature: Signature,
        model: keras.Model,
        optimization: Optimization,
    ) -> Setup:
        """`model` is as the user's function made it."""
        task = start.task
        return Setup(
            engine,
            evaluation,
            start,
            signature,
            optimization.lr,
            optimization.ema,
            self._decay(optimization),
            {"loss": self._loss_notes(model, task), "optimizer": optimization.notes},
            optimization.used | adapter_of(task).used,
        )

    def _config_of(self, model: keras.Model, task: Task, optimization: Optimization) -> StepConfig:
        step_config = self._step_config(model, task)
        return replace(
            step_config,
            ema=optimization.ema is not None,
            loss_scaling=step_config.loss_scaling or optimization.scales_loss,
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

    def _start(self, model: keras.Model, task: Task | None = None) -> Start:
        return starting_model(
            self.config.settings,
            self.hardware.backend,
            model,
            self.source,
            self.learner,
            is_at_start=self.is_at_start,
            resumed=self.resumed,
            logged=self.logged,
            task=task,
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
        if adapter_of(
            task
        ).is_models_own:  # As under `fit`, since its loss may depend on the batch.
            return train.batch_size
        return _EVALUATION_BATCH_FACTOR * train.batch_size // train.micro_batches

    def _loss_notes(self, model: keras.Model, task: Task) -> list[str]:
        notes = [*task_extras(task).notes] or [" + ".join(task.terms).replace("_", " ")]
        if has_own_loss(model) and not adapter_of(task).is_models_own:
            notes.append("the task replaces the model's own loss and metrics")
        compiled = compile_arguments(model)
        return notes + [
            f"compile's {name} is not used: for that, set {setting}"
            for name, setting in _NOT_FROM_COMPILE.items()
            if compiled.get(name)
        ]

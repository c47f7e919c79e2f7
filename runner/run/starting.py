"""The model as it is at step 0: warm-started, and then prepared by the learner."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import keras
import numpy as np

from runner.artifacts import storable
from runner.artifacts.references import locate_weights
from runner.artifacts.saving import measures
from runner.artifacts.warm_start import warm_start
from runner.backends.backend import Backend
from runner.config.settings import Settings
from runner.core.source import Batch, Source
from runner.core.spec import Spec
from runner.core.task import Task
from runner.errors import ConfigError, WeightsError
from runner.factory.network import in_precision
from runner.factory.task import make_task, make_task_for_objectives
from runner.learners.learner import Learner, Plan, Sample
from runner.nn.graphs import network_of
from runner.training.adapter import adapter_of
from runner.usercode.user_code import is_ours

_SAMPLE_BATCHES = 16


@dataclass(frozen=True)
class Start:
    model: keras.Model
    task: Task
    plan: Plan | None = None
    notes: list[str] = field(default_factory=list)
    """Lines for the header."""
    metrics: dict[str, float] = field(default_factory=dict)
    """The model's metrics before the learner changed it."""
    storage: list[str] = field(default_factory=list)
    """Lines for the header, if the model will not be stored as a plain `.keras` file."""


def prepare_model(
    settings: Settings,
    backend: Backend,
    model: keras.Model,
    source: Source,
    learner: Learner,
    *,
    is_at_start: bool,
    resumed: Path | None = None,
    logged: Sequence[str] = (),
    task: Task | None = None,
) -> Start:
    """Unless `is_at_start`, a checkpoint will fill the model, so `train.init_from` may be gone.

    `resumed` is then the run's folder, which holds what its layers were adapted to. `logged`
    are the metrics of the user's hooks. `task` is one that is known to fit the model.
    """
    objectives = [metric for metric in settings.objective.metric if metric not in logged]

    def task_for(model: keras.Model, original: keras.Model | None = None) -> Task:
        make = partial(
            make_task,
            spec=source.spec,
            model=model,
            is_users=not is_ours(settings.model.target),
            batch_size=settings.train.batch_size,
            original=original,
        )
        return make_task_for_objectives(make, settings.task, source.spec, objectives)

    metrics, plan = {}, settings.pinned.plan
    storage = storable.prepare(model, settings, source.spec, resumed)
    with in_precision(settings.backend.precision):
        task = task or task_for(model)
        notes = apply_warm_start(model, settings, learner) if is_at_start else []
        if not learner.is_plain:
            _require_one_input(settings, source.spec)
            if is_at_start:
                metrics = _starting_metrics(model, settings, source, task)
            if plan is None:
                is_trained = bool(settings.train.init_from)
                sample = Sample(source.spec, task, _sample(settings, source), is_trained)
                plan = learner.plan(model, sample)
            with backend.strategy.scope():
                original, model = model, learner.prepare(model, plan)
            if adapter_of(task).is_models_own and model is not original:
                task = task_for(model, original=original)
    return Start(model, task, plan, notes, metrics, storage)


def _require_one_input(settings: Settings, spec: Spec) -> None:
    """Masking or rounding weights fits any model. Rebuilding one does not."""
    learner = settings.learner
    rebuilds = learner.target.endswith("ChannelPrune") or learner.arguments.get("activation_bits")
    is_one_array = "inputs" in spec.input_fields and None not in spec.input_shape
    if rebuilds and not (is_one_array or spec.table):
        raise ConfigError(
            f"learner={settings.choices['learner']} rebuilds the model, which needs one input of "
            "a fixed shape. Try learner=prune, or learner=quantize without activation_bits."
        )


def apply_warm_start(model: keras.Model, settings: Settings, learner: Learner) -> list[str]:
    """Load `train.init_from`, if it is set, and return lines for the header."""
    if not settings.train.init_from:
        return []
    location, fresh = locate_weights(settings, "train.init_from"), model.get_weights()
    notes = warm_start(model, location)
    pairs = zip(fresh, model.get_weights(), strict=True)
    untouched = sum(old.size for old, new in pairs if np.array_equal(old, new))
    if not learner.is_plain and 2 * untouched > model.count_params():
        raise WeightsError(
            f"Most of this model is not in {location}, so the learner would work on random "
            f"weights ({'; '.join(notes[1:])}). Choose the model that it was trained with. After "
            "learner=channel_prune, no other learner can follow."
        )
    return notes


def _sample(settings: Settings, source: Source) -> Iterator[Batch]:
    stream = source.stream(step=0, batch_size=settings.train.batch_size, seed=settings.seed)
    for _ in range(_SAMPLE_BATCHES):
        yield {name: values[0] for name, values in stream.take(1).items()}


def _starting_metrics(
    model: keras.Model, settings: Settings, source: Source, task: Task
) -> dict[str, float]:
    found = measures(model, source.spec)
    if settings.train.init_from and source.size("val"):
        weights = [weight.value for weight in model.weights]
        network = network_of(model, weights, fast_paths=settings.backend.fast_paths)
        evaluation = adapter_of(task).network_evaluation(network, source, settings.train.batch_size)
        found |= evaluation.metrics("val")
    return {f"start/{name}": value for name, value in found.items()}

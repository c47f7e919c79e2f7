"""The model as it is at step 0: warm-started, and then prepared by the learner."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import keras
import numpy as np

from runner.artifacts.references import InRun, Location, located
from runner.artifacts.saving import measures
from runner.artifacts.warm_start import warm_start
from runner.backends.backend import Backend
from runner.config.settings import Settings
from runner.core.source import Batch, Source
from runner.core.task import Task
from runner.datasets.splits import Splitting
from runner.errors import WeightsError
from runner.factory.network import building, new_model
from runner.factory.validation import require_fit
from runner.learners.learner import Learner, Plan, Sample
from runner.nn.graphs import network_of
from runner.training.evaluation import Evaluation
from runner.utils.terminal import warn
from runner.utils.user_code import is_ours

_SAMPLE_BATCHES = 16


@dataclass(frozen=True)
class Start:
    model: keras.Model
    plan: Plan | None = None
    notes: list[str] = field(default_factory=list)
    """Lines for the header."""
    metrics: dict[str, float] = field(default_factory=dict)
    """The model's metrics before the learner changed it."""


def starting_model(
    settings: Settings,
    backend: Backend,
    source: Source,
    task: Task,
    learner: Learner,
    *,
    is_at_start: bool,
) -> Start:
    """Unless `is_at_start`, a checkpoint will fill the model, so `train.init_from` may be gone."""
    notes, metrics, plan = [], {}, settings.pinned.plan
    with building(settings.seed, settings.backend.precision):
        with backend.strategy.scope():
            model = new_model(settings, source.spec)
            is_users = not is_ours(settings.model.target)
            require_fit(model, source.spec, task, may_end_in_activation=is_users)
        if is_at_start and settings.train.init_from:
            notes = _warm_start(model, settings, learner)
        if not learner.is_plain:
            if is_at_start:
                metrics = _starting_metrics(model, settings, source, task)
            if plan is None:
                is_trained = bool(settings.train.init_from)
                sample = Sample(source.spec, task, _sample(settings, source), is_trained)
                plan = learner.plan(model, sample)
            with backend.strategy.scope():
                model = learner.prepare(model, plan)
    return Start(model, plan, notes, metrics)


def _warm_start(model: keras.Model, settings: Settings, learner: Learner) -> list[str]:
    location, fresh = located(settings, "train.init_from"), model.get_weights()
    warn_of_other_split(location, settings)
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


def warn_of_other_split(location: Location, settings: Settings) -> None:
    """Warn if the other run may have trained on examples that this run is scored on."""
    if not isinstance(location, InRun):
        return
    data = location.folder.config().settings.data
    theirs, ours = data.arguments, settings.data.arguments
    is_same_data = data.target == settings.data.target and theirs.get("path") == ours.get("path")
    keys = [key for key in Splitting.__annotations__ if theirs.get(key) != ours.get(key)]
    if is_same_data and keys:
        warn(f"{location} was trained with another data.{keys[0]}, so the scores will be too good.")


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
        evaluation = Evaluation.of_network(network, task, source, settings.train.batch_size)
        found |= evaluation.metrics("val")
    return {f"start/{name}": value for name, value in found.items()}

"""What a build may take over from earlier ones in its process: data, models and engines.

A trial must get the bits that it would get alone. So an engine is reused only if it is known that
the trial's own would have been traced to the same graph.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import keras

from runner.backends.backend import Backend
from runner.config.config import Config
from runner.config.marks import Mark
from runner.config.settings import Settings, keys_with
from runner.config.tree import flatten, is_under
from runner.core.source import Array, Source, source_extras
from runner.core.task import Task, task_extras
from runner.factory.network import make_model_and_source
from runner.factory.parts import context_of, open_source
from runner.nn.graph_inputs import GraphInputs, HyperparameterRef
from runner.nn.keras_internals import seed_states, take_compile_arguments
from runner.nn.structure import Structure
from runner.run.exactness import raw_random_ops
from runner.run.hardware import Hardware
from runner.serving.signature import Json
from runner.training.engine import Engine
from runner.training.evaluation import Evaluation
from runner.usercode.user_code import is_marked_reusable

Baselines = dict[tuple[object, ...], dict[str, float]]
"""The baseline's scores, by the split and the task's numbers."""

_TOLD_BY_STRUCTURE = ("model", "optimizer")
_START_FROM_ZEROS = (keras.optimizers.Adam, keras.optimizers.AdamW, keras.optimizers.SGD)


@dataclass(frozen=True)
class GraphCacheKey:
    """Everything that decides the graphs of a run's step and evaluation."""

    source: Source
    structure: Structure | None
    settings: dict[str, Any]

    @classmethod
    def from_config(
        cls, config: Config, source: Source, structure: Structure | None, also: object
    ) -> Self | None:
        """None if the user's code may put anything else into them, or change the engine."""
        tree, pinned = config.tree, config.settings.pinned
        in_graph = ["task", "learner", "hooks", *([] if structure else _TOLD_BY_STRUCTURE)]
        parts = [tree[key] for key in in_graph]
        if source_extras(source).augment:
            parts.append({"_target_": tree["data"]["_target_"]})
        if not is_marked_reusable(parts):
            return None
        outside = keys_with(Mark.OUTSIDE_GRAPH, Mark.GRAPH_INPUT, Mark.OPTIONAL_GRAPH_INPUT)
        settings = {
            key: json.dumps(value)
            for key, value in flatten(tree).items()
            if not is_under(key, "data", "choices", *outside, *_TOLD_BY_STRUCTURE)
        }
        if structure is None:
            optimizer = tree["optimizer"] | {"lr": None}
            settings["made by"] = json.dumps([tree["model"], optimizer, pinned.given])
        return cls(source, structure, settings | {"also": also})

    @property
    def places(self) -> list[HyperparameterRef]:
        return self.structure.places if self.structure else []

    def matches(self, other: "GraphCacheKey", ignored: Sequence[str]) -> bool:
        ours, theirs = (
            (each.structure and each.structure.digest, each.settings | dict.fromkeys(ignored))
            for each in (self, other)
        )
        return self.source is other.source and ours == theirs


def graph_inputs(structure: Structure, task: Task) -> GraphInputs:
    numbers = task_extras(task).numbers
    places = [HyperparameterRef(numbers, name) for name in numbers]
    return GraphInputs([*structure.places, *(each for each in places if each.is_tunable)])


@dataclass(frozen=True)
class CachedEngine:
    key: GraphCacheKey
    engine: Engine
    evaluation: Evaluation
    outputs: Json
    """Those of its signature, which it may take a trace to find."""
    baselines: Baselines = field(default_factory=dict)

    def values_for(
        self, key: GraphCacheKey, task_numbers: Callable[[], Mapping[str, float]]
    ) -> list[float] | None:
        """What to feed this engine's graph for another run, or None if that needs its own."""
        own = task_extras(self.engine.task).numbers
        if not self.key.matches(key, ignored=[f"task.{name}" for name in own]):
            return None
        if (wanted := task_numbers()).keys() != own.keys():
            return None
        pairs = [
            *zip(self.key.places, (place.value for place in key.places), strict=True),
            *((HyperparameterRef(own, name), wanted[name]) for name in own),
        ]
        values = []
        for place, value in pairs:
            if self.engine.inputs.places and place.is_tunable and place.in_range(value):
                values.append(value)
            elif value != place.value:
                return None
        # Raw random ops would go on from the state that the last run left them in.
        return None if any(map(raw_random_ops, self.engine.feed.graphs)) else values

    def reset_from(
        self,
        key: GraphCacheKey,
        model: keras.Model,
        optimizer: keras.Optimizer,
        values: Sequence[float],
    ) -> None:
        """Bring the engine to the step 0 of a run that made this model and optimizer."""
        engine = self.engine
        engine.reset(model.get_weights())
        if type(optimizer) not in _START_FROM_ZEROS:  # Another may start from the weights.
            with engine.backend.strategy.scope():
                optimizer.build(engine.trainable)
            for own, other in zip(engine.optimizer.variables, optimizer.variables, strict=True):
                own.assign(other)
        engine.inputs.assign(values)
        engine.optimizer.learning_rate.assign(optimizer.learning_rate)
        for own, other in zip(engine.replica.seed_states, seed_states(model), strict=True):
            own.assign(other)
        # It is the engine's model that gets saved, so its config must be this run's too.
        take_compile_arguments(engine.model, model)
        if self.key.structure and key.structure:
            for own, other in zip(
                self.key.structure.initializers, key.structure.initializers, strict=True
            ):
                own.holder[own.key] = other.value


class BuildCache:
    """A cache that keeps nothing, for a run on its own. A sweep's worker has one that does."""

    def claim_hardware(self, settings: Settings) -> Hardware:
        return Hardware.claim(settings)

    def open_data(
        self, settings: Settings, pins: dict[str, Any] | None, split_codes: Array | None
    ) -> Source:
        return open_source(settings.data, context_of(settings, pins, split_codes))

    def make_model(
        self, settings: Settings, backend: Backend, source: Source
    ) -> tuple[keras.Model, Source]:
        """The model, and the source that `open_data` last gave as that model needs it."""
        return make_model_and_source(settings, backend, source, source_extras(source).for_model)

    def keep_model(self, settings: Settings, model: keras.Model, source: Source) -> None:
        """Called with a model that is not trained, because a cached engine has copied it."""

    def list_engines(self) -> list[CachedEngine]:
        return []

    def make_room(self, model: keras.Model) -> None:
        """Called before an engine is built for this model."""

    def keep_engine(self, cached: CachedEngine) -> None:
        """Called with an engine that is about to be used, and that can be used again."""

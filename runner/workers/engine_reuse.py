"""The engines that a sweep's worker keeps, and which trials may train on which.

A trial must get the bits that it would get alone. So an engine is reused only if it is known that
the trial's own would have been traced to the same graph.
"""

import gc
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import keras

from runner.config.config import Config
from runner.config.marks import Mark
from runner.config.settings import keys_with
from runner.config.tree import flatten, is_under
from runner.core.source import Source, source_extras
from runner.core.task import Task, task_extras
from runner.nn.graph_inputs import GraphInputs, Place
from runner.nn.keras_internals import seed_states, take_compile_arguments
from runner.nn.structure import Structure
from runner.run.exactness import raw_random_ops
from runner.serving.signature import Json
from runner.training.engine import Engine
from runner.training.evaluation import Evaluation
from runner.usercode.user_code import is_vouched_for

Baselines = dict[tuple[object, ...], dict[str, float]]
"""The baseline's scores, by the split and the task's numbers."""

_MOST_ENGINES = 16
_MOST_PARAMETERS = 10_000_000

_TOLD_BY_STRUCTURE = ("model", "optimizer")


@dataclass(frozen=True)
class Blueprint:
    """All that a run's graphs follow from."""

    source: Source
    structure: Structure | None
    settings: dict[str, Any]

    @classmethod
    def of(
        cls, config: Config, source: Source, structure: Structure | None, also: object
    ) -> Self | None:
        """None if the user's code may put anything else into them, or change the engine."""
        tree, pinned = config.tree, config.settings.pinned
        in_graph = ["task", "learner", "hooks", *([] if structure else _TOLD_BY_STRUCTURE)]
        parts = [tree[key] for key in in_graph]
        if source_extras(source).augment:
            parts.append({"_target_": tree["data"]["_target_"]})
        if not is_vouched_for(parts):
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
    def places(self) -> list[Place]:
        return self.structure.places if self.structure else []

    def matches(self, other: "Blueprint", but_for: Sequence[str]) -> bool:
        ours, theirs = (
            (each.structure and each.structure.digest, each.settings | dict.fromkeys(but_for))
            for each in (self, other)
        )
        return self.source is other.source and ours == theirs


def graph_inputs(structure: Structure, task: Task) -> GraphInputs:
    numbers = task_extras(task).numbers
    places = [Place(numbers, name) for name in numbers]
    return GraphInputs([*structure.places, *(each for each in places if each.is_open)])


@dataclass(frozen=True)
class KeptEngine:
    blueprint: Blueprint
    engine: Engine
    evaluation: Evaluation
    outputs: Json
    """Those of its signature, which it may take a trace to find."""
    baselines: Baselines = field(default_factory=dict)

    def values_for(
        self, blueprint: Blueprint, task_numbers: Callable[[], Mapping[str, float]]
    ) -> list[float] | None:
        """What to feed this engine's graph for another run, or None if that needs its own."""
        own = task_extras(self.engine.task).numbers
        if not self.blueprint.matches(blueprint, but_for=[f"task.{name}" for name in own]):
            return None
        if (wanted := task_numbers()).keys() != own.keys():
            return None
        pairs = [
            *zip(self.blueprint.places, (place.value for place in blueprint.places), strict=True),
            *((Place(own, name), wanted[name]) for name in own),
        ]
        values = []
        for place, value in pairs:
            if self.engine.inputs.places and place.is_open and place.admits(value):
                values.append(value)
            elif value != place.value:
                return None
        # Raw random ops would go on from the state that the last run left them in.
        return None if any(map(raw_random_ops, self.engine.feed.graphs)) else values

    def start_as(
        self,
        blueprint: Blueprint,
        model: keras.Model,
        optimizer: keras.Optimizer,
        values: Sequence[float],
    ) -> None:
        """Bring the engine to the step 0 of a run that made this model and optimizer."""
        engine = self.engine
        engine.start_again(model.get_weights())
        engine.inputs.assign(values)
        engine.optimizer.learning_rate.assign(optimizer.learning_rate)
        for own, other in zip(engine.replica.seed_states, seed_states(model), strict=True):
            own.assign(other)
        # It is the engine's model that gets saved, so its config must be this run's too.
        take_compile_arguments(engine.model, model)
        if self.blueprint.structure and blueprint.structure:
            for own, other in zip(
                self.blueprint.structure.starts, blueprint.structure.starts, strict=True
            ):
                own.holder[own.key] = other.value


class KeptEngines:
    def __init__(self) -> None:
        self._kept: list[KeptEngine] = []
        """The most recently used comes first."""
        self._parameters: list[int] = []
        """Those of each engine that was built, whether or not it was kept."""

    @property
    def built(self) -> int:
        return len(self._parameters)

    def __iter__(self) -> Iterator[KeptEngine]:
        return iter(self._kept)

    def use(self, kept: KeptEngine) -> None:
        self._kept = [kept, *(other for other in self._kept if other is not kept)]

    def make_room(self, model: keras.Model) -> None:
        """Call before an engine is built for this model."""
        self._parameters.append(room := _size(model))
        sizes = [_size(kept.engine.model) for kept in self._kept]
        while sizes and (len(sizes) >= _MOST_ENGINES or sum(sizes) + room > _MOST_PARAMETERS):
            del sizes[-1], self._kept[-1]
        if sum(self._parameters[:-1]) > _MOST_PARAMETERS:
            gc.collect()  # A model is full of cycles, so nothing else frees its variables in time.

    def forget_all_but(self, sources: Sequence[Source]) -> None:
        wanted = set(map(id, sources))
        self._kept = [kept for kept in self._kept if id(kept.blueprint.source) in wanted]


def _size(model: keras.Model) -> int:
    return sum(int(weight.shape.num_elements()) for weight in model.weights)

"""A sweep's definition, frozen: from a point and a seed to a config, without reading any YAML."""

import hashlib
import itertools
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

from runner.config.compose import OTHER_UNIT, Composer, accepts, apply_values, unknown_key
from runner.config.config import Config, with_anchored_paths, with_rules, without_sweep
from runner.config.dimensions import Interval, Swept
from runner.config.given import given_in
from runner.config.marks import Mark
from runner.config.overrides import Override
from runner.config.resuming import FREE
from runner.config.settings import REFERENCES, keys_with
from runner.config.tree import ABSENT, Tree, assign, flatten, is_under, select
from runner.errors import raise_all
from runner.sweep.launchers import LauncherChoice
from runner.sweep.space import (
    FOLD,
    REPEATED,
    SEED,
    THE_SWEEPS_OWN,
    Axis,
    Point,
    Repeat,
    from_preset,
    one_value,
    split,
)


@dataclass(frozen=True)
class Plan:
    axes: dict[str, Axis]
    fixed: list[Override]
    """Values that every trial gets, if its choices have the key. A swept value beats them."""
    bases: list[Tree]
    """The YAML as it was composed, for each combination of the swept groups' options."""
    launcher: LauncherChoice
    earlier_points: list[Point] = field(default_factory=list)
    """The grid's points before it was widened. They lack the keys that were added since."""
    earlier_seeds: list[Any] = field(default_factory=list)
    data_digests: Mapping[str, str] = field(default_factory=dict)
    data_pins: Mapping[str, Tree] = field(default_factory=dict)
    """This and `data_digests` are keyed by `data_key`."""
    earlier_folds: list[Any] = field(default_factory=list)
    references: Mapping[str, str] = field(default_factory=dict)
    """What each REF meant when it was first checked."""

    @classmethod
    def compose(cls, composer: Composer, overrides: Sequence[Override]) -> "Plan":
        typed_choices, _ = composer.partition(split(composer, overrides)[0])
        preset_space = from_preset(composer.base(typed_choices)["sweep"]["space"])
        fixed, axes = split(composer, [*preset_space, *overrides])
        choices, values = composer.partition(fixed)
        bases = [
            with_rules(_frozen(composer.base([*choices, *combination])))
            for combination in _combinations(composer, axes)
        ]
        launcher = LauncherChoice.compose(composer, choices, overrides)
        return cls(axes, values, bases, launcher).with_known_keys()

    def amended(self, composer: Composer, overrides: Sequence[Override]) -> "Plan":
        """The plan with more overrides. One value for a swept key sweeps just that value."""
        overrides = [
            one_value(override)
            if override.key in self.axes and not isinstance(override.value, Swept)
            else override
            for override in overrides
        ]
        fixed, new_axes = split(composer, overrides)
        choices, values = composer.partition(fixed)
        before = self.bases[0]["choices"]
        replaced = [
            *(override.key for override in choices if override.value != before.get(override.key)),
            *(
                key
                for override in values
                for key in (override.key, OTHER_UNIT.get(override.key))
                if key
            ),
        ]
        kept = [override for override in self.fixed if not is_under(override.key, *replaced)]
        axes = self.axes | new_axes
        bases = [composer.amend(base, choices) for base in self.bases]
        for combination in _combinations(composer, axes):
            nearest = max(bases, key=partial(_agreement, combination))
            if _agreement(combination, nearest) < len(combination):
                bases.append(_frozen(composer.amend(nearest, combination)))
        launcher = self.launcher.amended(composer, overrides)
        return replace(
            self, axes=axes, fixed=[*kept, *values], bases=bases, launcher=launcher
        ).with_known_keys()

    def fixing(self, values: dict[str, Any]) -> "Plan":
        kept = [override for override in self.fixed if not is_under(override.key, *values)]
        return replace(self, fixed=[*kept, *(Override(*item, "++") for item in values.items())])

    def identified(self, config: Config) -> "Plan":
        """The plan with the sweep's own identity fixed, for every trial and every later start."""
        return self.fixing({key: config.tree[key] for key in THE_SWEEPS_OWN if key != "sweep"})

    def with_known_keys(self) -> "Plan":
        probes = [*self.fixed, *(axis.at(None) for axis in self.settings_axes)]
        raise_all(
            unknown_key(self.bases[0], probe.key)
            for probe in probes
            if not any(accepts(tree, probe) for tree in (*self.bases, *self._trees))
        )
        return self

    @cached_property
    def _trees(self) -> list[Tree]:
        """Each base with the fixed values. One that adds a key lets later ones change it."""
        trees = []
        for base in self.bases:
            grown = apply_values(
                base, [override for override in self.fixed if override.prefix.startswith("+")]
            )
            trees.append(
                apply_values(
                    base, [override for override in self.fixed if accepts(grown, override)]
                )
            )
        return trees

    @cached_property
    def group_axes(self) -> list[Axis]:
        return [axis for key, axis in self.axes.items() if key in self.bases[0]["choices"]]

    @cached_property
    def settings_axes(self) -> list[Axis]:
        groups = self.bases[0]["choices"]
        return [axis for key, axis in self.axes.items() if key not in (*REPEATED, *groups)]

    @property
    def varied(self) -> list[str]:
        return [key for key in self.axes if key not in REPEATED]

    @cached_property
    def seeds(self) -> list[Any]:
        axis = self.axes.get(SEED)
        if axis is None or isinstance(axis.dimension, Interval):
            return [self._trees[0][SEED]]
        return list({str(seed): seed for seed in (*self.earlier_seeds, *axis.dimension)}.values())

    @cached_property
    def folds(self) -> list[Any]:
        axis = self.axes.get(FOLD)
        if axis is None or isinstance(axis.dimension, Interval):
            return [None]
        return list(dict.fromkeys((*self.earlier_folds, *axis.dimension)))

    @cached_property
    def repeats(self) -> list[Repeat]:
        return [Repeat(seed, fold) for seed in self.seeds for fold in self.folds]

    def repeat_of(self, config: Config) -> Repeat:
        return Repeat(config.tree[SEED], select(config.tree, FOLD) if FOLD in self.axes else None)

    def tree_for(self, point: Point) -> Tree:
        """The settings before any swept value, for a point's choices."""
        chosen = [(axis.key, point[axis.key]) for axis in self.group_axes if axis.key in point]
        return next(
            tree
            for tree in self._trees
            if all(tree["choices"][key] == option for key, option in chosen)
        )

    def applicable(self, point: Point) -> Point:
        """The point without the settings that its choices lack, in the order of the axes."""
        tree, groups = self.tree_for(point), self.bases[0]["choices"]
        return {
            key: point[key]
            for key, axis in self.axes.items()
            if key in point and (key in groups or accepts(tree, axis.at(None)))
        }

    def completed(self, point: Point) -> Point:
        """An earlier point, with the values that it had for the keys that are swept by now."""
        tree = self.tree_for(point)
        values = {key: tree["choices"].get(key, select(tree, key)) for key in self.varied} | point
        return {key: value for key, value in values.items() if value is not ABSENT}

    def sweep_config(self, point: Point, repeat: Repeat) -> Config:
        """A point's config, with the `sweep` section that describes the whole."""
        values = [axis.at(point[axis.key]) for axis in self.settings_axes if axis.key in point]
        values += [Override(*item) for item in repeat.settings.items()]
        tree = apply_values(self.tree_for(point), values)
        space = {key: axis.text for key, axis in self.axes.items()}
        config = Config.new(assign(tree, "sweep.space", {})).updated({"sweep.space": space})
        pins = {
            "pinned.data_digest": self.data_digests.get(key := data_key(config)),
            "pinned.data": self.data_pins.get(key),
            **{pin: self.references.get(select(tree, key)) for key, pin in REFERENCES.items()},
        }
        return config.updated({key: value for key, value in pins.items() if value})

    def trial_config(self, point: Point, repeat: Repeat) -> Config:
        return Config(without_sweep(self.sweep_config(point, repeat).tree) | {"id": None})

    def digest(self, point: Point) -> str:
        """A hash of a point's config, leaving out the settings that a resume may change."""
        decisive = {
            key: float(value) if type(value) is int else value
            for key, value in flatten(self.trial_config(point, self.repeats[0]).tree).items()
            if is_under(key.removeprefix("choices."), *self.varied) or not is_under(key, *FREE)
        }
        return hashlib.sha256(json.dumps(decisive, sort_keys=True).encode()).hexdigest()


def data_key(config: Config) -> str:
    """A key shared by configs with the same data. A task can change how targets are read."""
    data, task = config.tree["data"], config.tree["task"]["_target_"]
    return json.dumps(data if task == "runner.tasks.auto.auto" else [data, task], sort_keys=True)


def _combinations(composer: Composer, axes: dict[str, Axis]) -> Iterator[Sequence[Override]]:
    groups = [axis for key, axis in axes.items() if key in composer.groups]
    options = (map(axis.at, dict.fromkeys(axis.dimension.bounds)) for axis in groups)
    yield from itertools.product(*options)


def _agreement(choices: Sequence[Override], base: Tree) -> int:
    return sum(base["choices"][choice.key] == choice.value for choice in choices)


def _frozen(tree: Tree) -> Tree:
    return with_anchored_paths(assign(tree, "sweep.space", {}))


def shapes_the_graph(key: str) -> bool:
    """Whether two values of a setting need two compiled graphs."""
    shared = keys_with(Mark.OUTSIDE_GRAPH, Mark.GRAPH_INPUT, Mark.OPTIONAL_GRAPH_INPUT)
    return not is_under(key, *shared)


def engine_key(config: Config) -> str:
    """A key shared by configs that can use the same compiled graph."""
    settings = flatten(config.tree)
    shaping = {key: value for key, value in settings.items() if shapes_the_graph(key)}
    switches = [bool(settings[key]) for key in keys_with(Mark.OPTIONAL_GRAPH_INPUT)]
    cores = [settings.get("pinned.threads"), settings.get("pinned.lanes") == 1]
    return json.dumps([shaping, switches, cores, given_in(config.tree)], sort_keys=True)


def expected_sharing(plan: Plan, trials: int, workers: int) -> int:
    """About how many trials each compiled engine will serve."""
    engines = math.prod(
        axis.dimension.size for key, axis in plan.axes.items() if shapes_the_graph(key)
    )
    return max(1, int(trials / engines / workers))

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
from runner.config.config import Config, with_anchored_paths, without_sweep
from runner.config.dimensions import Dimension, Interval, Swept
from runner.config.given import without_undecided
from runner.config.overrides import Override
from runner.config.resuming import FREE
from runner.config.settings import REFERENCES
from runner.config.tree import ABSENT, Tree, assign, flatten, is_under, select
from runner.errors import raise_all
from runner.sweep.routing import affects_graph
from runner.sweep.space import (
    AUTO,
    FOLD,
    REPEATED,
    SEED,
    SWEEP_WIDE,
    Axis,
    Conditions,
    Point,
    Repeat,
    amend_axes,
    default_axes,
    from_preset,
    one_value,
    read_conditions,
    setting_in,
    split,
    with_budget,
    with_script_types,
)
from runner.usercode.user_code import is_named_in
from runner.workers.launchers import LauncherChoice


@dataclass(frozen=True)
class SweepPlan:
    """The contents of `plan.json`: what a sweep varies and fixes."""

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
    has_default_space: bool = False
    """Whether the axes come from the options' YAML, because none were given."""
    prior: Tree = field(default_factory=dict)
    """The results that `sweep.from` named, as `prior.with_prior` restates them."""
    worker_bytes: int = 0
    """The memory that a worker should need. It is kept, so a resume has the same threads."""

    @classmethod
    def compose(cls, composer: Composer, overrides: Sequence[Override]) -> "SweepPlan":
        typed_choices, _ = composer.partition(split(composer, overrides)[0])
        preset_space = from_preset(composer.base(typed_choices)["sweep"]["space"])
        fixed, axes = split(composer, [*preset_space, *overrides])
        choices, values = composer.partition(fixed)
        base, default = composer.base(choices), {}
        has_typed_axes = any(isinstance(override.value, Swept) for override in overrides)
        if base["choices"]["sweep"] == AUTO and has_typed_axes:
            choices = [choice for choice in choices if choice.key != "sweep"]
            choices.append(Override("sweep", "grid"))
        elif base["sweep"]["method"] != "grid" and set(axes) <= set(REPEATED):
            default = default_axes(composer, choices, values)
            axes, values = default | axes, with_budget(composer, choices, values)
        bases = [
            _freeze(composer.base([*choices, *combination]))
            for combination in _combinations(composer, axes)
        ]
        launcher = LauncherChoice.compose(composer, choices, overrides)
        axes = with_script_types(axes, bases)
        plan = cls(axes, values, bases, launcher, has_default_space=bool(default))
        plan.require_known_keys()
        plan.require_possible_conditions()
        return plan

    def amend(self, composer: Composer, overrides: Sequence[Override]) -> "SweepPlan":
        """The plan with more overrides. One value for a swept key sweeps just that value."""
        before = self.bases[0]["choices"]
        composer.adopt_script(self.bases[0], overrides)
        kept_axes = {
            key: axis
            for key, axis in self.axes.items()
            if key in REPEATED or not self.has_default_space
        }
        overrides = [
            one_value(override)
            if override.key in kept_axes and not isinstance(override.value, Swept)
            else override
            for override in overrides
            if (override.key, override.value) != ("sweep", AUTO)  # It has been decided.
        ]
        fixed, new_axes = split(composer, overrides)
        choices, values = composer.partition(fixed)
        changed = [override for override in choices if override.value != before.get(override.key)]
        replaced = [override.key for override in (*changed, *values)]
        replaced += [OTHER_UNIT[value.key] for value in values if value.key in OTHER_UNIT]
        kept = [override for override in self.fixed if not is_under(override.key, *replaced)]
        default = {}
        if self.has_default_space and set(new_axes) <= set(REPEATED):
            default = amend_axes(composer, self.axes, changed, [*kept, *values])
        axes = default | kept_axes | new_axes
        bases = [composer.amend(base, choices) for base in self.bases]
        for combination in _combinations(composer, axes):
            nearest = max(bases, key=partial(_agreement, combination))
            if _agreement(combination, nearest) < len(combination):
                bases.append(_freeze(composer.amend(nearest, combination)))
        launcher = self.launcher.amend(composer, overrides)
        plan = replace(
            self,
            axes=with_script_types(axes, bases),
            fixed=[*kept, *values],
            bases=bases,
            launcher=launcher,
            has_default_space=bool(default),
        )
        plan.require_known_keys()
        return plan

    def fix(self, values: dict[str, Any]) -> "SweepPlan":
        kept = [override for override in self.fixed if not is_under(override.key, *values)]
        return replace(self, fixed=[*kept, *(Override(*item, "++") for item in values.items())])

    def fix_identity(self, config: Config) -> "SweepPlan":
        """The plan with the sweep's own identity fixed, for every trial and every later start."""
        return self.fix({key: config.tree[key] for key in SWEEP_WIDE if key != "sweep"})

    def require_known_keys(self) -> None:
        probes = [*self.fixed, *(axis.at(None) for axis in self.settings_axes)]
        # A swept list may have an element that the YAML's list lacks.
        trees = [
            *self.bases,
            *self._trees,
            *(
                assign(self._trees[0], parent, value)
                for parent in self._parents.values()
                for value in self.axes[parent].dimension.bounds
            ),
        ]
        raise_all(
            unknown_key(self._trees[0], probe.key)
            for probe in probes
            if not any(accepts(tree, probe) for tree in trees)
        )

    def require_possible_conditions(self) -> None:
        raise_all(
            f"sweep.when leaves {key} out of every trial, since {other} never has such a value. "
            f"Check the values, or sweep {other} over them."
            for key, wanted in self.conditions.items()
            for other in wanted
            if not self._values_that_meet(other, wanted[other])
        )

    @cached_property
    def conditions(self) -> Conditions:
        return read_conditions(self.varied, self._trees)

    def _values_that_meet(self, key: str, wanted: Dimension) -> list[Any]:
        """Some values of a setting, swept or not, that are among those wanted."""
        if axis := self.axes.get(key):
            ends = (*axis.dimension.bounds, *wanted.bounds)
            return [value for value in ends if value in axis.dimension and value in wanted]
        return [value for tree in self._trees if (value := setting_in(tree, key)) in wanted]

    def enabling_values(self, key: str) -> Point:
        """Values of other swept keys with which `sweep.when` lets this one apply."""
        point: Point = {}
        for other, wanted in self.conditions.get(key, {}).items():
            if other in self.axes and (values := self._values_that_meet(other, wanted)):
                point |= self.enabling_values(other) | {other: values[0]}
        return point

    @cached_property
    def _parents(self) -> dict[str, str]:
        """For a swept element of a list that is swept too, the list's key."""
        keys = [axis.key for axis in self.settings_axes]
        return {
            key: other for key, other in itertools.permutations(keys, 2) if is_under(key, other)
        }

    @cached_property
    def _trees(self) -> list[Tree]:
        """Each base with the fixed values. One that adds a key lets later ones change it."""
        additions = [override for override in self.fixed if override.prefix.startswith("+")]
        trees = []
        for base in self.bases:
            grown = apply_values(base, additions)
            accepted = [override for override in self.fixed if accepts(grown, override)]
            trees.append(apply_values(base, accepted))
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
        """The point without what its choices lack or `sweep.when` rules out, in the axes' order."""
        tree, groups = self.tree_for(point), self.bases[0]["choices"]
        for parent in self._parents.values():
            if parent in point:
                tree = assign(tree, parent, point[parent])

        def value_of(key: str) -> Any:
            if key not in self.axes:
                return setting_in(tree, key)
            return point[key] if applies(key) else ABSENT

        def applies(key: str) -> bool:
            conditions = self.conditions.get(key, {}).items()
            return (
                key in point
                and (key in groups or accepts(tree, self.axes[key].at(None)))
                and all(value_of(other) in wanted for other, wanted in conditions)
            )

        return {key: point[key] for key in self.axes if applies(key)}

    @cached_property
    def baseline(self) -> Point | None:
        """The config as it stands, which a search of the default space tries first."""
        if not self.has_default_space:
            return None
        tree = self._trees[0]
        values = {key: select(tree, key) for key in self.varied}
        # Naming a default would make it replace what the user's code supplies.
        return without_undecided(values, tree) if is_named_in(tree) else values

    def complete(self, point: Point) -> Point:
        """An earlier point, with the values that it had for the keys that are swept by now."""
        if self.has_default_space:  # Its keys never change, and the baseline may lack some.
            return point
        tree = self.tree_for(point)
        values = {key: setting_in(tree, key) for key in self.varied if key not in self._parents}
        known = {key: value for key, value in values.items() if value is not ABSENT}
        return self.applicable(known | point)

    def sweep_config(self, point: Point, repeat: Repeat) -> Config:
        """A point's config, with the `sweep` section that describes the whole."""
        values = [axis.at(point[axis.key]) for axis in self.settings_axes if axis.key in point]
        # A list, then its elements.
        values.sort(key=lambda override: override.key in self._parents)
        values += [Override(*item) for item in repeat.settings.items()]
        tree = apply_values(self.tree_for(point), values)
        space = {key: axis.text for key, axis in self.axes.items()}
        config = Config.new(assign(tree, "sweep.space", {})).with_values({"sweep.space": space})
        pins = {pin: self.references.get(select(tree, key)) for key, pin in REFERENCES.items()}
        return self.with_data_pins(config).with_values(
            {pin: ref for pin, ref in pins.items() if ref}
        )

    def with_data_pins(self, config: Config) -> Config:
        """The config with what the checks found out about its data."""
        data = data_key(config)
        pins = {
            "pinned.data_digest": self.data_digests.get(data),
            "pinned.data": self.data_pins.get(data),
        }
        return config.with_values({key: value for key, value in pins.items() if value})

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
    """A key shared by configs with the same data. A task or a model can change how it is read."""
    data, task = config.tree["data"], config.tree["task"]["_target_"]
    if config.tree["model"].get("embeds_columns"):
        data = [data, "embedded"]
    return json.dumps(data if task == "runner.tasks.auto.auto" else [data, task], sort_keys=True)


def _combinations(composer: Composer, axes: dict[str, Axis]) -> Iterator[Sequence[Override]]:
    groups = [axis for key, axis in axes.items() if key in composer.groups]
    options = (map(axis.at, dict.fromkeys(axis.dimension.bounds)) for axis in groups)
    yield from itertools.product(*options)


def _agreement(choices: Sequence[Override], base: Tree) -> int:
    return sum(base["choices"][choice.key] == choice.value for choice in choices)


def _freeze(tree: Tree) -> Tree:
    return with_anchored_paths(assign(tree, "sweep.space", {}))


def expected_sharing(plan: SweepPlan, trials: int, workers: int) -> int:
    """About how many trials each compiled engine will serve."""
    engines = math.prod(
        axis.dimension.size for key, axis in plan.axes.items() if affects_graph(key)
    )
    return max(1, int(trials / engines / workers))

"""A sweep's definition, frozen: from a point and a seed to a config, without reading any YAML."""

import hashlib
import itertools
import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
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
from runner.errors import ConfigError, raise_all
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
    implied_by_limits,
    one_value,
    read_conditions,
    setting_in,
    split,
    with_script_types,
)
from runner.usercode.user_code import is_named_in
from runner.workers.launchers import LauncherChoice

_FIRST_FRESH_SEED = 1000
_OF_A_SEARCH = ("around", "budget", "confirm")


@dataclass(frozen=True)
class SweepPlan:
    """The contents of `plan.json`: what a sweep varies and fixes."""

    axes: dict[str, Axis]
    fixed: list[Override]
    """Values that every trial gets, if its choices have the key. A swept value beats them."""
    bases: list[Tree]
    """The YAML as it was composed, for each combination of the swept groups' options.

    If groups are swept and there is a baseline, the last is that of the baseline."""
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
    has_baseline: bool = False
    """Whether a search starts with the user's own config. That of the default space always does."""
    supplied: Point = field(default_factory=dict)
    """The values that the user's code gives to swept settings, such as a function's defaults."""
    earlier_confirmations: int = 0
    """The trials that confirmed other configs, before the budget was raised."""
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
        sweep = base["sweep"] | {one.key.removeprefix("sweep."): one.value for one in values}
        has_typed_axes = any(isinstance(override.value, Swept) for override in overrides)
        is_search = any(sweep[name] and sweep[name] != "auto" for name in _OF_A_SEARCH)
        if base["choices"]["sweep"] == AUTO and has_typed_axes and not is_search:
            choices = [choice for choice in choices if choice.key != "sweep"]
            choices.append(Override("sweep", "grid"))
        elif sweep["method"] != "grid" and set(axes) <= set(REPEATED) and not sweep["around"]:
            default = default_axes(composer, choices, values)
            axes = default | axes
        combinations = list(_combinations(composer, axes))
        has_baseline = composer.base(choices)["sweep"]["method"] != "grid"
        if has_baseline and any(combinations):
            combinations.append(())
        bases = [_freeze(composer.base([*choices, *each])) for each in combinations]
        plan = cls(
            with_script_types(axes, bases),
            values,
            bases,
            LauncherChoice.compose(composer, choices, overrides),
            has_default_space=bool(default),
            has_baseline=has_baseline,
        ).with_limits(composer.given_by(choices))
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
        listed = kept_axes.keys() - set(self.around)  # For those, one value is the centre.
        overrides = [
            one_value(override)
            if override.key in listed and not isinstance(override.value, Swept)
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
        is_around = any(one.key == "sweep.around" and one.value for one in values)
        if self.has_default_space and set(new_axes) <= set(REPEATED) and not is_around:
            default = amend_axes(composer, self.axes, changed, [*kept, *values])
        axes = default | kept_axes | new_axes
        bases = [composer.amend(base, choices) for base in self.bases]
        own = bases.pop() if self.has_baseline and self.group_axes else bases[0]
        for combination in _combinations(composer, axes):
            nearest = max(bases, key=partial(_agreement, combination))
            if _agreement(combination, nearest) < len(combination):
                bases.append(_freeze(composer.amend(nearest, combination)))
        if self.has_baseline and any(_combinations(composer, axes)):
            bases.append(own)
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

    def with_limits(self, given: Iterable[str] = ()) -> "SweepPlan":
        """The plan with what its budget or deadline implies. `given` are a preset's keys."""
        tree, typed = self._trees[0], [override.key for override in self.fixed]
        sweep = tree["sweep"]
        for name in _OF_A_SEARCH:
            if sweep["method"] == "grid" and sweep[name] and sweep[name] != "auto":
                raise ConfigError(f"sweep.{name} is for a search. Add sweep=tpe or sweep=random.")
        return replace(self, fixed=[*self.fixed, *implied_by_limits(tree, {*given, *typed})])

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
        return read_conditions([*dict.fromkeys((*self.varied, *self.around))], self._trees)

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

    @property
    def around(self) -> list[str]:
        keys = self._trees[0]["sweep"]["around"]
        return list(map(str, keys)) if isinstance(keys, list) else [str(keys)]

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

    def fresh_repeats(self, index: int) -> list[Repeat]:
        """Every fold, under one of the seeds that the search has not used."""
        unused = (seed for seed in itertools.count(_FIRST_FRESH_SEED) if seed not in self.seeds)
        seed = next(itertools.islice(unused, index, None))
        return [Repeat(seed, fold) for fold in self.folds]

    def repeat_of(self, config: Config) -> Repeat:
        return Repeat(config.tree[SEED], select(config.tree, FOLD) if FOLD in self.axes else None)

    def tree_for(self, point: Point) -> Tree:
        """The settings before any swept value, for a point's choices."""
        if self.group_axes and point == self.baseline:
            return self._own_tree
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

    @property
    def _own_tree(self) -> Tree:
        return self._trees[-1 if self.has_baseline and self.group_axes else 0]

    def written_values(self, keys: Iterable[str]) -> Point:
        """Those of the user's own values that can be given again without changing the config."""
        tree = self._own_tree
        found = ((key, setting_in(tree, key)) for key in keys)
        values = {key: one for key, one in found if one is not ABSENT and "${" not in str(one)}
        # Naming a default would make it replace what the user's code supplies.
        return without_undecided(values, tree) if is_named_in(tree) else values

    @cached_property
    def baseline(self) -> Point | None:
        """The config as it stands, which a search tries first."""
        is_search = self._trees[0]["sweep"]["method"] != "grid"
        has_one = is_search and (self.has_baseline or self.has_default_space)
        return self.written_values(self.varied) if has_one else None

    @cached_property
    def baseline_values(self) -> Point:
        """The swept settings as the baseline has them, with those that it leaves to the code."""
        tree = self.trial_config(self.baseline or {}, self.repeats[0]).tree
        values = {key: self.supplied.get(key, setting_in(tree, key)) for key in self.varied}
        if all(values[axis.key] in axis.dimension for axis in self.group_axes):
            values = self.applicable(values)
        return {key: value for key, value in values.items() if value is not ABSENT}

    @cached_property
    def has_baseline_inside(self) -> bool:
        """Whether the space could have given the baseline."""
        values = self.baseline_values
        if any(value not in self.axes[key].dimension for key, value in values.items()):
            return False
        return self.applicable(dict.fromkeys(self.varied) | values).keys() == values.keys()

    def complete(self, point: Point) -> Point:
        """An earlier point, with the values that it had for the keys that are swept by now."""
        if self.baseline is not None:  # A search's keys never change, and the baseline lacks some.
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
        if self.supplied and point == self.baseline:  # Its config does not tell what it trains.
            if not self.has_baseline_inside:
                return "baseline"
            point = self.baseline_values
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

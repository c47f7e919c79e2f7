"""A sweep's space: its axes as typed or by default, and the conditions of `sweep.when`."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from graphlib import CycleError, TopologicalSorter
from pathlib import PurePath
from typing import Any, NamedTuple

from hydra.core.override_parser.types import Glob

from runner.config.compose import OTHER_UNIT, Composer, is_for_hydra, unknown_key
from runner.config.config import anchor_paths
from runner.config.dimensions import Choice, Dimension, Interval, Swept
from runner.config.marks import Mark
from runner.config.overrides import Override, parse_overrides, plain, spell
from runner.config.script import declared_in
from runner.config.settings import keys_with
from runner.config.tree import ABSENT, SPACE, Tree, flatten, is_under, select
from runner.errors import ConfigError, did_you_mean, raise_all

Point = dict[str, Any]
"""A value for each swept key that applies. The seed and the fold are not among them."""

REPEATED = SEED, FOLD = "seed", "data.fold"
SWEEP_WIDE = keys_with(Mark.SWEEP_WIDE)
_LONGEST_NAME = 48
AUTO = "auto"
"""The option of `sweep` that is a search, unless values to sweep are typed."""
Conditions = dict[str, dict[str, Dimension]]
"""For a swept key, the values that each of some other settings must have for it to apply."""

_FORM = "Write sweep.when as {KEY: {OTHER_KEY: [VALUES]}}, where KEY is swept."


class Repeat(NamedTuple):
    """One of the trials over which a config's score is averaged."""

    seed: Any
    fold: Any = None
    """The fold's number, or None unless the folds are swept."""

    @property
    def settings(self) -> Point:
        return {SEED: self.seed} | ({} if self.fold is None else {FOLD: self.fold})


@dataclass(frozen=True)
class Axis:
    key: str
    dimension: Dimension
    text: str
    """The values as they were typed."""
    prefix: str = ""

    def at(self, value: Any) -> Override:
        return Override(self.key, value, self.prefix)


def split(
    composer: Composer, overrides: Sequence[Override]
) -> tuple[list[Override], dict[str, Axis]]:
    """The fixed overrides, and the axes by key. Of two overrides of one key, the last counts."""
    last = {override.key: override for override in overrides if not is_for_hydra(override)}
    fixed, axes = [], {}
    for key, override in last.items():
        if isinstance(override.value, Swept):
            axes[key] = _axis(composer, override)
        else:
            fixed.append(replace(override, value=anchor_paths(key, override.value)))
    raise_all(problem for axis in axes.values() for problem in _problems(composer, axis))
    return fixed, axes


def from_preset(space: Tree) -> list[Override]:
    """`sweep.space` as overrides. A YAML list is a choice, and text is read as if typed."""
    words = [
        f"{key}=choice({spell(value)[1:-1]})" if isinstance(value, list) else f"{key}={value}"
        for key, value in flatten(space).items()
    ]
    return parse_overrides(words, sweeping=True)


def one_value(override: Override) -> Override:
    return replace(override, value=Choice([override.value]), typed=str(override))


def _axis(composer: Composer, override: Override) -> Axis:
    key, swept = override.key, override.value
    if isinstance(swept, Glob):
        swept = Choice(swept.filter(composer.options(key)) if key in composer.groups else [])
    if isinstance(swept, Choice):
        swept = Choice([anchor_paths(key, value) for value in swept])
    return Axis(key, swept, str(override).partition("=")[2], override.prefix)


def with_script_types(axes: Mapping[str, Axis], bases: Sequence[Tree]) -> dict[str, Axis]:
    """The axes, with an interval of whole numbers for each such setting of a script."""
    types = {key: one["type"] for base in bases for key, one in declared_in(base).items()}
    typed = dict(axes)
    for key, axis in axes.items():
        whole, _, index = key.rpartition(".")
        is_element = index.isdigit() and types.get(whole, "").startswith("list[int]")
        is_int = is_element or types.get(key) in ("int", "int?")
        span = axis.dimension
        # Between other bounds, it is reported as any value of the wrong type is.
        if is_int and isinstance(span, Interval) and span.low % 1 == span.high % 1 == 0:
            typed[key] = replace(axis, dimension=Interval(int(span.low), int(span.high), span.log))
    return typed


def _problems(composer: Composer, axis: Axis) -> Iterator[str]:
    typed = f"{axis.key}={axis.text}"
    if is_under(axis.key, *SWEEP_WIDE):
        yield f"{typed}: a sweep has one {axis.key}. For a list, write {axis.key}=[{axis.text}]."
    elif axis.dimension.size == 0:
        yield f"{typed} matches nothing. A glob is matched against the options of a config group."
    elif axis.key in REPEATED and isinstance(axis.dimension, Interval):
        yield f"{typed}: repeats are never searched. List them: {axis.key}=0,1,2."
    elif axis.key in composer.groups:
        yield from composer.unknown_options(map(axis.at, axis.dimension.bounds))


def words_for(point: Point) -> list[str]:
    return [f"{key}={spell(value)}" for key, value in point.items()]


def short(value: Any) -> str:
    """A value for a label or a table, where a drawn number needs only its first digits."""
    return f"{value:.4g}" if isinstance(value, float) else plain(value)


def label_of(point: Point) -> str:
    return " ".join(f"{key}={short(value)}" for key, value in point.items())


def trial_name(number: int, point: Point) -> str:
    """Its number first, so that it differs from the others even where it is cut off."""
    ends = [key.rpartition(".")[2] for key in point]
    words = [str(number)]
    for (key, value), end in zip(point.items(), ends, strict=True):
        is_clear = ends.count(end) == 1 and end[:1].isalpha()
        text = PurePath(value).name if str(value).startswith("/") else short(value)
        words.append(f"{end if is_clear else key}={text}")
    name = " ".join(words)
    return name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 1]}…"


def default_axes(
    composer: Composer, choices: list[Override], values: Sequence[Override]
) -> dict[str, Axis]:
    """The default space of these choices, without the settings that `values` fix."""
    base, space = composer.base(choices), composer.default_space(choices)
    raise_all(
        f"A {SPACE} in the YAML lists {key}. {unknown_key(base, key)}"
        for key in space
        # A preset may have shortened a list, which is no mistake.
        if select(base, key) is ABSENT and not key.rpartition(".")[2].isdigit()
    )
    typed = {override.key: override.value for override in values}
    # The weights of a warm start fit only the model as it is.
    is_warm = typed.get("train.init_from", base["train"]["init_from"])
    free = {
        key: dimension
        for key, dimension in space.items()
        if select(base, key) is not ABSENT
        and not _is_fixed(key, values)
        and not (is_warm and is_under(key, "model"))
    }
    words = from_preset(free)
    swept = [word if isinstance(word.value, Swept) else one_value(word) for word in words]
    return split(composer, swept)[1]


def amend_axes(
    composer: Composer,
    axes: Mapping[str, Axis],
    changed: list[Override],
    values: Sequence[Override],
) -> dict[str, Axis]:
    """A stored default space, once these choices have changed and these values are fixed."""
    groups = [choice.key for choice in changed]
    new = default_axes(composer, changed, values) if changed else {}
    return {
        key: axis
        for key, axis in axes.items()
        if not is_under(key, *groups, *REPEATED) and not _is_fixed(key, values)
    } | {key: axis for key, axis in new.items() if is_under(key, *groups)}


def implied_by_limits(tree: Tree, given: Collection[str]) -> list[Override]:
    """What a search's budget or deadline means for the settings that were not `given`."""
    sweep, metric = tree["sweep"], tree["objective"]["metric"]
    implied: Tree = {}
    if sweep["method"] != "grid" and (sweep["budget"] or sweep["max_minutes"]):
        implied["sweep.trials"] = None
        metrics = metric if isinstance(metric, list) else [metric]
        may_prune = len(metrics) == 1 and not str(metrics[0]).startswith("script/")
        if sweep["budget"] and may_prune and not sweep["prune"]:
            implied["sweep.prune"] = "asha"
    return [Override(key, value) for key, value in implied.items() if key not in given]


def _is_fixed(key: str, values: Sequence[Override]) -> bool:
    """Whether one of the values sets this key, a part of it, or its length in another unit."""
    return any(
        is_under(key, value.key) or is_under(value.key, key) or OTHER_UNIT.get(key) == value.key
        for value in values
    )


def setting_in(tree: Tree, key: str) -> Any:
    """A group's choice or a setting's value, or else `ABSENT`."""
    return tree["choices"].get(key, select(tree, key))


def read_conditions(swept: Sequence[str], trees: Sequence[Tree]) -> Conditions:
    """`trees` are the sweep's settings under each combination of its groups' options."""
    when = trees[0]["sweep"]["when"]
    if not isinstance(when, dict):
        raise ConfigError(_FORM)
    conditions: Conditions = {}
    for path, values in flatten(when).items():
        # Dots and nesting mean the same, so only the swept keys tell where the first key ends.
        key = max((key for key in swept if is_under(path, key)), key=len, default=None)
        if key is None or key == path:
            raise ConfigError(
                f"sweep.when has {path}. {_FORM} Swept: {', '.join(swept) or 'none'}."
            )
        other = path.removeprefix(f"{key}.")
        if other in REPEATED:
            raise ConfigError(f"{key} cannot depend on {other}: every config runs with each one.")
        if other not in swept and all(setting_in(tree, other) is ABSENT for tree in trees):
            hint = did_you_mean(other, [*swept, *flatten(trees[0])], otherwise=_FORM)
            raise ConfigError(f"sweep.when makes {key} depend on {other}, which is not set. {hint}")
        conditions.setdefault(key, {})[other] = _parse_condition(other, values)
    try:
        TopologicalSorter(conditions).prepare()
    except CycleError as error:
        circle = " on ".join(reversed(error.args[1]))
        raise ConfigError(f"sweep.when goes in a circle: {circle}. Remove a condition.") from None
    return conditions


def _parse_condition(key: str, values: Any) -> Dimension:
    """A list, one value, or text such as `range(2,5)`."""
    if isinstance(values, str):
        values = from_preset({key: values})[0].value
    if isinstance(values, Dimension):
        return values
    return Choice(values if isinstance(values, list) else [values])

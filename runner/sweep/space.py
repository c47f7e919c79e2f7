"""Sorting a sweep's overrides into what is fixed and what varies."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Any, NamedTuple

from hydra.core.override_parser.types import Glob

from runner.config.compose import Composer, is_for_hydra
from runner.config.config import anchored
from runner.config.dimensions import Choice, Dimension, Interval, Swept
from runner.config.marks import Mark
from runner.config.overrides import Override, parse_overrides, plain, spell
from runner.config.settings import keys_with
from runner.config.tree import Tree, flatten, is_under
from runner.errors import raise_all

Point = dict[str, Any]
"""A value for each swept key that applies. The seed and the fold are not among them."""

REPEATED = SEED, FOLD = "seed", "data.fold"
THE_SWEEPS_OWN = keys_with(Mark.SWEEP_WIDE)
_LONGEST_NAME = 48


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
            fixed.append(replace(override, value=anchored(key, override.value)))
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
        swept = Choice([anchored(key, value) for value in swept])
    return Axis(key, swept, str(override).partition("=")[2], override.prefix)


def _problems(composer: Composer, axis: Axis) -> Iterator[str]:
    typed = f"{axis.key}={axis.text}"
    if is_under(axis.key, *THE_SWEEPS_OWN):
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

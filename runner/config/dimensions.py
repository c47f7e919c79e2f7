"""The sets of values that Hydra's sweep syntax stands for."""

import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import partial
from typing import Any

from hydra.core.override_parser import types as hydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob

from runner.config.hydra_internals import plain_value, sweep_of
from runner.errors import ConfigError

_MOST_TO_LIST = 100_000


@dataclass(frozen=True)
class Choice:
    values: list[Any]

    @property
    def size(self) -> int:
        return len(self.values)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.values)

    def __contains__(self, value: Any) -> bool:
        return value in self.values

    @property
    def bounds(self) -> list[Any]:
        return self.values


@dataclass(frozen=True)
class Range:
    """Evenly spaced numbers. They are not listed, as there may be too many."""

    start: float
    step: float
    size: int
    log: bool

    def __getitem__(self, index: int) -> float:
        if isinstance(self.start + self.step, int):
            return self.start + index * self.step
        return float(Decimal(str(self.start)) + index * Decimal(str(self.step)))

    def __iter__(self) -> Iterator[float]:
        return map(self.__getitem__, range(self.size))

    def __contains__(self, value: Any) -> bool:
        low, high = self.bounds
        return is_number(value) and low <= value <= high and value == self.nearest(value)

    def nearest(self, value: float) -> float:
        return self[min(max(round((value - self.start) / self.step), 0), self.size - 1)]

    @property
    def bounds(self) -> list[float]:
        return sorted([self[0], self[self.size - 1]])


@dataclass(frozen=True)
class Interval:
    """Any number between two bounds, or any whole one if both are whole."""

    low: float
    high: float
    log: bool

    @property
    def size(self) -> float:
        return self.high - self.low + 1 if isinstance(self.low + self.high, int) else math.inf

    @property
    def bounds(self) -> list[float]:
        return [self.low, self.high]

    def __contains__(self, value: Any) -> bool:
        return is_number(value) and value == self.nearest(value)

    def nearest(self, value: float) -> float:
        inside = min(max(value, self.low), self.high)
        return float(inside) if math.isinf(self.size) else round(inside)


Dimension = Choice | Range | Interval
Swept = Dimension | Glob
"""A glob becomes a choice once the options of its group are known."""


def is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def make_parser() -> OverridesParser:
    """Hydra's, whose `sort` and casts would make a range of other values, and drop its tags."""
    parser = OverridesParser.create()
    functions = parser.functions.functions
    for name in ("sort", "shuffle", "int", "float"):
        functions[name] = partial(_call_on_values, name, functions[name])
    return parser


def _call_on_values(name: str, function: Callable[..., Any], *given: Any, **options: Any) -> Any:
    sweep = given[0] if len(given) == 1 else options.get("sweep", options.get("value"))
    if name == "shuffle" and isinstance(found := function(*given, **options), hydra.ChoiceSweep):
        return replace(found, list=_shuffle(found.list))
    if not isinstance(sweep, hydra.RangeSweep) or not (span := _range(sweep, log=False)):
        return function(*given, **options)
    if name == "sort":
        if (span.step < 0) == options.get("reverse", False):
            return sweep
        return replace(sweep, start=span[span.size - 1], stop=span[-1], step=-span.step)
    if name == "float" or (name == "int" and span.start % 1 == span.step % 1 == 0):
        return replace(function(replace(sweep, stop=span[span.size])), tags=sweep.tags)
    if span.size > _MOST_TO_LIST:
        raise ValueError("The range is too long to list.")
    values: list[Any] = [*dict.fromkeys(map(int, span))] if name == "int" else _shuffle([*span])
    return hydra.ChoiceSweep(list=values)


def _shuffle(values: list[Any]) -> list[Any]:
    """By a fixed seed, since the same command must give the same sweep."""
    return random.Random(0).sample(values, len(values))


def from_hydra(parsed: hydra.Override, word: str) -> Swept:
    sweep = sweep_of(parsed)
    if isinstance(sweep, Glob):
        return sweep
    if isinstance(sweep, hydra.ChoiceSweep):
        return Choice([plain_value(item) for item in sweep.list])
    assert isinstance(sweep, hydra.RangeSweep | hydra.IntervalSweep)
    log = "log" in sweep.tags
    dimension = _range(sweep, log) if isinstance(sweep, hydra.RangeSweep) else _interval(sweep, log)
    if dimension is None:
        raise ConfigError(f"{word} holds no values. Give the lower bound first.")
    if log and dimension.bounds[0] <= 0:
        raise ConfigError(f"{word} is on a log scale, so both bounds must be above 0.")
    if log and isinstance(dimension, Range) and dimension.step != 1:
        raise ConfigError(f"{word} cannot have both a step and a log scale. Use an interval.")
    return dimension


def _range(sweep: hydra.RangeSweep, log: bool) -> Range | None:
    start, stop, step = sweep.start or 0, sweep.stop or 0, sweep.step
    if not step or not math.isfinite(start + stop + step):
        return None
    size = math.ceil((Decimal(str(stop)) - Decimal(str(start))) / Decimal(str(step)))
    return Range(start, step, size, log) if size > 0 else None


def _interval(sweep: hydra.IntervalSweep, log: bool) -> Interval | None:
    low, high = sweep.start or 0, sweep.end or 0
    return Interval(low, high, log) if low < high and math.isfinite(high - low) else None


def to_stored(dimension: Dimension) -> dict[str, Any]:
    return {type(dimension).__name__.lower(): vars(dimension)}


def from_stored(stored: dict[str, Any]) -> Dimension:
    ((kind, fields),) = stored.items()
    dimension: Dimension = {"choice": Choice, "range": Range, "interval": Interval}[kind](**fields)
    return dimension

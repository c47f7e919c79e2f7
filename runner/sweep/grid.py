"""The points of a grid."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from runner.config.dimensions import Interval
from runner.config.overrides import spell
from runner.errors import ConfigError, did_you_mean
from runner.sweep.plan import Plan
from runner.sweep.reuse import is_graph_input
from runner.sweep.space import REPEATED, Axis, Point

MOST_TRIALS = 100_000


def grid_points(plan: Plan, zipped: Sequence[Any]) -> Iterator[Point]:
    """Each distinct point. Those that can share a compiled engine come one after the other."""
    bundles = _bundles(plan, zipped)
    repeats = math.prod(plan.axes[key].dimension.size for key in REPEATED if key in plan.axes)
    size = repeats * math.prod(bundle[0].dimension.size for bundle in bundles)
    if size > MOST_TRIALS:
        raise ConfigError(
            f"This grid has {size:,} points, and the most is {MOST_TRIALS:,}. Sweep fewer values, "
            "or search them with sweep=random or sweep=tpe."
        )
    bundles.sort(key=lambda bundle: all(is_graph_input(axis.key) for axis in bundle))
    keys = [axis.key for bundle in bundles for axis in bundle]
    seen = set()
    for rows in itertools.product(*(zip(*map(_values, bundle), strict=True) for bundle in bundles)):
        point = plan.applicable(dict(zip(keys, itertools.chain(*rows), strict=True)))
        if (spelt := spell(point)) not in seen:
            seen.add(spelt)
            yield point


def _values(axis: Axis) -> Iterator[Any]:
    assert not isinstance(axis.dimension, Interval)
    return iter(axis.dimension)


def _bundles(plan: Plan, zipped: Sequence[Any]) -> list[list[Axis]]:
    """The axes, with those that vary together in one list."""
    free = {key: plan.axes[key] for key in plan.varied}
    for axis in free.values():
        if isinstance(axis.dimension, Interval):
            raise ConfigError(
                f"{axis.key}={axis.text} is an interval, which a grid cannot list. Add sweep=tpe "
                "or sweep=random to search it, or give values."
            )
    bundles = []
    for keys in [zipped] if zipped and isinstance(zipped[0], str) else zipped:
        for key in (key for key in keys if key not in free or keys.count(key) > 1):
            hint = did_you_mean(key, free.keys() - {key})
            raise ConfigError(
                f"sweep.zip can list each swept setting once, but it has {key}. {hint}"
            )
        bundle = [free.pop(key) for key in keys]
        if len({axis.dimension.size for axis in bundle}) > 1:
            sizes = ", ".join(f"{axis.key} has {axis.dimension.size}" for axis in bundle)
            raise ConfigError(f"The keys in sweep.zip need equally many values, but {sizes}.")
        bundles.append(bundle)
    return [*filter(None, bundles), *([axis] for axis in free.values())]

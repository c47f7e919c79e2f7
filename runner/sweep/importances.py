"""How much each swept setting matters: its main effect, which is what its plot shows."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from runner.config.overrides import spell
from runner.sweep.trial_table import TrialTable
from runner.utils.plots import spans_decades

_FEWEST_CONFIGS = 4
_MOST_BINS = 8


def importances(table: TrialTable) -> dict[str, float]:
    """Each setting's share of the effects, the largest first. Too few configs give none."""
    means = ((config.point, config.mean()) for config in table.candidates.values())
    scored = [(point, mean) for point, mean in means if mean is not None and math.isfinite(mean)]
    is_grid = table.plan.bases[0]["sweep"]["method"] == "grid"
    return main_effects(scored, table.plan.varied, is_grid=is_grid)


def main_effects(
    scored: Sequence[tuple[dict[str, Any], float]], keys: Sequence[str], *, is_grid: bool
) -> dict[str, float]:
    """The variance between the mean scores of each setting's values, as shares of their sum."""
    keys = [key for key in keys if len({spell(p[key]) for p, _ in scored if key in p}) > 1]
    if len(keys) == 1:
        return dict.fromkeys(keys, 1.0)
    if len(scored) < _FEWEST_CONFIGS:
        return {}
    scores = np.array([score for _, score in scored])
    if spans_decades(scores):  # As in the plots.
        scores = np.log(scores)
    effects = {}
    for key in keys:
        rows = [row for row, (point, _) in enumerate(scored) if key in point]
        values = [scored[row][0][key] for row in rows]
        groups = defaultdict(list)
        for level, row in zip(
            map(spell, values if is_grid else _binned(values)), rows, strict=True
        ):
            groups[level].append(scores[row])
        effects[key] = _effect(list(groups.values()), is_grid=is_grid)
    total = sum(effects.values())
    ranked = sorted(effects, key=effects.__getitem__, reverse=True)
    return {key: effects[key] / total for key in ranked} if total else {}


def _binned(values: list[Any]) -> list[Any]:
    """Numbers that were drawn seldom repeat, so neighbours are grouped, about as many in each."""
    bins = min(_MOST_BINS, max(2, round(math.sqrt(len(values)))))
    if not all(type(value) in (int, float) for value in values) or len(set(values)) <= bins:
        return values
    edges = np.quantile(values, np.linspace(0, 1, bins + 1)[1:-1])
    return [int(index) for index in np.searchsorted(edges, values)]


def _effect(groups: list[list[float]], *, is_grid: bool) -> float:
    """The sum of squares between the groups, as in a one-way analysis of variance."""
    scores = np.concatenate(groups)
    within = sum(len(group) * np.var(group) for group in groups)
    between = len(scores) * np.var(scores) - within
    # In a grid the other settings cancel out. In a search they set the groups apart by chance.
    if not is_grid and len(scores) > len(groups):
        between -= (len(groups) - 1) * within / (len(scores) - len(groups))
    return max(0.0, float(between))

"""What a sweep's result says beyond its winner: the gain, and ranges that may be too narrow."""

import math
from collections.abc import Iterator
from typing import Any

from runner.config.dimensions import Choice, Dimension, is_number
from runner.sweep.ranking import Leaderboard
from runner.sweep.space import label_of
from runner.utils.terminal import number

# The share of a range, at either end, that counts as its edge.
_EDGE = 0.05


def findings(board: Leaderboard) -> dict[str, str]:
    """Rows for the summary."""
    rows = {"gain": _gain(board), "edge": " ".join(_edges(board))}
    return {label: text for label, text in rows.items() if text}


def _gain(board: Leaderboard) -> str:
    baseline, winner, objective = board.table.baseline, board.leader, board.table.objective
    if not (baseline and winner and board.table.is_complete(baseline)):
        return ""
    unchanged = f"the config as it stands (trial {baseline.trials[0].number})"
    if fell_short := [trial for trial in baseline.trials if trial not in baseline.successes]:
        return f"not known, since {unchanged} ended as {fell_short[0].status}"
    before, after = baseline.mean(), winner.mean()
    if (gain := objective.cost(before) - objective.cost(after)) <= 0:
        return f"nothing: no trial beat {unchanged}"
    share = f" ({gain / abs(before):.1%})" if before else ""
    return f"{number(gain)}{share} over {unchanged}, which had {objective.metric} {number(before)}"


def _edges(board: Leaderboard) -> Iterator[str]:
    for key, value in board.leader.point.items() if board.leader else ():
        axis = board.table.plan.axes[key]
        if end := _end_near(value, axis.dimension):
            is_limit = end == "low" and min(axis.dimension.bounds) == 0
            advice = "" if is_limit else ", so a better value may lie beyond"
            yield f"{label_of({key: value})} is at the {end} edge of {axis.text}{advice}."


def _end_near(value: Any, dimension: Dimension) -> str | None:
    bounds = dimension.bounds
    # Of two values, each is at an edge.
    if dimension.size < 3 or not all(map(is_number, [value, *bounds])):
        return None
    low, high = min(bounds), max(bounds)
    if low == high or not low <= value <= high:
        return None
    if isinstance(dimension, Choice):
        return {low: "low", high: "high"}.get(value)
    scale = math.log if dimension.log else float
    position = (scale(value) - scale(low)) / (scale(high) - scale(low))
    return "low" if position <= _EDGE else "high" if position >= 1 - _EDGE else None

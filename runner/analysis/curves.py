"""Training curves beside validation curves, for several runs or configs at once."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

from runner.analysis.pages import chart, image
from runner.store import journal
from runner.store.folder import Folder
from runner.store.scores import main_curves
from runner.utils.plots import spans_decades, use_log_scale

_MOST_POINTS = 400
_LINE_STYLES = ("solid", "dashed", "dotted")
_COLOURS = 10


@dataclass(frozen=True)
class Curves:
    by_metric: dict[str, dict[int, float]]
    best_step: int | None

    @classmethod
    def of(cls, folder: Folder, best_step: int | None) -> Self:
        return cls(journal.curves(journal.read(folder.journal)), best_step)


Line = tuple[str, Sequence[Curves]]
"""A label, and the runs whose mean is drawn under it."""


def overlaid(lines: Sequence[Line], objective: str) -> dict[str, Any]:
    """The images and the legend for a page. The legend is text there, so that it can wrap."""
    names = dict.fromkeys(name for _, runs in lines for run in runs for name in run.by_metric)
    return {
        "images": [image(_row(lines, row, objective)) for row in main_curves(names, objective)],
        "legend": [(label, *_style(index)) for index, (label, _) in enumerate(lines)],
    }


def _style(index: int) -> tuple[str, str]:
    return to_hex(f"C{index % _COLOURS}"), _LINE_STYLES[index // _COLOURS % len(_LINE_STYLES)]


def _row(lines: Sequence[Line], metrics: Sequence[str], objective: str) -> Figure:
    figure, panels = chart(10.5, 3.1, panels=len(metrics))
    drawn: list[float] = []
    for axes, metric in zip(panels, metrics, strict=True):
        for index, (_, runs) in reversed(list(enumerate(lines))):  # The first lies on top.
            drawn += _draw_mean(axes, runs, metric, *_style(index))
            if metric == objective or metric.startswith("val/"):
                _mark_best(axes, runs, metric, _style(index)[0])
        axes.set(title=metric, xlabel="step")
        axes.grid(axis="y", alpha=0.25)
    if spans_decades(drawn):
        use_log_scale(panels[0], "y")
    return figure


def _draw_mean(
    axes: Axes, runs: Sequence[Curves], metric: str, colour: str, style: str
) -> list[float]:
    by_step = defaultdict(list)
    for run in runs:
        # A model with its own step has no separate data loss.
        curve = run.by_metric.get(metric) or run.by_metric.get(metric.replace("/data_", "/"), {})
        for step, value in curve.items():
            by_step[step].append(value if math.isfinite(value) else math.nan)
    steps = sorted(by_step)[:: 1 + len(by_step) // _MOST_POINTS]
    spans = [by_step[step] for step in steps]
    means = list(map(statistics.fmean, spans))
    axes.plot(steps, means, color=colour, linestyle=style, marker="." if len(steps) == 1 else None)
    if len(runs) > 1:
        lowest, highest = list(map(min, spans)), list(map(max, spans))
        axes.fill_between(steps, lowest, highest, color=colour, alpha=0.15, linewidth=0)
    return means


def _mark_best(axes: Axes, runs: Sequence[Curves], metric: str, colour: str) -> None:
    points = [
        (run.best_step, curve[run.best_step])
        for run in runs
        if run.best_step in (curve := run.by_metric.get(metric, {}))
    ]
    if points:
        axes.plot(*zip(*points, strict=True), "o", color=colour, markeredgecolor="white", zorder=3)

"""HTML pages and their charts. A page is one file, with no script and nothing to fetch."""

import base64
import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import jinja2
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

from runner.store import journal
from runner.store.folder import Folder
from runner.store.scores import main_curves
from runner.utils.plots import render_figure, spans_decades, use_log_scale
from runner.utils.redaction import redact

_LEFT_MARGIN, _TOP_MARGIN, _RIGHT_MARGIN = 0.75, 0.3, 0.15
_MOST_POINTS = 400
_LINE_STYLES = ("solid", "dashed", "dotted")
_COLOURS = 10


def page(template: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        finalize=lambda value: (
            redact(value) if type(value) is str and not value.startswith("data:") else value
        ),
    )
    return environment.get_template(template).render(values)


def image(figure: Figure) -> str:
    if any(label.get_rotation() for axes in figure.axes for label in axes.get_xticklabels()):
        figure.set_layout_engine("constrained")  # No fixed margin suits slanted labels.
    return f"data:image/svg+xml;base64,{base64.b64encode(render_figure(figure, 'svg')).decode()}"


def chart(width: float, height: float, *, bottom: float = 0.55) -> tuple[Figure, Axes]:
    """Sizes are in inches."""
    figure = Figure((width, height))
    # Fixed margins, because Matplotlib's layout engines draw everything twice.
    margins = {
        "left": _LEFT_MARGIN / width,
        "right": 1 - _RIGHT_MARGIN / width,
        "bottom": bottom / height,
        "top": 1 - _TOP_MARGIN / height,
    }
    return figure, figure.subplots(gridspec_kw=margins)


@dataclass(frozen=True)
class Curves:
    """The metrics of one run, by step."""

    by_metric: dict[str, dict[int, float]]
    best_step: int | None

    @classmethod
    def of(cls, folder: Folder, best_step: int | None) -> Self:
        return cls(journal.curves(journal.read(folder.journal)), best_step)


Line = tuple[str, Sequence[Curves]]
"""A label, and the runs whose mean is drawn under it."""


def overlay_curves(lines: Sequence[Line], objective: str) -> dict[str, Any]:
    """The images and the legend for a page. The legend is text there, so that it can wrap."""
    names = dict.fromkeys(name for _, runs in lines for run in runs for name in run.by_metric)
    rows = main_curves(names, objective)
    return {
        "images": [image(figure) for row in rows for figure in _draw_row(lines, row, objective)],
        "has_flat_lines": any(
            len(run.by_metric.get("train/loss", {})) == 1 for _, runs in lines for run in runs
        ),
        "legend": [(label, *_style(index)) for index, (label, _) in enumerate(lines)],
    }


def _style(index: int) -> tuple[str, str]:
    return to_hex(f"C{index % _COLOURS}"), _LINE_STYLES[index // _COLOURS % len(_LINE_STYLES)]


def _draw_row(lines: Sequence[Line], metrics: Sequence[str], objective: str) -> list[Figure]:
    """Charts on the same axes. Each is a figure, so that a narrow page can stack them."""
    charts = [chart(4.9, 3.1) for _ in metrics]
    panels = [axes for _, axes in charts]
    for axes in panels[1:]:
        axes.sharex(panels[0])
        axes.sharey(panels[0])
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
    return [figure for figure, _ in charts]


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
    # A short run logs its training only once, as the mean over all its steps.
    if len(steps) == 1 and metric.startswith("train/"):
        steps, spans, means = [0, *steps], spans * 2, means * 2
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

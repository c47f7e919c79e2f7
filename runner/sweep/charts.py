"""The charts of a sweep's report."""

import itertools
import statistics
from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from runner.store import journal
from runner.sweep.ranking import pareto_front, ranked
from runner.sweep.space import label_of, short
from runner.sweep.trial_table import Candidate, Ledger
from runner.utils.plots import spans_decades, use_log_scale

_MOST_CURVES = 8
_MOST_POINTS_ON_A_CURVE = 400
_LONGEST_LABEL = 70


def _chart(width: float, height: float = 3.0, **margins: float) -> tuple[Figure, Axes]:
    # Fixed margins, in inches: Matplotlib's layout engines draw everything twice.
    figure = Figure((width, height))
    left, right, bottom = (
        margins.get(side, inches)
        for side, inches in (("left", 0.75), ("right", 0.15), ("bottom", 0.55))
    )
    box = (left / width, bottom / height, 1 - (left + right) / width, 1 - (bottom + 0.15) / height)
    return figure, figure.add_axes(box)


def curves(ledger: Ledger) -> Figure:
    """The objective over training for the best configs: the mean, in a band from seed to seed."""
    metric = ledger.objectives[0].metric
    figure, axes = _chart(10.5, 3.8, right=4.2)
    drawn = []
    for rank, candidate in enumerate(ranked(ledger)[:_MOST_CURVES], 1):
        by_step: dict[int, list[float]] = {}
        for trial in candidate.successes or candidate.trials:
            curve = journal.curves(journal.read(trial.folder.journal)).get(metric, {})
            for step, value in curve.items():
                by_step.setdefault(step, []).append(value)
        steps = sorted(by_step)[:: 1 + len(by_step) // _MOST_POINTS_ON_A_CURVE]
        spans = [by_step[step] for step in steps]
        low, high = [min(span) for span in spans], [max(span) for span in spans]
        mean = [statistics.fmean(span) for span in spans]
        label = f"{rank}. {label_of(candidate.point):.{_LONGEST_LABEL}}"
        (line,) = axes.plot(steps, mean, label=label, marker="o" if len(steps) == 1 else None)
        axes.fill_between(steps, low, high, color=line.get_color(), alpha=0.15, linewidth=0)
        drawn += mean
    if spans_decades(drawn):
        use_log_scale(axes, "y")
    axes.set(xlabel="step", ylabel=metric)
    axes.legend(loc="upper left", bbox_to_anchor=(1.01, 1), fontsize=8)
    return figure


def against_settings(ledger: Ledger) -> Iterator[Figure]:
    """For each swept key, every trial's objective against its value."""
    for key in ledger.plan.varied:
        trials = [
            each
            for each in ledger.trials
            if key in each.candidate.point and each.scores[0] is not None
        ]
        if not trials:
            continue
        figure, axes = _chart(3.5, 2.8, bottom=0.75)
        places = _place(axes, [trial.candidate.point[key] for trial in trials])
        colours = ["C0" if trial.status.is_success else "0.7" for trial in trials]
        scores = [trial.scores[0] or 0.0 for trial in trials]
        axes.scatter(places, scores, s=16, c=colours, alpha=0.7, linewidths=0)
        if spans_decades(scores):
            use_log_scale(axes, "y")
        axes.set(xlabel=key, ylabel=ledger.objectives[0].metric)
        yield figure


def _place(axes: Axes, values: list[Any]) -> list[float]:
    """Where each value goes along the x axis, which is labelled to suit."""
    if all(type(value) in (int, float) for value in values):
        if spans_decades(values):
            use_log_scale(axes, "x")
        return values
    names = list(dict.fromkeys(map(short, values)))
    slanted: dict[str, Any] = {"rotation": 25, "ha": "right"} if sum(map(len, names)) > 32 else {}
    axes.set_xticks(range(len(names)), [f"{name:.24}" for name in names], **slanted)
    axes.set_xlim(-0.5, len(names) - 0.5)
    return [names.index(short(value)) for value in values]


def pareto(ledger: Ledger) -> Iterator[Figure]:
    front = pareto_front(ledger)
    others = [each for each in ledger.candidates.values() if each.successes and each not in front]
    for (x, across), (y, up) in itertools.combinations(enumerate(ledger.objectives), 2):
        figure, axes = _chart(5, 3.5)
        for candidates, colour, label in ((others, "0.7", "others"), (front, "C3", "Pareto front")):
            axes.scatter(_means(candidates, x), _means(candidates, y), c=colour, label=label)
        axes.set(xlabel=across.metric, ylabel=up.metric)
        axes.legend()
        yield figure


def _means(candidates: list[Candidate], objective: int) -> Any:
    return np.array([candidate.mean(objective) for candidate in candidates], float)

"""`report.html`, with its charts and the importance of each setting."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from runner.analysis.pages import Curves, chart, image, overlay_curves, page
from runner.config.overrides import spell
from runner.core.status import Status
from runner.store import journal
from runner.store.result import Result
from runner.sweep.ranking import Leaderboard
from runner.sweep.space import label_of, short
from runner.sweep.trial_table import Candidate, Trial, TrialTable
from runner.utils.plots import house_style, spans_decades, use_log_scale

_MOST_CURVES = 8
_MOST_ROWS = 200
_LONGEST_GAP_SECONDS = 300
_UNITS = (("hours", 3600), ("minutes", 60), ("seconds", 1))
_FEWEST_CONFIGS = 4
_MOST_BINS = 8


def curves(board: Leaderboard) -> dict[str, Any]:
    lines = [
        (
            f"{rank}. {label_of(config.settings)}",
            [Curves.of(one.folder, one.best_step) for one in config.successes or config.trials],
        )
        for rank, config in enumerate(board.ranked[:_MOST_CURVES], 1)
    ]
    return overlay_curves(lines, board.table.objective.metric)


def best_over_time(table: TrialTable) -> Figure | None:
    ends = _seconds_until_each_ends(table.trials)
    timed = {
        config: max(ends[trial] for trial in config.trials if trial in ends)
        for config in table.candidates.values()
        if config.mean() is not None and any(trial in ends for trial in config.trials)
    }
    if len(timed) < 2:
        return None
    configs = sorted(timed, key=timed.__getitem__)
    unit, size = next((each for each in _UNITS if timed[configs[-1]] >= 3 * each[1]), _UNITS[-1])
    figure, axes = chart(4.9, 3.1)
    finished = [config for config in configs if len(config.successes) == len(config.trials)]
    for group, colour in ((set(configs) - set(finished), "0.7"), (finished, "C0")):
        means = [config.mean() or 0.0 for config in group]
        axes.scatter([timed[config] / size for config in group], means, s=16, color=colour)

    def better(leader: Candidate, other: Candidate) -> Candidate:
        return min(leader, other, key=lambda config: table.objective.cost(config.mean()))

    best = [leader.mean() or 0.0 for leader in itertools.accumulate(finished, better)]
    times = [timed[config] / size for config in (*finished, configs[-1])]
    if best:
        axes.step(times, [*best, best[-1]], where="post", color="C3")
    if spans_decades(config.mean() or 0.0 for config in configs):
        use_log_scale(axes, "y")
    axes.set(xlabel=unit, ylabel=table.objective.metric, xlim=(0, None))
    return figure


def _seconds_until_each_ends(trials: list[Trial]) -> dict[Trial, float]:
    """Counted from the first record, and without long gaps in which no trial had begun."""
    spans = {trial: span for trial in trials if (span := journal.span(trial.folder.journal))}
    ends, idle, reached = {}, 0.0, 0.0
    for trial in sorted(spans, key=spans.__getitem__):
        start, end = spans[trial]
        if start - reached > _LONGEST_GAP_SECONDS:
            idle += start - reached
        ends[trial], reached = end - idle, max(reached, end)
    return ends


def against_settings(table: TrialTable) -> Iterator[Figure]:
    """A plot for each swept key, of every trial's objective against its value."""
    scored = [one for one in table.trials if not (one.scores[0] is None or one.is_confirmation)]
    for key in table.plan.varied:
        trials = [trial for trial in scored if key in trial.candidate.settings]
        if not trials:
            continue
        figure, axes = chart(3.5, 2.9, bottom=0.75)
        positions = _x_positions(axes, [trial.candidate.settings[key] for trial in trials])
        colours = ["C0" if trial.status.is_success else "0.7" for trial in trials]
        scores = [trial.scores[0] or 0.0 for trial in trials]
        axes.scatter(positions, scores, s=16, c=colours, alpha=0.7, linewidths=0)
        if spans_decades(scores):
            use_log_scale(axes, "y")
        axes.set(xlabel=key, ylabel=table.objective.metric)
        yield figure


def _x_positions(axes: Axes, values: list[Any]) -> list[float]:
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


def pareto(board: Leaderboard) -> Iterator[Figure]:
    others = [candidate for candidate in board.successful if candidate not in board.front]
    groups = ((others, "0.7", "others"), (board.front, "C3", "Pareto front"))
    for (x, across), (y, up) in itertools.combinations(enumerate(board.table.objectives), 2):
        figure, axes = chart(5, 3.5)
        for candidates, colour, label in groups:
            means = [[candidate.mean(index) for candidate in candidates] for index in (x, y)]
            xs, ys = np.array(means, float)
            axes.scatter(xs, ys, c=colour, label=label)
        axes.set(xlabel=across.metric, ylabel=up.metric)
        axes.legend()
        yield figure


def report(board: Leaderboard, result: Result, summary: dict[str, str]) -> str:
    table, failures = board.table, (Status.FAILED, Status.DIVERGED)
    with house_style():
        progress = best_over_time(table)
        return page(
            "sweep.html",
            title=f"{result.name}/{result.id}",
            result=result,
            summary=summary,
            verdict=board.verdict(),
            headings=board.headings(),
            rows=list(map(board.cells, board.rows(_MOST_ROWS))),
            configs=len(table.candidates),
            curves=curves(board),
            progress=progress and image(progress),
            settings=list(map(image, against_settings(table))),
            pareto=list(map(image, pareto(board))),
            importances=importances(table),
            failures=[trial for trial in table.trials if trial.status in failures],
        )


def importances(table: TrialTable) -> dict[str, float]:
    """Each setting's share of the effects, the largest first. Too few configs give none."""
    means = ((config.settings, config.mean()) for config in table.candidates.values())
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
        for level, row in zip(map(spell, values if is_grid else _bin(values)), rows, strict=True):
            groups[level].append(scores[row])
        effects[key] = _effect(list(groups.values()), is_grid=is_grid)
    total = sum(effects.values())
    ranked = sorted(effects, key=effects.__getitem__, reverse=True)
    return {key: effects[key] / total for key in ranked} if total else {}


def _bin(values: list[Any]) -> list[Any]:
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

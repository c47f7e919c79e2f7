"""`report.html`, with its charts: one file, with no script and nothing to fetch."""

import base64
import itertools
import statistics
import warnings
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from runner.config.dimensions import Choice
from runner.config.overrides import spell
from runner.core.status import Status
from runner.store import journal
from runner.store.result import Result
from runner.sweep.ranking import Leaderboard
from runner.sweep.space import label_of, short
from runner.sweep.trial_table import TrialTable
from runner.utils.plots import house_style, rendered, spans_decades, use_log_scale
from runner.utils.redaction import redact

Chart = tuple[Figure, Axes]

_FEWEST_CONFIGS = 4
_MOST_CURVES = 8
_MOST_POINTS_ON_A_CURVE = 400
_LONGEST_LABEL = 70
_MOST_ROWS = 200


def importances(table: TrialTable) -> dict[str, float]:
    """Each setting's share of the effect, by Optuna's PED-ANOVA. Too few configs give none."""
    scored = [config for config in table.candidates.values() if config.mean() is not None]
    # A grid's values may have changed since it began, so it goes by those that were tried.
    axes, is_grid = {}, table.plan.bases[0]["sweep"]["method"] == "grid"
    for key in table.plan.varied:
        axis = table.plan.axes[key]
        tried = [config.point[key] for config in scored if key in config.point]
        if len(set(map(spell, tried))) > 1:
            axes[key] = replace(axis, dimension=Choice(tried)) if is_grid else axis
    if len(axes) == 1:
        return dict.fromkeys(axes, 1.0)
    if len(scored) < _FEWEST_CONFIGS or not axes:
        return {}
    import optuna

    from runner.sweep.search import distribution_of, new_study, to_optuna

    distributions = {key: distribution_of(axis.dimension) for key, axis in axes.items()}
    study = new_study([table.objective], sampler=optuna.samplers.RandomSampler())
    for config in scored:
        params = to_optuna(config.point, axes)
        used = {key: distributions[key] for key in params}
        study.add_trial(optuna.create_trial(params=params, distributions=used, value=config.mean()))
    with warnings.catch_warnings(action="ignore"):
        quantile = max(0.2, 2 / len(scored))
        evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=quantile)
        return optuna.importance.get_param_importances(study, evaluator=evaluator)


def _chart(width: float, height: float, right: float = 0.15, bottom: float = 0.55) -> Chart:
    # Fixed margins, in inches: Matplotlib's layout engines draw everything twice.
    figure, left, top = Figure((width, height)), 0.75, 0.15
    box = (left / width, bottom / height, 1 - (left + right) / width, 1 - (bottom + top) / height)
    return figure, figure.add_axes(box)


def curves(board: Leaderboard) -> Figure:
    """The objective over training for the best configs: the mean, in a band from seed to seed."""
    metric = board.table.objective.metric
    figure, axes = _chart(10.5, 3.8, right=4.2)
    drawn = []
    for rank, candidate in enumerate(board.ranked[:_MOST_CURVES], 1):
        by_step = defaultdict(list)
        for trial in candidate.successes or candidate.trials:
            curve = journal.curves(journal.read(trial.folder.journal)).get(metric, {})
            for step, value in curve.items():
                by_step[step].append(value)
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


def against_settings(table: TrialTable) -> Iterator[Figure]:
    """A plot for each swept key, of every trial's objective against its value."""
    scored = [trial for trial in table.trials if trial.scores[0] is not None]
    for key in table.plan.varied:
        trials = [trial for trial in scored if key in trial.candidate.point]
        if not trials:
            continue
        figure, axes = _chart(3.5, 2.8, bottom=0.75)
        positions = _x_positions(axes, [trial.candidate.point[key] for trial in trials])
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
        figure, axes = _chart(5, 3.5)
        for candidates, colour, label in groups:
            means = [[candidate.mean(index) for candidate in candidates] for index in (x, y)]
            xs, ys = np.array(means, float)
            axes.scatter(xs, ys, c=colour, label=label)
        axes.set(xlabel=across.metric, ylabel=up.metric)
        axes.legend()
        yield figure


def report(board: Leaderboard, result: Result, summary: dict[str, str]) -> str:
    template: jinja2.Template = jinja2.Template(
        Path(__file__).with_suffix(".html").read_text("utf-8"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        finalize=lambda value: (
            redact(value) if isinstance(value, str) and not value.startswith("data:") else value
        ),
    )
    table, failures = board.table, (Status.FAILED, Status.DIVERGED)
    has_scores = any(trial.scores[0] is not None for trial in table.trials)
    with house_style():
        return template.render(
            result=result,
            summary=summary,
            verdict=board.verdict(),
            headings=board.headings(),
            rows=list(map(board.cells, board.rows(_MOST_ROWS))),
            configs=len(table.candidates),
            curves=_image(curves(board)) if has_scores else None,
            settings=list(map(_image, against_settings(table))),
            pareto=list(map(_image, pareto(board))),
            importances=importances(table),
            failures=[trial for trial in table.trials if trial.status in failures],
        )


def _image(figure: Figure) -> str:
    return f"data:image/svg+xml;base64,{base64.b64encode(rendered(figure, 'svg')).decode()}"

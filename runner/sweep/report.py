"""`report.html`, with its charts: one file, with no script and nothing to fetch."""

import base64
import itertools
import statistics
import warnings
from collections.abc import Iterator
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
from runner.sweep import ranking
from runner.sweep.ranking import pareto_front, ranked, verdict
from runner.sweep.space import label_of, short
from runner.sweep.trial_table import Candidate, TrialTable
from runner.utils.plots import house_style, rendered, spans_decades, use_log_scale
from runner.utils.redaction import redact

_FEWEST_CONFIGS = 4

_MOST_CURVES = 8
_MOST_POINTS_ON_A_CURVE = 400
_LONGEST_LABEL = 70

_MOST_ROWS = 200


def importances(trial_table: TrialTable) -> dict[str, float]:
    """Shares that sum to 1, by Optuna's PED-ANOVA. Empty where there is too little to compare."""
    scored = [
        candidate for candidate in trial_table.candidates.values() if candidate.mean() is not None
    ]
    seen = {
        key: list(
            {
                spell(candidate.point[key]): candidate.point[key]
                for candidate in scored
                if key in candidate.point
            }.values()
        )
        for key in trial_table.plan.varied
    }
    keys = [key for key, values in seen.items() if len(values) > 1]
    if len(keys) == 1:
        return {keys[0]: 1.0}
    if len(scored) < _FEWEST_CONFIGS or not keys:
        return {}
    import optuna

    from runner.sweep.search import distribution_of, new_study, to_optuna

    # A grid's values may have changed since it began, so it goes by those that were tried.
    is_grid = trial_table.plan.bases[0]["sweep"]["method"] == "grid"
    dimensions = {
        key: Choice(seen[key]) if is_grid else trial_table.plan.axes[key].dimension for key in keys
    }
    distributions = {key: distribution_of(dimension) for key, dimension in dimensions.items()}
    study = new_study([trial_table.objectives[0]], sampler=optuna.samplers.RandomSampler())
    for candidate in scored:
        point = {key: value for key, value in candidate.point.items() if key in keys}
        study.add_trial(
            optuna.create_trial(
                params={key: to_optuna(dimensions[key], value) for key, value in point.items()},
                distributions={key: distributions[key] for key in point},
                value=candidate.mean(),
            )
        )
    with warnings.catch_warnings(action="ignore"):
        evaluator = optuna.importance.PedAnovaImportanceEvaluator(
            target_quantile=max(0.2, 2 / len(scored))
        )
        return optuna.importance.get_param_importances(study, evaluator=evaluator)


def _chart(width: float, height: float = 3.0, **margins: float) -> tuple[Figure, Axes]:
    # Fixed margins, in inches: Matplotlib's layout engines draw everything twice.
    figure = Figure((width, height))
    left, right, bottom = (
        margins.get(side, inches)
        for side, inches in (("left", 0.75), ("right", 0.15), ("bottom", 0.55))
    )
    box = (left / width, bottom / height, 1 - (left + right) / width, 1 - (bottom + 0.15) / height)
    return figure, figure.add_axes(box)


def curves(trial_table: TrialTable) -> Figure:
    """The objective over training for the best configs: the mean, in a band from seed to seed."""
    metric = trial_table.objectives[0].metric
    figure, axes = _chart(10.5, 3.8, right=4.2)
    drawn = []
    for rank, candidate in enumerate(ranked(trial_table)[:_MOST_CURVES], 1):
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


def against_settings(trial_table: TrialTable) -> Iterator[Figure]:
    """A plot for each swept key, of every trial's objective against its value."""
    for key in trial_table.plan.varied:
        trials = [
            trial
            for trial in trial_table.trials
            if key in trial.candidate.point and trial.scores[0] is not None
        ]
        if not trials:
            continue
        figure, axes = _chart(3.5, 2.8, bottom=0.75)
        positions = _x_positions(axes, [trial.candidate.point[key] for trial in trials])
        colours = ["C0" if trial.status.is_success else "0.7" for trial in trials]
        scores = [trial.scores[0] or 0.0 for trial in trials]
        axes.scatter(positions, scores, s=16, c=colours, alpha=0.7, linewidths=0)
        if spans_decades(scores):
            use_log_scale(axes, "y")
        axes.set(xlabel=key, ylabel=trial_table.objectives[0].metric)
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


def pareto(trial_table: TrialTable) -> Iterator[Figure]:
    front = pareto_front(trial_table)
    others = [
        candidate
        for candidate in trial_table.candidates.values()
        if candidate.successes and candidate not in front
    ]
    for (x, across), (y, up) in itertools.combinations(enumerate(trial_table.objectives), 2):
        figure, axes = _chart(5, 3.5)
        for candidates, colour, label in ((others, "0.7", "others"), (front, "C3", "Pareto front")):
            axes.scatter(_means(candidates, x), _means(candidates, y), c=colour, label=label)
        axes.set(xlabel=across.metric, ylabel=up.metric)
        axes.legend()
        yield figure


def _means(candidates: list[Candidate], objective: int) -> Any:
    return np.array([candidate.mean(objective) for candidate in candidates], float)


def report(trial_table: TrialTable, result: Result, summary: dict[str, str]) -> str:
    template: jinja2.Template = jinja2.Template(
        Path(__file__).with_suffix(".html").read_text("utf-8"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        finalize=lambda value: (
            redact(value) if isinstance(value, str) and not value.startswith("data:") else value
        ),
    )
    has_scores = any(trial.scores[0] is not None for trial in trial_table.trials)
    troubled = [
        trial for trial in trial_table.trials if trial.status in (Status.FAILED, Status.DIVERGED)
    ]
    with house_style():
        return template.render(
            result=result,
            summary=summary,
            verdict=verdict(trial_table),
            headings=ranking.headings(trial_table),
            rows=[ranking.cells(trial_table, row) for row in ranking.rows(trial_table, _MOST_ROWS)],
            configs=len(trial_table.candidates),
            curves=_image(curves(trial_table)) if has_scores else None,
            settings=list(map(_image, against_settings(trial_table))),
            pareto=list(map(_image, pareto(trial_table))),
            importances=importances(trial_table),
            troubled=[
                (trial, label_of(trial.candidate.point | trial.repeat.settings))
                for trial in troubled
            ],
        )


def _image(figure: Figure) -> str:
    return f"data:image/svg+xml;base64,{base64.b64encode(rendered(figure, 'svg')).decode()}"

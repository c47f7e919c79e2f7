"""Ranking a sweep's configs, and showing the leaderboard in the terminal, the report and JSON."""

import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rich.table import Table

from runner.sweep.space import short
from runner.sweep.trial_table import Candidate, Trial, TrialTable
from runner.utils.redaction import redact
from runner.utils.terminal import number

_SIGNIFICANCE = 0.05


def ranked(trial_table: TrialTable) -> list[Candidate]:
    """The configs, best mean score first. One with an unsuccessful seed comes after the rest."""

    def standing(candidate: Candidate) -> tuple[bool, bool, float]:
        fell_short = len(candidate.successes) < len(trial_table.plan.repeats)
        return not candidate.successes, fell_short, trial_table.objectives[0].cost(candidate.mean())

    return sorted(
        (candidate for candidate in trial_table.candidates.values() if candidate.trials),
        key=standing,
    )


def leader(trial_table: TrialTable) -> Candidate | None:
    return next((candidate for candidate in ranked(trial_table) if candidate.successes), None)


def best_trial(trial_table: TrialTable, candidate: Candidate) -> Trial:
    cost = trial_table.objectives[0].cost
    return min(candidate.successes or candidate.trials, key=lambda trial: cost(trial.scores[0]))


def pareto_front(trial_table: TrialTable) -> list[Candidate]:
    """The configs that no other matches in every objective and beats in one."""
    costs = {
        candidate: [
            objective.cost(candidate.mean(index))
            for index, objective in enumerate(trial_table.objectives)
        ]
        for candidate in trial_table.candidates.values()
        if candidate.successes
    }
    front: list[Candidate] = []
    # In this order, whatever beats a config comes before it.
    for candidate in sorted(costs, key=costs.__getitem__):
        if not any(_dominates(costs[other], costs[candidate]) for other in front):
            front.append(candidate)
    return front


def _dominates(ours: Sequence[float], theirs: Sequence[float]) -> bool:
    return ours != theirs and all(a <= b for a, b in zip(ours, theirs, strict=True))


def verdict(trial_table: TrialTable) -> str | None:
    """Whether the leader is really ahead, by Welch's t-test on the scores of the seeds."""
    contenders = [candidate for candidate in ranked(trial_table) if candidate.successes][:2]
    if len(contenders) < 2 or len(trial_table.objectives) > 1:
        return None
    first, second = (candidate.values() for candidate in contenders)
    if min(len(first), len(second)) < 2:
        fix = " Add seed=0,1,2." if len(trial_table.plan.repeats) == 1 else ""
        return f"With one seed to go by, the leader cannot be told from the runner-up.{fix}"
    p = _welch_p_value(*contenders)
    if p < _SIGNIFICANCE:
        return f"The leader is ahead of the runner-up by more than the seeds explain (p = {p:.2g})."
    return f"The leader cannot be told from the runner-up with these seeds (p = {p:.2g})."


def _welch_p_value(first: Candidate, second: Candidate) -> float:
    from scipy import stats  # It takes a second to import.

    if not (first.spread() or second.spread()):  # SciPy would divide by zero.
        return float(first.mean() == second.mean())
    test = stats.ttest_ind_from_stats(
        *(first.mean(), first.spread(), len(first.values())),
        *(second.mean(), second.spread(), len(second.values())),
        equal_var=False,
    )
    return float(test.pvalue)


@dataclass(frozen=True)
class Row:
    rank: int
    settings: dict[str, Any]
    mean: dict[str, float | None]
    spread: dict[str, float | None]
    """The standard deviation over seeds."""
    test: dict[str, float]
    statuses: dict[str, int]
    trials: list[int]
    best_trial: int
    pareto: bool


def rows(trial_table: TrialTable, most: int | None = None) -> list[Row]:
    front = pareto_front(trial_table) if len(trial_table.objectives) > 1 else []
    order = ranked(trial_table)
    metrics = list(enumerate(objective.metric for objective in trial_table.objectives))
    return [
        Row(
            rank=rank,
            settings=candidate.point,
            mean={metric: candidate.mean(index) for index, metric in metrics},
            spread={metric: candidate.spread(index) for index, metric in metrics},
            test=_mean_test_scores(candidate),
            statuses=dict(Counter(str(trial.status) for trial in candidate.trials)),
            trials=[trial.number for trial in candidate.trials],
            best_trial=best_trial(trial_table, candidate).number,
            pareto=candidate in front,
        )
        for rank, candidate in enumerate(order, 1)
        if most is None or rank <= most or candidate in front
    ]


def _mean_test_scores(candidate: Candidate) -> dict[str, float]:
    scores: dict[str, list[float]] = {}
    for trial in candidate.successes:
        for name, value in trial.tested.items():
            if value is not None:
                scores.setdefault(name, []).append(value)
    return {name: statistics.fmean(values) for name, values in scores.items()}


def headings(trial_table: TrialTable) -> list[str]:
    pareto = ["Pareto"] if len(trial_table.objectives) > 1 else []
    return [
        "#",
        *trial_table.plan.varied,
        *(objective.metric for objective in trial_table.objectives),
        *pareto,
        "seeds",
        "trial",
    ]


def cells(trial_table: TrialTable, row: Row) -> list[str]:
    settings = [
        redact(short(row.settings[key])) if key in row.settings else "-"
        for key in trial_table.plan.varied
    ]
    scores = [
        number(mean) + ("" if (spread := row.spread[metric]) is None else f" ± {spread:.2g}")
        for metric, mean in row.mean.items()
    ]
    pareto = ["yes" if row.pareto else ""] if len(trial_table.objectives) > 1 else []
    seeds = ", ".join(f"{count} {status}" for status, count in row.statuses.items())
    return [str(row.rank), *settings, *scores, *pareto, seeds, str(row.best_trial)]


def table(trial_table: TrialTable, most: int | None = None) -> Table:
    result = Table(box=None, pad_edge=False)
    for heading in headings(trial_table):
        result.add_column(heading, overflow="fold")
    for row in rows(trial_table, most):
        result.add_row(*cells(trial_table, row), style="bold" if row.rank == 1 else None)
    return result

"""The ranked configs as rows, for the terminal, the report and JSON alike."""

import statistics
from collections import Counter
from dataclasses import dataclass
from typing import Any

from rich.table import Table

from runner.sweep.ranking import best_trial, pareto_front, ranked
from runner.sweep.space import short
from runner.sweep.trial_table import Candidate, Ledger
from runner.utils.redaction import redact
from runner.utils.terminal import number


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


def rows(ledger: Ledger, most: int | None = None) -> list[Row]:
    front = pareto_front(ledger) if len(ledger.objectives) > 1 else []
    order = ranked(ledger)
    metrics = list(enumerate(objective.metric for objective in ledger.objectives))
    return [
        Row(
            rank=rank,
            settings=candidate.point,
            mean={metric: candidate.mean(index) for index, metric in metrics},
            spread={metric: candidate.spread(index) for index, metric in metrics},
            test=_mean_test_scores(candidate),
            statuses=dict(Counter(str(trial.status) for trial in candidate.trials)),
            trials=[trial.number for trial in candidate.trials],
            best_trial=best_trial(ledger, candidate).number,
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


def headings(ledger: Ledger) -> list[str]:
    pareto = ["Pareto"] if len(ledger.objectives) > 1 else []
    return [
        "#",
        *ledger.plan.varied,
        *(each.metric for each in ledger.objectives),
        *pareto,
        "seeds",
        "trial",
    ]


def cells(ledger: Ledger, row: Row) -> list[str]:
    settings = [
        redact(short(row.settings[key])) if key in row.settings else "-"
        for key in ledger.plan.varied
    ]
    scores = [
        number(mean) + ("" if (spread := row.spread[metric]) is None else f" ± {spread:.2g}")
        for metric, mean in row.mean.items()
    ]
    pareto = ["yes" if row.pareto else ""] if len(ledger.objectives) > 1 else []
    seeds = ", ".join(f"{count} {status}" for status, count in row.statuses.items())
    return [str(row.rank), *settings, *scores, *pareto, seeds, str(row.best_trial)]


def table(ledger: Ledger, most: int | None = None) -> Table:
    result = Table(box=None, pad_edge=False)
    for heading in headings(ledger):
        result.add_column(heading, overflow="fold")
    for row in rows(ledger, most):
        result.add_row(*cells(ledger, row), style="bold" if row.rank == 1 else None)
    return result

"""Ranking a sweep's configs, and showing the leaderboard in the terminal, the report and JSON."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from rich.table import Column, Table

from runner.config.objective import Objective
from runner.store.result import Gain
from runner.sweep.gain import FINALISTS, advise, measure_gain, play_off
from runner.sweep.space import short
from runner.sweep.trial_table import Candidate, Trial, TrialTable
from runner.utils.redaction import redact
from runner.utils.terminal import number

_SIGNIFICANCE = 0.05
_MOST_NOTES = 3


@dataclass(frozen=True)
class LeaderboardRow:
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
    note: str | None
    """Why it ranks below the winner, if its score is better."""


class Leaderboard:
    """The configs as they stand now, with the best mean score first."""

    def __init__(self, table: TrialTable) -> None:
        self.table, self._cost = table, table.objective.cost
        self._metrics = [objective.metric for objective in table.objectives]
        self._has_front = len(table.objectives) > 1
        begun = (candidate for candidate in table.candidates.values() if candidate.trials)
        self.ranked = sorted(begun, key=self._sort_key)
        others = (one for one in self.ranked if one is not table.baseline)
        self.finalists = list(filter(table.has_finished, others))[:FINALISTS]
        self.challenger = play_off(table, self.finalists)
        """The config that is measured against the baseline."""
        if winner := self._choose_winner():
            self.ranked.sort(key=lambda candidate: candidate is not winner)
        self.successful = [one for one in self.ranked if one.successes and table.may_win(one)]
        self.leader = self.successful[0] if self.successful else None
        self.front = _pareto_front(self.successful, table.objectives) if self._has_front else []

    @cached_property
    def gain(self) -> Gain:
        return measure_gain(self.table, self.challenger)

    @property
    def better_reference(self) -> Trial | None:
        """The user's config, if it did better than the winner and only the ranges keep it out."""
        baseline, value = self.table.baseline, self.gain.value
        is_better = baseline and not self.table.may_win(baseline) and (value or 0) < 0
        return self.best_trial(baseline) if baseline and is_better else None

    def _choose_winner(self) -> Candidate | None:
        """The challenger or the baseline. Fresh seeds overrule the scores of the search."""
        challenger, baseline = self.challenger, self.table.baseline
        if not (challenger and baseline and self.table.may_win(baseline)) or self.gain.is_real:
            return challenger
        is_behind = self.gain.seeds and (self.gain.value or 0) <= 0
        has_failed = any(trial.has_failed for trial in challenger.confirmations)
        return baseline if is_behind or has_failed or self.ranked[0] is baseline else challenger

    def _sort_key(self, candidate: Candidate) -> tuple[bool, bool, bool, float]:
        """A config with an unsuccessful seed comes after the rest, and so does a mere reference."""
        table, cost = self.table, self._cost(candidate.mean())
        is_reference, fell_short = not table.may_win(candidate), not table.has_finished(candidate)
        return not candidate.successes, is_reference, fell_short, cost

    def best_trial(self, candidate: Candidate) -> Trial:
        trials = candidate.successes or candidate.trials
        return min(trials, key=lambda trial: self._cost(trial.scores[0]))

    def _note(self, candidate: Candidate) -> str | None:
        if not self.leader or self._cost(candidate.mean()) >= self._cost(self.leader.mean()):
            return None
        repeats = len(self.table.plan.repeats)
        endings = Counter(
            str(one.status) for one in candidate.trials if one not in candidate.successes
        )
        endings += Counter({"not started": repeats - len(candidate.trials)})
        if not self.table.may_win(candidate):
            cause = "it is the config as it stands, which lies outside the ranges"
        elif not endings:
            cause = "fresh seeds did not bear that out"
        elif repeats == 1:
            cause = (
                f"its trial is {candidate.trials[0].status} at step {candidate.trials[0].step:,}"
            )
        else:
            cause = (
                f"{endings.total()} of its {repeats} trials did not finish ({', '.join(endings)})"
            )
        return f"has a better score than the winner, but {cause}"

    def verdict(self) -> str | None:
        """What a reader of the leaderboard should know before trusting its order."""
        ranked = enumerate(map(self._note, self.ranked), 1)
        notes = [f"#{rank} {note}." for rank, note in ranked if note]
        if len(notes) > _MOST_NOTES:
            notes[_MOST_NOTES:] = [f"The like holds for {len(notes) - _MOST_NOTES} more."]
        return " ".join(filter(None, [advise(self.gain) or self._significance(), *notes])) or None

    def _significance(self) -> str | None:
        """Whether the leader is really ahead, by Welch's t-test on the scores of the seeds."""
        if len(self.successful) < 2 or self._has_front:
            return None
        first, second = self.successful[:2]
        if min(len(first.values()), len(second.values())) < 2:
            fix = " Add seed=0,1,2." if len(self.table.plan.repeats) == 1 else ""
            return f"With one seed to go by, the leader cannot be told from the runner-up.{fix}"
        if (p := _welch_p_value(first, second)) >= _SIGNIFICANCE:
            return f"The leader cannot be told from the runner-up with these seeds (p = {p:.2g})."
        return f"The leader is ahead of the runner-up by more than the seeds explain (p = {p:.2g})."

    def rows(self, most: int | None = None) -> list[LeaderboardRow]:
        """The rows of the best `most` configs, and of the whole Pareto front."""
        return [
            LeaderboardRow(
                rank=rank,
                settings=candidate.settings,
                mean={name: candidate.mean(index) for index, name in enumerate(self._metrics)},
                spread={name: candidate.spread(index) for index, name in enumerate(self._metrics)},
                test=_mean_test_scores(candidate),
                statuses=dict(Counter(str(trial.status) for trial in candidate.trials)),
                trials=[trial.number for trial in candidate.trials],
                best_trial=self.best_trial(candidate).number,
                pareto=candidate in self.front,
                note=self._note(candidate),
            )
            for rank, candidate in enumerate(self.ranked, 1)
            if most is None or rank <= most or candidate in self.front
        ]

    def headings(self) -> list[str]:
        pareto = ["Pareto"] if self._has_front else []
        return ["#", *self.table.plan.varied, *self._metrics, *pareto, "seeds", "trial"]

    def cells(self, row: LeaderboardRow) -> list[str]:
        settings = [redact(short(row.settings.get(key, "-"))) for key in self.table.plan.varied]
        scores = [
            number(mean)
            + ("" if (spread := row.spread[metric]) is None else f" ± {number(spread, 2)}")
            for metric, mean in row.mean.items()
        ]
        pareto = ["yes" if row.pareto else ""] if self._has_front else []
        seeds = ", ".join(f"{count} {status}" for status, count in row.statuses.items())
        seeds += " (see below)" if row.note else ""
        return [str(row.rank), *settings, *scores, *pareto, seeds, str(row.best_trial)]

    def for_terminal(self, most: int | None = None) -> Table:
        columns = (Column(heading, overflow="fold") for heading in self.headings())
        result = Table(*columns, box=None, pad_edge=False)
        for row in self.rows(most):
            result.add_row(*self.cells(row), style="bold" if row.rank == 1 else None)
        return result


def _pareto_front(candidates: list[Candidate], objectives: Sequence[Objective]) -> list[Candidate]:
    """The configs that no other matches in every objective and beats in one."""
    costs = {
        candidate: [goal.cost(candidate.mean(index)) for index, goal in enumerate(objectives)]
        for candidate in candidates
    }
    front: list[Candidate] = []
    # In this order, whatever beats a config comes before it.
    for candidate in sorted(costs, key=costs.__getitem__):
        if not any(_dominates(costs[other], costs[candidate]) for other in front):
            front.append(candidate)
    return front


def _dominates(ours: Sequence[float], theirs: Sequence[float]) -> bool:
    return ours != theirs and all(a <= b for a, b in zip(ours, theirs, strict=True))


def _welch_p_value(first: Candidate, second: Candidate) -> float:
    from scipy import special  # `scipy.stats` has the test, but takes a second to import.

    ours, theirs = first.values(), second.values()
    a, b = (statistics.variance(scores) / len(scores) for scores in (ours, theirs))
    difference = statistics.fmean(ours) - statistics.fmean(theirs)
    if a + b == 0:
        return 0.0 if difference else 1.0
    freedom = 1 / ((a / (a + b)) ** 2 / (len(ours) - 1) + (b / (a + b)) ** 2 / (len(theirs) - 1))
    return float(2 * special.stdtr(freedom, -abs(difference) / math.sqrt(a + b)))


def _mean_test_scores(candidate: Candidate) -> dict[str, float]:
    scores = defaultdict(list)
    for trial in candidate.successes:
        for name, value in trial.tested.items():
            if value is not None:
                scores[name].append(value)
    return {name: statistics.fmean(values) for name, values in scores.items()}

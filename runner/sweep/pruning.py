"""Pruning: what the scheduler asks of a pruner, the median rule, and ASHA.

A pruner compares configs by their best value so far, which is what the leaderboard ranks them by.
All that it decides is kept as requests in the trials' folders, so a resume decides the same.
"""

import math
import statistics
from collections.abc import Callable, Iterable, Iterator

from runner.config.settings import SweepSettings
from runner.sweep.trial_table import Candidate, Trial, TrialTable

STARTUP_CONFIGS = 5
REDUCTION_FACTOR = 3


class Pruner:
    """A rule that prunes nothing."""

    def before_launch(self, trial: Trial) -> None:
        pass

    def after_evaluation(self, trial: Trial) -> None:
        """A local trial waits until this has returned."""

    def promote(self, *, is_closing: bool) -> Trial | None:
        """A waiting trial that should go on. `is_closing` says that no new config will come."""
        return None


class BestSoFar(Pruner):
    """What the rules share: they follow every trial's evaluations."""

    def __init__(self, table: TrialTable, settings: SweepSettings) -> None:
        self._table, self._first = table, settings.prune_after

    def after_evaluation(self, trial: Trial) -> None:
        self._table.evaluations(trial).update()
        if self._may_prune(trial):
            self._judge(trial)

    def _may_prune(self, trial: Trial) -> bool:
        """The trials that measure the search's gain are trained in full."""
        return not (trial.is_confirmation or trial.candidate is self._table.baseline)

    def _judge(self, trial: Trial) -> None:
        raise NotImplementedError

    def _cost(self, trials: Iterable[Trial], count: int) -> float:
        """The trials' mean, of the best in each one's first `count` evaluations."""
        cost = self._table.objective.cost
        costs = [cost(self._table.evaluations(trial).best_of_first(count)) for trial in trials]
        return statistics.fmean(costs) if costs else math.inf


class Median(BestSoFar):
    """Stops a config that is behind the median of the finished ones, at the same evaluation."""

    def _judge(self, trial: Trial) -> None:
        count, siblings = len(self._table.evaluations(trial)), trial.candidate.trials
        finished = list(filter(self._table.has_finished, self._table.candidates.values()))
        if count < self._first or len(finished) < STARTUP_CONFIGS:
            return
        ours = [
            one
            for one in siblings
            if one.status.is_success or len(self._table.evaluations(one)) >= count
        ]
        # Like with like, since one fold may be harder than another.
        repeats = {one.repeat for one in ours}
        theirs = [[one for one in other.trials if one.repeat in repeats] for other in finished]
        if self._cost(ours, count) <= statistics.median(self._cost(of, count) for of in theirs):
            return
        for one in (trial, *siblings):
            if not (one.is_settled or one.folder.is_requested("prune")):
                one.folder.request("prune", after=count if one is trial else 0)


class Asha(BestSoFar):
    """Every config pauses at a rung, and the best third there are promoted (Li et al., 2020).

    A rung is a number of evaluations. The rung that a trial may train up to is its `wait` request.
    """

    def __init__(
        self, table: TrialTable, settings: SweepSettings, may_go_on: Callable[[Candidate], bool]
    ) -> None:
        super().__init__(table, settings)
        self._may_go_on = may_go_on
        self._is_hurried = settings.is_open_ended and settings.max_minutes
        self._has_budget = bool(settings.budget)

    def before_launch(self, trial: Trial) -> None:
        if self._may_prune(trial):
            trial.folder.request("wait", after=self._rung_of(trial.candidate))

    def _judge(self, trial: Trial) -> None:
        """A config that can be promoted as it arrives is spared the pause."""
        candidate, rung = trial.candidate, self._rung_of(trial.candidate)
        leads = self._has_reached(candidate, rung) and candidate in self._leaders(rung)
        if leads and self._may_go_on(candidate):
            self._move_up(candidate)

    def promote(self, *, is_closing: bool) -> Trial | None:
        promotable = filter(self._may_go_on, self._promotable(is_closing))
        if not self._promoted_trial() and (candidate := next(promotable, None)):
            self._move_up(candidate)
        return self._promoted_trial()

    def _promoted_trial(self) -> Trial | None:
        waiting = (trial for trial in self._table.trials if trial.is_waiting)
        due = (
            trial
            for trial in waiting
            if len(self._table.evaluations(trial)) < self._rung_of(trial.candidate)
        )
        return next(due, None)

    def _promotable(self, is_closing: bool) -> Iterator[Candidate]:
        """The waiting configs that lead at their rung, in the order in which they should go on."""
        waiting = {trial.candidate for trial in self._table.trials if trial.is_waiting}
        rungs = sorted({self._rung_of(candidate) for candidate in waiting})
        if is_closing and not self._is_hurried:
            # Rounding up gives every rung a leader, so that some config is trained in full. A
            # rung is closed only once everything that is bound for it has arrived, time allowing.
            rungs = list(filter(self._is_full, rungs))
        for rung in rungs if is_closing else reversed(rungs):
            for candidate in self._leaders(rung, is_closing=is_closing):
                if candidate in waiting and self._rung_of(candidate) == rung:
                    yield candidate

    def _is_full(self, rung: int) -> bool:
        baseline = self._table.baseline
        return all(
            self._has_reached(one, rung if one is baseline else min(rung, self._rung_of(one)))
            for one in self._table.candidates.values()
        )

    def _leaders(self, rung: int, *, is_closing: bool = False) -> list[Candidate]:
        def standing(candidate: Candidate) -> tuple[bool, float]:
            sound = [trial for trial in candidate.trials if not trial.has_failed]
            return len(sound) < len(candidate.trials), self._cost(sound, rung)

        there = [
            candidate
            for candidate in self._table.candidates.values()
            if self._has_reached(candidate, rung)
            # One that has ended early competes at the higher rungs only if it ended well.
            and (self._rung_of(candidate) >= rung or not standing(candidate)[0])
        ]
        if is_closing:  # Some other config than the user's own must come to the end.
            there = [candidate for candidate in there if candidate is not self._table.baseline]
        places = (math.ceil if is_closing else math.floor)(len(there) / REDUCTION_FACTOR)
        leaders = sorted(there, key=standing)[:places]
        if is_closing or not self._has_budget:
            return leaders
        # As a search improves, most new configs lead, and their promotions would use up the budget.
        # So one that has gone on keeps its place, and the best that wait get those that are left.
        promoted = [
            one for one in there if one is self._table.baseline or self._rung_of(one) > rung
        ]
        waiting = [one for one in leaders if one not in promoted and not _has_ended(one)]
        return waiting[: max(0, places - len(promoted))]

    def _has_reached(self, candidate: Candidate, rung: int) -> bool:
        """Whether all its seeds and folds have, so that every config's mean is over the same."""
        return len(candidate.trials) == len(self._table.plan.repeats) and all(
            (trial.is_settled and not trial.is_waiting)
            or len(self._table.evaluations(trial)) >= rung
            for trial in candidate.trials
        )

    def _rung_of(self, candidate: Candidate) -> int:
        return candidate.rung or self._first

    def _move_up(self, candidate: Candidate) -> None:
        candidate.rung = REDUCTION_FACTOR * self._rung_of(candidate)
        for trial in candidate.trials:
            self.before_launch(trial)


def _has_ended(candidate: Candidate) -> bool:
    return all(trial.is_settled and not trial.is_waiting for trial in candidate.trials)

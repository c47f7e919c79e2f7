"""Pruning: what the scheduler asks of a rule, and the median rule. `asha` has the other one.

A rule compares configs by their best value so far, which is what the leaderboard ranks them by.
All that it decides is kept as requests in the trials' folders, so a resume decides the same.
"""

import math
import statistics
from collections.abc import Iterable

from runner.config.settings import SweepSettings
from runner.store.evaluations import Evaluations
from runner.sweep.trial_table import Candidate, Trial, TrialTable

STARTUP_CONFIGS = 5


class Pruner:
    """A rule that prunes nothing."""

    def before_launch(self, trial: Trial) -> None:
        pass

    def after_evaluation(self, trial: Trial) -> None:
        """A local trial waits until this has returned."""

    def after_stop(self, trial: Trial) -> None:
        pass

    def promote(self, *, is_closing: bool) -> Trial | None:
        """A waiting trial that should go on. `is_closing` says that no new config will come."""
        return None


class BestSoFar(Pruner):
    """What the rules share: they follow every trial's evaluations."""

    def __init__(self, table: TrialTable, settings: SweepSettings) -> None:
        self._table, self._first = table, settings.prune_after
        self._evaluations: dict[Trial, Evaluations] = {}

    def after_evaluation(self, trial: Trial) -> None:
        self._of(trial).update()
        # The config as it stands is trained in full, since the search's gain is measured from it.
        if trial.candidate is not self._table.baseline:
            self._judge(trial)

    def after_stop(self, trial: Trial) -> None:
        self._of(trial).update()

    def _judge(self, trial: Trial) -> None:
        raise NotImplementedError

    def _of(self, trial: Trial) -> Evaluations:
        if trial not in self._evaluations:
            self._evaluations[trial] = Evaluations(
                trial.folder.journal, self._table.objective.metric
            )
            self._evaluations[trial].update()
        return self._evaluations[trial]

    def _cost(self, trials: Iterable[Trial], count: int) -> float:
        """The trials' mean, of the best in each one's first `count` evaluations."""
        cost = self._table.objective.cost
        costs = [cost(self._of(trial).best_of_first(count)) for trial in trials]
        return statistics.fmean(costs) if costs else math.inf


class Median(BestSoFar):
    """Stops a config that is behind the median of the finished ones, at the same evaluation."""

    def _judge(self, trial: Trial) -> None:
        count, siblings = len(self._of(trial)), trial.candidate.trials
        finished = list(filter(self._has_finished, self._table.candidates.values()))
        if count < self._first or len(finished) < STARTUP_CONFIGS:
            return
        ours = [one for one in siblings if one.status.is_success or len(self._of(one)) >= count]
        # Like with like, since one fold may be harder than another.
        repeats = {one.repeat for one in ours}
        theirs = [[one for one in other.trials if one.repeat in repeats] for other in finished]
        if self._cost(ours, count) <= statistics.median(self._cost(of, count) for of in theirs):
            return
        for one in (trial, *siblings):
            if not (one.is_settled or one.folder.is_requested("prune")):
                one.folder.request("prune", after=count if one is trial else 0)

    def _has_finished(self, candidate: Candidate) -> bool:
        return len(candidate.successes) == len(self._table.plan.repeats)

"""ASHA (Li et al., 2020): every config pauses at a rung, and the best third there are promoted.

A rung is a number of evaluations. The rung that a trial may train up to is its `wait` request.
"""

import math
from collections.abc import Callable, Iterator

from runner.config.settings import SweepSettings
from runner.sweep.pruning import BestSoFar
from runner.sweep.trial_table import Candidate, Trial, TrialTable

REDUCTION_FACTOR = 3


class Asha(BestSoFar):
    def __init__(self, table: TrialTable, settings: SweepSettings) -> None:
        super().__init__(table, settings)
        self._rungs: dict[Candidate, int] = {}
        for trial in table.trials:
            rung = trial.folder.requested_after("wait") or 0
            self._rungs[trial.candidate] = max(rung, self._rung_of(trial.candidate))

    def before_launch(self, trial: Trial) -> None:
        if trial.candidate is not self._table.baseline:
            trial.folder.request("wait", after=self._rung_of(trial.candidate))

    def _judge(self, trial: Trial) -> None:
        """A config that can be promoted as it arrives is spared the pause."""
        candidate, rung = trial.candidate, self._rung_of(trial.candidate)
        if self._has_reached(candidate, rung) and candidate in self._leaders(rung, math.floor):
            self._raise(candidate)

    def promote(self, *, is_closing: bool) -> Trial | None:
        if not self._promoted_trial() and (candidate := next(self._promotable(is_closing), None)):
            self._raise(candidate)
        return self._promoted_trial()

    def _promoted_trial(self) -> Trial | None:
        waiting = (trial for trial in self._table.trials if trial.is_waiting)
        due = (trial for trial in waiting if len(self._of(trial)) < self._rung_of(trial.candidate))
        return next(due, None)

    def _promotable(self, is_closing: bool) -> Iterator[Candidate]:
        """The waiting configs that lead at their rung, in the order in which they should go on."""
        waiting = {trial.candidate for trial in self._table.trials if trial.is_waiting}
        rungs = sorted({self._rung_of(candidate) for candidate in waiting})
        if is_closing:
            # Rounding up gives every rung a leader, so that some config is trained in full. A
            # rung is closed only once everything that is bound for it has arrived.
            rungs = list(filter(self._is_full, rungs))
        for rung in rungs if is_closing else reversed(rungs):
            for candidate in self._leaders(rung, math.ceil if is_closing else math.floor):
                if candidate in waiting and self._rung_of(candidate) == rung:
                    yield candidate

    def _is_full(self, rung: int) -> bool:
        baseline = self._table.baseline
        return all(
            self._has_reached(one, rung if one is baseline else min(rung, self._rung_of(one)))
            for one in self._table.candidates.values()
        )

    def _leaders(self, rung: int, rounded: Callable[[float], int]) -> list[Candidate]:
        def standing(candidate: Candidate) -> tuple[bool, float]:
            sound = [trial for trial in candidate.trials if not trial.went_wrong]
            return len(sound) < len(candidate.trials), self._cost(sound, rung)

        there = [
            candidate
            for candidate in self._table.candidates.values()
            if self._has_reached(candidate, rung)
            # One that has ended early competes at the higher rungs only if it ended well.
            and (self._rung_of(candidate) >= rung or not standing(candidate)[0])
        ]
        return sorted(there, key=standing)[: rounded(len(there) / REDUCTION_FACTOR)]

    def _has_reached(self, candidate: Candidate, rung: int) -> bool:
        """Whether all its seeds and folds have, so that every config's mean is over the same."""
        return len(candidate.trials) == len(self._table.plan.repeats) and all(
            (trial.is_settled and not trial.is_waiting) or len(self._of(trial)) >= rung
            for trial in candidate.trials
        )

    def _rung_of(self, candidate: Candidate) -> int:
        return self._rungs.get(candidate, self._first)

    def _raise(self, candidate: Candidate) -> None:
        self._rungs[candidate] = REDUCTION_FACTOR * self._rung_of(candidate)
        for trial in candidate.trials:
            self.before_launch(trial)

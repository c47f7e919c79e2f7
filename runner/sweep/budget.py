"""`sweep.budget`: what a search has spent, in full trainings of one seed and fold.

A trial is charged as it starts for all that it may do, and what it did not use comes back when it
ends. All follows from the trials' folders, so a resume reckons the same.
"""

import itertools
import math

from runner.config.settings import SweepSettings
from runner.store.folder import SIGNATURE
from runner.sweep.pruning import REDUCTION_FACTOR
from runner.sweep.trial_table import Candidate, Trial, TrialTable

# A script without checkpoints starts again at each rung, and the rungs add up to less than this.
_MOST_FOR_RESTARTS = 1.5
_ROUNDING = 1e-9


class Budget:
    def __init__(self, table: TrialTable, settings: SweepSettings) -> None:
        self._table, self._settings = table, settings
        self._repeats = len(table.plan.repeats)

    @property
    def spent(self) -> float:
        return self._charge_search() + self._table.count_confirmations()

    @property
    def is_provisional(self) -> bool:
        """Whether the user's config, which tells how long a full training is, is under way."""
        trials = self._table.baseline.trials if self._table.baseline else []
        return bool(self._settings.budget) and not all(trial.is_at_rest for trial in trials)

    def covers(self, trainings: float) -> bool:
        total = self._settings.budget
        return not total or self.spent + trainings <= total + _ROUNDING

    def covers_search(self, candidate: Candidate | None, reserve: int) -> bool:
        """Whether a config, or a new one, could be trained to its end and leave the `reserve`."""
        if not self._settings.budget:
            return True
        table = self._table
        unspent = table.plan.earlier_confirmations + reserve - table.count_confirmations()
        return self.covers(self._repeats * self.share_left(candidate) + max(0, unspent))

    def share_left(self, candidate: Candidate | None) -> float:
        """What it takes to bring one trial of a config from its rung to its end."""
        length = self._measure_length()
        paid = self._cost(self._limit(candidate), length) if candidate else 0
        return self._cost(math.inf, length) - paid

    def _charge_search(self) -> float:
        table, length, total = self._table, self._measure_length(), 0.0
        for candidate in table.candidates.values():
            most = 1 if candidate is table.baseline else self._cost(self._limit(candidate), length)
            total += most * len(table.missing_repeats(candidate))
            for trial in candidate.trials:
                has_ended = trial.status.is_final and not trial.is_waiting
                total += min(most, self._cost(self._count(trial), length)) if has_ended else most
        return total

    def _limit(self, candidate: Candidate) -> float:
        """The evaluations that its trials may train up to."""
        is_asha = self._settings.prune == "asha"
        return candidate.rung or self._settings.prune_after if is_asha else math.inf

    def _count(self, trial: Trial) -> int:
        """A trial that diverged did so on its way to one more evaluation."""
        return len(self._table.evaluations(trial)) + trial.has_failed

    def _cost(self, evaluations: float, length: float | None) -> float:
        """That of a trial which comes so far, if a full training has `length` evaluations."""
        first = self._settings.prune_after
        share = min(1, max(evaluations, first) / length) if length else 1
        if evaluations <= first or not self._restarts:
            return share
        if not length:
            return share + _MOST_FOR_RESTARTS
        rungs = (first * REDUCTION_FACTOR**index for index in itertools.count())
        passed = itertools.takewhile(lambda rung: rung < min(evaluations, length), rungs)
        return share + sum(passed) / length

    @property
    def _restarts(self) -> bool:
        """Whether a promotion may begin again. A script has checkpoints only on our engine."""
        if self._settings.prune != "asha" or "script" not in self._table.plan.bases[0]:
            return False
        return not any((trial.folder.path / SIGNATURE).exists() for trial in self._table.trials)

    def _measure_length(self) -> float | None:
        """The evaluations in a full training of the user's config or, failing that, of another."""
        table, baseline = self._table, self._table.baseline
        if not self._settings.prune:
            return None
        is_sound = baseline and not any(trial.has_failed for trial in baseline.trials)
        trials = baseline.trials if baseline and is_sound else table.trials
        # The longest, so that no charge ever grows.
        lengths = (table.evaluations(one).intervals for one in trials if one.status.is_success)
        return max(lengths, default=None)

"""`sweep.max_minutes`: when each part of a sweep must end, and what there is still time for."""

import math
import statistics
import time

from runner.config.settings import SweepSettings
from runner.sweep.trial_table import TrialTable

# A trial may take this much longer than those before it.
_MARGIN = 1.25
# Testing the winner builds its model again, and scores one split.
_TEST_SHARE = 0.25
_MOST_RESERVED = 0.6


class Deadline:
    """Moments are those of `time.monotonic`, and `started` is that of the command."""

    def __init__(
        self, table: TrialTable, settings: SweepSettings, started: float, workers: int
    ) -> None:
        self._table, self._workers = table, workers
        self._seconds = 60 * (settings.max_minutes or math.inf)
        # A sweep with a set number of trials just pauses at its deadline, for a resume to go on.
        self.is_planned = bool(settings.max_minutes and settings.is_open_ended)
        self.end = started + self._seconds

    @property
    def capacity(self) -> float:
        """About how many full trainings there is time for, from start to end."""
        each = self._estimate_seconds()
        return self._workers * self._seconds / each if each else math.inf

    def end_before(self, trainings: int) -> float:
        """The moment that leaves time for so many trainings, and for testing the winner."""
        rounds = self._rounds(trainings) + _TEST_SHARE * self._rounds(len(self._table.plan.repeats))
        return self.end - min(rounds * self._estimate_seconds(), _MOST_RESERVED * self._seconds)

    def covers(self, trainings: int, share: float = 1, reserve: int = 0) -> bool:
        """Whether that `share` of so many trainings would be done in time for the `reserve`."""
        seconds = self._rounds(trainings) * share * self._estimate_seconds()
        return not seconds or time.monotonic() + seconds <= self.end_before(reserve)

    def _rounds(self, trainings: int) -> int:
        return math.ceil(trainings / self._workers)

    def _estimate_seconds(self) -> float:
        """Of a full training. It is 0, which holds nothing back, until one has finished."""
        if not self.is_planned:
            return 0
        table = self._table
        done = [one for one in table.candidates.values() if one.successes]
        if not done:
            return 0
        usual = statistics.median(trial.seconds for one in done for trial in one.successes)
        # Those that lead are often the largest, and it is they that go on.
        best = min(done, key=lambda one: table.objective.cost(one.mean()))
        return _MARGIN * max(usual, min(trial.seconds for trial in best.successes))

"""`sweep.confirm`: which trials measure a search's gain, and how much is set aside for them.

If there is room, the finalists first play off under one fresh seed. The one that wins, and the
user's config, are then trained under others, which so have had no part in the choice.
"""

import itertools
from collections.abc import Iterable, Sequence

from runner.config.settings import SweepSettings
from runner.errors import ConfigError
from runner.sweep.budget import Budget
from runner.sweep.deadline import Deadline
from runner.sweep.gain import FINALISTS
from runner.sweep.plan import SweepPlan
from runner.sweep.ranking import Leaderboard
from runner.sweep.space import Repeat
from runner.sweep.trial_table import Candidate, TrialTable

# What `auto` takes: seeds, and a share of the budget or the time.
_FEWEST_SEEDS, _SEEDS_WORTH_A_PLAYOFF, _MOST_SEEDS = 2, 4, 5
_SHARE = 0.4

Run = tuple[Candidate, Repeat]


def count_seeds(settings: SweepSettings) -> int:
    """The most seeds that are to measure the gain."""
    if settings.confirm != "auto":
        return settings.confirm or 0
    has_limit = settings.method != "grid" and (settings.budget or settings.max_minutes)
    return _MOST_SEEDS if has_limit else 0


def require_room(plan: SweepPlan, settings: SweepSettings) -> None:
    """Raise unless the budget has room for the user's config, another, and what is to confirm."""
    typed = 0 if settings.confirm == "auto" else count_seeds(settings)
    if typed == 1:
        raise ConfigError("One seed gives no interval. Set sweep.confirm to 2 or more, or to 0.")
    least = 2 * len(plan.repeats) + 2 * typed * len(plan.folds)
    if settings.budget and settings.budget < least:
        confirming = f", and sweep.confirm={typed} for both," if typed else ""
        raise ConfigError(
            f"sweep.budget={settings.budget:g} is too small: two configs with every seed and fold"
            f"{confirming} take {least} trainings. Raise it."
        )


class Confirmation:
    def __init__(
        self, table: TrialTable, settings: SweepSettings, budget: Budget, deadline: Deadline
    ) -> None:
        self._table, self._settings = table, settings
        self._budget, self._deadline = budget, deadline
        self._seeds, self._is_auto = count_seeds(settings), settings.confirm == "auto"

    @property
    def reserve(self) -> int:
        """The trainings that the search must leave."""
        plan, baseline = self._table.plan, self._table.baseline
        if not (self._seeds and baseline) or any(trial.has_failed for trial in baseline.trials):
            return 0
        folds = len(plan.folds)
        total = min(self._settings.budget or self._deadline.capacity, self._deadline.capacity)
        room, seeds = _SHARE * total / folds, self._seeds
        if self._is_auto:
            if total < 2 * len(plan.repeats) + 2 * _FEWEST_SEEDS * folds:
                return 0
            if room >= FINALISTS + 2 * _SEEDS_WORTH_A_PLAYOFF:
                room -= FINALISTS
                return folds * (FINALISTS + 2 * int(min(room / 2, seeds)))
            return folds * 2 * max(_FEWEST_SEEDS, int(room / 2))
        return folds * (2 * seeds + (FINALISTS if FINALISTS + 2 * seeds <= room else 0))

    def find_next(self) -> Run | None:
        """The next trial to make. None if there is no more, or until the playoff has ended."""
        if not self._seeds:
            return None
        board, baseline = Leaderboard(self._table), self._table.baseline
        if not (baseline and self._table.has_finished(baseline) and board.challenger):
            return None
        pair, finalists = [board.challenger, baseline], board.finalists
        playoff = self._find_missing(finalists, [0]) if len(finalists) > 1 else []
        wanted = _SEEDS_WORTH_A_PLAYOFF if self._is_auto else self._seeds
        if playoff and self._covers([*playoff, *self._find_missing(pair, range(1, wanted + 1))]):
            return playoff[0]
        begun = (trial for one in finalists for trial in self._table.confirmations(one, 0))
        if not all(trial.is_settled for trial in begun):
            return None
        for seeds in range(_FEWEST_SEEDS, self._seeds + 1):
            if runs := self._find_missing(pair, range(1, seeds + 1)):
                return runs[0] if self._covers(runs) else None
        return None

    def _find_missing(self, candidates: Sequence[Candidate], seeds: Iterable[int]) -> list[Run]:
        return [
            (candidate, repeat)
            for index, candidate in itertools.product(seeds, candidates)
            for repeat in self._table.plan.fresh_repeats(index)
            if all(trial.repeat != repeat for trial in candidate.confirmations)
        ]

    def _covers(self, runs: Sequence[Run]) -> bool:
        return self._budget.covers(len(runs)) and self._deadline.covers(len(runs))

"""Freeing the disk of weights that a sweep no longer needs."""

import shutil
from collections.abc import Iterable

from runner.core.status import Status
from runner.store.folder import MODEL, SAVED_MODEL
from runner.sweep.ranking import pareto_front, ranked
from runner.sweep.trial_table import Ledger, Trial
from runner.utils.files import remove


class Tidier:
    def __init__(self, ledger: Ledger, keep_top: int | None) -> None:
        self._ledger, self._keep_top = ledger, keep_top
        self._emptied: set[Trial] = set()

    def tidy(self, trials: Iterable[Trial]) -> None:
        """Thin out these trials' checkpoints, and empty all that are out of the top."""
        for trial in trials:
            # A post-mortem starts from a checkpoint before the last.
            if trial.status.is_final and trial.status is not Status.DIVERGED:
                trial.folder.checkpoints.keep_only(trial.step, trial.best_step)
        if self._keep_top is None:
            return
        ledger = self._ledger
        spared = pareto_front(ledger) if len(ledger.objectives) > 1 else []
        complete = [each for each in ranked(ledger) if ledger.is_complete(each)]
        for candidate in complete[self._keep_top :]:
            for trial in () if candidate in spared else set(candidate.trials) - self._emptied:
                # If they are ever wanted again, the trial is trained anew, to the same bits.
                shutil.rmtree(trial.folder.checkpoints.folder, ignore_errors=True)
                for name in (MODEL, SAVED_MODEL):
                    remove(trial.folder.path / name)
                self._emptied.add(trial)

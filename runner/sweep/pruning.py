"""Ending trials that fall behind, by Optuna's rules, on the objective at each evaluation."""

from dataclasses import dataclass

import optuna
from optuna.trial import TrialState

from runner.config.settings import SweepSettings
from runner.store import journal
from runner.sweep.search import new_study
from runner.sweep.trial_table import Ledger, Trial

_ONE_IN_SO_MANY_GO_ON = 3
_TRIALS_BEFORE_A_MEDIAN = 5


@dataclass
class _Watch:
    trial: optuna.Trial
    read: int = 0
    """Bytes of the journal."""
    evaluations: int = 0
    step: int = 0


class Pruner:
    """Judges each config by its first seed, so that more seeds do not make pruning harsher."""

    def __init__(self, ledger: Ledger, settings: SweepSettings) -> None:
        rule: optuna.pruners.BasePruner
        if settings.prune == "asha":
            rule = optuna.pruners.SuccessiveHalvingPruner(
                settings.prune_after, _ONE_IN_SO_MANY_GO_ON
            )
        else:
            rule = optuna.pruners.MedianPruner(_TRIALS_BEFORE_A_MEDIAN, settings.prune_after)
        self._objective = ledger.objectives[0]
        self._study = new_study(
            [self._objective], pruner=rule, sampler=optuna.samplers.RandomSampler()
        )
        self._watches: dict[Trial, _Watch] = {}
        for trial in ledger.trials:
            self.is_behind(trial)
            if trial.is_settled:
                self.close(trial)

    def is_behind(self, trial: Trial) -> bool:
        """Take in what a trial has recorded since the last look, and judge it."""
        if trial is not trial.candidate.trials[0]:
            return False
        if trial not in self._watches:
            self._watches[trial] = _Watch(self._study.ask())
        watch, is_behind = self._watches[trial], False
        lines = journal.whole_lines(trial.folder.journal, watch.read)
        watch.read += len(lines)
        for entry in journal.parse(lines):
            if self._objective.metric in entry.metrics and entry.step > watch.step:
                watch.step, watch.evaluations = entry.step, watch.evaluations + 1
                watch.trial.report(entry.metrics[self._objective.metric], watch.evaluations)
                is_behind = watch.trial.should_prune() or is_behind
        return is_behind

    def close(self, trial: Trial) -> None:
        self.is_behind(trial)
        if watch := self._watches.pop(trial, None):
            if trial in trial.candidate.successes:
                self._study.tell(watch.trial, trial.scores[0])
            else:
                self._study.tell(watch.trial, state=TrialState.PRUNED)

"""Pruning as sweeps stored without a `pruning_rule` began with it, and so go on with it.

Optuna's pruners judge a config by the latest value of its first seed, and stop it for good.
"""

from dataclasses import dataclass

import optuna
from optuna.pruners import BasePruner, MedianPruner, SuccessiveHalvingPruner
from optuna.samplers import RandomSampler
from optuna.trial import TrialState

from runner.config.settings import SweepSettings
from runner.store import journal
from runner.sweep.asha import REDUCTION_FACTOR
from runner.sweep.pruning import STARTUP_CONFIGS, Pruner
from runner.sweep.search import new_study
from runner.sweep.trial_table import Trial, TrialTable


@dataclass
class _Progress:
    trial: optuna.Trial
    read: int = 0
    """How many bytes of the journal have been read."""
    evaluations: int = 0
    step: int = 0


class OptunaPruner(Pruner):
    def __init__(self, table: TrialTable, settings: SweepSettings) -> None:
        rule: BasePruner
        if settings.prune == "asha":
            rule = SuccessiveHalvingPruner(settings.prune_after, REDUCTION_FACTOR)
        else:
            rule = MedianPruner(STARTUP_CONFIGS, settings.prune_after)
        self._metric = table.objective.metric
        self._study = new_study([table.objective], pruner=rule, sampler=RandomSampler())
        self._progress: dict[Trial, _Progress] = {}
        for trial in table.trials:
            self.is_behind(trial)
            self.after_stop(trial)

    def after_evaluation(self, trial: Trial) -> None:
        """If a trial has fallen behind, ask every unfinished seed of its config to stop."""
        if not trial.is_settled and self.is_behind(trial):
            for sibling in trial.candidate.trials:
                if not sibling.is_settled:
                    sibling.folder.request("prune")

    def is_behind(self, trial: Trial) -> bool:
        """Report a trial's new evaluations to Optuna, and ask whether to prune it."""
        if trial is not trial.candidate.trials[0]:
            return False
        if trial not in self._progress:
            self._progress[trial] = _Progress(self._study.ask())
        progress, is_behind = self._progress[trial], False
        lines = journal.whole_lines(trial.folder.journal, progress.read)
        progress.read += len(lines)
        for entry in journal.parse(lines):
            if self._metric in entry.metrics and entry.step > progress.step:
                progress.step, progress.evaluations = entry.step, progress.evaluations + 1
                progress.trial.report(entry.metrics[self._metric], progress.evaluations)
                is_behind = progress.trial.should_prune() or is_behind
        return is_behind

    def after_stop(self, trial: Trial) -> None:
        if not trial.is_settled:
            return
        self.is_behind(trial)
        if progress := self._progress.pop(trial, None):
            if trial in trial.candidate.successes:
                self._study.tell(progress.trial, trial.scores[0])
            else:
                self._study.tell(progress.trial, state=TrialState.PRUNED)

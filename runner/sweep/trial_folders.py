"""Making a trial's folder ready for a worker, and deleting weights that are no longer needed."""

import shutil
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from runner.config.compose import accepts
from runner.config.config import Config
from runner.config.overrides import Override, key_of
from runner.config.resuming import FREE
from runner.config.tree import differences, is_under
from runner.core.status import Status
from runner.errors import ConfigError
from runner.store.folder import MODEL, SAVED_MODEL, Folder, SweepFolder
from runner.store.provenance import Place, Provenance
from runner.sweep.plan import engine_key
from runner.sweep.ranking import pareto_front, ranked
from runner.sweep.space import THE_SWEEPS_OWN, Repeat, label_of, words_for
from runner.sweep.trial_table import Candidate, Trial, TrialTable
from runner.utils.files import is_disk_full, remove


@dataclass(frozen=True)
class TrialFolders:
    sweep: SweepFolder
    trial_table: TrialTable
    provenance: Provenance
    pins: Mapping[str, Any]
    """What the sweep decides for its trials, as opposed to what each works out for itself."""
    sharing: int

    def create(self, candidate: Candidate, repeat: Repeat) -> Trial:
        plan, number = self.trial_table.plan, self.trial_table.next_number
        config = plan.trial_config(candidate.point, repeat).updated(self.pins)
        varied = candidate.point | {
            key: value for key, value in repeat.settings.items() if key in plan.axes
        }
        place = Place(
            point=candidate.point, label=label_of(varied) or f"trial {number}", sharing=self.sharing
        )
        overrides = [*self._fixed_words(config), *words_for(varied)]
        provenance = self.provenance.model_copy(update={"place": place})
        with Folder.create(self.sweep.trial(number).path, config, overrides, provenance) as folder:
            trial = self.trial_table.add(number, folder, repeat, candidate)
        trial.engine = engine_key(config)
        return trial

    def _fixed_words(self, config: Config) -> Sequence[str]:
        """The sweep's own overrides, as far as they apply to a trial."""
        swept = self.trial_table.plan.axes
        return [
            word
            for word in self.sweep.result().overrides
            if (key := key_of(word)) not in swept
            and not is_under(key, *THE_SWEEPS_OWN)
            and accepts(config.tree, Override(key, None))
        ]

    def bring_up_to_date(self, trial: Trial, *, retry_failed: bool) -> bool:
        """Give an earlier trial what this resume has changed, and say whether it has more to do."""
        folder = trial.folder
        folder.withdraw("pause")
        if folder.is_held:  # Its job has outlived an earlier parent, on a cluster.
            return True
        stored, wanted = folder.config(), _wanted(self.trial_table, trial)
        changes = {
            key: new
            for key, _, new in differences(stored.tree, wanted.tree)
            if is_under(key, *FREE) and not is_under(key, "pinned")
        }
        if trial.status is Status.FINISHED and _length(trial, wanted) != trial.step:
            folder.withdraw("test")
            folder.update(status=Status.PAUSED, reason="its sweep was made longer")
        elif trial.status is Status.RUNNING or (
            trial.status is Status.FAILED and (retry_failed or is_disk_full(trial.reason))
        ):
            folder.update(status=Status.INTERRUPTED, reason=trial.reason or "its process died")
        if changes:
            folder.write_config(stored.updated(changes))
        trial.refresh(self.trial_table.objectives)
        return not trial.is_settled


def require_room_to_go_on(trial_table: TrialTable) -> None:
    """Raise if the sweep is given a length that some trial has already passed."""
    for trial in trial_table.trials:
        length = _length(trial, _wanted(trial_table, trial))
        if length is not None and length < trial.step:
            raise ConfigError(
                f"{trial.folder.ref} is already at step {trial.step}, so it cannot end at step "
                f"{length}. A sweep can be made longer, but not shorter."
            )


def _wanted(trial_table: TrialTable, trial: Trial) -> Config:
    return trial_table.plan.trial_config(trial.candidate.point, trial.repeat)


def _length(trial: Trial, config: Config) -> int | None:
    """A trial's length in steps, or None if it has never started and so not read its data."""
    epoch = trial.folder.config().tree.get("pinned", {}).get("steps_per_epoch")
    return config.settings.train.length(epoch) if epoch else None


class WeightsCleaner:
    def __init__(self, trial_table: TrialTable, keep_top: int | None) -> None:
        self._trial_table, self._keep_top = trial_table, keep_top
        self._emptied: set[Trial] = set()

    def tidy(self, trials: Iterable[Trial]) -> None:
        """Thin out these trials' checkpoints, and empty all that are out of the top."""
        for trial in trials:
            # A post-mortem starts from a checkpoint before the last.
            if trial.status.is_final and trial.status is not Status.DIVERGED:
                trial.folder.checkpoints.keep_only(trial.step, trial.best_step)
        if self._keep_top is None:
            return
        trial_table = self._trial_table
        spared = pareto_front(trial_table) if len(trial_table.objectives) > 1 else []
        complete = [
            candidate for candidate in ranked(trial_table) if trial_table.is_complete(candidate)
        ]
        for candidate in complete[self._keep_top :]:
            for trial in () if candidate in spared else set(candidate.trials) - self._emptied:
                # If they are ever wanted again, the trial is retrained, with identical results.
                shutil.rmtree(trial.folder.checkpoints.folder, ignore_errors=True)
                for name in (MODEL, SAVED_MODEL):
                    remove(trial.folder.path / name)
                self._emptied.add(trial)

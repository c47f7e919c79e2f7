"""Making a trial's folder ready for a worker, and deleting weights that are no longer needed."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from runner.config.compose import accepts
from runner.config.config import Config
from runner.config.overrides import Override, key_of, merged_words
from runner.config.resuming import FREE, LENGTHS
from runner.config.tree import differences, is_under
from runner.core.status import Status
from runner.errors import ConfigError, ReasonCode
from runner.store.copies import COPIES
from runner.store.folder import MODEL, SAVED_MODEL, STAGES, Folder, SweepFolder
from runner.store.provenance import Provenance, TrialPosition
from runner.sweep.folds import FOLDS, has_added_folds
from runner.sweep.ranking import Leaderboard
from runner.sweep.space import SEED, SWEEP_WIDE, Repeat, trial_name, words_for
from runner.sweep.trial_table import Candidate, Trial, TrialTable
from runner.utils.files import remove
from runner.workers.jobs import Train

_ALWAYS_RETRIED = (ReasonCode.DISK_FULL, ReasonCode.DATA_CHANGED)


@dataclass(frozen=True)
class TrialFolders:
    sweep: SweepFolder
    table: TrialTable
    provenance: Provenance
    pins: Mapping[str, Any]
    """What the sweep decides for its trials, as opposed to what each works out for itself."""
    sharing: int
    keep_top: int | None
    _emptied: set[Trial] = field(default_factory=set)

    def create(
        self, candidate: Candidate, repeat: Repeat, number: int, *, is_confirmation: bool = False
    ) -> Trial:
        plan = self.table.plan
        config = plan.trial_config(candidate.point, repeat).with_values(self.pins)
        swept = {key: value for key, value in repeat.settings.items() if key in plan.axes}
        swept |= {SEED: repeat.seed} if is_confirmation else {}
        place = TrialPosition(
            point=candidate.point,
            label=trial_name(number, candidate.settings | swept),
            sharing=self.sharing,
            is_confirmation=is_confirmation,
        )
        overrides = merged_words(self._fixed_words(config), words_for(candidate.point | swept))
        provenance = self.provenance.model_copy(update={"place": place})
        with Folder.create(self.sweep.trial(number).path, config, overrides, provenance) as folder:
            trial = self.table.add(Trial(number, folder, repeat, candidate, is_confirmation))
        trial.is_new = True
        return trial

    def _fixed_words(self, config: Config) -> Sequence[str]:
        """The sweep's own overrides, as far as they apply to a trial."""
        swept = self.table.plan.axes.keys() - set(self.table.plan.around)
        added = [f"data.folds={FOLDS}"] if has_added_folds(self.table.plan) else []
        return [
            word
            for word in (*self.sweep.result().overrides, *added)
            if (key := key_of(word)) not in swept
            and not is_under(key, *SWEEP_WIDE)
            and accepts(config.tree, Override(key, None))
        ]

    def bring_up_to_date(self, trial: Trial, *, retry_failed: bool) -> bool:
        """Give an earlier trial what this resume has changed, and say whether it has more to do."""
        folder = trial.folder
        folder.withdraw("pause")
        Train(folder.path).reinstate()
        if folder.is_held:  # Its job has outlived an earlier parent, on a cluster.
            return True
        stored, wanted = folder.config(), _planned_config(self.table, trial)
        changes = {
            key: new
            for key, _, new in differences(stored.tree, wanted.tree)
            if is_under(key, *FREE) and not is_under(key, "pinned")
        }
        is_retried = trial.status is Status.FAILED and (
            retry_failed or trial.reason_code in _ALWAYS_RETRIED
        )
        if trial.status is Status.FINISHED and _length(trial, wanted) not in (None, trial.step):
            folder.withdraw("test")
            folder.update(status=Status.PAUSED, reason="its sweep was made longer")
        elif trial.status is Status.RUNNING or is_retried:
            folder.update(status=Status.INTERRUPTED, reason=trial.reason or "its process died")
        if changes:
            folder.write_config(stored.with_values(changes))
        trial.refresh(self.table.objectives)
        return not trial.is_at_rest

    def tidy(self, trials: Iterable[Trial], *, spares_finalists: bool = False) -> None:
        """Thin out these trials' checkpoints, and delete the weights of all outside the top."""
        for trial in trials:
            # A post-mortem starts from a checkpoint before the last.
            if trial.status.is_final and trial.status is not Status.DIVERGED:
                trial.folder.checkpoints.keep_only(trial.step, trial.best_step)
        if self.keep_top is None:
            return
        board = Leaderboard(self.table)
        for candidate in list(filter(self.table.is_complete, board.ranked))[self.keep_top :]:
            may_yet_win = candidate in (*board.finalists, self.table.baseline)
            if candidate in board.front or (spares_finalists and may_yet_win):
                continue
            ended = (trial for trial in candidate.confirmations if trial.is_settled)
            for trial in {*candidate.trials, *ended} - self._emptied:
                # If they are ever wanted again, the trial is retrained, with identical results.
                remove(trial.folder.checkpoints.folder)
                for name in (MODEL, SAVED_MODEL, COPIES):
                    remove(trial.folder.path / name)
                for ending in (trial.folder.path / STAGES).glob("*.npz"):
                    remove(ending)
                self._emptied.add(trial)


def require_not_shortened(table: TrialTable) -> None:
    """Raise if the sweep is given a length that some trial has already passed."""
    for trial in table.trials:
        length = _length(trial, _planned_config(table, trial))
        if length is not None and length < trial.step:
            raise ConfigError(
                f"{trial.folder.ref} is already at step {trial.step}, so it cannot end at step "
                f"{length}. A sweep can be made longer, but not shorter."
            )


def _planned_config(table: TrialTable, trial: Trial) -> Config:
    return table.plan.trial_config(trial.candidate.point, trial.repeat)


def _length(trial: Trial, config: Config) -> int | None:
    """A trial's length in steps, or None if that is not known, as before it has read its data."""
    stored = trial.folder.config()
    if config.settings.script:  # Its calls of `fit` have lengths of their own.
        if all(stored.value(key) == config.value(key) for key in LENGTHS):
            return None
        if any((trial.folder.path / STAGES).glob("2.*")):
            raise ConfigError(
                f"{trial.folder.ref} has gone on from its first call of fit, which so cannot get "
                "another length. Use rerun."
            )
    epoch = stored.tree.get("pinned", {}).get("steps_per_epoch")
    return config.settings.train.length(epoch) if epoch else None

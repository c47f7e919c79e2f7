"""Making a trial's folder ready for a worker."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass

from runner.config.compose import accepts
from runner.config.config import Config
from runner.config.overrides import Override
from runner.config.resuming import FREE, LENGTHS
from runner.config.tree import differences, is_under
from runner.record.folder import MODEL, Folder, SweepFolder
from runner.record.origin import Origin, Place, processor
from runner.status import Status
from runner.sweep.ledger import Candidate, Ledger, Trial
from runner.sweep.space import SEED, label_of, words_for

_NOT_A_TRIALS_OWN = ("id", "name", "home", "objective", "tracking", "sweep")


@dataclass(frozen=True)
class TrialFolders:
    sweep: SweepFolder
    ledger: Ledger
    origin: Origin
    threads: int
    sharing: int

    def create(self, candidate: Candidate, seed: int) -> Trial:
        plan, number = self.ledger.plan, self.ledger.next_number
        pins = {"pinned.threads": self.threads, "pinned.processor": processor()}
        config = plan.trial_config(candidate.point, seed).updated(pins)
        varied = candidate.point | ({SEED: seed} if SEED in plan.axes else {})
        place = Place(
            point=candidate.point, label=label_of(varied) or f"trial {number}", sharing=self.sharing
        )
        overrides = [*self._fixed_words(config), *words_for(varied)]
        origin = self.origin.model_copy(update={"place": place})
        with Folder.create(self.sweep.trial(number).path, config, overrides, origin) as folder:
            return self.ledger.add(number, folder, seed, candidate)

    def _fixed_words(self, config: Config) -> Sequence[str]:
        """The sweep's own overrides, as far as they apply to a trial."""
        swept = self.ledger.plan.axes
        pairs = (
            (word, word.partition("=")[0].lstrip("+~")) for word in self.sweep.result().overrides
        )
        return [
            word
            for word, key in pairs
            if key not in swept
            and not is_under(key, *_NOT_A_TRIALS_OWN)
            and accepts(config.tree, Override(key, None))
        ]

    def bring_up_to_date(self, trial: Trial, *, retry_failed: bool) -> bool:
        """Give an earlier trial what this resume has changed, and say whether it has more to do."""
        folder = trial.folder
        stored = folder.config()
        wanted = self.ledger.plan.trial_config(trial.candidate.point, trial.seed)
        changes = {
            key: new
            for key, _, new in differences(stored.tree, wanted.tree)
            if is_under(key, *FREE) and not is_under(key, "pinned")
        }
        is_longer = trial.status is Status.FINISHED and any(key in changes for key in LENGTHS)
        is_retried = trial.status is Status.FAILED and retry_failed
        if folder.is_held:  # Its worker has outlived an earlier parent, on a cluster.
            return True
        with folder.held():
            folder.withdraw("pause")
            if is_longer:
                # Before the config, which is the only other sign that there is more to do.
                folder.withdraw("test")
                folder.update(status=Status.PAUSED, reason="its sweep was made longer")
            elif is_retried or trial.status is Status.RUNNING:
                folder.update(status=Status.INTERRUPTED, reason=trial.reason or "its process died")
            if changes:
                folder.write_config(stored.updated(changes))
        trial.refresh(self.ledger.objectives)
        return not trial.is_settled


def keep_last_and_best(trial: Trial) -> None:
    if trial.status.is_final and trial.status is not Status.DIVERGED and trial.step:
        trial.folder.checkpoints.keep_only(trial.step, trial.best_step)


def drop_weights(trial: Trial) -> None:
    """If they are ever wanted again, the trial is trained anew, to the same bits."""
    shutil.rmtree(trial.folder.checkpoints.folder, ignore_errors=True)
    (trial.folder.path / MODEL).unlink(missing_ok=True)

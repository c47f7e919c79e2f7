"""The sweep's loop: keep the launcher busy, and take in each trial as it ends."""

import errno
import itertools
import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from runner.config.settings import SweepSettings
from runner.core.signals import Signals
from runner.core.status import EXIT_FAILED, EXIT_RUN_AGAIN, Status, Stop
from runner.run.jobs import Died, Done, Evaluated, Train
from runner.store.folder import SweepFolder
from runner.store.provenance import observe_origin, processor
from runner.sweep.display import SweepDisplay
from runner.sweep.launchers import Launcher
from runner.sweep.plan import engine_key, expected_sharing
from runner.sweep.preflight import Survey
from runner.sweep.ranking import leader
from runner.sweep.trial_folders import Tidier, TrialFolders
from runner.sweep.trial_table import Candidate, Ledger, Trial
from runner.utils.files import is_disk_full
from runner.utils.terminal import counted, say, say_rows

if TYPE_CHECKING:
    from runner.sweep.search import Pruner

_SECONDS_BETWEEN_LOOKS = 0.25
_SECONDS_BETWEEN_SAVES = 2

# For a search without a number of trials, in choosing whether XLA will pay.
_GUESSED_TRIALS = 100


@dataclass
class Scheduler:
    settings: SweepSettings
    ledger: Ledger
    folders: TrialFolders
    launcher: Launcher
    pruner: "Pruner | None"
    on_settled: Callable[[Candidate], None]
    tidier: Tidier
    display: SweepDisplay
    signals: Signals

    _running: dict[Path, Trial] = field(default_factory=dict)
    _started: float = field(default_factory=time.monotonic)
    _saved: float = field(default_factory=time.monotonic)
    _failures: int = 0
    _stop: Stop | None = None

    def run(self, unfinished: Sequence[Trial], candidates: Iterable[Candidate]) -> Stop | None:
        """Run earlier trials to their end, then every seed of every candidate, then the test.

        Returns what stopped the sweep short, if anything did.
        """
        self._work_through(itertools.chain(unfinished, self._new_trials(candidates)))
        # One that an earlier parent's job was still running has yet to hear of a new length.
        finished = (each for each in unfinished if each.status is Status.FINISHED)
        self._work_through(
            each for each in finished if self.folders.bring_up_to_date(each, retry_failed=False)
        )
        if self._stop is None and (winner := leader(self.ledger)):
            self._work_through(self._for_testing(winner))
        self.tidier.tidy(self.ledger.trials)
        return self._stop

    def _work_through(self, trials: Iterator[Trial]) -> None:
        while True:
            self._stop_if_due()
            while not self._stop and self.launcher.has_room and (trial := next(trials, None)):
                self._launch(trial)
            if not self._running:
                return
            for job, answer in self.launcher.answers(_SECONDS_BETWEEN_LOOKS):
                assert isinstance(job, Train)
                if isinstance(answer, Evaluated):
                    self._judge(self._running[job.folder])
                    self.launcher.release(job)
                else:
                    self._take_in(self._running.pop(job.folder), answer)
            self._show_progress()

    def _new_trials(self, candidates: Iterable[Candidate]) -> Iterator[Trial]:
        for candidate in candidates:
            for repeat in self.ledger.missing_repeats(candidate):
                yield self.folders.create(candidate, repeat)
            if self.settings.is_open_ended and self._is_late:
                return

    def _for_testing(self, winner: Candidate) -> Iterator[Trial]:
        for trial in winner.successes:
            if not (trial.folder.is_requested("test") and trial.tested):
                trial.folder.request("test")
                yield trial

    def _launch(self, trial: Trial) -> None:
        folder, is_tested = trial.folder, trial.status.is_success
        if trial.candidate.trials[0].folder.is_requested("prune") and not is_tested:
            if not folder.journal.exists():
                folder.end(Stop("its first seed fell behind the other trials", Status.PRUNED))
                self._take_in(trial, Done())
                return
            folder.request("prune")
        if not (trial.engine or folder.is_held):
            # From here on, a folder that still says so when its job has ended has lost its process.
            folder.begin()
        job = Train(folder.path, waits_for_verdicts=self.pruner is not None and not is_tested)
        engine, trial.engine = trial.engine or engine_key(folder.config()), None
        self.launcher.submit(job, engine, self.settings.trial_minutes)
        self._running[job.folder] = trial

    def _judge(self, trial: Trial) -> None:
        if self.pruner and not trial.is_settled and self.pruner.is_behind(trial):
            for each in trial.candidate.trials:
                if not each.is_settled:
                    each.folder.request("prune")

    def _take_in(self, trial: Trial, answer: Done | Died) -> None:
        was_only_tested = trial.status.is_success
        if isinstance(answer, Done) and is_disk_full(" ".join(answer.problems), for_all_files=True):
            # It is no fault of this trial's, and every later one would fail in the same way.
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        trial.refresh(self.ledger.objectives)
        if trial.status in (Status.RUNNING, Status.INTERRUPTED):
            self._record_loss(trial, answer)
            trial.refresh(self.ledger.objectives)
        self._failures += trial.status is Status.FAILED
        if was_only_tested and trial.status.is_success:
            return
        if trial.is_settled and not was_only_tested:
            if self.pruner:
                self.pruner.close(trial)
            self.on_settled(trial.candidate)
            self.tidier.tidy([trial])
        self.display.note(trial)

    def _record_loss(self, trial: Trial, answer: Done | Died) -> None:
        """A trial whose process died, or was stopped by someone else, cannot say that it failed."""
        if self._stop and (self.signals.stop or trial.folder.is_requested("pause")):
            trial.folder.end(Stop(self._stop.reason, Status.INTERRUPTED, self._stop.exit_code))
        else:
            cause = answer.reason if isinstance(answer, Died) else "; ".join(answer.problems)
            trial.folder.end(Stop(cause or trial.reason, Status.FAILED, EXIT_FAILED))

    def _show_progress(self) -> None:
        self.display.refresh(self._running.values())
        if time.monotonic() - self._saved >= _SECONDS_BETWEEN_SAVES:
            self._saved = time.monotonic()
            self.folders.sweep.update(**self.ledger.progress())

    @property
    def _is_late(self) -> bool:
        return time.monotonic() - self._started >= 60 * (self.settings.max_minutes or math.inf)

    def _stop_if_due(self) -> None:
        if self.signals.stop and self._stop is not self.signals.stop:
            self._stop = self.signals.stop
            self.launcher.interrupt(self._stop.exit_code - 128)
        elif self._stop is None and (stop := self._limit_reached()):
            self._stop = stop
            for trial in self._running.values():
                trial.folder.request("pause")

    def _limit_reached(self) -> Stop | None:
        settings = self.settings
        if self._failures >= (settings.max_failures or math.inf):
            return Stop(
                f"reached sweep.max_failures={settings.max_failures}", Status.FAILED, EXIT_FAILED
            )
        if self._is_late and not settings.is_open_ended:
            return Stop(
                f"used sweep.max_minutes={settings.max_minutes:g}", Status.PAUSED, EXIT_RUN_AGAIN
            )
        return None


def run_trials(
    folder: SweepFolder,
    survey: Survey,
    ledger: Ledger,
    launcher: Launcher,
    signals: Signals,
    *,
    retry_failed: bool,
) -> Stop | None:
    """Run all that the sweep still lacks. Returns what stopped it short, if anything did."""
    settings, shares = survey.settings, survey.shares
    pins, sharing = {}, 1
    if survey.plan.launcher.is_ours:
        pins = {"pinned.threads": shares.threads, "pinned.processor": processor()}
        sharing = expected_sharing(survey.plan, survey.trials or _GUESSED_TRIALS, shares.workers)
    folders = TrialFolders(folder, ledger, observe_origin(), pins, sharing)
    unfinished = [
        each for each in ledger.trials if folders.bring_up_to_date(each, retry_failed=retry_failed)
    ]
    candidates, on_settled = _proposer(survey, ledger)
    total = survey.trials_with(len(ledger.candidates))
    _say_header(survey, ledger, total)
    folder.begin(steps=total)
    pruner = None
    if settings.prune:
        from runner.sweep.search import Pruner

        pruner = Pruner(ledger, settings)
    with SweepDisplay(ledger, total) as display:
        tidier = Tidier(ledger, settings.keep_top)
        scheduler = Scheduler(
            settings, ledger, folders, launcher, pruner, on_settled, tidier, display, signals
        )
        return scheduler.run(unfinished, candidates)


def _proposer(
    survey: Survey, ledger: Ledger
) -> tuple[Iterable[Candidate], Callable[[Candidate], None]]:
    """The configs to try, those already begun first, and whom to tell when one has a result."""
    if survey.is_grid:
        for point in survey.points:
            ledger.candidate_at(point)
        return list(ledger.candidates.values()), lambda candidate: None
    from runner.sweep.search import Search

    search = Search(ledger, survey.settings)
    return itertools.chain(list(ledger.candidates.values()), search), search.tell


def _say_header(survey: Survey, ledger: Ledger, total: int | None) -> None:
    settings, shares = survey.config.settings, survey.shares
    done = sum(trial.is_settled for trial in ledger.trials)
    say(f"{settings.name}/{settings.id}", "bold")
    say_rows(
        sweep=f"{survey.settings.method} over {', '.join(survey.plan.axes) or 'nothing'}"
        + (f", pruned by {survey.settings.prune}" if survey.settings.prune else ""),
        trials=(f"{total:,}" if total else "as many as time allows")
        + (f", of which {done:,} are done" if done else ""),
        workers=f"{shares.workers}, with {counted(shares.threads, 'thread')} each"
        if survey.plan.launcher.is_ours
        else f"{survey.plan.launcher.name}, in batches of {shares.workers}",
    )

"""The sweep's loop: keep the workers busy, and take in each trial as it ends."""

import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from runner.config.settings import SweepSettings
from runner.signals import Signals
from runner.status import EXIT_FAILED, EXIT_RUN_AGAIN, Status, Stop
from runner.sweep.display import SweepDisplay
from runner.sweep.jobs import Died, Done, Evaluated, Train
from runner.sweep.ledger import Candidate, Trial
from runner.sweep.pool import Pool
from runner.sweep.ranking import leader, ranked
from runner.sweep.reuse import engine_key
from runner.sweep.trials import TrialFolders, drop_weights, keep_last_and_best

if TYPE_CHECKING:
    from runner.sweep.pruning import Pruner

_SECONDS_BETWEEN_LOOKS = 0.25


@dataclass
class Scheduler:
    settings: SweepSettings
    folders: TrialFolders
    pool: Pool
    pruner: "Pruner | None"
    on_settled: Callable[[Candidate], None]
    display: SweepDisplay
    signals: Signals

    _running: dict[Path, Trial] = field(default_factory=dict)
    _started: float = field(default_factory=time.monotonic)
    _failures: int = 0
    _stop: Stop | None = None
    _without_weights: set[Trial] = field(default_factory=set)

    def run(self, unfinished: Iterable[Trial], candidates: Iterable[Candidate]) -> Stop | None:
        """Run earlier trials to their end, and then every seed of every candidate.

        Returns what stopped the sweep, if anything did.
        """
        self._work_through(itertools.chain(unfinished, self._new_trials(candidates)))
        if self._stop is None and (winner := leader(self.folders.ledger)):
            self._work_through(self._for_testing(winner))
        return self._stop

    def _work_through(self, trials: Iterator[Trial]) -> None:
        while True:
            while self.pool.has_room and not self._is_stopping() and (trial := next(trials, None)):
                self._launch(trial)
            if not self._running:
                return
            for job, answer in self.pool.answers(_SECONDS_BETWEEN_LOOKS):
                assert isinstance(job, Train)
                if isinstance(answer, Evaluated):
                    self._judge(self._running[job.folder])
                else:
                    self._take_in(self._running.pop(job.folder), answer)
            self._is_stopping()
            self.display.refresh(self._running.values())

    def _new_trials(self, candidates: Iterable[Candidate]) -> Iterator[Trial]:
        for candidate in candidates:
            for seed in self.folders.ledger.missing_seeds(candidate):
                trial = self.folders.create(candidate, seed)
                if candidate.has(Status.PRUNED):
                    trial.folder.end(
                        Stop("its first seed fell behind the other trials", Status.PRUNED)
                    )
                    self._take_in(trial, Done())
                else:
                    yield trial
            if self.settings.trials is None and self.settings.method != "grid" and self._is_late:
                return  # Time was this search's whole budget.

    def _for_testing(self, winner: Candidate) -> Iterator[Trial]:
        for trial in winner.successes:
            if not trial.folder.is_requested("test") or not trial.tested:
                trial.folder.request("test")
                yield trial

    def _launch(self, trial: Trial) -> None:
        is_judged = self.pruner is not None and not trial.status.is_success
        job = Train(trial.folder.path, waits_for_verdicts=is_judged)
        self.pool.submit(job, engine_key(trial.folder.config()), self.settings.trial_minutes)
        self._running[job.folder] = trial

    def _judge(self, trial: Trial) -> None:
        if self.pruner and self.pruner.is_behind(trial):
            for each in trial.candidate.trials:
                if not each.is_settled:
                    each.folder.request("prune")

    def _take_in(self, trial: Trial, answer: Done | Died) -> None:
        was_settled = trial.is_settled
        self._record_if_lost(trial, answer)
        trial.refresh(self.folders.ledger.objectives)
        self._failures += trial.status is Status.FAILED
        if was_settled and trial.status.is_success:  # It was only tested.
            return
        if trial.is_settled:
            if self.pruner:
                self.pruner.close(trial)
            self.on_settled(trial.candidate)
            keep_last_and_best(trial)
            self._thin_weights()
        self.display.note(trial)

    def _record_if_lost(self, trial: Trial, answer: Done | Died) -> None:
        """A trial whose process died, or was told to stop by someone else, cannot say it failed."""
        result = trial.folder.result()
        cause = answer.reason if isinstance(answer, Died) else next(iter(answer.problems), "")
        has_spoken = result.status is not Status.RUNNING and not (
            cause and result.status is Status.INTERRUPTED
        )
        if self.signals.stop:
            if not has_spoken:
                trial.folder.end(self.signals.stop)
        elif not has_spoken or result.status is Status.INTERRUPTED:
            trial.folder.end(Stop(cause or result.reason, Status.FAILED, EXIT_FAILED))

    def _thin_weights(self) -> None:
        if self.settings.keep_top is None:
            return
        ledger = self.folders.ledger
        complete = [each for each in ranked(ledger) if ledger.is_complete(each)]
        for candidate in complete[self.settings.keep_top :]:
            for trial in set(candidate.trials) - self._without_weights:
                drop_weights(trial)
                self._without_weights.add(trial)

    @property
    def _is_late(self) -> bool:
        return time.monotonic() - self._started >= 60 * (self.settings.max_minutes or math.inf)

    def _is_stopping(self) -> bool:
        """Whether to launch no more. The first time, the running trials are told to stop too."""
        if self.signals.stop and self._stop is not self.signals.stop:
            self._stop = self.signals.stop
            self.pool.interrupt(self._stop.exit_code - 128)
        if self._stop is None and (stop := self._limit_reached()):
            self._stop = stop
            for trial in self._running.values():
                trial.folder.request("pause")
        return self._stop is not None

    def _limit_reached(self) -> Stop | None:
        settings = self.settings
        if self._failures >= (settings.max_failures or math.inf):
            return Stop(
                f"reached sweep.max_failures={settings.max_failures}", Status.FAILED, EXIT_FAILED
            )
        if self._is_late and (settings.method == "grid" or settings.trials):
            return Stop(
                f"used sweep.max_minutes={settings.max_minutes:g}", Status.PAUSED, EXIT_RUN_AGAIN
            )
        return None

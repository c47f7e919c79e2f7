"""The sweep's loop: keep the launcher busy, and record each trial as it ends."""

import errno
import itertools
import math
import os
import re
import signal
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from runner.config.settings import SweepSettings
from runner.core.signals import Signals
from runner.core.status import EXIT_FAILED, EXIT_RUN_AGAIN, Status, Stop
from runner.errors import ConfigError, ReasonCode
from runner.scripts.view import collect_outputs
from runner.store.folder import MODEL, SIGNATURE, SweepFolder
from runner.store.provenance import observe_provenance
from runner.sweep.budget import Budget
from runner.sweep.checks import find_script_mismatch
from runner.sweep.confirmation import Confirmation, count_seeds
from runner.sweep.deadline import Deadline
from runner.sweep.display import SweepDisplay, say_header
from runner.sweep.preflight import Preflight
from runner.sweep.pruning import Asha, Median, Pruner
from runner.sweep.ranking import Leaderboard
from runner.sweep.routing import graph_key, order_by_affinity
from runner.sweep.space import Repeat
from runner.sweep.trial_folders import TrialFolders
from runner.sweep.trial_table import Candidate, Trial, TrialTable
from runner.workers.jobs import NEVER_PROMOTED, SECONDS_TO_ANSWER, Died, Done, Evaluated, Train
from runner.workers.launchers import Launcher

if TYPE_CHECKING:
    from runner.sweep.search import Search

_POLL_SECONDS = 0.25
_SECONDS_BETWEEN_SAVES = 2
_SECONDS_BETWEEN_WRITES = 2
# Of a script that has never worked.
_MOST_LIKE_FAILURES, _MOST_FAILURES = 3, 8


@dataclass
class Scheduler:
    settings: SweepSettings
    table: TrialTable
    folders: TrialFolders
    launcher: Launcher
    search: "Search | None"
    deadline: Deadline
    display: SweepDisplay
    signals: Signals
    grid: Sequence[Candidate]
    """In its order. A search has none."""
    is_script: bool

    _running: dict[Path, Trial] = field(default_factory=dict)
    _saved: float = field(default_factory=time.monotonic)
    _failed: list[Trial] = field(default_factory=list)
    _stop: Stop | None = None
    _is_late: bool = False
    """Whether the present part of the sweep has run out of time."""
    _cancel_at: float = math.inf

    def __post_init__(self) -> None:
        table, settings = self.table, self.settings
        self.budget = Budget(table, settings)
        self.confirmation = Confirmation(table, settings, self.budget, self.deadline)
        self.pruner = Median(table, settings) if settings.prune == "median" else Pruner()
        if settings.prune == "asha":
            self.pruner = Asha(table, settings, self._may_go_on)

    def run(self, unfinished: Sequence[Trial]) -> Stop | None:
        """Run earlier trials to their end, then the new ones, those that confirm, and the test.

        Returns what stopped the sweep short, if anything did.
        """
        self._train(iter(unfinished))
        # A trial that was still running from an earlier start has not been given a new length yet.
        finished = (trial for trial in unfinished if trial.status is Status.FINISHED)
        if not self._is_late:
            self._train(
                one for one in finished if self.folders.bring_up_to_date(one, retry_failed=False)
            )
        is_cut = self._is_late
        if self._stop is None and (is_cut or all(one.is_at_rest for one in self.table.trials)):
            self._prune_waiting()
            self._work_through(self._create_confirmation, lambda: self.deadline.end_before(0))
            is_cut |= self._is_late
        if self._stop is None and (winner := Leaderboard(self.table).leader):
            untested = self._request_tests(winner)
            end = max(self.deadline.end, time.monotonic()) + SECONDS_TO_ANSWER
            self._work_through(lambda: next(untested, None), lambda: end)
            if is_cut and not (self._stop or self._is_late):  # As planned, so it is no pause.
                code = EXIT_FAILED if self.table.counts()[Status.FAILED] else 0
                self._stop = Stop(self._out_of_time.reason, Status.FINISHED, code)
        self.folders.tidy(self.table.trials)
        return self._stop or (self._out_of_time if is_cut or self._is_late else None)

    def _train(self, begun: Iterator[Trial]) -> None:
        self._work_through(
            lambda: (
                next(begun, None)
                or self.pruner.promote(is_closing=False)
                or next(self._new, None)
                or (None if self.budget.is_provisional else self.pruner.promote(is_closing=True))
            ),
            lambda: self.deadline.end_before(self.confirmation.reserve),
        )

    def _may_go_on(self, candidate: Candidate | None) -> bool:
        """Whether a config, or a new one, could be trained in full in time, and on budget."""
        if not (self.settings.budget or self.deadline.is_planned):
            return True
        table, reserve = self.table, self.confirmation.reserve
        rivals = list(filter(table.may_win, table.candidates.values()))
        # However late it is, a search needs a winner.
        is_needed = not any(map(table.has_finished, rivals)) and bool(candidate or not rivals)
        share = self.budget.share_left(candidate)
        is_in_time = is_needed or self.deadline.covers(len(table.plan.repeats), share, reserve)
        return is_in_time and self.budget.covers_search(candidate, reserve)

    def _work_through(
        self, next_trial: Callable[[], Trial | None], end: Callable[[], float]
    ) -> None:
        """Until no trial is left, or the moment that `end` gives. The first start in any case."""
        self._is_late, self._cancel_at = False, math.inf
        while True:
            self._stop_if_due()
            is_broken = self._is_script_broken()  # Unless a running trial shows otherwise.
            while not (self._stop or self._is_late or is_broken) and self.launcher.has_room:
                if not (trial := next_trial()):
                    break
                self._launch(trial)
            if not self._running:
                if is_broken and not self._stop:
                    reason = f"the script failed in every trial: {self._failed[-1].reason}"
                    self._stop = Stop(reason, Status.FAILED, EXIT_FAILED)
                return
            for job, answer in self.launcher.answers(_POLL_SECONDS):
                assert isinstance(job, Train)
                if isinstance(answer, Evaluated):
                    self.pruner.after_evaluation(self._running[job.folder])
                    self.launcher.release(job)
                else:
                    self._record_end(self._running.pop(job.folder), answer)
            if not self._is_late and time.monotonic() >= end():
                self._run_out_of_time()
            self._cancel_silent_trials()
            self._show_progress()

    @property
    def _has_only_failed(self) -> bool:
        ended = (trial for trial in self.table.trials if trial.is_at_rest)
        return bool(self._failed) and all(trial.status is Status.FAILED for trial in ended)

    def _is_script_broken(self) -> bool:
        """Whether its trials have all failed, and no swept value can be to blame."""
        if not (self.is_script and self._has_only_failed) or self.settings.max_failures:
            return False
        points = [trial.candidate.point for trial in self._failed]
        is_suspect = any(
            axis.dimension.size > 1 and all(one.get(key) == points[0].get(key) for one in points)
            for key, axis in self.table.plan.axes.items()
            if key in self.table.plan.varied
        )
        # Shapes and paths differ from trial to trial.
        is_alike = len({re.sub(r"\d+", "", trial.reason) for trial in self._failed}) == 1
        return (
            len(points) >= (_MOST_LIKE_FAILURES if is_alike else _MOST_FAILURES) and not is_suspect
        )

    @cached_property
    def _new(self) -> Iterator[Trial | None]:
        """None stands for a search that has no room for a new config, which may change."""
        yield from self._create_grid_trials()
        known = deque(self.table.candidates.values())
        while known or self.search:
            candidate = known.popleft() if known else None
            if self.search and not candidate and self._may_go_on(None):
                candidate = self.search.draw()
            if candidate is None:
                yield None
                continue
            for repeat in self.table.missing_repeats(candidate):
                yield self.folders.create(candidate, repeat, self.table.next_number)

    def _create_confirmation(self) -> Trial | None:
        run = self.confirmation.find_next()
        return run and self.folders.create(*run, self.table.next_number, is_confirmation=True)

    def _create_grid_trials(self) -> Iterator[Trial]:
        """They are numbered in the grid's order, whichever order suits the workers."""
        table = self.table
        missing = [(each, repeat) for each in self.grid for repeat in table.missing_repeats(each)]
        numbered = deque(
            (*each, number) for each, number in zip(missing, table.free_numbers(), strict=False)
        )
        if self.is_script:
            # The far end has other values, so it tells a broken script from a bad value soonest.
            ordered: Iterator[tuple[Candidate, Repeat, int]] = (
                numbered.pop() if self._has_only_failed else numbered.popleft() for _ in missing
            )
        else:
            # A pruner's verdicts depend on the order, so then that is kept.
            keyed = (
                ("" if self.settings.prune else graph_key(each[0].point), each) for each in numbered
            )
            ordered = order_by_affinity(keyed, self.launcher.affinity)
        return itertools.starmap(self.folders.create, ordered)

    def _prune_waiting(self) -> None:
        for trial in self.table.trials:
            if trial.is_waiting and not trial.is_settled:
                trial.folder.end(NEVER_PROMOTED)
                trial.refresh(self.table.objectives)

    def _request_tests(self, winner: Candidate) -> Iterator[Trial]:
        """A script has no test split. It runs again only for a model that `keep_top` deleted."""
        for trial in winner.successes:
            if self.is_script:
                path = trial.folder.path
                if (path / SIGNATURE).exists() and not (path / MODEL).exists():
                    yield trial
            elif not (trial.folder.is_requested("test") and trial.tested):
                trial.folder.request("test")
                yield trial

    def _launch(self, trial: Trial) -> None:
        folder, is_tested = trial.folder, trial.status.is_success
        siblings = trial.candidate.trials
        if not is_tested and any(one.folder.is_requested("prune") for one in siblings):
            if not folder.journal.exists():
                folder.end(Stop("its config fell behind with other seeds or folds", Status.PRUNED))
                self._record_end(trial, Done())
                return
            folder.request("prune")
        if not is_tested:
            trial.status, trial.reason, trial.reason_code = Status.RUNNING, "", None
            self.pruner.before_launch(trial)
        if not (trial.is_new or folder.is_held):
            # From here on, a folder that still says so when its job has ended has lost its process.
            folder.begin()
        job = Train(folder.path, waits_for_verdicts=bool(self.settings.prune) and not is_tested)
        if is_tested:  # It may have finished just as it was told to stop.
            folder.withdraw("pause")
            job.reinstate()
        trial.is_new = False
        self.launcher.submit(job, graph_key(trial.candidate.point), self.settings.trial_minutes)
        self._running[job.folder] = trial

    def _record_end(self, trial: Trial, answer: Done | Died) -> None:
        self.display.show_warnings(trial)
        was_only_tested, earlier = trial.status.is_success, Stop(trial.reason, trial.status)
        if isinstance(answer, Done) and answer.is_disk_full:
            # It is no fault of this trial's, and every later one would fail in the same way.
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        trial.refresh(self.table.objectives)
        if trial.status in (Status.RUNNING, Status.INTERRUPTED):
            self._record_loss(trial, answer, earlier if was_only_tested else None)
            trial.refresh(self.table.objectives)
        if trial.status is Status.FAILED and trial.reason_code is ReasonCode.DATA_CHANGED:
            self._stop_for_the_data(trial, earlier if was_only_tested else None)
            return
        is_scored = self.is_script and trial.is_at_rest and not trial.has_failed
        if is_scored and (mismatch := find_script_mismatch(trial, self.table)):
            stop = Stop(mismatch, Status.FAILED, ConfigError.exit_code)
            trial.folder.end(stop, best={})
            trial.refresh(self.table.objectives)
            self._pause(stop)
        if trial.status is Status.FAILED:
            self._failed.append(trial)
        if self.is_script:
            self._check_objective(trial)
        if was_only_tested and trial.status.is_success:
            return
        if self.settings.prune:
            self.table.evaluations(trial).update()
        if trial.is_settled and not was_only_tested:
            self.folders.tidy([trial], spares_finalists=bool(count_seeds(self.settings)))
        self.display.note(trial)

    def _check_objective(self, trial: Trial) -> None:
        """Only a script's trials tell what there is to rank them by."""
        table = self.table
        if table.follow_objective():
            self.folders.sweep.update(**table.progress())  # Later trials read it from there.
        if any(one.scores[0] is not None for one in table.trials if one.status.is_success):
            return
        if trial.reason_code is ReasonCode.NO_OBJECTIVE:
            self._pause(Stop(trial.reason, Status.FAILED, trial.exit_code))
        elif self.settings.method == "tpe" and trial.status.is_success:
            reason = f"the search has no {table.objective.metric} to go by. Set objective.metric"
            self._pause(Stop(reason, Status.FAILED, EXIT_FAILED))

    def _stop_for_the_data(self, trial: Trial, earlier: Stop | None) -> None:
        """Pause the sweep, since every later trial would fail in the same way."""
        stop = Stop(trial.reason, Status.PAUSED, trial.exit_code, trial.reason_code)
        trial.folder.end(earlier or stop)
        trial.refresh(self.table.objectives)
        self._pause(stop)

    def _pause(self, stop: Stop | None) -> None:
        self._stop = self._stop or stop
        for trial in self._running.values():
            trial.folder.request("pause")

    def _record_loss(self, trial: Trial, answer: Done | Died, earlier: Stop | None) -> None:
        """A trial whose process died, or was stopped by someone else, cannot say that it failed."""
        stop = self._stop or (self._out_of_time if self._is_late else None)
        if stop and (self.signals.stop or trial.folder.is_requested("pause")):
            trial.folder.end(earlier or Stop(stop.reason, Status.INTERRUPTED, stop.exit_code))
        else:
            cause = answer.reason if isinstance(answer, Died) else "; ".join(answer.problems)
            trial.folder.end(Stop(cause or trial.reason, Status.FAILED, EXIT_FAILED))
        if self.is_script and not trial.folder.is_held:  # It could not tidy up after itself.
            working = Path(trial.folder.config().value("script._folder_"))
            collect_outputs(trial.folder.path / "outputs", working)

    def _show_progress(self) -> None:
        self.display.refresh(self._running.values())
        if time.monotonic() - self._saved >= _SECONDS_BETWEEN_SAVES:
            self._saved = time.monotonic()
            self.folders.sweep.update(**self.table.progress())

    def _stop_if_due(self) -> None:
        failures = self.settings.max_failures
        if (stop := self.signals.stop) and self._stop is not stop:
            self._stop, number = stop, stop.exit_code - 128
            self.launcher.interrupt(number)
            if number != signal.SIGINT:  # Whoever is at the keyboard decides how long to wait.
                self._cancel_at = min(self._cancel_at, time.monotonic() + SECONDS_TO_ANSWER)
        elif self._stop is None and len(self._failed) >= (failures or math.inf):
            self._pause(Stop(f"reached sweep.max_failures={failures}", Status.FAILED, EXIT_FAILED))

    @property
    def _out_of_time(self) -> Stop:
        reason = f"used sweep.max_minutes={self.settings.max_minutes:g}"
        return Stop(reason, Status.PAUSED, EXIT_RUN_AGAIN)

    def _run_out_of_time(self) -> None:
        self._is_late = True
        self._cancel_at = min(self._cancel_at, time.monotonic() + SECONDS_TO_ANSWER)
        self._pause(None if self.deadline.is_planned else self._out_of_time)

    def _cancel_silent_trials(self) -> None:
        """End those that were told to stop and have not, unless they are writing a checkpoint."""
        if time.monotonic() >= self._cancel_at:
            for path, trial in self._running.items():
                if not _is_being_written(trial.folder.checkpoints.folder):
                    Train(path).cancel()


def _is_being_written(folder: Path) -> bool:
    try:
        changed = max((file.stat().st_mtime for file in folder.glob("*")), default=0)
    except FileNotFoundError:  # One has just been renamed.
        return True
    return abs(time.time() - changed) < _SECONDS_BETWEEN_WRITES


def run_trials(
    folder: SweepFolder,
    preflight: Preflight,
    table: TrialTable,
    launcher: Launcher,
    signals: Signals,
    started: float,
    *,
    retry_failed: bool,
) -> Stop | None:
    """Run all that the sweep still lacks. Returns what stopped it short, if anything did."""
    settings, pins, sharing = preflight.settings, preflight.pins, preflight.sharing
    folders = TrialFolders(folder, table, observe_provenance(), pins, sharing, settings.keep_top)
    unfinished = [
        trial
        for trial in table.trials
        if folders.bring_up_to_date(trial, retry_failed=retry_failed)
    ]
    search, grid = None, []
    if preflight.is_grid:
        grid = list(dict.fromkeys(map(table.candidate_at, preflight.points)))
    else:
        from runner.sweep.search import Search

        search = Search(table, settings)
    total = preflight.trials_with(len(table.candidates))
    say_header(preflight, table, total)
    folder.begin(steps=total, objective=table.objective)
    with SweepDisplay(table, total, preflight.warn_once) as display:
        scheduler = Scheduler(
            settings,
            table,
            folders,
            launcher,
            search,
            Deadline(table, settings, started, preflight.shares.workers),
            display,
            signals,
            grid,
            is_script=bool(preflight.config.settings.script),
        )
        return scheduler.run(unfinished)

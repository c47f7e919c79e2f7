"""A sweep's header, and its progress: a live table on a terminal, or a line for each trial."""

import time
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Self

from rich.console import Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table

from runner.config.settings import SweepSettings
from runner.core.status import Status
from runner.store import journal
from runner.sweep.preflight import Preflight
from runner.sweep.ranking import Leaderboard
from runner.sweep.trial_table import Trial, TrialTable
from runner.utils.redaction import redact
from runner.utils.terminal import console, duration, format_count, log, number, say, say_rows
from runner.workers.jobs import read_warnings

_SECONDS_BETWEEN_FRAMES = 0.5
_ROWS = 8
_JOURNAL_TAIL_BYTES = 4096


def say_header(preflight: Preflight, table: TrialTable, total: int | None) -> None:
    settings, shares = preflight.config.settings, preflight.shares
    done = table.progress()["step"]
    workers = shares.description
    if not preflight.plan.launcher.is_ours:
        workers = f"{preflight.plan.launcher.name}, in batches of {shares.workers}"
    elif "backend.threads" in preflight.plan.axes:
        workers = f"{shares.workers}, each with its trial's backend.threads"
    say(f"{settings.name}/{settings.id}", "bold")
    plan = preflight.plan
    over = ", ".join(plan.axes) or "nothing (sweep=tpe would search the default space)"
    over = "the default space" if plan.has_default_space else over
    say_rows(
        sweep=f"{preflight.settings.method} over {over}"
        + (f", pruned by {preflight.settings.prune}" if preflight.settings.prune else "")
    )
    if plan.has_default_space or plan.around:
        for index, axis in enumerate(plan.axes.values()):
            say_rows(**{"" if index else "space": f"{axis.key}={axis.text}"})
    if plan.prior:
        known = format_count(len(plan.prior["results"]), "result")
        say_rows(**{"from": f"{Path(plan.prior['sweep']).name}, with {known} in this space"})
    so_far = f", of which {done:,} are done" if total else f". So far, {done:,} trials are done"
    limits = f"{total:,}" if total else describe_limits(preflight.settings)
    say_rows(trials=limits + (so_far if done else ""), workers=workers)


def describe_limits(settings: SweepSettings) -> str:
    limits = [f"{settings.budget:g} full trainings"] if settings.budget else []
    limits += [duration(60 * settings.max_minutes)] if settings.max_minutes else []
    return f"as many as fit in {' and '.join(limits)}"


class SweepDisplay:
    def __init__(
        self, table: TrialTable, total: int | None, warn_once: Callable[[Iterable[str]], None]
    ) -> None:
        self._table, self._total, self._warn_once = table, total, warn_once
        self._at_rest = {one for one in table.trials if one.is_at_rest and not one.is_confirmation}
        self._done = self._done_before = len(self._at_rest)
        self._started = time.monotonic()
        self._drawn = 0.0
        self._live = Live(console=console, transient=True, auto_refresh=False)

    def __enter__(self) -> Self:
        if console.is_terminal:
            self._live.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._live.stop()

    def show_warnings(self, trial: Trial) -> None:
        self._warn_once(read_warnings(trial.folder.path))

    def note(self, trial: Trial) -> None:
        if trial.is_at_rest and not trial.is_confirmation:  # A promoted one comes to rest again.
            self._at_rest.add(trial)
        self._done = len(self._at_rest)
        score = f"{self._table.objective.metric} {number(trial.scores[0])}"
        outcome = score if trial.status.is_success else f"at step {trial.step}: {trial.reason}"
        if trial.is_waiting:
            outcome = f"{score} {outcome}"
        progress = "confirming" if trial.is_confirmation else self._progress()
        line = f"[{progress}] {_name(trial)}  {trial.status}  {outcome}"
        if console.is_terminal and trial.status is not Status.FAILED:
            log(line)
        else:
            say(line)

    def refresh(self, running: Collection[Trial]) -> None:
        for trial in running:
            self.show_warnings(trial)
        now = time.monotonic()
        if console.is_terminal and now - self._drawn >= _SECONDS_BETWEEN_FRAMES:
            self._drawn = now
            progress = Table.grid(padding=(0, 2))
            progress.add_row(ProgressBar(self._total, self._done, width=40), self._progress())
            active = [redact(f"{_name(trial)}  step {_step_of(trial):,}") for trial in running]
            best = Leaderboard(self._table).for_terminal(_ROWS)
            self._live.update(Group(best, "", *active, progress), refresh=True)

    def _progress(self) -> str:
        if self._total is None:
            return str(self._done)
        text, new = f"{self._done}/{self._total}", self._done - self._done_before
        if not new or self._done >= self._total:
            return text
        left = (time.monotonic() - self._started) / new * (self._total - self._done)
        return f"{text}, {duration(left)} left"


def _name(trial: Trial) -> str:
    return f"trial {trial.number}  {trial.label}"


def _step_of(trial: Trial) -> int:
    file = trial.folder.journal
    start = max(0, file.stat().st_size - _JOURNAL_TAIL_BYTES) if file.exists() else 0
    return max((entry.step for entry in journal.parse(journal.whole_lines(file, start))), default=0)

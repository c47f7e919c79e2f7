"""A progress bar on a terminal, and plain lines anywhere else."""

import time
from collections.abc import Sequence
from typing import Self

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from runner.core.hook import Report
from runner.utils.terminal import console, duration, log, number, say

_LINES_PER_RUN = 10
_MOST_SECONDS_BETWEEN_LINES = 60


class ProgressDisplay:
    def __init__(self, first_step: int, length: int, shown: Sequence[str], *, bar: bool) -> None:
        self._has_bar = bar and console.is_terminal
        self._first_step, self._length = first_step, length
        self._values: dict[str, float | None] = dict.fromkeys(shown)
        self._started = self._printed_at = time.monotonic()
        self._printed_step = first_step
        self._bar = Progress(
            BarColumn(bar_width=None),
            MofNCompleteColumn(),
            TextColumn("{task.description}", markup=False),
            TimeRemainingColumn(compact=True),
            TextColumn("left"),
            console=console,
            transient=True,
            refresh_per_second=4,
            disable=not self._has_bar,
        )
        self._task = self._bar.add_task("", total=length, completed=first_step)

    def __enter__(self) -> Self:
        if self._has_bar:
            self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._has_bar:
            self._bar.stop()

    def __call__(self, report: Report) -> None:
        now = time.monotonic()
        self._values |= {
            name: report.metrics[name] for name in self._values.keys() & report.metrics
        }
        speed = (report.step - self._first_step) / (now - self._started)
        known = [
            f"{name} {number(value)}" for name, value in self._values.items() if value is not None
        ]
        text = "  ".join(
            [*known, f"{speed:,.0f} steps/s" if speed >= 10 else f"{speed:.2f} steps/s"]
        )
        self._bar.update(self._task, completed=report.step, description=text)
        is_far = report.step - self._printed_step >= self._length / _LINES_PER_RUN
        if (is_far and report.metrics) or now - self._printed_at >= _MOST_SECONDS_BETWEEN_LINES:
            self._printed_step, self._printed_at = report.step, now
            left = duration((self._length - report.step) / speed) if speed else "?"
            line = f"step {report.step}/{self._length}  {text}  {left} left"
            (log if self._has_bar else say)(line)

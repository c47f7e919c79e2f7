"""Reasons to stop for now. None of them changes what a continued run computes."""

import time

from runner.core.hook import Hook, Report
from runner.core.signals import Signals
from runner.core.status import EXIT_RUN_AGAIN, Status, Stop


def pause(signals: Signals, stop_at: int | None, max_minutes: float | None) -> Hook:
    started = time.monotonic()

    def hook(report: Report) -> Stop | None:
        if signals.stop:
            return signals.stop
        if report.step == stop_at:
            return Stop(f"reached train.stop_at={stop_at}", Status.PAUSED)
        if max_minutes and time.monotonic() - started >= 60 * max_minutes:
            return Stop(f"used train.max_minutes={max_minutes:g}", Status.PAUSED, EXIT_RUN_AGAIN)
        return None

    return hook

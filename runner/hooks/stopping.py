"""Pausing a run, and making all of its workers stop at the same step."""

import json
import time

from runner.backends.collective import Collective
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


def share_stop(hook: Hook, collective: Collective) -> Hook:
    """The hook, with all workers stopping if any one has a reason to."""
    if collective.size == 1:
        return hook

    def agree(report: Report) -> Stop | None:
        answer = hook(report)
        stop = report.stop or answer
        if message := collective.broadcast(json.dumps(vars(stop)).encode() if stop else b""):
            fields = json.loads(message)
            report.stop = Stop(**fields | {"status": Status(fields["status"])})
        return report.stop

    return agree


def share_chiefs_value(metric: str, collective: Collective) -> Hook:
    """Gives every worker the chief's value of a metric that each has measured for itself."""

    def hook(report: Report) -> None:
        ours = report.metrics.pop(metric, None)
        if (value := json.loads(collective.broadcast(json.dumps(ours).encode()))) is not None:
            report.metrics[metric] = value

    return hook

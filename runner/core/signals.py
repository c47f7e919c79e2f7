"""SIGINT, SIGTERM and SIGHUP as requests to stop, honoured once stopping loses nothing."""

import signal
import threading
from types import FrameType
from typing import Any, Self

from runner.core.status import Status, Stop


def terminations() -> list[signal.Signals]:
    """SIGTERM, and a terminal's hang-up unless that is ignored, as it is under `nohup`."""
    is_ignored = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
    return [signal.SIGTERM] if is_ignored else [signal.SIGTERM, signal.SIGHUP]


class Signals:
    """While entered, the first signal only sets `stop`. A second Ctrl-C does not wait."""

    def __init__(self) -> None:
        self.stop: Stop | None = None
        self._previous: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, *terminations()):
                self._previous[number] = signal.signal(number, self._receive)
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if self.stop is None:
            self.stop = interruption(number)
        elif number == signal.SIGINT:
            raise KeyboardInterrupt


def interruption(number: int) -> Stop:
    return Stop(f"received {signal.Signals(number).name}", Status.INTERRUPTED, 128 + number)

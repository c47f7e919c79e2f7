"""The process's use of the machine, under the prefix that MLflow shows as system metrics."""

import math
import time

import psutil

from runner.core.hook import Report

_SECONDS_BETWEEN_SAMPLES = 10


class Resources:
    def __init__(self) -> None:
        self._process = psutil.Process()
        self._process.cpu_percent()  # Each reading covers the time since the one before.
        self._sampled = -math.inf

    def __call__(self, report: Report) -> None:
        if report.is_last or time.monotonic() - self._sampled >= _SECONDS_BETWEEN_SAMPLES:
            self._sampled = time.monotonic()
            report.metrics |= {
                "system/cpu_percent": self._process.cpu_percent(),
                "system/memory_megabytes": self._process.memory_info().rss / 1e6,
            }

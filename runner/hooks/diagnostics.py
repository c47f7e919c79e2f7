"""Metrics beyond the loss: how the tensors change, the speed, and the use of the machine."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import psutil

from runner.core.hook import Report
from runner.core.state import State
from runner.hooks.summary import loss_terms
from runner.training.inspection import Histogram
from runner.training.interface import GRADIENT_NORM
from runner.training.replica import REGULARISATION
from runner.training.trainer import Trainer
from runner.utils.terminal import say

_DECAY = 0.9
_BOTTLENECK_SHARE = 0.4
_SECONDS_BEFORE_A_HINT = 3

_SECONDS_BETWEEN_SAMPLES = 10


@dataclass(frozen=True)
class Tensors:
    """Reports on each step that the trainer inspected. It is due after every execution."""

    trainer: Trainer
    update_ratios: bool
    gradient_norms: bool
    on_histograms: Callable[[int, dict[str, Histogram]], None] | None

    def __call__(self, report: Report) -> None:
        results = self.trainer.latest
        if (inspection := self.trainer.inspection) is None:
            return
        if self.update_ratios:
            report.metrics |= _with_prefix("update_ratio", inspection.update_ratios())
        if self.gradient_norms:
            whole = {"global": float(results.values[GRADIENT_NORM][0])}
            report.metrics |= _with_prefix(GRADIENT_NORM, whole | inspection.gradient_norms())
        if self.on_histograms:
            self.on_histograms(report.step, inspection.histograms())


def _with_prefix(section: str, values: dict[str, float]) -> dict[str, float]:
    return {f"{section}/{name}": value for name, value in values.items()}


class LossAverages:
    """A moving average of each loss over the steps, corrected for its start at 0."""

    def __init__(self, trainer: Trainer, terms: Sequence[str]) -> None:
        self._trainer, self._terms = trainer, terms
        self._sums = dict.fromkeys((*terms, REGULARISATION), 0.0)
        self._steps = 0

    def collect(self, report: Report) -> None:
        """Due after every execution."""
        results = self._trainer.latest
        self._steps += results.steps
        for name, total in self._sums.items():
            for value in results.values[name].tolist():
                total = _DECAY * total + (1 - _DECAY) * value
            self._sums[name] = total

    def __call__(self, report: Report) -> None:
        if "train/loss" in report.metrics and self._steps:
            correction = 1 - _DECAY**self._steps
            losses = loss_terms({name: total / correction for name, total in self._sums.items()})
            report.metrics |= {f"train/{name}_average": value for name, value in losses.items()}

    def get_state(self) -> State:
        return {"sums": self._sums, "steps": self._steps}

    def set_state(self, state: State) -> None:
        self._sums, self._steps = state["sums"], state["steps"]


class Throughput:
    """Examples per second, and the share of training's time that went on fetching them."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._reported = (0.0, 0.0)
        self._has_hinted = False

    def __call__(self, report: Report) -> None:
        trainer, speed = self._trainer, report.metrics.get("train/steps_per_second")
        if speed is None:
            return
        seconds, waited = self._reported
        self._reported = trainer.seconds, trainer.seconds_waiting
        report.metrics["train/examples_per_second"] = speed * trainer.hyperparams.batch_size
        report.metrics["train/input_wait"] = (trainer.seconds_waiting - waited) / (
            trainer.seconds - seconds
        )
        share = trainer.seconds_waiting / trainer.seconds
        is_bottleneck = share > _BOTTLENECK_SHARE and trainer.seconds > _SECONDS_BEFORE_A_HINT
        if is_bottleneck and not self._has_hinted:
            self._has_hinted = True
            say(
                f"Hint: {share:.0%} of the time goes on waiting for input. Faster storage, or data "
                "that is decoded beforehand, would help more than a faster device."
            )


class Resources:
    """The process's use of the machine, under the prefix that MLflow shows as system metrics."""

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

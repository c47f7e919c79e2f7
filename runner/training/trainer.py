"""Feeding the engine: the batches and the numbers for each step, a graph call at a time."""

import sys
import time
from dataclasses import dataclass
from typing import Any

import numpy as np

from runner.core.source import Array, Batch, Source, Stream
from runner.core.state import State
from runner.training.engine import GRADIENT_NORM, Engine, StepInputs
from runner.training.inspection import Inspection, snapshot
from runner.training.schedules import Schedule
from runner.training.state import warmed_up_decay
from runner.utils.randomness import step_keys

# Signals and timers are looked at only between graph calls.
_SECONDS_PER_CALL = 0.5


@dataclass(frozen=True)
class Hyperparams:
    """The numbers that decide the weights but not the graph."""

    seed: int
    batch_size: int
    lr: float
    schedule: Schedule
    l2: float
    clip_norm: float | None
    average_decay: float | None

    def step_inputs(self, first_step: int, count: int) -> StepInputs:
        steps = range(first_step, first_step + count)
        with np.errstate(over="ignore"):
            rates = np.array([self.lr * float(self.schedule(step)) for step in steps], np.float32)
        decays = warmed_up_decay(self.average_decay or 0, np.array(steps) + 1)
        return StepInputs(
            rate=rates,
            average_decay=decays.astype(np.float32),
            l2=np.full(count, self.l2, np.float32),
            clip_norm=np.full(count, self.clip_norm or 0, np.float32),
            key=step_keys(self.seed, first_step, count),
        )


@dataclass(frozen=True)
class StepResults:
    """The steps of one graph call."""

    values: dict[str, Array]
    """Each loss term and the gradient norm, step by step."""
    rates: Array
    seconds: float
    refused: dict[str, float] | None
    """The values of the step after these, if it was not finite."""
    inspection: Inspection | None


class Trainer:
    latest: StepResults

    def __init__(self, engine: Engine, source: Source, hyperparams: Hyperparams) -> None:
        self.engine, self.source, self.hyperparams = engine, source, hyperparams
        self.step = 0
        self.inspect_every: int | None = None
        """If set, the first step and each multiple of this are inspected."""
        self.seconds = self.seconds_waiting = 0.0
        self._stream: Stream | None = None
        self._sample = self._open_stream().take(1)
        self._capacity = engine.capacity({name: values[0] for name, values in self._sample.items()})

    def next_batch(self) -> Batch:
        """A look at the batch of the coming step, which is not used up by it."""
        return {name: values[0] for name, values in self._open_stream().take(1).items()}

    def trace(self) -> Any:
        return self.engine.trace(self._sample, self.hyperparams.step_inputs(self.step, 1))

    def advance(self, until: int) -> StepResults:
        """Make one graph call towards step `until`. How steps fall into calls changes no result."""
        started = time.perf_counter()
        inspected = self._next_inspected_step()
        is_inspected = inspected == self.step + 1
        # An inspected step is a graph call of its own, so that the weights before it can be seen.
        until = min(until, inspected if is_inspected else inspected - 1)
        in_time = max(1, int(_SECONDS_PER_CALL * self.engine.steps_per_second))
        count = min(
            self.engine.backend.collective.gather(min(until - self.step, self._capacity, in_time))
        )
        step_inputs = self.hyperparams.step_inputs(self.step, count)
        fetching = time.perf_counter()
        self._stream = self._stream or self._open_stream()
        batches = self._stream.take(count)
        self.seconds_waiting += time.perf_counter() - fetching
        before = snapshot(self.engine.trainable) if is_inspected else None
        steps = self.engine.run(batches, step_inputs)
        seconds = time.perf_counter() - started
        self.seconds += seconds
        self.engine.steps_per_second = count / seconds

        done = len(steps.values[GRADIENT_NORM])
        self.step += done
        # Under loss scaling, a step whose gradients overflowed has been skipped.
        inspection = None
        if before and done and np.isfinite(steps.values[GRADIENT_NORM][0]):
            inspection = Inspection.of(self.engine.trainable, before, steps.gradients)
        self.latest = StepResults(
            steps.values, step_inputs.rate[:done], seconds, steps.refused, inspection
        )
        return self.latest

    def _next_inspected_step(self) -> int:
        if self.inspect_every is None:
            return sys.maxsize
        return 1 if self.step == 0 else (self.step // self.inspect_every + 1) * self.inspect_every

    def get_state(self) -> State:
        return {"step": self.step, "engine": self.engine.get_state()}

    def set_state(self, state: State) -> None:
        self.engine.set_state(state["engine"])
        self.step, self._stream = state["step"], None

    def _open_stream(self) -> Stream:
        return self.source.stream(
            step=self.step, batch_size=self.hyperparams.batch_size, seed=self.hyperparams.seed
        )

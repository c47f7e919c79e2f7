"""Feeding the engine: the batches and the numbers for each step, an execution at a time."""

import itertools
import sys
import time
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tensorflow as tf

from runner.core.batch import select
from runner.core.source import Array, Batch, Source, Stream, source_extras
from runner.core.state import State, Stateful
from runner.datasets.prefetching import Prefetcher
from runner.training.inspection import Inspection, snapshot
from runner.training.interface import GRADIENT_NORM, AnyEngine, Batches, StepInputs, StepResults
from runner.training.schedules import Schedule
from runner.training.state import warm_up_ema
from runner.utils.randomness import step_keys

# Signals and timers are looked at only between executions.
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
    ema: float | None

    def lr_at(self, step: int) -> float:
        """`optimizer.lr` times the schedule, after `step` updates. `Engine._step` applies it."""
        return self.lr * float(self.schedule(step))

    def step_inputs(self, first_step: int, count: int) -> StepInputs:
        steps = range(first_step, first_step + count)
        with np.errstate(over="ignore"):
            lr = np.array([self.lr_at(step) for step in steps], np.float32)
        return StepInputs(
            lr=lr,
            ema=warm_up_ema(self.ema or 0, np.array(steps) + 1).astype(np.float32),
            l2=np.full(count, self.l2, np.float32),
            clip_norm=np.full(count, self.clip_norm or 0, np.float32),
            key=step_keys(self.seed, first_step, count),
        )


class Trainer:
    """Holds the step number, and gives an engine its batches and learning rates."""

    latest: StepResults
    """The results of the latest execution."""
    latest_rows: Array
    """The number of examples in each of its steps."""
    inspection: Inspection | None = None
    """What that call did to each tensor, if it was an inspected step."""

    def __init__(self, engine: AnyEngine, source: Source, hyperparams: Hyperparams) -> None:
        self.engine, self.source, self.hyperparams = engine, source, hyperparams
        self.step = 0
        self.inspect_every: int | None = None
        """If set, the first step and each multiple of this are inspected."""
        self.seconds = self.seconds_waiting = self.latest_seconds = 0.0
        self._stream: Stream | None = None
        self._prefetcher: Prefetcher | None = None
        self._sample = self._open_stream().take(1)
        self._first_lr = hyperparams.lr
        source_extras(source).set_step(0)
        self.prepare_feed()
        self._capacity = engine.feed.capacity({key: rows[0] for key, rows in self._sample.items()})

    def prepare_feed(self) -> None:
        """Tell the engine which sizes vary, before it traces its step."""
        has_short_batches = bool(source_extras(self.source).short_every) or self._stacks_batches
        self.engine.feed.expect(self.source.spec.fields, do_rows_vary=has_short_batches)

    @property
    def _stacks_batches(self) -> bool:
        """Whether batches that come in lists are stacked here, since XLA takes no others."""
        extras = source_extras(self.source)
        return self.engine.step_config.xla and extras.has_varying_shapes and extras.only_rows_vary

    def set_xla(self, xla: bool) -> None:
        """Switch XLA on or off. It stays off if it cannot compile the step."""
        if xla != self.engine.step_config.xla:
            self.engine.set_xla(xla)
            self.prepare_feed()
        if xla:
            try:
                self.engine.feed.compile(*self._first_step())
            except (tf.errors.OpError, TypeError, ValueError):
                self.set_xla(False)

    def _first_step(self) -> tuple[Batches, StepInputs]:
        sample = _stack(self._sample, slice(1)) if self._stacks_batches else self._sample
        return sample, self.hyperparams.step_inputs(self.step, 1)

    def next_batch(self) -> Batch:
        """The batch of the coming step, without consuming it."""
        return {name: values[0] for name, values in self._open_stream().take(1).items()}

    def trace(self, *, may_outline: bool = False) -> Any:
        return self.engine.feed.trace(*self._first_step(), may_outline=may_outline)

    def run_steps(self, until: int) -> StepResults:
        """Make one execution towards step `until`. How steps fall into calls changes no result."""
        started = time.perf_counter()
        inspected = self._next_inspected_step()
        is_inspected = inspected == self.step + 1
        # An inspected step is an execution of its own, so that the weights before it can be seen.
        until = min(until, inspected if is_inspected else inspected - 1)
        if every := source_extras(self.source).short_every:  # So is a short batch.
            until = min(until, self.step + (-(self.step + 1) % every or 1))
        in_time = max(1, int(_SECONDS_PER_CALL * self.engine.steps_per_second))
        count, fetching = min(until - self.step, self._capacity, in_time), time.perf_counter()
        stream = self._stream = self._stream or self._training_stream()
        if isinstance(stream, Prefetcher):
            count = stream.count_ready(count)
        count = min(self.engine.backend.collective.gather(count))
        batches = stream.take(count)
        self.seconds_waiting += time.perf_counter() - fetching
        step_inputs = self.hyperparams.step_inputs(self.step, count)
        before = snapshot(self.engine.trainable) if is_inspected else None
        results = self._run(batches, step_inputs)
        if results.non_finite and self.engine.step_config.xla:
            self._raise_hidden_error(batches, step_inputs, results.steps)
        fetching = time.perf_counter()
        if self._prefetcher:
            self._prefetcher.wait()  # No hook may run beside a user's source.
        self.seconds_waiting += time.perf_counter() - fetching
        self.latest_seconds = time.perf_counter() - started
        self.seconds += self.latest_seconds
        self.engine.steps_per_second = count / self.latest_seconds

        self.step += results.steps
        source_extras(self.source).set_step(self.step)
        inputs = next(iter(select(batches, "inputs").values()))
        is_stacked = isinstance(inputs, np.ndarray)
        rows = np.full(count, inputs.shape[1]) if is_stacked else [len(batch) for batch in inputs]
        self.latest_rows = np.array(rows[: results.steps], np.float32)
        self.inspection = None
        # Under loss scaling, a step whose gradients overflowed has been skipped.
        if before and results.steps and np.isfinite(results.values.get(GRADIENT_NORM, 0)).all():
            self.inspection = Inspection.of(self.engine.trainable, before, results.gradients)
        self.latest = results._replace(gradients=[])  # Frees their memory for the next call.
        return self.latest

    def _run(self, batches: Batches, step_inputs: StepInputs) -> StepResults:
        if not self._stacks_batches:
            return self.engine.run(batches, step_inputs)
        results, end = None, 0
        for _, alike in itertools.groupby(map(len, next(iter(batches.values())))):
            part = slice(end, end := end + len(list(alike)))
            inputs = StepInputs._make(values[part] for values in step_inputs)
            latest = self.engine.run(_stack(batches, part), inputs)
            results = results.followed_by(latest) if results else latest
            if results.non_finite:
                break
        assert results
        return results

    def _raise_hidden_error(self, batches: Batches, step_inputs: StepInputs, index: int) -> None:
        """For a label or an id that is out of range, XLA gives NaN where TensorFlow raises."""
        if self.engine.backend.replicas == 1:
            batch = {name: tf.constant(values[index]) for name, values in batches.items()}
            engine, key = self.engine, tf.constant(step_inputs.key[index])
            state = engine.get_state()
            try:
                tf.function(
                    lambda: [output.losses for output in engine.debug_step(batch, key)],
                    autograph=False,
                )()
            finally:
                engine.set_state(state)

    def set_rate(self, rate: float) -> None:
        """Make this the coming step's learning rate. The schedule goes on from there."""
        if multiple := float(self.hyperparams.schedule(self.step)):
            self.hyperparams = replace(self.hyperparams, lr=rate / multiple)

    def _next_inspected_step(self) -> int:
        if self.inspect_every is None:
            return sys.maxsize
        return 1 if self.step == 0 else (self.step // self.inspect_every + 1) * self.inspect_every

    def get_state(self) -> State:
        state = {"step": self.step, "engine": self.engine.get_state()}
        if self.hyperparams.lr != self._first_lr:
            state["lr"] = self.hyperparams.lr
        return state

    def set_state(self, state: State) -> None:
        self.engine.set_state(state["engine"])
        self.step, self._stream = state["step"], None
        source_extras(self.source).set_step(self.step)
        self.hyperparams = replace(self.hyperparams, lr=state.get("lr", self._first_lr))

    def _training_stream(self) -> Stream:
        """On a CPU, reading ahead would only take cores from the step."""
        extras, stream = source_extras(self.source), self._open_stream()
        changes_in_training = isinstance(self.source, Stateful) or extras.act_every
        is_on_cpu = self.engine.backend.device_kind == "CPU"
        if is_on_cpu or changes_in_training or isinstance(stream, Prefetcher):
            return stream
        self._prefetcher = Prefetcher.over(stream, has_varying_shapes=extras.has_varying_shapes)
        return self._prefetcher

    def _open_stream(self) -> Stream:
        return self.source.stream(
            step=self.step, batch_size=self.hyperparams.batch_size, seed=self.hyperparams.seed
        )


def _stack(batches: Batches, part: slice) -> Batches:
    return {name: np.stack(values[part]) for name, values in batches.items()}

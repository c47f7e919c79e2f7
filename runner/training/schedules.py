"""Learning-rate schedules: from the number of updates made so far to a multiple of `optimizer.lr`.

They run on the host and reach the graph as a vector, so one graph serves every schedule.
"""

import bisect
import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

from runner.core.constraints import Count, CountOrZero, Factor, NonNegative, Positive
from runner.core.state import State
from runner.errors import ConfigError

Schedule = Callable[[int], float]

_DEFAULT_REPEATS = 3


@dataclass(frozen=True)
class Timeline:
    total: int
    steps_per_epoch: int
    warmup: int = 0

    def period(self, steps: int | None, epochs: float | None, *, repeats: bool = False) -> int:
        """A length in steps. By default it is what follows the warm-up, or a part if it repeats."""
        if steps is not None:
            return steps
        if epochs is not None:
            return max(1, round(epochs * self.steps_per_epoch))
        return max(1, math.ceil((self.total - self.warmup) / (_DEFAULT_REPEATS if repeats else 1)))


def with_warmup(schedule: Schedule, warmup: int) -> Schedule:
    """A linear rise, after which `schedule` starts from its own step 0."""
    return lambda step: (step + 1) / warmup if step < warmup else schedule(step - warmup)


def constant() -> Schedule:
    return lambda step: 1.0


def exponential(
    timeline: Timeline,
    *,
    rate: Factor,
    staircase: bool,
    steps: Count | None,
    epochs: Positive | None,
) -> Schedule:
    period = timeline.period(steps, epochs, repeats=staircase)
    return lambda step: math.pow(rate, step // period if staircase else step / period)


def polynomial(
    timeline: Timeline,
    *,
    power: Positive,
    end_factor: NonNegative,
    cycle: bool,
    steps: Count | None,
    epochs: Positive | None,
) -> Schedule:
    period = timeline.period(steps, epochs, repeats=cycle)

    def schedule(step: int) -> float:
        end = period * max(1, math.ceil(step / period)) if cycle else period
        return end_factor + (1 - end_factor) * math.pow(1 - min(step, end) / end, power)

    return schedule


def cosine(
    timeline: Timeline, *, end_factor: NonNegative, steps: Count | None, epochs: Positive | None
) -> Schedule:
    period = timeline.period(steps, epochs)

    def schedule(step: int) -> float:
        height = (1 + math.cos(math.pi * min(step, period) / period)) / 2
        return end_factor + (1 - end_factor) * height

    return schedule


def piecewise(
    timeline: Timeline,
    *,
    factors: list[NonNegative],
    boundaries: list[CountOrZero] | None,
    boundary_epochs: list[Positive] | None,
) -> Schedule:
    key = "decay.boundaries" if boundary_epochs is None else "decay.boundary_epochs"
    if boundary_epochs is not None:
        boundaries = [timeline.period(None, epoch) for epoch in boundary_epochs]
    if boundaries is None:
        boundaries = [round(timeline.total * (1 - 0.5**n)) for n in range(1, len(factors))]
    elif any(earlier >= later for earlier, later in pairwise(boundaries)):
        raise ConfigError(f"{key} must rise from each to the next. Put them in order.")
    if len(factors) != len(boundaries) + 1:
        raise ConfigError(
            f"decay.factors has {len(factors)} values, but {key} makes {len(boundaries) + 1} "
            f"pieces. Give {len(boundaries) + 1} factors."
        )
    return lambda step: factors[bisect.bisect_left(boundaries, step + timeline.warmup)]


class Plateau:
    """Lowers the learning rate after every `patience` evaluations without improvement."""

    def __init__(self, *, factor: Factor, patience: Count, end_factor: NonNegative) -> None:
        self._factor, self._patience, self._floor = factor, patience, end_factor
        self._scale = 1.0

    def __call__(self, step: int) -> float:
        return self._scale

    def observe(self, evaluations_since_best: int) -> None:
        if evaluations_since_best and evaluations_since_best % self._patience == 0:
            self._scale = max(self._scale * self._factor, self._floor)

    def get_state(self) -> State:
        return {"scale": self._scale}

    def set_state(self, state: State) -> None:
        self._scale = state["scale"]

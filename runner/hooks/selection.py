"""Following the objective: the best weights so far, and how long since they improved."""

import math
from collections.abc import Callable

from runner.config.objective import Objective
from runner.core.hook import Report
from runner.core.source import Array
from runner.core.state import State
from runner.core.status import Stop
from runner.nn.variables import values_of
from runner.training.interface import AnyEngine
from runner.utils.terminal import warn


class BestWeights:
    """Keeps the weights that scored best, at a multiple of `every` or at the last step."""

    def __init__(self, engine: AnyEngine, objective: Objective, every: int = 1) -> None:
        self._engine, self._objective, self._every = engine, objective, every
        self._has_warned = False
        self.step: int | None = None
        self.value: float | None = None
        self.weights: list[Array] = []

    def __call__(self, report: Report) -> None:
        is_between = report.stage_step % self._every and not report.is_last
        if is_between or report.stage_step < self._engine.method.learner.ready_at:
            return
        metric, cost = self._objective.metric, self._objective.cost
        value = report.metrics.get(metric)
        if value is not None and cost(value) < cost(self.value):
            self.keep(report.step, value)
            report.metrics |= {f"best/{metric}": value, "best/step": report.step}
        elif value is not None and not math.isfinite(value) and not self._has_warned:
            self._has_warned = True
            warn(
                f"{metric} is {value} at step {report.step}, so it cannot choose the best weights. "
                "Check the data that it is measured on."
            )
        if report.is_last and self.value is None:
            self.keep(report.step, None)  # With nothing to choose by, best means last.

    def keep(self, step: int, value: float | None) -> None:
        self.step, self.value, self.weights = step, value, values_of(self._engine.eval_weights)

    def get_state(self) -> State:
        # The weights have a file of their own, which several checkpoints can name.
        return {"step": self.step, "value": self.value}

    def set_state(self, state: State) -> None:
        self.step, self.value = state["step"], state["value"]


class EarlyStopping:
    """Counts the evaluations since the objective improved, for early stopping and for a plateau.

    The extra evaluation at a run's last step is not counted, or a run that was made longer would
    go on differently from one that was that long from the start.
    """

    def __init__(
        self,
        objective: Objective,
        every: int,
        limit: int | None,
        observer: Callable[[int], None] | None,
        first_step: int,
    ) -> None:
        self._objective, self._every, self._first_step = objective, every, first_step
        self._limit, self._observer = limit, observer
        self._to_beat: float | None = None
        self._waited = 0

    def __call__(self, report: Report) -> Stop | None:
        metric, cost = self._objective.metric, self._objective.cost
        is_counted = report.stage_step % self._every == 0 and report.stage_step >= self._first_step
        if metric not in report.metrics or not is_counted:
            return None
        self._waited += 1
        if cost(report.metrics[metric]) < cost(self._to_beat):
            self._to_beat, self._waited = report.metrics[metric], 0
        if self._observer:
            self._observer(self._waited)
        if self._waited >= (self._limit or math.inf):
            return Stop(f"{metric} did not improve in {self._limit} evaluations")
        return None

    def get_state(self) -> State:
        return {"to_beat": self._to_beat, "waited": self._waited}

    def set_state(self, state: State) -> None:
        self._to_beat, self._waited = state["to_beat"], state["waited"]

"""Scoring a split, and remembering the weights that scored best."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from runner.config.objective import Objective
from runner.hooks.hook import Report
from runner.source import Array, Source, Split
from runner.state import State
from runner.status import Stop
from runner.tasks.task import Task
from runner.training.engine import Engine
from runner.training.predictor import Predictor


@dataclass(frozen=True)
class Evaluation:
    engine: Engine
    predictor: Predictor
    source: Source
    task: Task

    def __call__(self, report: Report) -> None:
        report.metrics |= self.score("val", self.engine.evaluated_weights())

    def score(self, split: Split, weights: Sequence[Array]) -> dict[str, float]:
        if not self.source.size(split):
            return {}
        scores = self.task.score(self.predictor.predict(self.source, split, weights))
        return {f"{split}/{name}": value for name, value in scores.items()}


class Selection:
    """Follows the objective: keeps the best weights, and stops a run that has ceased to improve."""

    def __init__(
        self,
        engine: Engine,
        objective: Objective,
        patience: int | None,
        observer: Callable[[int], None] | None,
    ) -> None:
        """`observer` hears, at each evaluation, how many have passed since the best."""
        self._engine, self._objective = engine, objective
        self._patience, self._observer = patience, observer
        self.step: int | None = None
        self.value: float | None = None
        self.weights: list[Array] = []
        self._since_best = 0

    def __call__(self, report: Report) -> Stop | None:
        metric, cost = self._objective.metric, self._objective.cost
        if metric in report.metrics:
            self._since_best += 1
            if cost(report.metrics[metric]) < cost(self.value):
                self._keep(report.step, report.metrics[metric])
                report.metrics |= {
                    f"best/{metric}": report.metrics[metric],
                    "best/step": report.step,
                }
            if self._observer:
                self._observer(self._since_best)
        if report.is_last and self.value is None:
            self._keep(report.step, None)  # With nothing to choose by, best means last.
        if self._since_best >= (self._patience or math.inf):
            return Stop(f"{metric} did not improve in {self._patience} evaluations")
        return None

    def _keep(self, step: int, value: float | None) -> None:
        self.step, self.value, self._since_best = step, value, 0
        self.weights = self._engine.evaluated_weights()

    def get_state(self) -> State:
        # The weights have a file of their own, which several checkpoints can name.
        return {"step": self.step, "value": self.value, "since_best": self._since_best}

    def set_state(self, state: State) -> None:
        self.step, self.value, self._since_best = state["step"], state["value"], state["since_best"]

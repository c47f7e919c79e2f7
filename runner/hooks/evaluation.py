"""Scoring a split, and remembering the weights that scored best."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from runner.config.objective import Objective
from runner.hooks.hook import Report
from runner.source import Array, Source, Split
from runner.state import State
from runner.status import Stop
from runner.tasks.task import Prediction
from runner.training.engine import Engine
from runner.training.predictor import Predictor
from runner.training.variables import values_of


@dataclass(frozen=True)
class Evaluation:
    predictor: Predictor
    source: Source

    def __call__(self, report: Report) -> None:
        report.metrics |= self.score("val")

    def score(self, split: Split) -> dict[str, float]:
        if not self.source.size(split):
            return {}
        losses: list[Array] = []

        def noting_losses() -> Iterator[Prediction]:
            for prediction in self.predictor.predict(self.source, split):
                losses.append(prediction.losses)
                yield prediction

        scores = self.predictor.engine.task.score(noting_losses())
        loss = float(np.concatenate(losses).mean(dtype=np.float64))
        return {f"{split}/{name}": value for name, value in ({"loss": loss} | scores).items()}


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
        self.weights = values_of(self._engine.evaluated)

    def get_state(self) -> State:
        # The weights have a file of their own, which several checkpoints can name.
        return {"step": self.step, "value": self.value, "since_best": self._since_best}

    def set_state(self, state: State) -> None:
        self.step, self.value, self._since_best = state["step"], state["value"], state["since_best"]

"""Scoring the evaluated weights on a split."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from runner.hook import Report
from runner.source import Array, Source, Split
from runner.tasks.task import Prediction
from runner.training.predictor import Predictor


@dataclass(frozen=True)
class Evaluation:
    predictor: Predictor
    source: Source

    def __call__(self, report: Report) -> None:
        report.metrics |= self.score("val")

    def alone(self) -> "Evaluation":
        return Evaluation(self.predictor.alone(), self.source)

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

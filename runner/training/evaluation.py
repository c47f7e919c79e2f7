"""Scoring the evaluated weights on a split."""

from dataclasses import dataclass

from runner.core.hook import Report
from runner.core.source import Source, Split
from runner.training.predictor import Predictor, scores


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
        found = scores(self.predictor.engine.task, self.predictor.predict(self.source, split))
        return {f"{split}/{name}": value for name, value in found.items()}

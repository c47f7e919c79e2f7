"""Scoring a split, whatever the kind of model."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from runner.core.hook import Report
from runner.core.source import Batch, Source, Split
from runner.core.task import Prediction, Task
from runner.training.scorers import Scorer, Scores


@dataclass(frozen=True)
class Evaluation:
    """Feeds a split to a scorer. As a hook, it reports the validation metrics."""

    source: Source
    task: Task
    batch_size: int
    scorer: Scorer

    def __call__(self, report: Report) -> None:
        report.metrics |= self.metrics("val")

    def metrics(self, split: Split) -> Scores:
        """The scores under their logged names, such as `val/loss`. An empty split has none."""
        if not (self.scorer.names and self.source.size(split)):
            return {}
        return {f"{split}/{name}": value for name, value in self.scores(split).items()}

    def scores(self, split: Split) -> Scores:
        return self.score(self.source.batches(split, self.batch_size))

    def score(self, batches: Iterable[Batch]) -> Scores:
        with self.scorer.start():
            return self.scorer.result(map(self.scorer.step, batches))

    def predict(self, split: Split) -> Iterator[Prediction]:
        """Every example comes exactly once."""
        with self.scorer.start():
            yield from map(self.scorer.predict, self.source.batches(split, self.batch_size))

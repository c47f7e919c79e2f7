"""Scoring a split, whatever the kind of model."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from runner.core.hook import Report
from runner.core.source import Batch, Source, Split, source_extras
from runner.core.task import Prediction, Task
from runner.nn.rnn_state import restoring
from runner.training.scorers import Scorer, Scores


@dataclass
class Evaluation:
    """Feeds a split to a scorer. As a hook, it reports the validation metrics."""

    source: Source
    task: Task
    batch_size: int
    scorer: Scorer
    keeps_state: bool = False
    """Whether stateful layers are left in the state that scoring brought them to."""

    def __call__(self, report: Report) -> None:
        # As under `fit`, the next epoch starts from the RNN state in which validation ended.
        epoch = source_extras(self.source).steps_per_epoch
        ends_epoch = self.scorer.rnn_state and report.stage_step % epoch(self.batch_size) == 0
        report.metrics |= replace(self, keeps_state=bool(ends_epoch and report.step)).metrics("val")

    def metrics(self, split: Split) -> Scores:
        """The scores under their logged names, such as `val/loss`. An empty split has none."""
        if not (self.scorer.names and self.source.size(split)):
            return {}
        return {f"{split}/{name}": value for name, value in self.scores(split).items()}

    def scores(self, split: Split) -> Scores:
        return self.score(self.source.batches(split, self.batch_size))

    def score(self, batches: Iterable[Batch]) -> Scores:
        with self._scoring():
            return self.scorer.result(map(self.scorer.step, batches))

    def predict(self, split: Split) -> Iterator[Prediction]:
        """Every example comes exactly once."""
        with self._scoring():
            yield from map(self.scorer.predict, self.source.batches(split, self.batch_size))

    @contextmanager
    def _scoring(self) -> Iterator[None]:
        with restoring(() if self.keeps_state else self.scorer.rnn_state), self.scorer.start():
            yield

"""Training that we do not run, but follow by what it reports."""

import time
from collections.abc import Callable

from runner.config.objective import Objective
from runner.core.hook import Report
from runner.core.status import Stop
from runner.hooks.recording import SECONDS_BETWEEN_RESULTS
from runner.run.stages.stage import StageStart
from runner.store.result import Best, Result


class Followed:
    """As a stage, it is the script's own loop. With no model to store, its best value counts."""

    has_checkpoints = False

    def __init__(
        self, start: StageStart, objective: Objective, obey: Callable[[Report], None]
    ) -> None:
        """`obey` raises if the run is to stop at a report."""
        self._folder, self._journal, self._obey = start.folder, start.journal, obey
        self.objective, self.step, self.best = objective, start.first_step, Best()
        self._updated = 0.0

    def record(self, report: Report) -> None:
        metric, cost = self.objective.metric, self.objective.cost
        self.step, metrics = max(self.step, report.step), report.metrics
        if cost(metrics.get(metric)) < cost(self.best.value):
            self.best = Best(step=report.step, value=metrics[metric])
            metrics |= {f"best/{metric}": metrics[metric], "best/step": report.step}
        if metrics:
            self._journal.append(report.step, metrics)
        if time.monotonic() - self._updated >= SECONDS_BETWEEN_RESULTS:
            self._updated = time.monotonic()
            self._folder.update(step=self.step, metrics=self._journal.latest, best=self.best)
        self._obey(report)

    def adopt_weights(self) -> None:
        """It has none."""

    def finish(self, stop: Stop, best: Best) -> Result:
        self._journal.end_at(self.step)
        self._journal.commit()
        return self._folder.end(stop, step=self.step, metrics=self._journal.latest, best=best)

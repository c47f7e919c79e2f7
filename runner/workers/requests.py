"""How a trial obeys the requests that its sweep leaves in its folder."""

from collections.abc import Callable

from runner.core.hook import Report
from runner.core.status import EXIT_RUN_AGAIN, Status, Stop
from runner.store.evaluations import Evaluations
from runner.store.folder import Folder, Request
from runner.workers.jobs import AT_A_RUNG


class Requests:
    """A hook. `await_verdict` lets the sweep see each evaluation before the trial goes on."""

    def __init__(self, folder: Folder, await_verdict: Callable[[], None] | None) -> None:
        self._folder, self._await_verdict = folder, await_verdict
        self._metric = (folder.sweep or folder).result().objective.metric
        self._evaluations = Evaluations(folder.journal, self._metric)
        self._is_unjudged = False

    def __call__(self, report: Report) -> Stop | None:
        # A stage's last evaluation is judged only if the script goes on to another.
        self._is_unjudged |= self._metric in report.metrics
        if self._await_verdict and self._is_unjudged and not report.stop:
            self._is_unjudged = False
            self._await_verdict()
        if self._is_due("prune", report.step):
            return Stop("it fell behind the other trials", Status.PRUNED)
        if stop := self.at_a_rung(report.step):
            return stop
        if self._folder.is_requested("pause"):
            return Stop("its sweep paused", Status.PAUSED, EXIT_RUN_AGAIN)
        return None

    def at_a_rung(self, step: int) -> Stop | None:
        return AT_A_RUNG if self._is_due("wait", step) else None

    def _is_due(self, what: Request, step: int) -> bool:
        if (after := self._folder.requested_after(what)) is None:
            return False
        self._evaluations.update()
        return self._evaluations.count_at(step) >= after

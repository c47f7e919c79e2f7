"""What the best weights scored. A result has only the last value of each metric."""

from runner.store import journal
from runner.store.folder import Folder
from runner.store.result import Result, SweepState

Scores = dict[str, float | None]


def under(section: str, scores: Scores) -> Scores:
    return {name: value for name, value in scores.items() if name.startswith(f"{section}/")}


def validation_scores(folder: Folder, result: Result) -> Scores:
    """The `val/…` metrics at the best step, and the objective. A sweep's are its winner's means."""
    if isinstance(result, SweepState):
        return {name[5:]: value for name, value in under("best", result.metrics).items()}
    step, value = result.best.step, result.best.value
    found = result.metrics if step == result.step else journal.at(folder.journal, step)
    objective = {} if value is None else {result.objective.metric: value}
    return under("val", dict(found)) | objective


def tested_scores(result: Result) -> Scores:
    """A run that is being made longer still has those of its earlier end, which are left out."""
    is_current = result.status.is_success or isinstance(result, SweepState)
    return under("test", result.metrics) if is_current else {}


def score_of(folder: Folder, result: Result, metric: str) -> float | None:
    """What the best weights scored. For a metric that is no score of theirs, its last value."""
    if metric == result.objective.metric:
        return result.best.value
    if metric.startswith("test/"):
        return tested_scores(result).get(metric)
    at_best = validation_scores(folder, result) if metric.startswith("val/") else {}
    return at_best.get(metric, result.metrics.get(metric))

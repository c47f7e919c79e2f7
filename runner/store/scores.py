"""What the best weights scored. A result has only the last value of each metric."""

from collections.abc import Collection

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


def training_counterpart(metric: str, logged: Collection[str]) -> str | None:
    """The metric in training that a `val/…` metric is to be compared with."""
    name = metric.removeprefix("val/")
    # `val/loss` leaves out the regularisation, so it is compared with the loss that does too.
    candidates = [*(["train/data_loss"] if name == "loss" else []), f"train/{name}"]
    return next((candidate for candidate in candidates if candidate in logged), None)


def main_curves(logged: Collection[str], objective: str) -> list[list[str]]:
    """The curves to look at first, each as training's beside validation's: the objective's, and
    then the loss's or another metric's."""
    validated = [name for name in logged if name.startswith("val/")]
    rows = [
        list(filter(None, (training_counterpart(name, logged), name)))
        for name in sorted(validated, key=lambda name: (name != objective, name != "val/loss"))
    ]
    if objective in logged and not any(objective in row for row in rows):
        rows.insert(0, [objective])
    return rows[:2] or [[name] for name in logged if name.endswith("loss")][:1]

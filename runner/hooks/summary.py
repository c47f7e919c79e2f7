"""The `train/…` metrics."""

from collections.abc import Sequence

import numpy as np

from runner.core.hook import Report
from runner.core.source import Array
from runner.core.state import State
from runner.core.status import Status
from runner.training.interface import AnyEngine
from runner.training.replica import DISTILLATION, REGULARISATION
from runner.training.trainer import Trainer

_SPEED = "steps_per_second"


def train_metric_names(engine: AnyEngine) -> list[str]:
    """Every `train/…` metric that may be the objective."""
    return [f"train/{name}" for name in (*engine.logged_names, _SPEED)]


class Summary:
    """The losses and the metrics of our step, as means over the steps since they were logged."""

    def __init__(self, trainer: Trainer) -> None:
        terms = trainer.engine.terms
        self._trainer, self._terms, self._metrics = trainer, terms, trainer.engine.metrics
        self._pending = np.zeros((0, len(terms) + 2), np.float32)
        """A row for each step: the task's terms, the regularisation, the learning rate."""
        self._scores = np.zeros((0, len(self._metrics) + 1), np.float32)
        """A row for each of those steps: the metrics, and the number of examples."""
        self._speed = _Speed(trainer)

    def collect(self, report: Report) -> None:
        """Due after every execution."""
        results = self._trainer.latest
        losses = [results.values[name] for name in (*self._terms, REGULARISATION)]
        scores = [*(results.metrics[name] for name in self._metrics), self._trainer.latest_rows]
        self._pending = np.vstack([self._pending, np.stack([*losses, results.lr], axis=1)])
        self._scores = np.vstack([self._scores, np.stack(scores, axis=1)])
        self._speed.collect()
        if report.stop and report.stop.status is Status.DIVERGED:
            self(report)

    def __call__(self, report: Report) -> None:
        if not len(self._pending):
            return
        rows = self._scores[:, -1]
        losses = _means((*self._terms, REGULARISATION), self._pending, rows)
        measured = _means(self._metrics, self._scores, rows) | loss_terms(losses)
        measured |= {"lr": _shortest_float(self._pending[-1][-1]), _SPEED: self._speed.take()}
        report.metrics |= {f"train/{name}": value for name, value in measured.items()}
        self._pending, self._scores = self._pending[:0], self._scores[:0]

    def get_state(self) -> State:
        return {"pending": self._pending, "scores": self._scores}

    def set_state(self, state: State) -> None:
        self._pending = state["pending"].reshape(-1, self._pending.shape[1])
        # Without scores there are no metrics, and the batches were all of one size.
        unknown = [*(np.nan for _ in self._metrics), self._trainer.hyperparams.batch_size]
        self._scores = state.get("scores", np.tile(unknown, (len(self._pending), 1)))


class EpochMeans:
    """Each loss and metric over the epoch so far, as Keras reports them."""

    def __init__(self, trainer: Trainer, steps_per_epoch: int) -> None:
        self._trainer, self._epoch = trainer, steps_per_epoch
        terms = trainer.engine.terms
        self._losses = [*terms, REGULARISATION] if terms else []
        self._sums: dict[str, Array] = {}
        """For each name, its sum over the examples, and their number."""

    def collect(self, _: Report) -> None:
        """Due after every execution."""
        trainer, results = self._trainer, self._trainer.latest
        if (trainer.step - results.steps) % self._epoch == 0:
            self._sums = {}
        columns = {name: results.values[name] for name in self._losses}
        if not trainer.engine.has_running_metrics:
            columns |= results.metrics
        elif results.steps:
            self._sums |= {name: np.array([x[-1], 1.0]) for name, x in results.metrics.items()}
        for name, values in columns.items():
            rows = np.isfinite(values) * trainer.latest_rows.astype(np.float64)
            steps = np.stack([np.nan_to_num(values) * rows, rows], axis=1)
            # A step at a time, so that how steps fall into executions changes no bit.
            self._sums[name] = np.vstack([self._sums.get(name, np.zeros(2)), steps]).cumsum(0)[-1]

    def result(self) -> dict[str, float]:
        means = {name: float(total / rows) for name, (total, rows) in self._sums.items() if rows}
        parts = {name: means.pop(name) for name in self._losses if name in means}
        return (loss_terms(parts) if parts else {}) | means

    def get_state(self) -> State:
        return {"names": list(self._sums), "sums": list(self._sums.values())}

    def set_state(self, state: State) -> None:
        self._sums = dict(zip(state["names"], state["sums"], strict=True))


class RunningSummary:
    """The values over the epoch so far, for a model whose loss or step is its own."""

    def __init__(self, trainer: Trainer, means: EpochMeans) -> None:
        self._trainer, self._means, self._speed = trainer, means, _Speed(trainer)
        self._rates: dict[str, float] | None = None
        """Those of the latest step, unless it has been logged."""

    def collect(self, report: Report) -> None:
        """Due after every execution."""
        results = self._trainer.latest
        self._speed.collect()
        if results.steps:
            rates = {"lr": results.lr} if self._trainer.engine.terms else results.values
            self._rates = {name: _shortest_float(column[-1]) for name, column in rates.items()}
        if report.stop and report.stop.status is Status.DIVERGED:
            self(report)

    def __call__(self, report: Report) -> None:
        if self._rates is not None:
            measured = self._rates | {_SPEED: self._speed.take()} | self._means.result()
            report.metrics |= {f"train/{name}": value for name, value in measured.items()}
            self._rates = None


class _Speed:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._steps, self._seconds = trainer, 0, 0.0

    def collect(self) -> None:
        self._steps += self._trainer.latest.steps
        self._seconds += self._trainer.latest_seconds

    def take(self) -> float:
        speed, self._steps, self._seconds = self._steps / self._seconds, 0, 0.0
        return speed


def _means(names: Sequence[str], table: Array, rows: Array) -> dict[str, float]:
    """Each column's mean over the examples. A NaN is a step that had nothing to measure."""
    weights = ~np.isnan(table) * (rows / rows.max())[:, None].astype(np.float64)
    sums = (np.where(weights > 0, table, 0) * weights).sum(axis=0)
    totals = zip(names, sums, weights.sum(axis=0), strict=False)
    return {name: float(total / weight) for name, total, weight in totals if weight}


def _shortest_float(rate: np.float32) -> float:
    """0.001, and not the 0.0010000000475 that float32 makes of it."""
    return float(str(rate))


def loss_terms(parts: dict[str, float]) -> dict[str, float]:
    """From the task's terms and the regularisation, each loss that is reported."""
    added = {name: parts[name] for name in (REGULARISATION, DISTILLATION) if name in parts}
    terms = {name: value for name, value in parts.items() if name not in added}
    data = sum(terms.values())
    sums = {"loss": data + sum(added.values()), "data_loss": data} | added
    return sums | (terms if len(terms) > 1 else {})

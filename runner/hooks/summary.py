"""The `train/…` metrics, and the same numbers as Keras callbacks get them."""

from collections.abc import Sequence

import numpy as np

from runner.core.hook import Report
from runner.core.source import Array
from runner.core.state import State
from runner.core.status import Status
from runner.keras_fit.own_step import OwnStepEngine
from runner.training.interface import AnyEngine
from runner.training.replica import DISTILLATION, REGULARISATION
from runner.training.trainer import Trainer

_SPEED = "steps_per_second"


class Summary:
    """The losses and the metrics of our step, as means over the steps since they were logged."""

    metrics = tuple(f"train/{name}" for name in ("loss", "data_loss", REGULARISATION, "lr", _SPEED))

    @classmethod
    def names(cls, engine: AnyEngine) -> list[str]:
        """Every `train/…` metric that may be the objective."""
        if isinstance(engine, OwnStepEngine):
            return [f"train/{name}" for name in (*engine.metrics, *engine.rates, _SPEED)]
        terms = engine.terms if len(engine.terms) > 1 else []
        return [*cls.metrics, *(f"train/{name}" for name in (*terms, *engine.metrics))]

    def __init__(self, trainer: Trainer, terms: Sequence[str]) -> None:
        self._trainer, self._terms, self._metrics = trainer, terms, trainer.engine.metrics
        self._pending = np.zeros((0, len(terms) + 2), np.float32)
        """A row for each step: the task's terms, the regularisation, the learning rate."""
        self._scores = np.zeros((0, len(self._metrics) + 1), np.float32)
        """A row for each of those steps: the metrics, and the number of examples."""
        self._speed = _Speed(trainer)

    def collect(self, report: Report) -> None:
        """Due after every graph call."""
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
        measured |= {"lr": _as_typed(self._pending[-1][-1]), _SPEED: self._speed.take()}
        report.metrics |= {f"train/{name}": value for name, value in measured.items()}
        self._pending, self._scores = self._pending[:0], self._scores[:0]

    def get_state(self) -> State:
        return {"pending": self._pending, "scores": self._scores}

    def set_state(self, state: State) -> None:
        self._pending = state["pending"].reshape(-1, self._pending.shape[1])
        # Without scores there are no metrics, and the batches were all of one size.
        unknown = [*(np.nan for _ in self._metrics), self._trainer.hyperparams.batch_size]
        self._scores = state.get("scores", np.tile(unknown, (len(self._pending), 1)))


class OwnStepSummary:
    """What a model's own step last returned. From a tracker, that is its result over the epoch."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._speed = trainer, _Speed(trainer)
        self._pending: dict[str, float] = {}

    def collect(self, report: Report) -> None:
        """Due after every graph call."""
        results = self._trainer.latest
        self._speed.collect()
        if results.steps:
            rates = {name: _as_typed(column[-1]) for name, column in results.values.items()}
            self._pending = rates | {name: float(v[-1]) for name, v in results.metrics.items()}
        if report.stop and report.stop.status is Status.DIVERGED:
            self(report)

    def __call__(self, report: Report) -> None:
        if self._pending:
            measured, self._pending = {_SPEED: self._speed.take()} | self._pending, {}
            report.metrics |= {f"train/{name}": value for name, value in measured.items()}


class EpochLogs:
    """The training half of Keras's `logs`: each value over the epoch so far."""

    def __init__(self, trainer: Trainer) -> None:
        engine = trainer.engine
        self._trainer, self._is_own = trainer, isinstance(engine, OwnStepEngine)
        terms = engine.terms if len(engine.terms) > 1 else []
        self.names = [*engine.metrics] if self._is_own else ["loss", *terms, *engine.metrics]
        self.reset()

    def reset(self) -> None:
        self._sums, self._rows = np.zeros((2, len(self.names)))

    def collect(self) -> None:
        results, terms = self._trainer.latest, self._trainer.engine.terms
        columns = {**results.values, **results.metrics}
        if not self._is_own:
            columns["loss"] = sum((columns[name] for name in terms), columns[REGULARISATION])
        table = np.array([columns[name] for name in self.names], np.float64)
        # A step at a time, so that how steps fall into graph calls changes no bit.
        for values, rows in zip(table.T, self._trainer.latest_rows, strict=False):
            if self._is_own:  # Its trackers do the averaging.
                self.reset()
            self._sums += np.nan_to_num(values) * rows
            self._rows += np.isfinite(values) * rows

    def now(self) -> dict[str, float]:
        totals = zip(self.names, self._sums, self._rows, strict=True)
        return {name: float(total / rows) for name, total, rows in totals if rows}

    def get_state(self) -> State:
        return {"sums": self._sums.copy(), "rows": self._rows.copy()}

    def set_state(self, state: State) -> None:
        self._sums, self._rows = state["sums"], state["rows"]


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


def _as_typed(rate: np.float32) -> float:
    """0.001, and not the 0.0010000000475 that float32 makes of it."""
    return float(str(rate))


def loss_terms(parts: dict[str, float]) -> dict[str, float]:
    """From the task's terms and the regularisation, each loss that is reported."""
    added = {name: parts[name] for name in (REGULARISATION, DISTILLATION) if name in parts}
    terms = {name: value for name, value in parts.items() if name not in added}
    data = sum(terms.values())
    sums = {"loss": data + sum(added.values()), "data_loss": data} | added
    return sums | (terms if len(terms) > 1 else {})

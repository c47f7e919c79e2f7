"""The `train/…` metrics: means over the steps since they were last logged."""

from collections.abc import Sequence

import numpy as np

from runner.core.hook import Report
from runner.core.state import State
from runner.core.status import Status
from runner.training.replica import DISTILLATION, REGULARISATION
from runner.training.trainer import Trainer


class Summary:
    metrics = tuple(
        f"train/{name}" for name in ("loss", "data_loss", REGULARISATION, "lr", "steps_per_second")
    )

    def __init__(self, trainer: Trainer, terms: Sequence[str]) -> None:
        self._trainer, self._terms = trainer, terms
        self._pending = np.zeros((0, len(terms) + 2), np.float32)
        """A row for each step: the task's terms, the regularisation, the learning rate."""
        self._timed_steps, self._seconds = 0, 0.0

    def collect(self, report: Report) -> None:
        """Due after every graph call."""
        results = self._trainer.latest
        losses = [results.values[name] for name in (*self._terms, REGULARISATION)]
        self._pending = np.vstack([self._pending, np.stack([*losses, results.lr], axis=1)])
        self._timed_steps += results.steps
        self._seconds += self._trainer.latest_seconds
        if report.stop and report.stop.status is Status.DIVERGED:
            self(report)

    def __call__(self, report: Report) -> None:
        if not len(self._pending):
            return
        means = self._pending.astype(np.float64).mean(axis=0).tolist()
        measured = loss_terms(dict(zip((*self._terms, REGULARISATION), means, strict=False))) | {
            "lr": float(str(self._pending[-1][-1])),  # As typed, not as float32 rounds it.
            "steps_per_second": self._timed_steps / self._seconds,
        }
        report.metrics |= {f"train/{name}": value for name, value in measured.items()}
        self._pending, self._timed_steps, self._seconds = self._pending[:0], 0, 0.0

    def get_state(self) -> State:
        return {"pending": self._pending}

    def set_state(self, state: State) -> None:
        self._pending = state["pending"].reshape(-1, self._pending.shape[1])


def loss_terms(parts: dict[str, float]) -> dict[str, float]:
    """From the task's terms and the regularisation, each loss that is reported."""
    added = {name: parts[name] for name in (REGULARISATION, DISTILLATION) if name in parts}
    terms = {name: value for name, value in parts.items() if name not in added}
    data = sum(terms.values())
    sums = {"loss": data + sum(added.values()), "data_loss": data} | added
    return sums | (terms if len(terms) > 1 else {})

"""`task.threshold`: the probability above which a class is predicted, and finding the best one."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from runner.core.source import Array
from runner.errors import ConfigError, did_you_mean

Value = float | list[float]
"""With several labels, each may have its own."""

USUAL = 0.5


@dataclass(frozen=True)
class Counts:
    """True and false positives and negatives. Each may be an array, with one for each threshold."""

    tp: Array
    fp: Array
    fn: Array
    tn: Array

    @classmethod
    def of(cls, y_true: Array, y_pred: Array) -> Self:
        """From booleans, summed over the first axis."""
        cells = y_true & y_pred, ~y_true & y_pred, y_true & ~y_pred, ~y_true & ~y_pred
        return cls(*(cell.sum(0, float) for cell in cells))

    @property
    def precision(self) -> Array:
        return _divide(self.tp, self.tp + self.fp)

    @property
    def recall(self) -> Array:
        return _divide(self.tp, self.tp + self.fn)

    def f_score(self, beta: float = 1) -> Array:
        hits = (1 + beta**2) * self.tp
        return _divide(hits, hits + beta**2 * self.fn + self.fp)


def _divide(part: Array, whole: Array) -> Array:
    return np.asarray(part / np.where(whole > 0, whole, 1))


METRICS: dict[str, Callable[[Counts], Array]] = {
    "f1": Counts.f_score,
    "f2": lambda c: c.f_score(2),
    "f0.5": lambda c: c.f_score(0.5),
    "accuracy": lambda c: _divide(c.tp + c.tn, c.tp + c.tn + c.fp + c.fn),
    "balanced_accuracy": lambda c: (c.recall + _divide(c.tn, c.tn + c.fp)) / 2,
    "mcc": lambda c: _divide(
        c.tp * c.tn - c.fp * c.fn,
        np.sqrt((c.tp + c.fp) * (c.tp + c.fn) * (c.tn + c.fp) * (c.tn + c.fn)),
    ),
}


def indicators(targets: Array, probs: Array, kind: str) -> Array:
    """Whether each example has each class, in the shape of `probs`."""
    rows = targets.reshape(len(targets), -1)
    if kind == "labels":
        return rows > 0.5
    numbers = rows.argmax(1) if rows.shape[1] > 1 else rows[:, 0].round()
    return np.asarray(numbers[:, None] == np.arange(probs.shape[1]))


def operating_points(y_true: Array, probs: Array) -> tuple[Array, Counts]:
    """The distinct probabilities, falling, and the counts if each is the last to be positive."""
    order = np.argsort(-probs, kind="stable")
    ends = np.flatnonzero(np.diff(probs[order], append=-1))
    tp = np.cumsum(y_true[order], dtype=float)[ends]
    fp = ends + 1 - tp
    return probs[order][ends], Counts(tp, fp, tp[-1] - tp, fp[-1] - fp)


def best_threshold(y_true: Array, probs: Array, metric: str) -> float:
    """It lies well between two examples, so that rounding cannot move either across it."""
    above, counts = operating_points(y_true, probs.astype(float))
    scores = np.where(above > 0, METRICS[metric](counts), -np.inf)
    best = int(scores.argmax())
    is_one_sided = y_true.all() or not y_true.any()
    if is_one_sided or scores[best] <= METRICS[metric](Counts.of(y_true, probs > USUAL)):
        return USUAL
    high, low = above[best], np.append(above, 0)[best + 1]
    return round(float(high + low) / 2, math.ceil(-math.log10((high - low) / 2)))


@dataclass
class Threshold:
    classes: Sequence[str]
    positive: int | None
    """The class that it is about. None if each label is decided by itself."""
    metric: str | None
    """What it is to maximise on the validation split, once training is over."""
    value: Value | None

    @classmethod
    def of(
        cls, asked: Any, kind: str, classes: Sequence[str], positive: int | None = None
    ) -> Self | None:
        if asked is None:
            return None
        if kind not in ("class", "labels"):
            raise ConfigError(
                "task.threshold needs a model that gives each example a class or labels. Leave it "
                "out."
            )
        if kind == "class" and positive is None:
            raise ConfigError(
                f"task.threshold is about one class, and there are {len(classes)}. Choose it with "
                "task.positive, or leave the threshold out."
            )
        if isinstance(asked, str):
            return cls(classes, positive, _parse_metric(asked), None)
        numbers = asked if kind == "labels" and isinstance(asked, list) else [asked]
        if not all(type(number) is float and 0 < number < 1 for number in numbers):
            raise ConfigError(
                f"task.threshold={asked} is not a probability. Give a number between 0 and 1, or "
                f"a metric to maximise: {', '.join(METRICS)}."
            )
        if isinstance(asked, list) and len(asked) != len(classes):
            raise ConfigError(f"task.threshold needs one number, or {len(classes)}: one a label.")
        return cls(classes, positive, None, asked)

    @property
    def decoding(self) -> dict[str, Any]:
        """What `serving.outputs.decisions` reads."""
        if self.value is None:
            return {}
        about = {} if self.positive is None else {"threshold_class": self.positive}
        return {"threshold": self.value} | about

    @property
    def subject(self) -> str:
        return "a label" if self.positive is None else self.classes[self.positive]

    @property
    def note(self) -> str:
        tuned = f"the threshold with the best {self.metric} on validation, found after training"
        return f"{self.subject} is predicted above {tuned if self.metric else self.value}"

    def best(self, y_true: Array, probs: Array) -> Value:
        """The arrays have a column for each label, or only that of the positive class."""
        assert self.metric
        found = [best_threshold(*pair, self.metric) for pair in zip(y_true.T, probs.T, strict=True)]
        return found if self.positive is None else found[0]

    def score(self, y_true: Array, y_pred: Array) -> float:
        """Its metric for these decisions. With several labels, the mean over those that occur."""
        assert self.metric
        scores = METRICS[self.metric](Counts.of(y_true, y_pred))
        if self.positive is not None:
            return float(scores[0])
        return float(scores[y_true.any(0)].mean()) if y_true.any() else 0.0

    def report(self, y_true: Array, y_pred: Array) -> dict[str, float]:
        """Scores of these decisions, named apart from those of a compiled model's own metrics."""
        columns = y_true.any(0) if self.positive is None else [self.positive]
        counts = Counts.of(y_true[:, columns], y_pred[:, columns])
        scores = {"precision": counts.precision, "recall": counts.recall}
        scores |= {name: METRICS[name](counts) for name in ("f1", self.metric or "f1")}
        means = {name: x.sum() / max(1, len(x)) for name, x in scores.items()}
        means["accuracy"] = (y_true == y_pred).mean()
        return {f"{name}_at_threshold": float(mean) for name, mean in means.items()}


def _parse_metric(asked: str) -> str:
    name = asked.lower().removeprefix("val/").replace("f1_score", "f1")
    if name in ("precision", "recall"):
        raise ConfigError(
            f"task.threshold={asked} would go to an extreme. To favour it, use "
            f"{'f2' if name == 'recall' else 'f0.5'}, or give a number."
        )
    if name not in METRICS:
        hint = did_you_mean(name, METRICS)
        raise ConfigError(
            f"task.threshold={asked} is no metric that a threshold can maximise. {hint}"
        )
    return name


def threshold_of(task: object) -> Threshold | None:
    found = getattr(task, "threshold", None)
    return found if isinstance(found, Threshold) else None


@contextmanager
def deciding_at(task: object, value: Value | None) -> Iterator[None]:
    """Score at another threshold for a while. A sweep's worker uses one task for many trials."""
    if (threshold := threshold_of(task)) is None:
        yield
        return
    earlier, threshold.value = threshold.value, value
    try:
        yield
    finally:
        threshold.value = earlier

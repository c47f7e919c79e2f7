"""An interval for the difference between two models' scores on the same examples.

It comes from a paired jackknife, which leaves out one group of examples at a time. That suits any
metric, as a bootstrap does, and needs tens of scorings where a bootstrap needs a thousand.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np
from scipy import special

if TYPE_CHECKING:
    from runner.artifacts.predictions import Predictions

CONFIDENCE = 0.95
_GROUPS = 40


@dataclass(frozen=True)
class Interval:
    metric: str
    difference: float
    low: float
    high: float

    @property
    def covers_zero(self) -> bool:
        return self.low <= 0 <= self.high


@dataclass(frozen=True)
class Jackknife:
    scores: dict[str, float]
    without_each_group: list[dict[str, float]]

    @classmethod
    def of(cls, predictions: "Predictions", *, in_blocks: bool = False) -> Self:
        """`in_blocks` is for a series in time, whose neighbouring examples are alike."""
        count = len(predictions)
        rows, groups = np.arange(count), min(count, _GROUPS)
        group_of = rows * groups // count if in_blocks else rows % groups
        left_out = range(groups if groups > 1 else 0)
        rests = (predictions.take(rows[group_of != group]) for group in left_out)
        return cls(predictions.scores(), [rest.scores() for rest in rests])

    def minus(self, other: "Jackknife") -> Iterator[Interval]:
        """An interval for each metric that both have, and that is finite in both."""
        pairs = list(zip(self.without_each_group, other.without_each_group, strict=True))
        if not pairs:
            return
        t_quantile = special.stdtrit(len(pairs) - 1, (1 + CONFIDENCE) / 2)
        for metric in self.scores:
            if metric not in other.scores:
                continue
            difference = self.scores[metric] - other.scores[metric]
            variance = (len(pairs) - 1) * np.var([a[metric] - b[metric] for a, b in pairs])
            margin = float(t_quantile * np.sqrt(variance))
            if math.isfinite(difference + margin):
                yield Interval(metric, difference, difference - margin, difference + margin)

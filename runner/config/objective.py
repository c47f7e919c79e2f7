"""The metric that picks the best checkpoint, and which way is better."""

import math
import re
from dataclasses import dataclass
from typing import Literal

from runner.errors import ConfigError

Mode = Literal["min", "max"]

MODEL_SIZES = tuple(f"model/{name}" for name in ("parameters", "nonzero", "flops", "bytes"))
"""Metrics that are measured once, on the finished model."""
_WORDS: dict[Mode, str] = {
    "min": "loss|error|mse|mae|rmse|crossentropy|perplexity|mape|bits_per_byte"
    "|flops|bytes|parameters|nonzero|logloss|rmsle|brier",
    "max": "accuracy|auc|f1|precision|recall|iou|r2|per_second|return|acc|score|reward",
}


@dataclass(frozen=True)
class Objective:
    metric: str
    mode: Mode

    @classmethod
    def of(cls, metric: str, mode: Mode | Literal["auto"]) -> "Objective":
        if metric.startswith("test/"):
            raise ConfigError(
                f"objective.metric={metric} would let the test split choose the model, and its "
                f"score would no longer be fair. Try objective.metric=val/{metric[5:]}."
            )
        if (found := mode_of(metric) if mode == "auto" else mode) is None:
            raise ConfigError(
                f"The name objective.metric={metric} does not tell whether lower or higher is "
                "better. Check its spelling (val/loss, val/accuracy), or add objective.mode=min or "
                "objective.mode=max."
            )
        return cls(metric, found)

    def cost(self, value: float | None) -> float:
        """Lower is better, and a missing or non-finite value is the worst."""
        if value is None or not math.isfinite(value):
            return math.inf
        return value if self.mode == "min" else -value


def mode_of(metric: str) -> Mode | None:
    """Which way is better, if the metric's name tells."""
    for mode, words in _WORDS.items():
        if re.search(rf"(^|[/_])({words})($|[/_])", metric.lower()):
            return mode
    return None

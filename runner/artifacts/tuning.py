"""Choosing a trained model's threshold on validation examples, and putting it in its signature."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from runner.core.source import Array
from runner.serving.outputs import decisions, probabilities
from runner.serving.signature import Signature
from runner.tasks.thresholds import Threshold, indicators
from runner.utils.terminal import number


@dataclass(frozen=True)
class Tuned:
    threshold: Threshold
    signature: Signature
    before: float
    after: float
    """The threshold's metric on the validation examples, without the threshold and with it."""

    @classmethod
    def of(
        cls, threshold: Threshold, signature: Signature, batches: Iterable[tuple[Array, Array]]
    ) -> Self:
        """Each of the `batches` is targets and outputs."""
        decoding = {key: value for key, value in signature.decoding.items() if key != "threshold"}
        # A threshold about one class needs only that column.
        columns: slice | list[int] = (
            slice(None) if threshold.positive is None else [threshold.positive]
        )
        parts = []
        for targets, outputs in batches:
            probs = probabilities(outputs.reshape(len(outputs), -1), decoding)
            found = indicators(targets, probs, decoding["kind"]), probs, decisions(probs, decoding)
            parts.append([array[:, columns] for array in found])
        y_true, probs, before = map(np.concatenate, zip(*parts, strict=True))
        threshold = replace(threshold, value=threshold.best(y_true, probs))
        tuned = replace(signature, decoding=decoding | threshold.decoding)
        after = probs > np.array(threshold.value)
        return cls(threshold, tuned, *(threshold.score(y_true, way) for way in (before, after)))

    @property
    def metrics(self) -> dict[str, float]:
        threshold, value = self.threshold, self.threshold.value
        assert value is not None
        values = (
            {
                f"threshold/value/{name}": one
                for name, one in zip(threshold.classes, value, strict=True)
            }
            if isinstance(value, list)
            else {"threshold/value": value}
        )
        return values | {f"threshold/val/{threshold.metric}": self.after}

    def __str__(self) -> str:
        threshold = self.threshold
        at = "its own threshold" if isinstance(threshold.value, list) else threshold.value
        change = f"val/{threshold.metric} from {number(self.before)} to {number(self.after)}"
        return f"{threshold.subject} is predicted above {at}, which takes {change}"

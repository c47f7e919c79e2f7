"""How a model errs: a classifier class by class, and a regression by its residuals."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from runner.artifacts.predictions import Predictions
from runner.core.source import Array
from runner.serving.outputs import decisions, probabilities, values
from runner.serving.signature import Json, Signature
from runner.tasks.thresholds import Counts, indicators, operating_points

_BINS = 10
_THRESHOLDS = [tenths / 10 for tenths in range(1, 10)]
_PERCENTILES = (5, 25, 50, 75, 95)


class Curve(NamedTuple):
    precision: Array
    recall: Array

    @property
    def average_precision(self) -> float:
        return float(np.diff(self.recall, prepend=0) @ self.precision)


@dataclass(frozen=True)
class Classified:
    classes: Sequence[str]
    y_true: Array
    probs: Array
    y_pred: Array
    """Each has a row for each example, and a column for each class."""
    positive: int | None
    """The class that matters, if one does."""
    is_exclusive: bool

    @property
    def counts(self) -> Counts:
        return Counts.of(self.y_true, self.y_pred)

    def curves(self) -> dict[int, Curve]:
        """Precision against recall for each class that occurs."""
        found = {}
        for index in np.flatnonzero(self.y_true.any(0)).tolist():
            _, counts = operating_points(self.y_true[:, index], self.probs[:, index])
            found[index] = Curve(counts.precision, counts.recall)
        return found

    def by_class(self) -> dict[str, dict[str, Any]]:
        counts, curves = self.counts, self.curves()
        columns = zip(self.classes, counts.precision, counts.recall, counts.f_score(), strict=True)
        return {
            name: {
                "examples": int(self.y_true[:, index].sum()),
                "precision": float(precision),
                "recall": float(recall) if index in curves else None,
                "f1": float(f1) if index in curves else None,
                "average_precision": curves[index].average_precision if index in curves else None,
            }
            for index, (name, precision, recall, f1) in enumerate(columns)
        }

    def _claims(self) -> tuple[str, Array, Array]:
        """What the probabilities to calibrate are of, those probabilities, and what came true."""
        if self.positive is not None:
            index = self.positive
            return self.classes[index], self.probs[:, index], self.y_true[:, index]
        if self.is_exclusive:
            likeliest = np.arange(len(self.probs)), self.probs.argmax(1)
            return "the likeliest class", self.probs[likeliest], self.y_true[likeliest]
        return "each label", self.probs.ravel(), self.y_true.ravel()

    def calibration(self) -> Json:
        """`error` is the expected calibration error, over ten bins of equal width."""
        subject, probs, hits = self._claims()
        places = np.minimum(probs * _BINS, _BINS - 1).astype(int)
        bins = [
            {
                "probability": float(probs[inside].mean()),
                "frequency": float(hits[inside].mean()),
                "examples": int(inside.sum()),
            }
            for inside in (places == place for place in np.unique(places))
        ]
        gaps = sum(abs(one["probability"] - one["frequency"]) * one["examples"] for one in bins)
        return {"of": subject, "error": gaps / len(probs), "bins": bins}

    def trade(self) -> Json:
        """Precision and recall if a prediction were made only above each of a few thresholds."""
        subject, probs, hits = self._claims()
        # Of many classes, an example whose likeliest one is wrong is missed at any threshold.
        wanted = len(hits) if self.is_exclusive and self.positive is None else hits.sum()
        points = []
        for threshold in _THRESHOLDS:
            if (is_above := probs > threshold).any() and wanted:
                precision, recall = hits[is_above].mean(), hits[is_above].sum() / wanted
                scores = {"precision": float(precision), "recall": float(recall)}
                points.append({"threshold": threshold, **scores})
        return {"of": subject, "points": points}

    def summary(self) -> Json:
        return {
            "classes": self.by_class(),
            "calibration": self.calibration(),
            "precision_recall": self.trade(),
        }


@dataclass(frozen=True)
class Residuals:
    by_target: dict[str, tuple[Array, Array]]
    """The predictions, and the truth less the predictions, in the target's own units."""

    def summary(self) -> Json:
        return {
            "residuals": {name: _described(errors) for name, (_, errors) in self.by_target.items()}
        }


def _described(errors: Array) -> dict[str, float]:
    percentiles = zip(_PERCENTILES, np.percentile(errors, _PERCENTILES), strict=True)
    found = {"mean": errors.mean(), "std": errors.std(), "mae": np.abs(errors).mean()}
    found |= {f"{share}%": value for share, value in percentiles}
    return {name: float(value) for name, value in found.items()}


def analysed(found: Predictions, signature: Signature) -> Classified | Residuals | None:
    """None unless each example has one output, of classes, labels or a fixed row of numbers."""
    decoding, targets, outputs = signature.decoding, found.targets, found.outputs
    if not (isinstance(targets, np.ndarray) and isinstance(outputs, np.ndarray)):
        return None
    kind, is_flat = decoding["kind"], outputs.ndim <= 2
    if kind in ("class", "labels") and is_flat:
        return _classified(targets, outputs.reshape(len(outputs), -1), signature)
    is_row = kind in ("value", "outputs") and is_flat and targets.size == outputs.size
    return Residuals(dict(_residuals(found, signature))) if is_row or kind == "future" else None


def _classified(targets: Array, outputs: Array, signature: Signature) -> Classified:
    decoding, probs = signature.decoding, probabilities(outputs, signature.decoding)
    count, is_exclusive = probs.shape[1], decoding["kind"] == "class"
    classes = _names(signature, count)
    usual = 1 if is_exclusive and count == 2 else None
    named = classes.index(decoding["positive"]) if "positive" in decoding else usual
    y_true, y_pred = indicators(targets, probs, decoding["kind"]), decisions(probs, decoding)
    positive = decoding.get("threshold_class", named)
    return Classified(classes, y_true, probs.astype(float), y_pred, positive, is_exclusive)


def _residuals(
    found: Predictions, signature: Signature
) -> Iterator[tuple[str, tuple[Array, Array]]]:
    batch, decoding = found.examples, signature.decoding
    if decoding["kind"] == "future":
        scale, mean = batch["scale"][:, None].astype(float), batch["mean"][:, None]
        y_true, y_pred = (part * scale + mean for part in (found.targets, found.outputs))
        y_pred = np.where(decoding.get("non_negative", False), np.maximum(y_pred, 0), y_pred)
    else:
        y_pred = values(found.outputs.reshape(len(found), -1), decoding).astype(float)
        y_true = found.targets.reshape(y_pred.shape)
    is_known = batch.get("observed", np.ones(y_true.shape)) > 0
    for index, name in enumerate(_names(signature, y_true.shape[-1])):
        if (known := is_known[..., index]).any():
            predicted = y_pred[..., index][known]
            yield name, (predicted, y_true[..., index][known] - predicted)


def _names(signature: Signature, count: int) -> list[str]:
    return signature.classes if len(signature.classes) == count else list(map(str, range(count)))

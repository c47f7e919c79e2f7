"""How a model errs: a classifier class by class, and a regression by its residuals."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from runner.artifacts.predictions import Predictions, join_batches, without
from runner.core.source import Array, Batch
from runner.serving.outputs import decisions, decoder_of, probabilities
from runner.serving.signature import Json, Signature
from runner.tasks.thresholds import Counts, indicators

_BINS = 10
_THRESHOLDS = [tenths / 10 for tenths in range(1, 10)]
_PERCENTILES = (5, 25, 50, 75, 95)


class Curve(NamedTuple):
    precision: Array
    recall: Array

    @property
    def average_precision(self) -> float:
        return float(np.diff(self.recall, prepend=0) @ self.precision)


class Decided(NamedTuple):
    """Each has a row for each example of a chunk, and a column for each class."""

    y_true: Array
    probs: Array
    y_pred: Array


@dataclass(frozen=True)
class Classified:
    classes: Sequence[str]
    positive: int | None
    """The class that matters, if one does."""
    is_exclusive: bool
    counts: Counts
    curves: dict[int, Curve]
    """Precision against recall for each class that occurs, at each of its examples."""
    bins: Array
    """For each bin of probabilities: how many there are, their sum, and how many came true."""
    above: Array
    """For each threshold: how many probabilities are above it, and how many of those came true."""

    @classmethod
    def of(
        cls,
        classes: Sequence[str],
        chunks: Callable[[], Iterable[Decided]],
        positive: int | None,
        is_exclusive: bool,
    ) -> Self:
        """The chunks are read twice, so that no examples by classes are held."""
        cells, members = np.zeros((4, len(classes))), []
        bins, above = np.zeros((_BINS, 3)), np.zeros((len(_THRESHOLDS), 2))
        for chunk in chunks():
            counts = Counts.of(chunk.y_true, chunk.y_pred)
            cells += counts.tp, counts.fp, counts.fn, counts.tn
            members.append((chunk.y_true.nonzero()[1], chunk.probs[chunk.y_true]))
            probs, hits = _claims(chunk, positive, is_exclusive)
            places = np.minimum(probs * _BINS, _BINS - 1).astype(int).clip(0)
            bins += np.transpose([np.bincount(places, by, _BINS) for by in (None, probs, hits)])
            above += [((probs > at).sum(), hits[probs > at].sum()) for at in _THRESHOLDS]
        labels, their_probs = map(np.concatenate, zip(*members, strict=True))
        curves = _curves(labels, their_probs, chunks())
        return cls(classes, positive, is_exclusive, Counts(*cells), curves, bins, above)

    @property
    def sizes(self) -> Array:
        """How many examples each class has."""
        return np.asarray(self.counts.tp + self.counts.fn, int)

    def by_class(self) -> dict[str, dict[str, Any]]:
        counts, curves, sizes = self.counts, self.curves, self.sizes
        columns = zip(self.classes, counts.precision, counts.recall, counts.f_score(), strict=True)
        return {
            name: {
                "examples": int(sizes[index]),
                "precision": float(precision),
                "recall": float(recall) if index in curves else None,
                "f1": float(f1) if index in curves else None,
                "average_precision": curves[index].average_precision if index in curves else None,
            }
            for index, (name, precision, recall, f1) in enumerate(columns)
        }

    @property
    def _subject(self) -> str:
        """What the probabilities to calibrate are of."""
        if self.positive is not None:
            return self.classes[self.positive]
        return "the likeliest class" if self.is_exclusive else "each label"

    def calibration(self) -> Json:
        """`error` is the expected calibration error, over ten bins of equal width."""
        bins = [
            {"probability": claimed / size, "frequency": hits / size, "examples": int(size)}
            for size, claimed, hits in self.bins.tolist()
            if size
        ]
        sizes, claimed, hits = self.bins.T
        error = float(np.abs(claimed - hits).sum() / sizes.sum())
        return {"of": self._subject, "error": error, "bins": bins}

    def trade(self) -> Json:
        """Precision and recall if a prediction were made only above each of a few thresholds."""
        claims, _, all_hits = self.bins.sum(0).tolist()
        # Of many classes, an example whose likeliest one is wrong is missed at any threshold.
        wanted = claims if self.is_exclusive and self.positive is None else all_hits
        points = [
            {"threshold": threshold, "precision": hits / size, "recall": hits / wanted}
            for threshold, (size, hits) in zip(_THRESHOLDS, self.above.tolist(), strict=True)
            if size and wanted
        ]
        return {"of": self._subject, "points": points}

    def summary(self) -> Json:
        return {
            "classes": self.by_class(),
            "calibration": self.calibration(),
            "precision_recall": self.trade(),
        }


def _claims(chunk: Decided, positive: int | None, is_exclusive: bool) -> tuple[Array, Array]:
    """The probabilities to calibrate, and what came true."""
    y_true, probs, _ = chunk
    if positive is not None:
        return probs[:, positive], y_true[:, positive]
    if is_exclusive:
        likeliest = np.arange(len(probs)), probs.argmax(1)
        return probs[likeliest], y_true[likeliest]
    return probs.ravel(), y_true.ravel()


def _curves(labels: Array, probs: Array, chunks: Iterable[Decided]) -> dict[int, Curve]:
    """`probs` are those of the true `labels`, which are the only thresholds that change recall."""
    order = np.argsort(labels)
    present, starts = np.unique(labels[order], return_index=True)
    groups = zip(present.tolist(), np.split(probs[order], starts)[1:], strict=True)
    # Negated, so that the highest comes first.
    levels = {index: np.unique(-own, return_counts=True) for index, own in groups}
    predicted = {index: np.zeros(len(ranks)) for index, (ranks, _) in levels.items()}
    for chunk in chunks:
        for index, (ranks, _) in levels.items():
            predicted[index] += np.sort(-chunk.probs[:, index]).searchsorted(ranks, "right")
    return {
        index: Curve(hits.cumsum() / predicted[index], hits.cumsum() / hits.sum())
        for index, (_, hits) in levels.items()
    }


@dataclass(frozen=True)
class Residuals:
    by_target: dict[str, tuple[Array, Array]]
    """The predictions, and the truth less the predictions, in the target's own units."""

    def summary(self) -> Json:
        return {
            "residuals": {
                name: _describe_errors(errors) for name, (_, errors) in self.by_target.items()
            }
        }


def _describe_errors(errors: Array) -> dict[str, float]:
    percentiles = zip(_PERCENTILES, np.percentile(errors, _PERCENTILES), strict=True)
    found = {"mean": errors.mean(), "std": errors.std(), "mae": np.abs(errors).mean()}
    found |= {f"{share}%": value for share, value in percentiles}
    return {name: float(value) for name, value in found.items()}


def analyse_errors(found: Predictions, signature: Signature) -> Classified | Residuals | None:
    """None unless each example has one output, of classes, labels or a fixed row of numbers."""
    first = next(found.chunks())
    targets, outputs = first.get("targets"), first.get("outputs")
    if targets is None or outputs is None:
        return None
    kind, is_flat = signature.decoding["kind"], outputs.ndim <= 2
    if kind in ("class", "labels") and is_flat:
        return _analyse_classes(found, signature)
    if decoder_of(signature).pair_numbers(first) is None:
        return None
    whole = join_batches(without(chunk, "inputs") for chunk in found.chunks())
    return Residuals(dict(_residuals(whole, signature)))


def _analyse_classes(found: Predictions, signature: Signature) -> Classified:
    decoding = signature.decoding

    def chunks() -> Iterator[Decided]:
        for chunk in found.chunks():
            probs = probabilities(chunk["outputs"].reshape(len(chunk["outputs"]), -1), decoding)
            y_true = indicators(chunk["targets"], probs, decoding["kind"])
            yield Decided(y_true, probs.astype(float), decisions(probs, decoding))

    count, is_exclusive = next(chunks()).probs.shape[1], decoding["kind"] == "class"
    classes = _names(signature, count)
    usual = 1 if is_exclusive and count == 2 else None
    named = classes.index(decoding["positive"]) if "positive" in decoding else usual
    return Classified.of(classes, chunks, decoding.get("threshold_class", named), is_exclusive)


def _residuals(batch: Batch, signature: Signature) -> Iterator[tuple[str, tuple[Array, Array]]]:
    pair = decoder_of(signature).pair_numbers(batch)
    assert pair
    y_true, y_pred = pair
    is_known = batch.get("observed", np.ones(y_true.shape)) > 0
    for index, name in enumerate(_names(signature, y_true.shape[-1])):
        if (known := is_known[..., index]).any():
            predicted = y_pred[..., index][known]
            yield name, (predicted, y_true[..., index][known] - predicted)


def _names(signature: Signature, count: int) -> list[str]:
    return signature.classes if len(signature.classes) == count else list(map(str, range(count)))

"""A source from arrays of inputs and targets, in memory or mapped from disk."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from runner.core.source import Array, Batch, Context, Split
from runner.datasets.arrays import ArraySource, Joined, chunks, digest_of
from runner.datasets.splits import Splitting, split_rows, strata_of
from runner.datasets.targets import Targets
from runner.errors import DataError
from runner.serving.examples import scaled
from runner.serving.signature import Json


class Labelled(NamedTuple):
    inputs: Array
    targets: Array
    weights: Array | None = None
    groups: Array | None = None
    times: Array | None = None


def from_arrays(
    parts: Mapping[Split, Labelled],
    context: Context,
    splitting: Splitting,
    *,
    classes: Sequence[str] = (),
    standardize: bool = False,
) -> ArraySource:
    parts = context.parts(parts)
    for split, part in parts.items():
        _require_valid(split, part, next(iter(parts.values())))
    inputs = Joined([_with_last_axis(part.inputs) for part in parts.values()])
    raw, weights, groups, times = (
        None if any(array is None for array in field) else np.concatenate(field)
        for field in list(zip(*parts.values(), strict=True))[1:]
    )
    assert raw is not None
    targets = Targets.of(raw, context.wanted, names=classes, known=context.spec)
    sizes = {split: len(part.inputs) for split, part in parts.items()}
    rows = split_rows(
        sizes, splitting, strata=strata_of(targets.values), groups=groups, times=times
    )
    encoding = context.encoding
    if encoding.get("kind") != "arrays":
        encoding = _scaling(inputs, rows["train"], standardize)

    def fetch(rows: Array) -> Batch:
        batch = {"inputs": scaled(inputs[rows], encoding), "targets": targets.values[rows]}
        return batch if weights is None else batch | {"weights": weights[rows].astype(np.float32)}

    stored = [*inputs.parts, targets.values, *rows.values()]
    stored += [] if weights is None else [weights]
    source = ArraySource(targets.spec(inputs.shape, rows["train"]), digest_of(*stored), rows, fetch)
    source.encoding, source.notes = encoding, [f"target: {targets}"]
    return source


def _with_last_axis(inputs: Array) -> Array:
    """A single number gets an axis, and a grey image one for its channel."""
    lacks_it = inputs.ndim == 1 or (inputs.ndim == 3 and inputs.dtype == np.uint8)
    return inputs[..., None] if lacks_it else inputs


def _require_valid(split: Split, part: Labelled, first: Labelled) -> None:
    inputs, weights = part.inputs, part.weights
    if inputs.dtype.kind not in "biuf" or not inputs.ndim or not inputs.size:
        raise DataError(
            f"The {split} inputs are {inputs.dtype} of shape {inputs.shape}. Give numbers."
        )
    if inputs.shape[1:] != first.inputs.shape[1:]:
        raise DataError(
            f"The {split} inputs are {inputs.shape}, unlike the others' {first.inputs.shape}."
        )
    for name, values in part._asdict().items():
        if values is not None and values.shape[:1] != inputs.shape[:1]:
            raise DataError(
                f"There are {len(inputs):,} {split} inputs, but {name} of shape {values.shape}."
            )
    if weights is not None and (weights.ndim > 1 or not _are_weights(weights)):
        raise DataError(f"The {split} weights must be one number of 0 or more for each example.")
    for start, chunk in chunks(inputs) if inputs.dtype.kind == "f" else ():
        if not (finite := np.isfinite(chunk).reshape(len(chunk), -1).all(1)).all():
            raise DataError(
                f"Example {start + finite.argmin()} of the {split} inputs holds NaN or infinity. "
                "Fix it. For a table with missing values, use data=csv."
            )


def _are_weights(values: Array) -> bool:
    return values.dtype.kind in "biuf" and bool((np.isfinite(values) & (values >= 0)).all())


def _scaling(inputs: Joined, train: Array, standardize: bool) -> Json:
    """Pixels run from 0 to 1. To `standardize` is to scale the last axis by the training rows."""
    is_pixels = inputs.dtype == np.uint8 and len(inputs.shape) == 3
    mean, scale = np.zeros(()), np.array(255.0 if is_pixels else 1.0)
    if standardize:
        sums, count = np.zeros((2, inputs.shape[-1])), 0
        for rows in np.array_split(train, 1 + len(train) // 1024):
            flat = inputs[rows].reshape(-1, inputs.shape[-1]).astype(np.float64)
            sums, count = sums + np.array([flat.sum(0), np.square(flat).sum(0)]), count + len(flat)
        mean = sums[0] / count
        spread = np.sqrt(np.maximum(sums[1] / count - mean**2, 0))
        scale = np.where(spread > 1e-6 * np.abs(mean), spread, 1)
    return {
        "kind": "arrays",
        "dtype": str(inputs.dtype),
        "mean": mean.tolist(),
        "scale": scale.tolist(),
    }

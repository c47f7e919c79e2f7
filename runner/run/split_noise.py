"""How much a validation score owes to which examples are in the split."""

import math
from collections.abc import Iterator

import numpy as np

from runner.core.batch import row_count
from runner.core.source import Batch
from runner.training.evaluation import Evaluation
from runner.utils.terminal import warn

_MOST_PARTS, _FEWEST_ROWS = 20, 5
# A part is several runs of rows: neighbours may be alike, and the split may be sorted by class.
_RUNS_IN_A_PART = 4
_MOST_BYTES = 2**28


def measure_split_noise(evaluation: Evaluation, metric: str) -> list[float]:
    """The metric's deviation on each part of the split, scaled so that the squares add up to its
    variance. Models that are scored on one split have the same parts. Empty if it cannot be told.
    """
    name, scorer = metric.removeprefix("val/"), evaluation.scorer
    if name == metric or name not in scorer.names or scorer.rnn_state:
        return []
    try:
        batches, rows, share = _read(evaluation)
        if (count := min(_MOST_PARTS, rows // _FEWEST_ROWS)) < 2:
            return []
        parts = np.arange(rows) * min(rows, count * _RUNS_IN_A_PART) // rows % count
        scores = np.array(
            [evaluation.score(_select(batches, parts == part))[name] for part in range(count)]
        )
    except Exception as error:  # A finished run is worth more than its error bar.
        warn(f"the noise of {metric} could not be measured: {type(error).__name__}: {error}")
        return []
    deviations = (scores - scores.mean()) * math.sqrt(share / (count * (count - 1)))
    return list(map(float, deviations)) if np.isfinite(deviations).all() else []


def _read(evaluation: Evaluation) -> tuple[list[Batch], int, float]:
    """The batches, how many of their rows to use, and what share of the split that is."""
    batches, rows, most = [], 0, 0
    for batch in evaluation.source.batches("val", evaluation.batch_size):
        batches.append(batch)
        rows += row_count(batch)
        most = most or _MOST_BYTES // max(1, sum(one[:1].nbytes for one in batch.values()))
        if rows > most:
            return batches, most, min(1, most / evaluation.source.size("val"))
    return batches, rows, 1


def _select(batches: list[Batch], is_wanted: np.ndarray) -> Iterator[Batch]:
    start = 0
    for batch in batches:
        rows = np.flatnonzero(is_wanted[start : (start := start + row_count(batch))])
        if len(rows):
            yield {key: values[rows] for key, values in batch.items()}

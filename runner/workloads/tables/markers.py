"""Finding the numbers and the labels that stand for a missing value, such as -999 or ***."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import takewhile

import numpy as np

from runner.serving.cells import as_text
from runner.workloads.tables.cells import Array, Cells
from runner.workloads.tables.spellings import DIGITS_OF_A_FLOAT, GARBLED, NO_NUMBER

_NINES = re.compile(r"-9|-?99+(\.9+)?|-999\.25")
_HUNDREDS = re.compile(r"-[1-9]00+")
_REPEATED_MARKER = re.compile(r"-?9+[6-8]|-[1-9]0|-([1-9])\1+|([78])\2\2+|-?3276[78]|65535")
_FILL_VALUE = 1e30  # As NetCDF's 9.97e36 is, and the largest float32.
_MOST_MARKERS, _FEWEST_READINGS = 3, 10
_SHARE_OF_ODD_LABELS = 0.01
_USUAL_MARKERS = (-99.0, -999.0, -9999.0)


def find_usual_markers(readings: Array) -> list[float]:
    """Those that a later file may hold, and that are too low to be one more reading."""
    least = readings.min()
    return [marker for marker in _USUAL_MARKERS if marker < 10 * least]


def find_markers(values: Array) -> Iterator[tuple[float, bool]]:
    """The extreme values that stand apart from the rest, and whether each is surely no reading."""

    def is_suspect(value: float) -> bool:
        """Nines, or another number that a person or a program would choose, such as -200."""
        text = as_text(value)
        is_chosen = _REPEATED_MARKER.fullmatch(text) and (values == value).sum() > 1
        is_usual = _NINES.fullmatch(text) or _HUNDREDS.fullmatch(text)
        is_fill = abs(value) >= _FILL_VALUE and np.abs(values).min() < 10**DIGITS_OF_A_FLOAT
        return bool(is_chosen or is_usual or is_fill)

    ends = (float(values.min()), float(values.max()))
    if not any(abs(end) >= 9 and is_suspect(end) for end in ends):
        return
    distinct = np.unique(values).tolist()
    lowest = list(takewhile(lambda one: one < 0 and is_suspect(one), distinct[:_MOST_MARKERS]))
    highest = list(
        takewhile(lambda one: one > 0 and is_suspect(one), distinct[::-1][:_MOST_MARKERS])
    )
    rest = distinct[len(lowest) : len(distinct) - len(highest)]
    if len(rest) < 2:
        return
    span, step = rest[-1] - rest[0], np.median(np.diff(rest))
    # Among a few other values, or beside -100, a round -200 is one of a set of levels.
    may_be_level = len(rest) < _FEWEST_READINGS or sum(one % 100 == 0 for one in lowest) > 1
    for value in lowest:
        gap, is_nines = rest[0] - value, as_text(value).startswith("-99")
        count, is_far = (values == value).sum(), gap > max(3 * span, 5 * step)
        if value % 10 == 0 and may_be_level and gap < 20 * span:
            continue
        if count == 1 and not (is_nines or is_far):
            continue
        is_impossible = rest[0] >= 0 and (is_nines or gap > 5 * step)
        if is_impossible or gap > max(span, 5 * step):
            yield value, is_nines or (value <= -99 and is_far and 4 * count < len(values))
        elif is_nines and count > 1 and gap > 5 * step:
            yield value, False
    if all(as_text(one).endswith("9") for one in rest):  # Prices, of which 99.99 is one more.
        return
    for value in highest:
        gap = value - rest[-1]
        # Beside 5, 10 and 20, 99 is one more level. Beside the answers 1 to 5 it is not.
        is_level = len(rest) < _FEWEST_READINGS and step > 1 and gap < 20 * span
        if gap > max(2 * span, 5 * step) and not is_level:
            yield value, value >= _FILL_VALUE


def find_odd_labels(cells: Sequence[Cells]) -> list[str]:
    """Such as *** or a garbled word, in so few rows that they would only add a useless class."""
    pattern = f"{NO_NUMBER}|{GARBLED}"
    if not any(one.distinct_matching(pattern) for one in cells):
        return []
    counts: Counter[str] = Counter()
    for one in cells:
        found, words = one.categories().counts(), one.distinct_matching(pattern)
        counts.update({word: found[word] for word in words if word in found})
    rows = sum(len(one.array) for one in cells)
    is_signs = any(one.distinct_matching(r"^\++$") for one in cells)
    if is_signs or counts.total() > max(1, _SHARE_OF_ODD_LABELS * rows):
        return []
    return sorted(word for word, count in counts.items() if count == 1 or not word[0].isalpha())

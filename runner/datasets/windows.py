"""Telling whether examples are overlapping windows of a series, which a random split would leak."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from runner.core.source import Array

_PROBES, _MOST_MISSES = 16, 4
_MOST_CANDIDATES, _LONGEST_START = 8, 32


def are_consecutive_windows(examples: Array) -> bool:
    """Whether most examples are the one before, moved along their first axis in either way."""

    def strides(row: int) -> set[int]:
        first, second = examples[row], examples[row + 1]
        return {*_strides(first, second), *(-stride for stride in _strides(second, first))}

    return _usual_stride(examples, strides) is not None


def window_order(examples: Array) -> Array | None:
    """For windows that were shuffled, their rows in the order of their series."""
    if not _could_be_windows(examples):
        return None
    # Enough of a window's start to tell it from the others, even if it is of a few kinds of token.
    by_start, known = defaultdict(list), min(max(2, examples.shape[1] // 2), _LONGEST_START)
    for row, window in enumerate(examples):
        by_start[window[:known].tobytes()].append(row)

    def follower(row: int, stride: int) -> int | None:
        window = examples[row]
        others = by_start.get(window[stride : stride + known].tobytes(), [])[:_MOST_CANDIDATES]
        return next((one for one in others if _overlap(window, examples[one], stride)), None)

    def strides(row: int) -> Iterator[int]:
        return (one for one in range(1, examples.shape[1]) if follower(row, one) is not None)

    if (stride := _usual_stride(examples, strides)) is None:
        return None
    following = {row: follower(row, stride) for row in range(len(examples))}
    starts = sorted(following.keys() - following.values())
    order: list[int] = []
    for start in (*starts, *following):  # Those that are left lie on a cycle.
        at: int | None = start
        while at is not None and at in following:
            order.append(at)
            at = following.pop(at)
    return np.array(order)


def _could_be_windows(examples: Array) -> bool:
    return examples.ndim > 1 and examples.dtype != object and len(examples) > _PROBES


def _usual_stride(examples: Array, strides: Callable[[int], Iterable[int]]) -> int | None:
    if not _could_be_windows(examples):
        return None
    found: Counter[int] = Counter()
    for tried, row in enumerate(np.linspace(0, len(examples) - 2, _PROBES, dtype=int), 1):
        found.update(strides(row))
        if tried - max(found.values(), default=0) > _MOST_MISSES:
            return None
    return min(stride for stride, count in found.items() if count >= _PROBES - _MOST_MISSES)


def _strides(first: Array, second: Array) -> Iterator[int]:
    begins_alike = (first == second[0]).reshape(len(first), -1).all(1)
    return (one for one in np.flatnonzero(begins_alike).tolist() if _overlap(first, second, one))


def _overlap(first: Array, second: Array, stride: int) -> bool:
    """A constant stretch, such as padding or an image's margin, is no evidence."""
    shared = first[stride:]
    is_equal = stride > 0 and np.array_equal(shared, second[: len(shared)])
    return bool(is_equal and (shared != shared[0]).any())

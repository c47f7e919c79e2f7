"""Finding examples that are so alike that one gives another's target away."""

import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from runner.core.source import Array
from runner.datasets.arrays import Joined
from runner.datasets.targets import Targets
from runner.utils.randomness import generator

_MOST_COLUMNS, _MOST_ROWS, _PROBES = 64, 4000, 128
_FEWEST_PAIRS, _FEWEST_DISTINCT = 20, 5
# More of the examples than this are a common value, such as an empty text, and not copies.
_LARGEST_SHARE = 0.05
_TIMES_CHANCE = 5
# As shares of the usual distance between two examples.
_RADII = (0.02, 0.05, 0.1, 0.2)
_MIXER = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class Inputs:
    """The examples' inputs, as columns."""

    numbers: Sequence[Array] = ()
    codes: Sequence[Array] = ()
    """Whole numbers that stand for categories, texts or checksums."""
    are_detailed: bool = False
    """Whether two examples could hardly be equal by chance, as with images or texts."""

    @classmethod
    def of_arrays(cls, arrays: Iterable[Joined], rows: Array | slice = slice(None)) -> Self:
        """A wide array gives some of its columns, and a checksum where those are not enough."""
        numbers, codes, wide = list[Array](), list[Array](), list[Joined]()
        for array in arrays:
            if array.dtype.kind not in "biuf":
                texts = (repr(row).encode() for part in array.parts for row in part.tolist())
                codes.append(np.fromiter(map(zlib.crc32, texts), np.int64)[rows])
                continue
            width = int(np.prod(array.shape))
            chosen = np.sort(generator(0, "columns").permutation(width)[:_MOST_COLUMNS])
            index: Any = np.unravel_index(chosen, array.shape) if array.shape else ()
            columns = np.concatenate([part[:, *index] for part in array.parts])[rows]
            numbers += list(np.ascontiguousarray(columns.reshape(len(columns), -1).T))
            wide += [array] * (width > _MOST_COLUMNS)
        are_detailed = bool(codes or wide)
        for array in wide:
            firsts = find_equal_rows(numbers)
            shared = np.flatnonzero(np.bincount(firsts)[firsts] > 1)
            places = np.arange(sum(map(len, array.parts)))[rows][shared]
            codes.append(np.zeros(len(firsts), np.int64))
            codes[-1][shared] = [zlib.crc32(array[place].tobytes()) for place in places]
        return cls(numbers, codes, are_detailed)


def find_equal_rows(columns: Sequence[Array]) -> Array:
    """For each row, the first one that equals it."""
    hashes = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        hashes ^= np.add(column, 0.0, dtype=np.float64).view(np.uint64)
        hashes ^= hashes >> 32
        hashes *= _MIXER
    order, firsts = np.argsort(hashes), np.zeros(len(hashes), int)
    starts = np.flatnonzero(np.r_[True, np.diff(hashes[order]) != 0])
    firsts[order] = np.minimum.reduceat(order, starts).repeat(np.diff(starts, append=len(order)))
    return firsts


def to_ranks(values: Array) -> Array:
    """From 0 to 1, so that neither a column's scale nor its outliers count."""
    _, members, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.asarray(((np.cumsum(counts) - counts / 2) / len(values))[members])


def likeness(first: Array, second: Array) -> float:
    """How alike the two sides of some pairs are: 1 if always equal, and 0 if it could be chance.

    Integers are classes, and floats are ranks.
    """
    both = np.concatenate([first, second])
    if len(first) < 2 or not np.ptp(both):
        return 0.0
    pairs: float = len(first)
    if both.dtype.kind == "f":
        found = 1 - np.square(first - second).mean() / (2 * both.var())
    else:
        by_chance = 1 - np.square(np.unique(both, return_counts=True)[1] / len(both)).sum()
        found, pairs = 1 - (first != second).mean() / by_chance, 2 * by_chance * pairs
    return float(found) if found * np.sqrt(pairs) > 3.5 else 0.0


def outcomes_of(targets: Targets, rows: Array) -> Array:
    """One value for each row, as `likeness` takes them."""
    values = targets.values[rows]
    if targets.kind == "value":
        return to_ranks(values[:, 0])
    return values if targets.kind == "class" else find_equal_rows(list(values.T))


def is_sorted(values: Array) -> bool:
    """In either direction, and perhaps in a few long stretches. Classes may come in any order."""
    steps = np.diff(values.astype(float))
    rises, falls = (steps > 0).sum(), (steps < 0).sum()
    if values.dtype.kind != "f":
        return bool(0 < rises + falls < min(2 * len(np.unique(values)), len(values) / 2))
    return bool(min(rises, falls) < 0.1 * (rises + falls))


def find_copies(inputs: Inputs, targets: Targets | None) -> Array | None:
    """For each example, the first that has the same inputs. None if chance explains them all."""
    if not (columns := [*inputs.numbers, *inputs.codes]):
        return None
    firsts = find_equal_rows(columns)
    count, sizes = len(firsts), np.bincount(firsts)
    most = max(5, _LARGEST_SHARE * count)
    is_measured = sum(bool((one[:100] % 1).any()) for one in inputs.numbers) > 2
    if is_measured or inputs.are_detailed:  # There may be only a dozen, each of them many times.
        most = max(most, 3 * np.median(sizes[sizes > 0]))
    firsts = np.where(sizes[firsts] > most, np.arange(count), firsts)
    if not len(later := np.flatnonzero(firsts != np.arange(count))):
        return None
    # Each may be all of its class, and a few examples are too few to split.
    if count - len(later) < max(_FEWEST_DISTINCT, 3 * len(targets.names) if targets else 0):
        return None
    if inputs.are_detailed:
        return firsts
    sample = generator(0, "copies").permutation(count)[:_MOST_ROWS]
    shares = (np.unique(one[sample], return_counts=True)[1] / len(sample) for one in columns)
    by_chance = count * count * np.prod([np.square(one).sum() for one in shares])
    if (sizes * (sizes - 1.0)).sum() < _TIMES_CHANCE * by_chance:
        return None
    if targets is None:
        return firsts
    # Columns that follow from each other, as a city and its country do, also make equal rows.
    first, second = np.split(outcomes_of(targets, np.r_[later, firsts[later]]), 2)
    are_few_but_equal = 2 * len(later) < count and np.mean(first == second) > 0.8
    return firsts if are_few_but_equal or likeness(first, second) > 0.5 else None


def find_near_copies(numbers: Sequence[Array], targets: Targets | None) -> Array | None:
    """A group for each example, if they lie in many small clusters with room around them."""
    if len(numbers) < 3:
        return None
    count, numbers = len(numbers[0]), numbers[:_MOST_COLUMNS]
    sample = generator(0, "near").permutation(count)[:_MOST_ROWS]
    points = np.stack([to_ranks(one[sample]) for one in numbers], 1, dtype=np.float32)
    if not (usual := 2 * points.var(0).sum()):
        return None
    lengths = np.square(points).sum(1)
    squares = lengths[:_PROBES, None] + lengths - 2 * points[:_PROBES] @ points.T
    first, second = divmod(np.flatnonzero(squares < 4 * _RADII[-1] ** 2 * usual), len(points))
    distances = np.sqrt(np.abs(squares[first, second]) / usual)
    firsts = find_equal_rows(list(points.T))
    distances[firsts[first] == firsts[second]] = np.inf
    outcomes = outcomes_of(targets, sample) if targets else None
    # A cluster that is a whole class is what the model is meant to learn.
    most = min(_LARGEST_SHARE, 0.3 / len(targets.names)) if targets else _LARGEST_SHARE
    for radius in reversed(_RADII):
        near = distances < radius
        around = (distances >= radius) & (distances < 2 * radius)
        is_clustered = max(_FEWEST_PAIRS, 2 * around.sum()) <= near.sum() <= most * squares.size
        if is_clustered and (
            outcomes is None or likeness(outcomes[first[near]], outcomes[second[near]]) > 0.5
        ):
            points = np.stack([to_ranks(one) for one in numbers], 1)
            return _cluster(points, 1.5 * radius * np.sqrt(usual))
    return None


def find_owners(inputs: Inputs, targets: Targets) -> Array | None:
    """A group for each example, if rows share several inputs and a target, as a person's do."""
    columns, count = [*inputs.numbers, *inputs.codes], len(targets.values)
    if not 3 <= len(columns) < _MOST_COLUMNS:
        return None
    sample = generator(0, "owners").permutation(count)[: 4 * _MOST_ROWS]
    probes = min(_PROBES // 2, len(sample))
    are_equal = [(values := one[sample])[:probes, None] == values for one in columns]
    surprise = np.zeros((probes, len(sample)), np.float32)
    for equal in are_equal:
        shares = np.maximum(1, np.count_nonzero(equal, axis=1, keepdims=True)) / len(sample)
        surprise -= equal * np.log(shares, dtype=np.float32)
    np.fill_diagonal(surprise, 0)
    are_related = surprise > np.log(_TIMES_CHANCE**2 * len(sample))
    if are_related.any(1).sum() < _FEWEST_PAIRS:
        return None
    shared = [i for i, equal in enumerate(are_equal) if equal[are_related].mean() > 0.8]
    if not (2 <= len(shared) < len(columns) and shared[0] < len(inputs.numbers)):
        return None
    firsts = find_equal_rows([columns[i] for i in shared])
    later = np.flatnonzero(firsts != np.arange(count))
    # If a category names them, as a city does its coordinates, they are what is to be learned.
    is_named = any(len(np.unique(one)) == count - len(later) for one in inputs.codes)
    if is_named or 4 * len(later) < count or np.bincount(firsts).max() > _LARGEST_SHARE * count:
        return None
    first, second = np.split(outcomes_of(targets, np.r_[later, firsts[later]]), 2)
    return firsts if np.mean(first == second) > 0.8 and likeness(first, second) > 0.5 else None


def _cluster(points: Array, radius: float) -> Array:
    from scipy.spatial import KDTree  # It is slow to import.

    tree, groups = KDTree(points), np.full(len(points), -1)
    for row, point in enumerate(points):
        if groups[row] < 0:
            members = tree.query_ball_point(point, radius)
            joined = groups[members].max()
            groups[members] = row if joined < 0 else joined
    return groups


def join_groups(groups: Array, others: Array) -> Array:
    """The smallest groups that keep both kinds whole."""
    kinds = [np.unique(one, return_inverse=True)[1].ravel() for one in (groups, others)]
    joined, before = np.arange(len(groups)), np.arange(0)
    while not np.array_equal(joined, before):
        before = joined
        for members in kinds:
            lowest = np.full(len(joined), len(joined))
            np.minimum.at(lowest, members, joined[joined])
            joined = lowest[members]
    return joined


def follow_each_other(inputs: Inputs, targets: Targets, rows: Array) -> bool:
    """Whether these rows' target and inputs drift from one row to the next, as in a series."""
    rows = rows[-_MOST_ROWS:]
    outcomes = outcomes_of(targets, rows)
    # Classes in a few long stretches may be a machine's states, so the inputs have to tell.
    if likeness(outcomes[1:], outcomes[:-1]) < 0.5 or (
        targets.kind == "value" and is_sorted(outcomes)
    ):
        return False
    columns = (one[rows].astype(float) for one in inputs.numbers[:_MOST_COLUMNS])
    ranks = [to_ranks(one) for one in columns if np.ptp(one)]
    unsorted = [one for one in ranks if not is_sorted(one)]
    # A sorted column may be a clock, or what any table was sorted by. Then it takes more to tell.
    fewest = 1 if len(unsorted) == len(ranks) else 2
    classes = np.zeros(len(rows)) if outcomes.dtype.kind == "f" else outcomes
    return sum(_drifts(one, classes) for one in unsorted) >= max(fewest, len(unsorted) / 2)


def _drifts(values: Array, classes: Array) -> bool:
    """Whether its steps add up. Noise around a trend does not, nor a value that rows share."""

    def spread(lag: int) -> float:
        # In a table that is sorted by class, the values jump where the class does.
        changes = (values[lag:] - values[:-lag])[classes[lag:] == classes[:-lag]]
        return float(np.ptp(np.quantile(changes, [0.2, 0.8]))) if len(changes) else 0.0

    return 0 < spread(1) < 0.5 * spread(min(max(8, len(values) // 50), len(values) - 1))

"""Dividing examples into training, validation and test."""

import itertools
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import TypedDict, TypeVar

import numpy as np

from runner.core.constraints import Count, CountOrZero, Fraction, Paths, Seed
from runner.core.source import SPLITS, Array, Context, Split
from runner.datasets.paths import data_files
from runner.errors import ConfigError
from runner.utils.randomness import generator

Rows = dict[Split, Array]
Part = TypeVar("Part")

_SETTINGS = {"train": "data.path", "val": "data.val_path", "test": "data.test_path"}
_FRACTION = 0.15
_STRATA_OF_VALUES = 10


class Splitting(TypedDict, total=False):
    """The settings that every source with a split of its own takes."""

    val_fraction: Fraction
    test_fraction: Fraction
    split_seed: Seed
    folds: Count | None
    fold: CountOrZero
    train_on_val: bool


def read_parts(
    read: Callable[[Sequence[Path]], Part],
    path: Paths,
    val_path: Paths | None,
    test_path: Paths | None,
) -> dict[Split, Part]:
    """What each of the three paths holds, if it is given."""
    given = dict(zip(SPLITS, (path, val_path, test_path), strict=True))
    parts = {split: read(paths) for split, paths in given.items() if paths}
    named = {_SETTINGS[split]: paths for split, paths in given.items() if paths}
    for first, second in itertools.combinations(named, 2):
        if shared := _resolved(named[first]) & _resolved(named[second]):
            raise ConfigError(
                f"{min(shared)} is in both {first} and {second}, so a score would not be fair. "
                "Narrow one of them."
            )
    return parts


def _resolved(paths: Paths) -> set[Path]:
    return {file.resolve() for file in data_files(paths)}


def sizes_within(sizes: dict[Split, int], kept: Array) -> dict[Split, int]:
    """The parts' sizes once only the rows in `kept` are left."""
    ends = np.searchsorted(kept, np.cumsum([*sizes.values()]))
    return dict(zip(sizes, np.diff(ends, prepend=0).tolist(), strict=True))


def drawable_splits(context: Context, given: Collection[Split]) -> list[Split]:
    """For a user's arrays or pipeline. One who gives a validation split has to ask for a test."""
    if "may_draw" in context.pinned:
        return list(context.pinned["may_draw"])
    return ["val"] if "val" in given and not context.is_test_asked else ["val", "test"]


def drawing_only(splits: Collection[Split], settings: Splitting) -> Splitting:
    if "val" not in splits:
        settings = settings | {"val_fraction": 0}
    return settings if "test" in splits else settings | {"test_fraction": 0}


def drawn_splits(given: Collection[Split], settings: Splitting) -> list[Split]:
    """The splits that would have to be taken from the training part."""
    wanted = {
        "val": settings.get("folds") or settings.get("val_fraction", _FRACTION),
        "test": settings.get("test_fraction", _FRACTION),
    }
    return [split for split in SPLITS if wanted.get(split) and split not in given]


def split_rows(
    context: Context,
    sizes: dict[Split, int],
    settings: Splitting,
    *,
    strata: Array | None = None,
    groups: Array | None = None,
    times: Array | None = None,
    is_ordered: bool = False,
) -> Rows:
    """Row numbers for each split, where the rows of all the parts in `sizes` follow each other.

    A split without a part of its own is taken from the training part: from its end if it
    `is_ordered`. The test rows depend on neither `val_fraction` nor the fold. A run that has
    begun keeps the split that it stored.
    """
    if context.split_codes is not None and len(context.split_codes) == sum(sizes.values()):
        return {one: np.flatnonzero(context.split_codes == code) for code, one in enumerate(SPLITS)}
    ends = np.cumsum([*sizes.values()])
    parts = dict(zip(sizes, np.split(np.arange(ends[-1]), ends[:-1]), strict=True))
    count, folds = sizes.get("train", 0), _folds(settings, sizes, times)
    val = 0 if "val" in sizes or folds else settings.get("val_fraction", _FRACTION)
    test = 0 if "test" in sizes else settings.get("test_fraction", _FRACTION)
    if groups is not None and times is not None:
        raise ConfigError("data.group and data.time ask for different splits. Leave one out.")
    if val + test >= 1:
        raise ConfigError(
            f"data.val_fraction={val} and data.test_fraction={test} leave nothing to train on. "
            "Make their sum less than 1."
        )
    if is_ordered:
        times = np.arange(count)
    order, cuts = _order(count, settings.get("split_seed", 0), strata, groups, times)
    tested = round(count * test)
    edges = [tested, tested, tested + round(count * val)]
    if folds:
        fold = settings.get("fold", 0)
        edges[1:] = (tested + (count - tested) * edge // folds for edge in (fold, fold + 1))
    if cuts is not None and count:
        edges = _between_groups(edges, cuts, may_move=not folds)
    test_rows, before, val_rows, after = np.split(order, edges)
    drawn: Rows = {"train": np.concatenate([before, after]), "val": val_rows, "test": test_rows}
    rows = {
        split: parts[split] if split in parts and split != "train" else np.sort(drawn[split])
        for split in SPLITS
    }
    if settings.get("train_on_val"):
        rows |= {"train": np.union1d(rows["train"], rows["val"]), "val": rows["val"][:0]}
    return rows


def _folds(settings: Splitting, sizes: dict[Split, int], times: Array | None) -> int | None:
    folds, fold = settings.get("folds"), settings.get("fold", 0)
    if fold >= (folds or 1) or folds == 1:
        raise ConfigError(
            f"data.fold={fold} needs data.folds={max(2, fold + 1)} or more. Folds count from 0."
        )
    if folds and ("val" in sizes or times is not None):
        raise ConfigError(
            "data.folds cannot go with data.val_path or data.time, or with a folder such as val/. "
            "Leave one out."
        )
    return folds


def _order(
    count: int, seed: int, strata: Array | None, groups: Array | None, times: Array | None
) -> tuple[Array, Array | None]:
    """The rows with those to hold out first, and the indices at which that order may be cut."""
    random = generator(seed, "split")
    if times is not None:
        keys = -np.unique(times[:count], return_inverse=True)[1].ravel()
    elif groups is not None:
        names, members = np.unique(groups[:count], return_inverse=True)
        keys = random.permutation(len(names))[members.ravel()]
    else:
        shuffled = random.permutation(count)
        return shuffled if strata is None else _interleaved(shuffled, strata[:count]), None
    order = np.argsort(keys, kind="stable")
    return order, np.flatnonzero(np.diff(keys[order], prepend=-np.inf, append=np.inf))


def _interleaved(shuffled: Array, strata: Array) -> Array:
    """Each stratum is spread evenly, so that any slice of the order is a fair sample."""
    position = np.empty(len(shuffled))
    for stratum in np.unique(strata):
        members = shuffled[strata[shuffled] == stratum]
        position[members] = (np.arange(len(members)) + 0.5) / len(members)
    return shuffled[np.argsort(position[shuffled], kind="stable")]


def _between_groups(edges: list[int], cuts: Array, *, may_move: bool) -> list[int]:
    """The nearest cuts, but so that each split which is wanted has at least one group."""
    test_end, val_start, val_end = (int(np.abs(cuts - edge).argmin()) for edge in edges)
    is_validated = edges[2] > edges[1]
    test_end = max(test_end, int(edges[0] > 0))
    val_start = max(val_start, test_end)
    val_end = max(val_end, val_start + (is_validated and may_move))
    groups, validated = len(cuts) - 1, val_end - val_start
    if test_end + validated >= groups or validated < is_validated:
        raise ConfigError(
            f"There are only {groups} groups or times, too few for these splits. Choose another "
            "column, fewer folds, or data.test_fraction=0."
        )
    return [int(cuts[index]) for index in (test_end, val_start, val_end)]


def strata_of(targets: Array) -> Array:
    """Classes as they are, and numbers by their deciles."""
    first = targets.reshape(len(targets), -1)[:, 0]
    if first.dtype.kind != "f":
        return first
    edges = np.quantile(first, np.arange(1, _STRATA_OF_VALUES) / _STRATA_OF_VALUES)
    return np.digitize(first, edges)

"""Dividing examples into training, validation and test."""

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NoReturn, TypedDict, TypeVar

import numpy as np

from runner.core.constraints import Count, CountOrZero, Fraction, Paths, Seed
from runner.core.source import SPLITS, Array, Context, SourceExtras, Split
from runner.datasets.paths import data_files
from runner.datasets.related import (
    Inputs,
    find_copies,
    find_near_copies,
    find_owners,
    follow_each_other,
    join_groups,
)
from runner.datasets.targets import Targets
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
    split_by: Literal["auto", "random", "order"]
    folds: Count | None
    fold: CountOrZero
    train_on_val: bool


@dataclass(frozen=True)
class Splits:
    """The rows of each split, and what to say of them."""

    rows: Rows
    blocks: Array | None
    """For each example, its group or its time, if the split went by those."""
    notes: list[str]
    warnings: list[str]

    def report_in(self, source: SourceExtras) -> None:
        source.blocks = self.blocks
        source.notes = [*source.notes, *self.notes]
        source.warnings = [*source.warnings, *self.warnings]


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


def is_split_open(given: Collection[Split], settings: Splitting) -> bool:
    """Whether some split is to be drawn, in a way that is left to the data."""
    is_auto = settings.get("split_by", "auto") == "auto"
    return is_auto and "train" in given and bool(drawn_splits(given, settings))


def refuse_to_guess(finding: str, choices: Mapping[str, str]) -> NoReturn:
    """Stop, with the setting for each reading of the data."""
    choices = {**choices, "data.split_by=random": "if the rows are independent"}
    lines = "".join(f"\n  {setting} {meaning}" for setting, meaning in choices.items())
    raise ConfigError(f"{finding} A random split may then score too well. Add one of:{lines}")


def split_examples(
    context: Context,
    sizes: dict[Split, int],
    settings: Splitting,
    read_inputs: Callable[[], Inputs],
    targets: Targets | None = None,
    *,
    strata: Array | None = None,
    groups: Array | None = None,
    times: Array | None = None,
) -> Splits:
    """`split_rows`, after a look at the examples for those that must stay together."""
    notes, warnings, count = list[str](), list[str](), sizes.get("train", 0)
    if strata is None and targets:
        strata = strata_of(targets.values)
    if count and settings.get("split_by", "auto") == "auto":
        inputs = read_inputs()
        copies = find_copies(inputs, targets)
        warnings += _warn_of_copies_in_given_splits(sizes, copies)
        if targets and targets.kind == "labels":  # Each example counts for its rarest label.
            strata = (targets.values / (1 + targets.values.sum(0))).argmax(1)
        if times is None and drawn_splits(sizes, settings):
            near = find_owners(inputs, targets) if targets and groups is None else None
            if groups is None and near is None:
                near = find_near_copies(inputs.numbers, targets)
            may_ask = groups is None and near is None and context.split_codes is None
            rows = np.arange(count) if copies is None else np.unique(copies[:count])
            if may_ask and targets and follow_each_other(inputs, targets, rows):
                refuse_to_guess(
                    "Each example is much like the one before it, as in a time series.",
                    {
                        "data.group=KEY": "if they come in groups, which KEY names",
                        "data.split_by=order": "to hold out the last ones",
                    },
                )
            for kind, found in {"copies": copies, "near copies": near}.items():
                if found is not None and (extra := count - len(np.unique(found[:count]))):
                    joined = found if groups is None else join_groups(groups, found)
                    # Rows that are equal by chance can chain most of the groups into one.
                    if np.bincount(joined[:count]).max() < count / 2:
                        notes.append(f"{kind} of an example stay in its split ({extra:,})")
                        groups = joined
    rows_by_split = split_rows(context, sizes, settings, strata=strata, groups=groups, times=times)
    if targets and targets.kind == "class":
        warnings += _warn_of_single_classes(targets, rows_by_split)
    if settings.get("split_by") == "order":
        times = np.arange(sum(sizes.values()))
    return Splits(rows_by_split, times if groups is None else groups, notes, warnings)


def _warn_of_copies_in_given_splits(sizes: dict[Split, int], copies: Array | None) -> Iterator[str]:
    """Only the user can say which of the files is to lose them."""
    if copies is None:
        return
    parts = dict(zip(sizes, np.split(copies, np.cumsum([*sizes.values()])[:-1]), strict=True))
    for split in filter(sizes.get, SPLITS[1:]):
        if (count := np.isin(parts[split], parts["train"]).sum()) > sizes[split] / 100:
            yield (
                f"{count:,} of the {sizes[split]:,} {split} examples that were given are training "
                "examples too. Remove them from one side, or give all the data as data.path."
            )


def _warn_of_single_classes(targets: Targets, rows: Rows) -> Iterator[str]:
    for split in ("val", "test"):
        if len(rows[split]) and not np.ptp(classes := targets.values[rows[split]]):
            yield (
                f"every {split} example is of the class {targets.names[classes[0]]}, so "
                f"{split}/auc cannot be computed, and {split}/accuracy says little. That takes "
                "examples of another class."
            )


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
    stored, total = context.split_codes, sum(sizes.values())
    if stored is not None and len(stored) == total:
        rows = {split: np.flatnonzero(stored == code) for code, split in enumerate(SPLITS)}
    else:
        if settings.get("split_by") == "order" and times is None:
            times = np.arange(total)
        if groups is not None and times is not None:
            raise ConfigError(
                "data.group and data.time (or data.split_by=order) ask for different splits. "
                "Leave one out."
            )
        _require_valid_folds(settings, sizes, times)
        rows = dict(
            zip(sizes, np.split(np.arange(total), np.cumsum([*sizes.values()])), strict=False)
        )
        count = len(rows.pop("train", ()))
        drawn = _draw(
            count, rows, settings, strata, groups, np.arange(count) if is_ordered else times
        )
        rows = drawn | rows
    if settings.get("train_on_val"):
        rows |= {"train": np.union1d(rows["train"], rows["val"]), "val": rows["val"][:0]}
    return rows


def _require_valid_folds(
    settings: Splitting, given: Collection[Split], times: Array | None
) -> None:
    folds, fold = settings.get("folds"), settings.get("fold", 0)
    if fold >= (folds or 1) or folds == 1:
        raise ConfigError(
            f"data.fold={fold} needs data.folds={max(2, fold + 1)} or more. Folds count from 0."
        )
    if folds and ("val" in given or times is not None):
        raise ConfigError(
            "data.folds cannot go with data.val_path or data.time, with a folder such as val/, or "
            "with examples that follow each other in time. Leave one out, or set "
            "data.split_by=random if the examples are independent."
        )


def _draw(
    count: int,
    given: Collection[Split],
    settings: Splitting,
    strata: Array | None,
    groups: Array | None,
    times: Array | None,
) -> Rows:
    folds = settings.get("folds")
    val = 0 if "val" in given or folds else settings.get("val_fraction", _FRACTION)
    test = 0 if "test" in given else settings.get("test_fraction", _FRACTION)
    if val + test >= 1:
        raise ConfigError(
            f"data.val_fraction={val} and data.test_fraction={test} leave nothing to train on. "
            "Make their sum less than 1."
        )
    tested = round(count * test)
    edges = [tested, tested, tested + round(count * val)]
    if folds:
        fold = settings.get("fold", 0)
        edges[1:] = (tested + (count - tested) * edge // folds for edge in (fold, fold + 1))
    if times is not None:
        places = -np.unique(times[:count], return_inverse=True)[1].ravel()
    else:
        places = _shuffle(count, settings, strata, groups, [tested, round(count * val)])
    order = np.argsort(places)
    if count and (groups is not None or times is not None):
        cuts = np.flatnonzero(np.diff(places[order], prepend=-np.inf, append=np.inf))
        edges = _between_groups(edges, cuts, may_move=not folds)
    test_rows, before, val_rows, after = map(np.sort, np.split(order, edges))
    return {"train": np.sort(np.r_[before, after]), "val": val_rows, "test": test_rows}


def _shuffle(
    count: int, settings: Splitting, strata: Array | None, groups: Array | None, wanted: list[int]
) -> Array:
    """Each row's place, which it shares with its group. The first places are to be held out.

    `wanted` are the numbers of rows for the test and for validation.
    """
    random = generator(settings.get("split_seed", 0), "split")
    is_plain = settings.get("split_by") == "random"
    if strata is not None:
        strata = np.unique(strata[:count], return_inverse=True)[1].ravel()
    leaders = np.arange(count)
    if groups is not None:
        members = np.unique(groups[:count], return_inverse=True)[1].ravel()
        if is_plain:
            return np.asarray(random.permutation(members.max(initial=-1) + 1)[members])
        # A group goes where its row of the rarest stratum does.
        if strata is not None:
            leaders = np.argsort(np.bincount(strata)[strata], kind="stable")
        leaders = leaders[np.unique(members[leaders], return_index=True)[1]][members]
    sizes = np.bincount(leaders, minlength=count)
    order = random.permutation(count)
    order = order[sizes[order] > 0]
    if strata is not None:
        order = _interleave(order, strata)
        if not is_plain:
            order = _bring_rare_forward(order, strata, sizes, wanted)
    places = np.zeros(count, int)
    places[order] = np.arange(len(order))
    return np.asarray(places[leaders])


def _interleave(shuffled: Array, strata: Array) -> Array:
    """Each stratum is spread evenly, so that any slice of the order is a fair sample."""
    own, position = strata[shuffled], np.empty(len(shuffled))
    for stratum, count in enumerate(np.bincount(own)):
        position[own == stratum] = (np.arange(count) + 0.5) / max(1, count)
    return shuffled[np.argsort(position, kind="stable")]


def _bring_rare_forward(order: Array, strata: Array, sizes: Array, wanted: list[int]) -> Array:
    """So that each held-out split has every stratum that training can spare, if it has room."""
    done, held_out = [], 0
    for end in np.cumsum(wanted):
        own = strata[order]
        firsts = np.full(strata.max(initial=0) + 1, len(own))
        np.minimum.at(firsts, own, np.arange(len(own)))
        firsts = np.sort(firsts[np.bincount(own, minlength=len(firsts)) > 1])
        if sizes[order[firsts]].sum() <= end - held_out:
            order = np.r_[order[firsts], np.delete(order, firsts)]
        reached = np.cumsum(np.r_[held_out, sizes[order]])
        cut = np.abs(reached - end).argmin()
        done.append(order[:cut])
        order, held_out = order[cut:], reached[cut]
    return np.concatenate([*done, order])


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
            "column, fewer folds, data.test_fraction=0 or data.split_by=random."
        )
    return [int(cuts[index]) for index in (test_end, val_start, val_end)]


def strata_of(targets: Array) -> Array:
    """Classes as they are, and numbers by their deciles."""
    first = targets.reshape(len(targets), -1)[:, 0]
    if first.dtype.kind != "f":
        return first
    edges = np.quantile(first, np.arange(1, _STRATA_OF_VALUES) / _STRATA_OF_VALUES)
    return np.digitize(first, edges)

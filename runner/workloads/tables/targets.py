"""A table's target columns as targets, with a check on whether they can be learned."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from runner.core.source import Array, Context, Split
from runner.core.spec import TargetKind
from runner.datasets.targets import Targets
from runner.errors import DataError
from runner.serving.cells import as_text
from runner.workloads.tables.cells import Categorical
from runner.workloads.tables.learned_columns import describe_merges, find_rare_spellings
from runner.workloads.tables.parsed import ParsedTable
from runner.workloads.tables.schema import SchemaField, Values, is_missing
from runner.workloads.tables.spellings import spelling_key, words_in
from runner.workloads.tables.type_inference import suggest_declaration

_FEWEST_ROWS_TO_JUDGE = 20
_NEARLY_ALL = 0.8
_CLASS_WORDS = {"class", "label", "category", "type", "kind", "code", "id", "group", "cluster"}
_GRADE_WORDS = {"rating", "stars", "grade", "level", "quality", "stage"}
_COUNT_WORDS = {"count", "counts", "cnt", "n", "num", "qty", "quantity", "total"}
_FEWEST_COUNTS, _SURELY_COUNTS = 4, 7
_MOST_ROWS_OF_AN_END, _MOST_ROWS_OF_A_TAIL = 2, 20
_MOST_USUAL_CLASSES, _MOST_SPARSE_CLASSES = 20, 100


class TableTargets(NamedTuple):
    targets: Targets
    rows: Array
    """The table's rows that have a target, which are the examples."""
    warnings: list[str]


def read_targets(table: ParsedTable, context: Context) -> TableTargets:
    names, warnings = table.targets, list[str]()
    columns = [_column(table, table.schema[name], context, warnings) for name in names]
    lacks = np.any([is_missing(column) for column in columns], axis=0)
    if lacks.all():
        raise DataError(f"No row has a value for {' and '.join(names)}. Check data.target.")
    if lacks.any():
        warnings.append(
            f"rows with no {' or no '.join(names)} are left out: {lacks.sum():,}. If a word such "
            "as NA is a value there, list it in data.keep."
        )
    rows, first, wanted = np.flatnonzero(~lacks), columns[0], context.wanted
    if len(columns) > 1:
        raw = np.stack([_to_names(column.take(rows)) for column in columns], axis=1)
        return TableTargets(
            Targets.of(raw, wanted, names=names, known=context.spec), rows, warnings
        )
    if not isinstance(first, Categorical):
        if not (wanted or context.spec):
            field = table.schema[names[0]]
            wanted = context.pinned.get("target") or _kind_of_numbers(field, first[rows])
        targets = Targets.of(first[rows], wanted, known=context.spec)
        return TableTargets(targets, rows, warnings)
    if context.spec:
        rows = _with_known_classes(first, rows, context.spec.classes, names[0], warnings)
    used, codes = np.unique(first.codes[rows], return_inverse=True)
    distinct = _to_names(Categorical(used, first.names))
    booleans = table.schema[names[0]].booleans  # The second class is the positive one.
    targets = Targets.of(distinct, wanted, names=booleans, known=context.spec)
    return TableTargets(replace(targets, values=targets.values[codes]), rows, warnings)


def _column(
    table: ParsedTable, field: SchemaField, context: Context, warnings: list[str]
) -> Values:
    values, known = table.values[field.name], context.spec
    is_single = len(table.targets) == 1
    if not isinstance(values, Categorical):
        if not (known and known.target == "class" and is_single):
            return values
        codes, distinct = pd.factorize(values)
        values = Categorical.of(codes, pa.array(map(as_text, distinct.tolist()), pa.string()))
    elif field.booleans and (not is_single or context.wanted in ("value", "labels")):
        booleans = dict(zip(field.booleans, (0.0, 1.0), strict=True))
        if others := values.counts().keys() - booleans.keys():
            raise DataError(f"The target {field.name} is true or false, and not {min(others)}.")
        numbers = [booleans.get(name, np.nan) for name in values.names.to_pylist()]
        return np.array([*numbers, np.nan])[values.codes]
    if field.declared and field.is_categorical:
        return values
    if known:
        classes = list(known.classes)
    else:
        training = values.take(np.arange(table.sizes["train"]))
        classes = list(training.counts().keys() - find_rare_spellings(training).keys())
    # Rare spellings, and those of the held-out files, become the class that training has.
    usual = {spelling_key(name): name for name in sorted(classes)}
    unknown = sorted(values.counts().keys() - set(classes))
    merged = {name: usual[key] for name in unknown if (key := spelling_key(name)) in usual}
    warnings += describe_merges(field.name, merged)
    return values.rename(lambda name: merged.get(name, name))


def _to_names(values: Values) -> Array:
    if not isinstance(values, Categorical):
        return values
    return np.array(values.names.to_pylist(), object)[values.codes]


def _kind_of_numbers(field: SchemaField, values: Array) -> TargetKind | None:
    """Whether whole numbers are classes or quantities. None if their number decides it."""
    if field.declared or (values % 1).any():
        return "value"
    distinct, counts = np.unique(values, return_counts=True)
    if len(distinct) < 3 or 2 * len(distinct) > len(values):
        return None
    words = words_in(field.name)
    is_few = len(distinct) <= _MOST_USUAL_CLASSES
    last = words[-2:-1] if words[-1:] in (["num"], ["number"]) else words[-1:]  # As in class_num.
    if (_CLASS_WORDS | _GRADE_WORDS if is_few else _CLASS_WORDS).intersection(last):
        return "class"
    if _COUNT_WORDS.intersection(words) or words[:2] == ["number", "of"]:
        return "value"
    if _tapers(distinct, counts):
        # Counts peter out, and classes that are numbered by their size end with a full one.
        is_by_size = np.ptp(distinct) < len(distinct) and (np.diff(counts) <= 0).all()
        is_full = counts[-1] > (_MOST_ROWS_OF_AN_END if is_by_size else _MOST_ROWS_OF_A_TAIL)
        if len(distinct) >= _SURELY_COUNTS and not (is_few and is_full):
            return "value"
    elif is_few or not _may_be_codes(distinct, counts):
        return None
    raise DataError(
        f"{field.name} holds {len(distinct):,} whole numbers from {distinct[0]:.0f} to "
        f"{distinct[-1]:.0f}. If they are counts or other quantities, set task=regression. If they "
        "stand for classes, set task=classification."
    )


def _may_be_codes(distinct: Array, counts: Array) -> bool:
    """Whether they number things from 0 or 1, or are a few scattered numbers that all recur."""
    if np.ptp(distinct) == len(distinct) - 1:
        return distinct[0] in (0, 1)
    is_scattered = (
        np.median(np.diff(distinct)) > 1 and np.gcd.reduce(np.diff(distinct).astype(int)) == 1
    )
    return bool(is_scattered and len(distinct) <= _MOST_SPARSE_CLASSES and np.median(counts) >= 5)


def _tapers(distinct: Array, counts: Array) -> bool:
    """Whether the numbers grow rarer on both sides of the commonest, as counts do, to a thin tail.

    Zero is left aside, since counts often have far more of it, or none.
    """
    if len(distinct) < _FEWEST_COUNTS or 5 * counts[-1] > counts.max():
        return False
    # A count's square root has a standard deviation of about a half.
    roots = np.sqrt(counts[distinct != 0])
    peak = roots.argmax()
    sides = (roots[peak::-1], roots[peak:])
    rise = max((side - np.minimum.accumulate(side)).max() for side in sides)
    return bool(rise < 3 and np.median(np.diff(distinct)) == 1)


def _with_known_classes(
    values: Categorical, rows: Array, classes: Sequence[str], name: str, warnings: list[str]
) -> Array:
    """A trained model cannot be scored on a class that it has no output for."""
    is_known = np.isin(np.array(values.names.to_pylist(), object), classes)[values.codes[rows]]
    if is_known.all():
        return rows
    example = values.names[values.codes[rows[is_known.argmin()]]]
    count = f"{(~is_known).sum():,} of {len(rows):,} rows have a {name} that training never saw"
    if 2 * is_known.sum() < len(rows):
        raise DataError(f"{count}, such as {example}. Check the labels that --data holds.")
    warnings.append(
        f"{count}, such as {example}. They count as mistakes in the accuracy, and the other "
        "scores leave them out."
    )
    return np.asarray(rows[is_known])


def check_classes(
    name: str, targets: Targets, rows: Mapping[Split, Array], own_files: Sequence[Split]
) -> list[str]:
    """Stops a run whose classes cannot be learned, and warns of a few that cannot."""
    train = targets.values[rows["train"]]
    is_seen = np.bincount(train, minlength=len(targets.names)) > 0
    if len(train) >= _FEWEST_ROWS_TO_JUDGE and is_seen.sum() > _NEARLY_ALL * len(train):
        raise DataError(
            f"{name} has {is_seen.sum():,} classes in {len(train):,} training rows, such as "
            f"{targets.names[train[0]]}, which is nearly one for each row. Check data.target. If "
            f"it is a quantity, set {suggest_declaration(name, 'number')} and task=regression."
        )
    warnings = []
    for split in ("val", "test"):
        labels = targets.values[rows[split]]
        if not len(unseen := labels[~is_seen[labels]]):
            continue
        fix = (
            f"Check the labels in data.{split}_path"
            if split in own_files
            else "Try another data.split_seed, or data.split_by=random"
        )
        problem = (
            f"{len(unseen):,} of {len(labels):,} {split} rows have a {name} that training never "
            f"saw, such as {targets.names[unseen[0]]}. {fix}, or list such labels in data.missing."
        )
        if 2 * len(unseen) > len(labels):
            raise DataError(problem)
        warnings.append(problem)
    return warnings

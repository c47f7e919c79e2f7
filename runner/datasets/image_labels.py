"""Labels for images, from a table of file names."""

import re
import shlex
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from runner.core.source import Array, Context
from runner.core.spec import TargetKind
from runner.datasets.image_listing import Entry, Listing
from runner.errors import ConfigError, DataError, did_you_mean
from runner.serving import tables
from runner.serving.files import listed, natural_order

_TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".parquet", ".jsonl")
_TARGET_NAMES = ("label", "labels", "class", "classes", "target", "category", "tags")
_BETWEEN_LABELS = "|;,"


class Labels(NamedTuple):
    by_file: Mapping[Path, Any]
    kind: TargetKind | None = None
    """None leaves it to the values."""
    names: Sequence[str] = ()
    notes: Sequence[str] = ()
    warnings: Sequence[str] = ()


def label_files(given: Sequence[Path] | None, listing: Listing, context: Context) -> list[Path]:
    """The tables that label the images, or none if their folders do."""
    roots = list(dict.fromkeys(entry.root for entry in listing.entries))
    classes = context.spec.classes if context.spec else ()
    if context.spec or not given:
        # Other data may have the training images' names, so its own labels come first.
        names = [path.name for path in given or ()]
        if beside := [file for file in listing.other_files if file.name in names]:
            return beside
        if any(entry.parts[0] in classes for entry in listing.entries):
            return []
        found = [file for file in listing.other_files if file.suffix.lower() in _TABLE_SUFFIXES]
        if len(found) == 1 and all(len(entry.parts) == 1 for entry in listing.entries):
            return found
    return [file for path in given or () for file in _located(path, roots)]


def _located(path: Path, roots: Sequence[Path]) -> list[Path]:
    found = [path] if path.is_file() else [root / path for root in roots if (root / path).is_file()]
    if not found:
        raise ConfigError(f"There is no {path}, which data.labels names. Check the path.")
    return found


def read_labels(
    files: Sequence[Path],
    target: Sequence[str] | None,
    listing: Listing,
    context: Context,
    *,
    skip_bad: bool,
) -> Labels:
    """Also takes the images that have no label out of the listing."""
    index, missing = _index(listing.entries), list[str]()
    frames = [_rows_by_image(file, target, index, missing) for file in files]
    if any(list(frame.columns) != list(frames[0].columns) for frame in frames):
        raise DataError("The tables in data.labels have different columns. Make them the same.")
    if missing and not (skip_bad or context.spec):
        heading = (
            f"{len(missing):,} labels have no image. Correct their names, or leave them out with "
            "data.skip_bad=true."
        )
        raise DataError(listed(heading, missing))
    frame = pd.concat(frames)
    frame = frame[~frame.reset_index(names=" ").duplicated().to_numpy()]
    values, kind, names = _targets(frame, context)
    by_file = {image: row for image, row in values.items() if row is not None}
    listing.keep(lambda entry: entry.file in by_file, "has no label")
    if not listing.entries:
        raise listing.error(f"No image has a label in {files[0]}. Fill in its {frame.columns[0]}.")
    for file in files:
        listing.used(file)
    note = f"labels: {', '.join(frame.columns[:10])} in {', '.join(map(str, files))}"
    heading = f"{len(missing):,} labels have no image, and are left out:"
    return Labels(by_file, kind, names, [note], [listed(heading, missing)] if missing else [])


def _key(name: str) -> str:
    return unicodedata.normalize("NFC", name.strip().replace("\\", "/")).removeprefix("./")


def _index(entries: Sequence[Entry]) -> dict[str, list[Path]]:
    """The images by each ending of their paths, with and without the suffix."""
    index: dict[str, list[Path]] = {}
    for entry in entries:
        file = entry.file.absolute()
        for parts in {file.parts, file.with_suffix("").parts}:
            for start in range(len(parts)):
                index.setdefault(_key(str(Path(*parts[start:]))), []).append(entry.file)
    return index


def _rows_by_image(
    file: Path, target: Sequence[str] | None, index: Mapping[str, list[Path]], missing: list[str]
) -> pd.DataFrame:
    """The table's target columns, indexed by the images that its rows name."""
    table = tables.read_text(file)
    # By distinct names, since the labels 0 and 1 also match 0.png and 1.png.
    column = max(table.columns, key=lambda name: len(set(map(_key, table[name])) & index.keys()))
    if not any(_key(name) in index for name in table[column]):
        raise DataError(f"No column of {file} has the images' file names. Add one.")
    if _key(column) in index:
        raise DataError(f"{file} has no header. Add a first line such as file,label.")
    found: list[Path | None] = []
    for name in table[column]:
        matches = index.get(_key(name), [])
        if len(matches) > 1:
            beside = file.absolute().parent / _key(name)
            nearest = [match for match in matches if match.absolute().parent == beside.parent]
            if len(nearest) != 1:
                raise DataError(
                    f"{name} in {file} could be {matches[0]} or {matches[1]}. Give its folder."
                )
            matches = nearest
        if not matches:
            missing.append(f"{name or 'An empty name'} in {file}")
        found.append(matches[0] if matches else None)
    others = [name for name in table.columns if name != column]
    rows = table[_target_columns(others, target, table, file)].map(str.strip)
    return rows.set_axis(pd.Index(found, object))[[image is not None for image in found]]


def _target_columns(
    columns: list[str], given: Sequence[str] | None, table: pd.DataFrame, file: Path
) -> list[str]:
    for name in given or ():
        if name not in columns:
            hint = did_you_mean(name, columns)
            raise ConfigError(f"{file} has no column {name}, which data.target names. {hint}")
    # A saved pandas index is not a label.
    columns = [
        name for name in columns if not re.fullmatch(r"(?i)unnamed:? \d+|index|id", name)
    ] or columns
    if not columns:
        raise DataError(f"{file} has only file names. Add a column of labels.")
    named = [name for name in columns if name.casefold() in _TARGET_NAMES]
    chosen = list(given or (named if len(named) == 1 else columns))
    if len(chosen) > 1 and any(tables.as_numbers(table[name]) is None for name in chosen):
        raise ConfigError(
            f"Several columns of {file} can be the target only if all are numbers. Choose from "
            f"{', '.join(chosen)}, as in {shlex.quote(f'data.target={chosen[-1]}')}."
        )
    return chosen


def _targets(
    frame: pd.DataFrame, context: Context
) -> tuple[dict[Path, Any], TargetKind | None, Sequence[str]]:
    """Each image's target or None, the kind of target if the table settles it, and its names."""
    wanted = context.spec.target if context.spec else context.wanted
    numbers = [tables.as_numbers(frame[name]) for name in frame.columns]
    first = frame.iloc[:, 0]
    if len(numbers) == 1:
        are_lists = numbers[0] is None and first.str.contains("|", regex=False).any()
        if wanted == "labels" or (wanted is None and (are_lists or _has_joined_labels(first))):
            return _label_sets(first, context)
    if frame.index.has_duplicates:
        raise DataError(
            f"{frame.index[frame.index.duplicated()][0]} has several rows with different labels. "
            "Keep one, or use task=multilabel if an image can have several."
        )
    columns = [column for column in numbers if column is not None]
    # A trained model's classes are matched as they are written, whatever labels come with them.
    is_written = wanted == "class" and context.spec and set(first) <= {*context.spec.classes, ""}
    if not columns or (is_written and len(numbers) == 1):
        return {image: label or None for image, label in first.items()}, None, ()
    rows = np.stack(columns, 1)
    values = {
        image: None if np.isnan(row).any() else row
        for image, row in zip(frame.index, rows, strict=True)
    }
    if len(columns) > 1:
        return values, None, list(frame.columns)
    return values, None, ()


def _has_joined_labels(labels: "pd.Series[str]") -> bool:
    """Whether `cat;dog` is two labels: it is if a part also occurs alone, unlike in `Paris, TX`."""
    distinct = set(labels)
    return any(
        len(parts := _split(label, _BETWEEN_LABELS)) > 1 and not distinct.isdisjoint(parts)
        for label in distinct
        if not re.fullmatch(r"[-+]?[\d.,]+", label)
    )


def _split(cell: str, separators: str) -> list[str]:
    return [part.strip() for part in re.split(f"[{separators}]", cell) if part.strip()]


def _label_sets(
    cells: "pd.Series[str]", context: Context
) -> tuple[dict[Path, Array], TargetKind, Sequence[str]]:
    """A row of 0 and 1 for each image, from joined labels or from a row for each label."""
    known = context.spec.classes if context.spec else ()
    text = "".join(set(cells) - set(known))
    separator = next((mark for mark in _BETWEEN_LABELS if mark in text), " ")
    sets: dict[Any, set[str]] = {}
    for image, cell in cells.items():
        is_whole = cell in known or (cell and separator == " " and cells.index.has_duplicates)
        sets.setdefault(image, set()).update([cell] if is_whole else _split(cell, separator))
    found = sorted(set().union(*sets.values()), key=natural_order)
    names = known or found
    if unknown := [label for label in found if label not in names]:
        hint = did_you_mean(unknown[0], names)
        raise DataError(f"The label {unknown[0]} is not one of the model's. {hint}")
    rows = {image: np.array([name in labels for name in names]) for image, labels in sets.items()}
    return rows, "labels", names

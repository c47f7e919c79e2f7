"""Labels for images, from a table of file names."""

import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from runner.core.source import Array, Context
from runner.core.spec import TargetKind
from runner.errors import ConfigError, DataError, did_you_mean
from runner.serving.cells import clean_text
from runner.serving.files import format_list, natural_order
from runner.workloads.images.listing import ListedFile, Listing
from runner.workloads.tables.files import read_table
from runner.workloads.tables.spellings import MISSING_NUMBERS
from runner.workloads.tables.table import ReadOptions, Table, choose_decimal

_TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".parquet", ".jsonl")
_TARGET_NAMES = ("label", "labels", "class", "classes", "target", "category", "tags")
_BETWEEN_LABELS = "|;,"
_MOST_NUMBERS_AMONG_CLASSES = 20
_SAVED_INDEX = re.compile(r"unnamed:? \d+|index", re.IGNORECASE)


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
    return [file for path in given or () for file in _locate_labels(path, roots)]


def _locate_labels(path: Path, roots: Sequence[Path]) -> list[Path]:
    beside = [root / path.name for root in roots]
    found = [path] if path.is_file() else list(filter(Path.is_file, beside))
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
    parts = [_rows_by_image(file, target, index, missing) for file in files]
    if len({tuple(part.columns) for part in parts}) > 1:
        raise DataError("The tables in data.labels have different columns. Make them the same.")
    if missing and not (skip_bad or context.spec):
        heading = (
            f"{len(missing):,} labels have no image. Correct their names, or leave them out with "
            "data.skip_bad=true."
        )
        raise DataError(format_list(heading, missing))
    frame = pd.concat(parts)
    frame = frame[~frame.reset_index(names=" ").duplicated().to_numpy()]
    text = pd.DataFrame(frame["text"])
    values, kind, names = _targets(text, frame.get("number"), context)
    columns = list(text.columns)
    by_file = {image: row for image, row in values.items() if row is not None}
    listing.keep(lambda entry: entry.file in by_file, "has no label")
    if not listing.entries:
        raise listing.error(f"No image has a label in {files[0]}. Fill in its {columns[0]}.")
    for file in files:
        listing.mark_used(file)
    note = f"labels: {', '.join(columns[:10])} in {', '.join(map(str, files))}"
    heading = f"{len(missing):,} labels have no image, and are left out:"
    return Labels(by_file, kind, names, [note], [format_list(heading, missing)] if missing else [])


def _key(name: str) -> str:
    return clean_text(name).replace("\\", "/").removeprefix("./")


def _index(entries: Sequence[ListedFile]) -> dict[str, list[Path]]:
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
    """The target's columns under `text` and, if they are numbers, `number`, indexed by image."""
    table = read_table(file, ReadOptions(), ())
    if not table.is_headless and any("." in name and _key(name) in index for name in table.columns):
        table = read_table(file, ReadOptions(header=False), ())
    text = {name: cells.to_text() for name, cells in table.columns.items()}
    column = _file_column({name: text[name] for name in text if name not in (target or ())}, index)
    if column is None:
        raise DataError(f"No column of {file} has the images' file names. Add one.")
    chosen = _target_columns([name for name in text if name != column], target, table)
    columns: dict[tuple[str, str], Any] = {("text", name): text[name] for name in chosen}
    numbers = {("number", name): _numbers(table, name) for name in chosen}
    if all(values is not None for values in numbers.values()):
        columns |= numbers
    elif len(chosen) > 1:
        raise ConfigError(
            f"Several columns of {file} can be the target only if all are numbers. Choose from "
            f"{', '.join(chosen)}, as in {shlex.quote(f'data.target={chosen[-1]}')}."
        )
    images = _images_named(text[column], file, index, missing)
    return pd.DataFrame(columns, np.array(images, object))[[bool(image) for image in images]]


def _file_column(text: Mapping[str, list[str]], index: Mapping[str, list[Path]]) -> str | None:
    """Row numbers and the labels 0 and 1 match 0.png and 1.png too, so whole names count first."""
    ranks = {}
    for name, cells in text.items():
        if matches := set(map(_key, cells)) & index.keys():
            whole = sum(match.endswith(_key(index[match][0].name)) for match in matches)
            ranks[name] = (whole, len(matches), not _SAVED_INDEX.fullmatch(name))
    return max(ranks, key=ranks.__getitem__, default=None)


def _numbers(table: Table, name: str) -> Array | None:
    """None for a column of text, or of codes with leading zeros."""
    cells = table.columns[name]
    is_number = np.isfinite(cells.numbers(".")) | np.isfinite(cells.numbers(","))
    if 2 * is_number.sum() <= cells.present.sum() or cells.matching(r"^0\d+$").any():
        return None
    values = cells.numbers(choose_decimal(table, name, None))
    unread = np.flatnonzero(cells.present & np.isnan(values))
    if len(unread) and len(np.unique(values)) > _MOST_NUMBERS_AMONG_CLASSES:
        raise table.error(name, unread[0], f"{cells[unread[0]]} is not a number. Correct it.")
    return None if len(unread) else values


def _images_named(
    names: Sequence[str], file: Path, index: Mapping[str, list[Path]], missing: list[str]
) -> list[Path | None]:
    found: list[Path | None] = []
    for name in names:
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
    return found


def _target_columns(columns: list[str], given: Sequence[str] | None, table: Table) -> list[str]:
    if given:
        return [table.column(name, "data.target") for name in given]
    others = [name for name in columns if not _SAVED_INDEX.fullmatch(name) and name.lower() != "id"]
    columns = others or columns
    if not columns:
        raise DataError(f"{table.name} has only file names. Add a column of labels.")
    named = [name for name in columns if name.casefold() in _TARGET_NAMES]
    return named if len(named) == 1 else columns


def _targets(
    text: pd.DataFrame, numbers: Any, context: Context
) -> tuple[dict[Any, Any], TargetKind | None, Sequence[str]]:
    """Each image's target or None, the kind of target if the table settles it, and its names."""
    wanted = context.spec.target if context.spec else context.wanted
    first, is_one_column = text.iloc[:, 0], len(text.columns) == 1
    are_joined = wanted is None and numbers is None and _has_joined_labels(first)
    if is_one_column and (wanted == "labels" or are_joined):
        return _label_sets(first, context)
    if text.index.has_duplicates:
        raise DataError(
            f"{text.index[text.index.duplicated()][0]} has several rows with different labels. "
            "Keep one, or use task=multilabel if an image can have several."
        )
    # A trained model's classes are matched as they are written, whatever labels come with them.
    are_known = wanted == "class" and context.spec and set(first) <= {*context.spec.classes, ""}
    if numbers is None or (is_one_column and (are_known or _has_text(first, numbers))):
        return {image: label or None for image, label in first.items()}, None, ()
    rows = zip(text.index, numbers.to_numpy(float), strict=True)
    values = {image: None if np.isnan(row).any() else row for image, row in rows}
    return values, None, () if is_one_column else list(text.columns)


def _has_text(labels: "pd.Series[str]", numbers: pd.DataFrame) -> bool:
    """Whether one of several tables had text where another had numbers."""
    return not set(labels[numbers.iloc[:, 0].isna().to_numpy()].str.lower()) <= set(MISSING_NUMBERS)


def _has_joined_labels(labels: "pd.Series[str]") -> bool:
    """Whether `cat;dog` is two labels: it is if a part also occurs alone, unlike in `Paris, TX`."""
    distinct = set(labels)
    return any("|" in label for label in distinct) or any(
        len(parts := _split(label, _BETWEEN_LABELS)) > 1 and not distinct.isdisjoint(parts)
        for label in distinct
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

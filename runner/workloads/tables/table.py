"""A table's cells before they are given types: where each came from, and the formats they show."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import pandas as pd
import pyarrow as pa

from runner.errors import ConfigError, DataError, did_you_mean
from runner.serving.cells import clean_text, find_name
from runner.workloads.tables.cells import Array, Cells, cell_text
from runner.workloads.tables.spellings import YEAR_LAST, DecimalMark

_TOTAL = re.compile(r"((grand )?totals?|sum|summe|average):?", re.IGNORECASE)
_LIKE_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """What the user states about a file, since a file cannot always tell. None is to guess."""

    encoding: str | None = None
    decimal: DecimalMark | None = None
    day_first: bool | None = None
    header: int | Literal[False] | None = None
    names: Sequence[str] = ()
    sheet: str | None = None
    missing: Sequence[str] = ()
    trained: "ReadOptions | None" = None
    """That of the training data, if this file is given to a model. It settles only doubts."""
    targets: Sequence[str] = ()
    """The `names` that a file to predict from may lack."""

    def setting(self, name: str) -> str:
        """What the user types to state something."""
        if not self.trained:
            return f"data.{name}"
        return "--day-first or --month-first" if name == "day_first" else f"--{name}"


@dataclass(frozen=True, eq=False)
class Table:
    """The cells of one file, or of a piece of one, by column."""

    name: str
    columns: dict[str, Cells]
    lines: Array
    """Each row's line in the file, or its number in a table that has no lines."""
    options: ReadOptions
    separator: str | None = None
    nested: Sequence[str] = ()
    """Columns of lists or structs, which are not among `columns`."""
    notes: Sequence[str] = ()
    """What was guessed about the file."""
    encoding: str | None = None
    """That of a text file which is not Unicode."""
    uncalculated: Mapping[str, int] = field(default_factory=dict)
    """For each column that has one, the first row with a formula that has no value."""
    is_headless: bool = False
    votes: dict[str, int] = field(default_factory=dict)
    """Kept so that a wide table is searched for its decimal mark only once."""

    @classmethod
    def of(
        cls,
        name: str,
        arrays: Mapping[str, pa.Array],
        lines: Array,
        options: ReadOptions,
        **rest: Any,
    ) -> "Table":
        columns = {key: Cells(one, options.missing) for key, one in arrays.items()}
        return cls(name, columns, lines, options, **rest)

    def __len__(self) -> int:
        return len(self.lines)

    def find(self, wanted: str) -> str | None:
        return find_name(wanted, self.columns)

    def column(self, wanted: str, setting: str) -> str:
        if (found := self.find(wanted)) is not None:
            return found
        if find_name(wanted, self.nested):
            raise DataError(
                f"{self.name}: the column {wanted}, which {setting} names, holds lists or structs. "
                "Give each of their parts a column of its own."
            )
        hint = self.header_hint() or did_you_mean(wanted, self.columns)
        raise ConfigError(f"{self.name} has no column {wanted}, which {setting} names. {hint}")

    def header_hint(self) -> str:
        if not self.is_headless:
            return ""
        return (
            f"It has no header, so its columns are named {', '.join(list(self.columns)[:10])}. "
            f"{self.options.setting('names')} names them, and {self.options.setting('header')} "
            "gives a header's line."
        )

    def error(self, column: str, row: int, problem: str) -> DataError:
        unit = "line" if self.separator else "row"
        return DataError(f"{self.name}, {unit} {self.lines[row]}, column {column}: {problem}")

    def totals_label(self) -> tuple[str, str] | None:
        """The column and the word by which the last row looks like a row of totals."""
        last = {name: cells[-1] for name, cells in self.columns.items()}
        # Elsewhere in a full row, such a word is a category.
        candidates = list(last.items())[: 1 if all(last.values()) else None]
        return next((pair for pair in candidates if _TOTAL.fullmatch(pair[1])), None)


def check_names(given: Iterable[object], table: str) -> list[str]:
    names = [clean_text(str(name)) or f"unnamed {index}" for index, name in enumerate(given, 1)]
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise DataError(
            f"{table} has two columns named {twice[0]}. Rename one, or give data.names."
        )
    return names


def from_frame(
    frame: pd.DataFrame, name: str, options: ReadOptions, lines: Array | None = None, **rest: Any
) -> Table:
    """A named index counts as a column."""
    levels = [key for key in frame.index.names if key is not None and key not in frame.columns]
    if levels:
        frame = frame.reset_index(levels)
    if not len(frame):
        raise DataError(f"{name} has no rows.")
    names = check_names(frame.columns, name)
    arrays = {key: _as_arrow(column) for key, (_, column) in zip(names, frame.items(), strict=True)}
    flat = {key: array for key, array in arrays.items() if array is not None}
    lines = np.arange(1, len(frame) + 1) if lines is None else lines
    return Table.of(name, flat, lines, options, nested=[*arrays.keys() - flat.keys()], **rest)


def _as_arrow(column: pd.Series) -> pa.Array | None:
    """Numbers or text. None for lists and structs."""
    if pd.api.types.infer_dtype(column) != "integer":  # Beside a NaN, they would become floats.
        column = column.infer_objects()
    if column.dtype.kind == "f":
        return pa.array(column.to_numpy(float, na_value=np.nan), from_pandas=True)
    if column.dtype.kind == "M" or isinstance(column.dtype, pd.StringDtype):
        return _to_array(pa.array(column.astype("string")).cast(pa.string()))
    if column.dtype.kind in "iu":
        return _to_array(pa.array(column))
    try:
        codes, distinct = pd.factorize(column)
    except (TypeError, NotImplementedError):
        return None
    texts = [_to_unambiguous_text(value) for value in distinct]
    return pa.array(texts, pa.string()).take(pa.array(codes, mask=codes < 0))


def _to_unambiguous_text(value: object) -> str:
    """A number among text gets a fourth decimal, so that 1.234 is never taken for 1234."""
    text = cell_text(value)
    return text if isinstance(value, str) or not _LIKE_THOUSANDS.fullmatch(text) else f"{text}0"


def _to_array(array: pa.Array | pa.ChunkedArray) -> pa.Array:
    return array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array


def detect_decimal(table: Table, column: str) -> DecimalMark | None:
    """The mark under which more cells are numbers: in this column, or else in the whole table."""
    cells = table.columns[column]
    if cells.is_plain and not cells.has_points:
        return None
    if table.separator in (",", None) and not cells.has_commas:
        # Such a file would have to quote each decimal comma.
        return "." if cells.has_points else None
    if cells.is_plain and cells.first_present(20).matching(r"\.(\d\d?|\d{4,})$").any():
        return "."  # A quick answer for the commonest case.
    votes = _count_point_votes(cells)
    if not votes and len(find_ambiguous_rows(cells.numbers("."), cells.numbers(","))):
        if "decimal" not in table.votes:
            table.votes["decimal"] = sum(
                _count_point_votes(c.first_present()) for c in table.columns.values()
            )
        votes = table.votes["decimal"]
    if not votes:
        return None
    return "." if votes > 0 else ","


def choose_decimal(table: Table, column: str, usual: DecimalMark | None) -> DecimalMark:
    """`usual` settles a doubt. Without it, a doubt is an error."""
    cells = table.columns[column]
    if mark := detect_decimal(table, column) or usual:
        return mark
    if table.separator == ";" or cells.has_commas:
        point, comma = cells.numbers("."), cells.numbers(",")
        if len(rows := find_ambiguous_rows(point, comma)):
            row = rows[0]
            setting = table.options.setting("decimal")
            raise table.error(
                column,
                row,
                f"{cells[row]} could be {point[row]:g} or {comma[row]:g}. Say which with "
                f"{setting}=point or {setting}=comma, or drop the thousands separators.",
            )
    return "."


def _count_point_votes(cells: Cells) -> int:
    return int(np.isnan(cells.numbers(",")).sum() - np.isnan(cells.numbers(".")).sum())


def find_ambiguous_rows(first: Array, second: Array) -> Array:
    """The rows that can be read in two ways."""
    return np.flatnonzero(np.abs(first - second) > 0)


def _ordered_dates(cells: Cells) -> list[re.Match[str]]:
    """The distinct dates in which the order of day and month matters."""
    found = (re.match(YEAR_LAST, text) for text in cells.year_last_dates())
    return [date for date in found if date and date[1] != date[2]]


def detect_day_first(table: Table, column: str) -> bool | None:
    dates = _ordered_dates(table.columns[column])
    first, second = (any(int(date[part]) > 12 for date in dates) for part in (1, 2))
    return first if first != second else None


def choose_day_first(table: Table, column: str, usual: bool | None) -> bool | None:
    """`usual` settles a doubt. Without it, a doubt is an error. None if no date has an order."""
    if (shown := detect_day_first(table, column)) is not None:
        return shown
    cells = table.columns[column]
    if usual is not None or not (dates := _ordered_dates(cells)):
        return usual
    text = dates[0].string
    if text[len(dates[0][1])] == "." and all(int(date[2]) <= 12 for date in dates):
        return True  # Nobody writes the month first with dots.
    setting = table.options.setting("day_first")
    raise table.error(
        column,
        cells.to_text().index(text),
        f"{text} could have its day or its month first. Say which with {setting}"
        f"{'' if table.options.trained else '=true or false'}, or write dates as 2024-01-31.",
    )

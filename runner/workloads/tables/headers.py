"""Finding a table's header, or that it has none, from its first rows."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import pairwise
from statistics import median_low
from typing import Literal, NamedTuple

from runner.errors import ConfigError, DataError
from runner.serving.cells import clean_text, fold_name
from runner.workloads.tables.spellings import MISSING
from runner.workloads.tables.table import ReadOptions, check_names

ROWS_TO_LOOK_AT = 100
_ROWS_ABOVE_A_HEADER = 50
_COLUMNS_TO_LOOK_AT = 40
_NUMBER_OR_DATE = re.compile(r"[^\w\s]{0,2}\d[\d.,:/ T+-]*([eE][+-]?\d+)? ?[^\w\s]?")

_Vote = Literal["like", "unlike", "name"] | None
"""A cell is like its column, or is none of its few categories, or can only be its name."""


class FileRow(NamedTuple):
    line: int
    cells: list[str]


class TableLayout(NamedTuple):
    """Where a table is in its file, and what its columns are named."""

    names: list[str]
    header: FileRow | None
    first_line: int
    """Where the rows begin."""
    notes: list[str]
    spare: int = 0
    """How many cells may follow the last column, under blank names. They are not read."""


def find_layout(
    rows: Sequence[FileRow], name: str, options: ReadOptions, expected: Sequence[str]
) -> TableLayout:
    """`rows` are the first that hold anything. `expected` are names that the header should have."""
    if not rows:
        raise DataError(f"{name} is empty. It needs a header and rows.")
    start, has_header = _find_start(rows, name, options, expected)
    first = rows[start]
    body = rows[start + 1 :] if has_header else rows[start:]
    if not body:
        raise DataError(f"{name} has a header on line {first.line}, and no rows below it.")
    notes, spare = [], 0
    if not has_header:
        own = [str(index) for index in range(max(_width(row) for row in body))]
        notes.append("no header")
    else:
        # A column needs no name if most rows fill it.
        width = min(len(first.cells), max(_width(first), median_low(map(_width, body))))
        own, spare = first.cells[:width], len(first.cells) - width
        if first.line > 1:
            notes.append(f"header on line {first.line}")
        if _has_row_names(first, body):
            own = ["", *own]
            notes.append("row names first")
    names = _given_names(own, name, options, expected if has_header else ()) or own
    header = first if has_header else None
    return TableLayout(check_names(names, name), header, body[0].line, notes, spare)


def count_names(row: FileRow, expected: Sequence[str]) -> int:
    return len(set(map(fold_name, expected)).intersection(map(fold_name, row.cells)))


def _find_start(
    rows: Sequence[FileRow], name: str, options: ReadOptions, expected: Sequence[str]
) -> tuple[int, bool]:
    """The index of the table's first row, and whether that is a header."""
    if options.header:
        if options.header not in (lines := [row.line for row in rows]):
            raise ConfigError(
                f"{options.setting('header')} is {options.header}, and that line of {name} is "
                "empty. Lines count from 1."
            )
        return lines.index(options.header), True
    full = _full_rows(rows)
    # A row with many empty cells still has the table's width, which a title has not.
    top = next(i for i, row in enumerate(rows) if len(row.cells) >= _width(rows[full[0]]))
    if options.header is False:
        return top, False
    for index in full:
        if count_names(rows[index], expected) and not _is_data(rows[index:], expected):
            return index, True
    # A header in which most names are blank is not full.
    above = full[0] - 1
    if above >= top and count_names(rows[above], expected) and _is_data(rows[full[0] :], ()):
        return above, True
    is_data = _is_data(rows[full[0] :], ())
    if is_data is None:
        is_data = bool(options.names or (options.trained and options.trained.header is False))
    return (top, False) if is_data else (full[0], True)


def _full_rows(rows: Sequence[FileRow]) -> list[int]:
    """The indices of those that could be a header: more than half as full as the fuller ones."""
    filled = [sum(map(bool, map(str.strip, row.cells))) for row in rows[:_ROWS_ABOVE_A_HEADER]]
    most = sorted(filled)[-1 - len(filled) // 10]
    return [index for index, count in enumerate(filled) if 2 * count > most]


def _is_data(rows: Sequence[FileRow], expected: Sequence[str]) -> bool | None:
    """Whether the first row is like those below it, by its cells' votes. None if nothing shows."""
    row, *below = rows
    cells = [clean_text(cell) for cell in row.cells[:_COLUMNS_TO_LOOK_AT]]
    if _are_column_numbers(cells):
        return False
    if len(cells) > 1:  # Joined files repeat their header.
        below = [other for other in below if other.cells[1:] != row.cells[1:]]
    wanted = set(map(fold_name, expected))
    votes = Counter(_vote(cell, _column(below, index), wanted) for index, cell in enumerate(cells))
    if votes["name"]:
        return False
    if expected and _may_be_years(cells, votes) and not _has_cell_below(row, below):
        return False
    if votes["like"] or votes["unlike"]:
        return votes["like"] > votes["unlike"]
    return None


def _vote(cell: str, column: Sequence[str], wanted: Collection[str]) -> _Vote:
    """How a cell compares with the values below it."""
    if cell.lower() in MISSING:
        return None
    if cell in column:
        return "like"
    if not column and _is_number(cell):
        return "like"
    if 2 * sum(map(_is_number, column)) > len(column):
        return "like" if _is_number(cell) else "name"
    if fold_name(cell) in wanted:
        return "name"
    has_few_categories = column and 4 * len(set(column)) <= len(column)
    return "unlike" if has_few_categories else None


def _column(rows: Sequence[FileRow], index: int) -> list[str]:
    """Without its missing values."""
    cells = (row.cells[index].strip() for row in rows if index < len(row.cells))
    return [cell for cell in cells if cell.lower() not in MISSING]


def _may_be_years(cells: Sequence[str], votes: Counter[_Vote]) -> bool:
    """Whether the cells that are like data may be names, as years and wavelengths are."""
    numbers = [float(cell) for cell in cells if re.fullmatch(r"\d+(\.\d+)?", cell)]
    if votes["like"] > len(numbers):
        return False
    is_rising = len(numbers) > 1 and all(a < b for a, b in pairwise(numbers))
    return is_rising or votes["unlike"] > 0


def _has_cell_below(row: FileRow, below: Sequence[FileRow]) -> bool:
    """Whether any of a row's cells comes again in its column."""
    return any(a == b for other in below for a, b in zip(row.cells, other.cells, strict=False))


def _are_column_numbers(cells: list[str]) -> bool:
    """0, 1, 2 and so on, as pandas names columns. An index before them has no name."""
    names = cells if cells[0] else cells[1:]
    return len(names) > 2 and names == [str(index) for index in range(len(names))]


def _is_number(cell: str) -> bool:
    return bool(_NUMBER_OR_DATE.fullmatch(cell))


def _width(row: FileRow) -> int:
    return next(index for index in range(len(row.cells), 0, -1) if row.cells[index - 1].strip())


def _has_row_names(header: FileRow, body: Sequence[FileRow]) -> bool:
    """R writes a name before each row, and none for that column in the header."""
    width, names = len(header.cells), [row.cells[0] for row in body]
    return (
        _width(header) == width > 1
        and all(len(row.cells) == width + 1 for row in body)
        and any(row.cells[-1].strip() for row in body)
        and len(set(names)) == len(names)
        # In a row or two, a separator inside a cell is as likely.
        and (len(names) > 2 or names[0] == "1")
    )


def _given_names(
    own: Sequence[str], name: str, options: ReadOptions, expected: Sequence[str]
) -> Sequence[str]:
    """The names that the user gave for this file or, if it has none of its own, in training."""
    if options.names and len(options.names) != len(own):
        raise ConfigError(
            f"{options.setting('names')} has {len(options.names)} names, and {name} has "
            f"{len(own)} columns. Give a name for each."
        )
    trained = options.trained
    if options.names or not trained or count_names(FileRow(0, list(own)), expected):
        return options.names
    inputs = [column for column in trained.names if column not in trained.targets]
    return next((names for names in (trained.names, inputs) if len(names) == len(own)), ())

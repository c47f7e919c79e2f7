"""Finding a table's header, or that it has none, from its first rows."""

import re
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from runner.errors import ConfigError, DataError
from runner.workloads.tables.spellings import MISSING, cleaned, folded
from runner.workloads.tables.table import Reading, checked_names

ROWS_TO_LOOK_AT = 100
_ROWS_ABOVE_A_HEADER = 50
_COLUMNS_TO_LOOK_AT = 40
_NUMBER_OR_DATE = re.compile(r"[^\w\s]{0,2}\d[\d.,:/ T+-]*([eE][+-]?\d+)? ?[^\w\s]?")


class Row(NamedTuple):
    line: int
    cells: list[str]


class Layout(NamedTuple):
    names: list[str]
    header: Row | None
    first_line: int
    """Where the rows begin."""
    notes: list[str]


def find_layout(
    rows: Sequence[Row], name: str, reading: Reading, expected: Sequence[str]
) -> Layout:
    """`rows` are the first that hold anything. `expected` are names that the header should have."""
    if not rows:
        raise DataError(f"{name} is empty. It needs a header and rows.")
    start, has_header = _start(rows, name, reading, expected)
    first, body = rows[start], rows[start + has_header :]
    if not body:
        raise DataError(f"{name} has a header on line {first.line}, and no rows below it.")
    notes = []
    if not has_header:
        own = [str(index) for index in range(max(_width(row) for row in body))]
        notes.append("no header")
    else:
        own = first.cells[: _width(first)]
        if first.line > 1:
            notes.append(f"header on line {first.line}")
        if _has_row_names(first, body):
            own = ["", *own]
            notes.append("row names first")
    names = _given_names(own, name, reading, expected if has_header else ()) or own
    return Layout(checked_names(names, name), first if has_header else None, body[0].line, notes)


def names_any(row: Row, expected: Sequence[str]) -> bool:
    return not set(map(folded, expected)).isdisjoint(map(folded, row.cells))


def _start(
    rows: Sequence[Row], name: str, reading: Reading, expected: Sequence[str]
) -> tuple[int, bool]:
    """The index of the table's first row, and whether that is a header."""
    if reading.header:
        if reading.header not in (lines := [row.line for row in rows]):
            raise ConfigError(
                f"{reading.setting('header')} is {reading.header}, and that line of {name} is "
                "empty. Lines count from 1."
            )
        return lines.index(reading.header), True
    filled = [sum(map(bool, map(str.strip, row.cells))) for row in rows[:_ROWS_ABOVE_A_HEADER]]
    full = [index for index, count in enumerate(filled) if 2 * count > max(filled)]
    # A row with many empty cells still has the table's width, which a title has not.
    top = next(i for i, row in enumerate(rows) if len(row.cells) >= _width(rows[full[0]]))
    if reading.header is False:
        return top, False
    for index in full:
        row, below = rows[index], rows[index + 1 :]
        if names_any(row, expected) and not _is_data(row, below, expected):
            return index, True
    is_data = _is_data(rows[full[0]], rows[full[0] + 1 :], ())
    if is_data is None:
        is_data = bool(reading.names or (reading.trained and reading.trained.header is False))
    return (top, False) if is_data else (full[0], True)


def _is_data(row: Row, below: Sequence[Row], expected: Sequence[str]) -> bool | None:
    """Whether a row is like those below it. None if nothing shows."""
    cells = [cleaned(cell) for cell in row.cells[:_COLUMNS_TO_LOOK_AT]]
    below = [other for other in below if other.cells[1:] != row.cells[1:] or len(cells) == 1]
    if len(cells) > 1 and [cell for cell in cells if cell] in _counting(cells):
        return False  # pandas names columns so.
    wanted, like, unlike = set(map(folded, expected)), 0, 0
    for index, cell in enumerate(cells):
        column = [other.cells[index].strip() for other in below if index < len(other.cells)]
        column = [value for value in column if value.lower() not in MISSING]
        are_numbers = 2 * sum(map(_is_number, column)) > len(column)
        if cell.lower() in MISSING:
            continue
        if cell in column or (_is_number(cell) and (are_numbers or not column)):
            like += 1
        elif are_numbers or folded(cell) in wanted:
            return False
        elif 4 * len(set(column)) <= len(column) > 0:
            unlike += 1
    # Years or wavelengths may be names. They rise, and the user has asked for one.
    numbers = [float(cell) for cell in cells if re.fullmatch(r"\d+(\.\d+)?", cell)]
    is_rising = len(numbers) > 1 and all(a < b for a, b in pairwise(numbers))
    if wanted and (is_rising or unlike) and like <= len(numbers) and _is_far_from(row, below):
        return False
    return like > unlike if like or unlike else None


def _is_far_from(row: Row, below: Sequence[Row]) -> bool:
    """Whether none of a row's cells comes again in its column."""
    return not any(a == b for other in below for a, b in zip(row.cells, other.cells, strict=False))


def _counting(cells: Sequence[str]) -> list[list[str]]:
    """0, 1, 2 and so on, for all the cells or for all but an index's."""
    sizes = (len(cells), len(cells) - (not cells[0]))
    return [[str(index) for index in range(size)] for size in sizes if size > 2]


def _is_number(cell: str) -> bool:
    return bool(_NUMBER_OR_DATE.fullmatch(cell))


def _width(row: Row) -> int:
    return max(index for index, cell in enumerate(row.cells, 1) if cell.strip())


def _has_row_names(header: Row, body: Sequence[Row]) -> bool:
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
    own: Sequence[str], name: str, reading: Reading, expected: Sequence[str]
) -> Sequence[str]:
    """The names that the user gave for this file or, if it has none of its own, in training."""
    if reading.names and len(reading.names) != len(own):
        raise ConfigError(
            f"{reading.setting('names')} has {len(reading.names)} names, and {name} has "
            f"{len(own)} columns. Give a name for each."
        )
    trained = reading.trained
    if reading.names or not trained or names_any(Row(0, list(own)), expected):
        return reading.names
    inputs = [column for column in trained.names if column not in trained.targets]
    return next((names for names in (trained.names, inputs) if len(names) == len(own)), ())

"""Guessing a column's decimal mark, or the order in its dates, from one file."""

import re

import numpy as np

from runner.workloads.tables.cells import Array, Cells
from runner.workloads.tables.spellings import YEAR_LAST, Mark
from runner.workloads.tables.table import Table


def shown_decimal(table: Table, column: str) -> Mark | None:
    """The mark under which more cells are numbers: in this column, or else in the whole table."""
    cells = table.columns[column]
    if cells.is_plain and not cells.has_points:
        return None
    if table.separator in (",", None) and not cells.has_commas:
        # Such a file would have to quote each decimal comma.
        return "." if cells.has_points else None
    if cells.is_plain and cells.sample(20).matching(r"\.(\d\d?|\d{4,})$").any():
        return "."  # A quick answer for the commonest case.
    votes = _votes(cells)
    if not votes and len(differing(cells.numbers("."), cells.numbers(","))):
        if "decimal" not in table.votes:
            table.votes["decimal"] = sum(_votes(c.sample()) for c in table.columns.values())
        votes = table.votes["decimal"]
    if not votes:
        return None
    return "." if votes > 0 else ","


def decimal_of(table: Table, column: str, usual: Mark | None) -> Mark:
    """`usual` settles a doubt. Without it, a doubt is an error."""
    cells = table.columns[column]
    if mark := shown_decimal(table, column) or usual:
        return mark
    if table.separator == ";" or cells.has_commas:
        point, comma = cells.numbers("."), cells.numbers(",")
        if len(rows := differing(point, comma)):
            row = rows[0]
            setting = table.reading.setting("decimal")
            raise table.error(
                column,
                row,
                f"{cells[row]} could be {point[row]:g} or {comma[row]:g}. Say which with "
                f"{setting}=point or {setting}=comma, or drop the thousands separators.",
            )
    return "."


def _votes(cells: Cells) -> int:
    return int(np.isnan(cells.numbers(",")).sum() - np.isnan(cells.numbers(".")).sum())


def differing(first: Array, second: Array) -> Array:
    """The rows that can be read in two ways."""
    return np.flatnonzero(np.abs(first - second) > 0)


def _ordered_dates(cells: Cells) -> list[re.Match[str]]:
    """The distinct dates in which the order of day and month matters."""
    found = (re.match(YEAR_LAST, text) for text in cells.year_last_dates())
    return [date for date in found if date and date[1] != date[2]]


def shown_day_first(table: Table, column: str) -> bool | None:
    dates = _ordered_dates(table.columns[column])
    first, second = (any(int(date[part]) > 12 for date in dates) for part in (1, 2))
    return first if first != second else None


def day_first_of(table: Table, column: str, usual: bool | None) -> bool | None:
    """`usual` settles a doubt. Without it, a doubt is an error. None if no date has an order."""
    if (shown := shown_day_first(table, column)) is not None:
        return shown
    cells = table.columns[column]
    if usual is not None or not (dates := _ordered_dates(cells)):
        return usual
    text = dates[0].string
    if text[len(dates[0][1])] == "." and all(int(date[2]) <= 12 for date in dates):
        return True  # Nobody writes the month first with dots.
    setting = table.reading.setting("day_first")
    raise table.error(
        column,
        cells.written().index(text),
        f"{text} could have its day or its month first. Say which with {setting}"
        f"{'' if table.reading.trained else '=true or false'}, or write dates as 2024-01-31.",
    )

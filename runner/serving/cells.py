"""What the cells of a column say, as text, numbers or dates. What is ambiguous is refused."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache
from typing import Any

import numpy as np
import pandas as pd
from dateutil import parser

from .tables import Table, cleaned

Series = pd.Series
_MISSING = {"", "na", "n/a", "nan", "null", "#n/a", "<na>", "nat", "?", "-", "—", "."}
_DECORATION = re.compile(r"^[$€£¥] ?| ?[$€£¥%]$")
_ROWS_TO_VOTE = 1000
_DAY_SECONDS = 86_400
_YEAR_LAST = re.compile(r"(\d\d?)([./-])(\d\d?)\2\d\d(\d\d)?(?!\S)")
_YEAR_FIRST = re.compile(r"\d{4}([./-])\d\d?\1\d\d?(?!\d)")
_MONTH_NAME = re.compile(r"(\d\d?[ .-]+[a-z]{3,9}|[a-z]{3,9}\.? \d\d?)[ .,-]+\d\d", re.IGNORECASE)


def texts(table: Table, column: str, labels: Sequence[str] = ()) -> Series:
    """The cells that are not missing, cleaned. None of `labels` stands for a gap."""
    missing = _MISSING | {cleaned(each).casefold() for each in table.reading.missing}
    found = _for_each_distinct(table.frame[column].dropna(), _text)
    missing -= {*labels, *["-"] * bool((found == "+").any())}
    return found[~_for_each_distinct(found, lambda each: each.casefold() in missing).astype(bool)]


def _text(value: Any) -> str:
    # A data frame turns whole numbers into floats as soon as one is missing.
    is_whole = isinstance(value, float) and value.is_integer()
    return str(int(value)) if is_whole else cleaned(str(value))


def _for_each_distinct(cells: Series, function: Callable[[Any], Any]) -> Series:
    codes, distinct = pd.factorize(cells)
    results = np.array([function(each) for each in distinct], object)
    return Series(results[codes], cells.index, object)


@cache
def _number_pattern(decimal: str) -> re.Pattern[str]:
    grouping = "[, ']" if decimal == "." else "[. ']"
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:{grouping}\d{{3}})+)"
    return re.compile(rf"[+-]?(?:{whole}(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][+-]?\d+)?")


def _number(text: str, decimal: str) -> float:
    text = text.replace("\N{MINUS SIGN}", "-")
    if text.startswith("(") and text.endswith(")"):  # As accountants write it.
        text = f"-{text[1:-1]}"
    elif text.endswith("-"):  # As their programs do.
        text = f"-{text[:-1]}"
    sign, text = ("-", text[1:]) if text.startswith("-") else ("", text)
    if not _number_pattern(decimal).fullmatch(text := sign + _DECORATION.sub("", text)):
        return np.nan
    return float(re.sub(rf"[^\deE{decimal}+-]", "", text).replace(",", "."))


def _as_numbers(cells: Series, decimal: str) -> Series:
    return _for_each_distinct(cells, lambda text: _number(text, decimal)).astype(float)


def numbers(table: Table, column: str, cells: Series) -> Series:
    """`cells` as numbers, with NaN for any that is none."""
    if pd.api.types.is_numeric_dtype(stored := table.frame[column]) and stored.dtype != bool:
        return stored[cells.index].astype(float).replace([np.inf, -np.inf], np.nan)
    reading = table.reading
    decimal = (
        reading.decimal
        if reading.decimal and not reading.is_a_habit
        else _decimal_mark(table, column, cells)
    )
    return _as_numbers(cells, decimal).replace([np.inf, -np.inf], np.nan)


def _decimal_mark(table: Table, column: str, cells: Series) -> str:
    """The mark under which more cells are numbers: in this column, or else in the whole table."""
    is_plain = table.separator != ";" and not any("," in cell for cell in cells.unique())
    if is_plain and table.separator in (",", None):
        return "."
    point, comma = _as_numbers(cells, "."), _as_numbers(cells, ",")
    votes = point.count() - comma.count()
    differs = (point - comma).abs() > 0
    if not votes and differs.any():
        for other in table.frame.columns:
            sample = texts(table, other)[:_ROWS_TO_VOTE]
            votes += _as_numbers(sample, ".").count() - _as_numbers(sample, ",").count()
        if not votes and (table.reading.decimal or is_plain):
            return table.reading.decimal or "."
        if not votes:
            row: Any = differs.idxmax()
            raise table.error(
                column,
                row,
                f"{cells[row]} could be {point[row]:g} or {comma[row]:g}. Say which with "
                "data.decimal=point or data.decimal=comma, or drop the thousands separators.",
            )
    return "," if votes < 0 else "."


def dates(table: Table, column: str, cells: Series) -> Series:
    """`cells` as days since 1970, with NaN for any that is no date."""
    day_first = bool(is_day_first(table, column, cells))

    def days(text: str) -> float:
        with suppress(ValueError, OverflowError):
            if _YEAR_FIRST.match(text) or _YEAR_LAST.match(text) or _MONTH_NAME.match(text):
                moment = _moment(text, day_first and not _YEAR_FIRST.match(text))
                return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() / _DAY_SECONDS
        return np.nan

    return _for_each_distinct(cells, days).astype(float)


def _moment(text: str, day_first: bool) -> datetime:
    try:
        return datetime.fromisoformat(text)  # A hundred times as fast.
    except ValueError:
        moment: datetime = parser.parse(text, dayfirst=day_first, default=datetime(1970, 1, 1))
        return moment


def is_day_first(table: Table, column: str, cells: Series) -> bool | None:
    """None if the dates are written in a way that leaves no doubt."""
    stated = table.reading.day_first
    if stated is not None and not table.reading.is_a_habit:
        return stated
    found = [each for each in map(_YEAR_LAST.match, cells.unique()) if each and each[1] != each[3]]
    if not found or 2 * len(found) < cells.nunique():
        return stated
    first, second = (any(int(each[part]) > 12 for each in found) for part in (1, 3))
    if first == second and stated is not None:
        return stated
    if first != second or (found[0][2] == "." and not second):
        return not second
    raise table.error(
        column,
        (cells == found[0].string).idxmax(),
        f"{found[0].string} could have its day or its month first. Say which with "
        "data.day_first=true or false, or write dates as 2024-01-31.",
    )

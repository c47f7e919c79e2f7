"""Times as a file writes them: in several columns, as one number, or with offsets from UTC."""

import re
import zoneinfo
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta, timezone, tzinfo
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from dateutil import parser

from runner.errors import ConfigError
from runner.workloads.forecasts.frequency import DAY, HOUR, MINUTE, WEEK, from_months, to_months
from runner.workloads.tables.cells import Array, Categorical
from runner.workloads.tables.schema import Values

Unit = Literal[
    "date", "digits", "year", "year and quarter", "year and week",
    "quarter", "month", "week", "day", "time of day",
]  # fmt: skip

_MONTHS_IN = {"quarter": 3, "month": 1}
_MOST_IN_A_YEAR: dict[Unit, int] = {"quarter": 4, "month": 12, "week": 53, "day": 366}
_MONDAY, _SUNDAY = 4, 3  # 1970 began on a Thursday.
_TIME_OF_DAY = re.compile(r"(?i):|\d ?[ap]m")
_DIGITS = "%Y%m%d%H%M%S"


@dataclass(frozen=True, kw_only=True)
class TimeColumn:
    """A column that holds a part of each time."""

    name: str
    unit: Unit
    first: int = 1
    """The number that it counts from."""
    size: float = DAY
    """For a day or a time of day, the milliseconds that each count stands for."""
    week_start: int = _MONDAY
    pattern: str = ""
    """What the digits of a whole time stand for, as in `2024013123`."""
    labels: Mapping[str, str] = field(default_factory=dict)
    """How each number is written, if as `Jan` or `13:30`."""

    def add(self, start: Array, numbers: Array) -> Array:
        """The times that lie this far into the periods that begin at `start`."""
        if self.unit == "date":
            return np.asarray(np.rint(numbers * DAY))
        if self.unit == "digits":
            return np.nan_to_num(_read_digits(numbers, self.pattern))
        if self.unit == "year":
            return from_months(12 * (numbers - 1970))
        if self.unit == "year and quarter":
            return from_months(12 * (numbers // 10 - 1970) + 3 * (numbers % 10 - 1))
        if self.unit == "year and week":
            start, numbers = from_months(12 * (numbers // 100 - 1970)), numbers % 100
        if self.unit in _MONTHS_IN:
            return from_months(to_months(start) + (numbers - 1) * _MONTHS_IN[self.unit])
        if self.has_weeks:  # The first is the one with 4 January.
            start = start + 3 * DAY
            return np.asarray(start - (start - self.week_start * DAY) % WEEK + (numbers - 1) * WEEK)
        return np.asarray(start + (numbers - self.first) * self.size)

    def count(self, start: Array, times: Array, years: Array) -> Array:
        """The inverse of `add`."""
        if self.unit in ("date", "year"):
            return times // DAY if self.unit == "date" else years
        if self.unit == "digits":
            which, distinct = pd.factorize(times)  # Many series share each, and writing is slow.
            written = pd.to_datetime(distinct, unit="ms").strftime(self.pattern)
            return np.asarray(written, float)[which]
        if self.unit == "year and quarter":
            return np.asarray(10 * years + to_months(times) % 12 // 3 + 1)
        if self.unit in _MONTHS_IN:
            return np.asarray((to_months(times) - to_months(start)) // _MONTHS_IN[self.unit] + 1)
        first = years * 100 + 1 if self.unit == "year and week" else np.full(len(times), self.first)
        size = WEEK if self.has_weeks else self.size
        return np.asarray(first + (times - self.add(start, first)) // size)

    @property
    def has_weeks(self) -> bool:
        return self.unit in ("week", "year and week")


@dataclass(frozen=True)
class Clock:
    """Joins the columns of a time into milliseconds since 1970, and splits those again."""

    columns: Sequence[TimeColumn]

    @classmethod
    def of(cls, values: Mapping[str, Values], *, has_dates: bool) -> Self:
        """From the time's columns, the largest first. It has none for plain dates or numbers."""
        (name, first), *rest = values.items()
        numbers = pd.Series(first).dropna()
        columns = [TimeColumn(name=name, unit="date") if has_dates else _infer_first(name, numbers)]
        if not rest and columns[0].unit in ("date", "year"):
            return cls([])
        if columns[0].unit == "year" and not numbers.between(1000, 9999).all():
            raise ConfigError(
                f"data.time begins with {name}, which holds neither dates nor years. List the "
                "largest unit first, as in [date,hour] or [year,month]."
            )
        for name, cells in rest:
            assert isinstance(cells, Categorical)
            columns.append(_infer_column(name, cells, columns[-1], is_last=name == rest[-1][0]))
        # Weeks are ISO's, unless the years with 53 are those of weeks that start on Sunday.
        clocks = [
            cls([replace(column, week_start=day) for column in columns])
            for day in ((_MONDAY, _SUNDAY) if any(one.has_weeks for one in columns) else [_MONDAY])
        ]
        return min(clocks, key=lambda clock: np.isnan(clock.read(values)).sum())

    def read(self, values: Mapping[str, Values]) -> Array:
        """NaN where there is no such time, as with month 13."""
        parts = [_to_numbers(values[column.name]) for column in self.columns]
        is_time = np.asarray(~np.isnan(parts).any(0))
        times = np.zeros(len(is_time))
        for column, numbers in zip(self.columns, parts, strict=True):
            times = column.add(times, np.where(is_time, numbers, 0))
        for given, found in zip(parts, self._split(times), strict=True):
            is_time &= np.floor(given) == found
        return np.where(is_time, times, np.nan)

    def write(self, times: Array) -> dict[str, Any]:
        written: dict[str, Any] = {}
        for column, numbers in zip(self.columns, self._split(times), strict=True):
            whole = numbers.astype(np.int64)
            written[column.name] = whole.astype("M8[D]") if column.unit == "date" else whole
            if column.labels:
                written[column.name] = [column.labels.get(str(one), str(one)) for one in whole]
        return written

    def _split(self, times: Array) -> list[Array]:
        week = next((column for column in self.columns if column.has_weeks), None)
        # A week belongs to the year of its middle day.
        middle = times - (times - week.week_start * DAY) % WEEK + 3 * DAY if week else times
        start, years, parts = np.zeros(len(times)), to_months(middle) // 12 + 1970, []
        for column in self.columns:
            parts.append(column.count(start, times, years))
            start = column.add(start, parts[-1])
        return parts


def _infer_first(name: str, numbers: "pd.Series[float]") -> TimeColumn:
    """Numbers such as 20240131, 20241 and 202351 go on from a year. Others are taken for years."""
    length = len(f"{numbers.max():.0f}")
    if (numbers // 10 ** (length - 4)).between(1800, 2300).all() and not (numbers % 1).any():
        pattern, weeks = _DIGITS[: length - 2], numbers % 100
        if length in (8, 10, 12, 14) and np.isnan(_read_digits(numbers, pattern)).mean() < 0.1:
            return TimeColumn(name=name, unit="digits", pattern=pattern)
        if length == 5 and set(numbers % 10) == {1, 2, 3, 4}:
            return TimeColumn(name=name, unit="year and quarter")
        if length == 6 and 12 < weeks.max() <= 53 and (weeks.min() or np.ptp(numbers) > 53):
            return TimeColumn(name=name, unit="year and week")
    return TimeColumn(name=name, unit="year")


def _read_digits(numbers: "Array | pd.Series[float]", pattern: str) -> Array:
    which, distinct = pd.factorize(np.asarray(numbers, np.int64))
    dates = pd.to_datetime(distinct.astype(str), format=pattern, errors="coerce")
    return np.asarray((dates - pd.Timestamp(0)) / pd.Timedelta(milliseconds=1))[which]


def _infer_column(
    name: str, cells: Categorical, larger: TimeColumn, *, is_last: bool
) -> TimeColumn:
    texts = cells.names.to_pylist()
    by_number = {n: text for text in texts if not np.isnan(n := _parse_label(text))}
    if not by_number:
        raise ConfigError(f"{name} holds no part of a time. Check data.time.")
    low, high = int(min(by_number)), int(max(by_number))
    is_labelled = any(re.search(r"[^\d.]", text) for text in by_number.values())
    labels = {str(int(n)): text for n, text in by_number.items()} if is_labelled else {}
    column = TimeColumn(name=name, unit="day", labels=labels)
    if larger.unit == "year":
        named = (unit for unit in _MOST_IN_A_YEAR if unit in name.lower())
        reached = high if is_last else max(high, 12)  # Days follow months, never quarters.
        fitting = (unit for unit, most in _MOST_IN_A_YEAR.items() if reached <= most)
        return replace(column, unit=next(named, next(fitting, "day")))
    if larger.unit not in ("date", "digits", "day", "time of day"):
        return replace(column, first=min(low, 1))
    if _TIME_OF_DAY.search(by_number[high]):
        size = 1000.0
    elif larger.unit == "time of day":
        size = larger.size / 60
    else:  # Hours, or numbered periods such as a day's 48 half hours.
        size = HOUR if high <= 25 else DAY / (high - low + 1)
    # Hours from 1 to 24 are those that end then.
    first = low if high * size >= DAY else 0
    return replace(column, unit="time of day", first=first, size=size)


def _to_numbers(values: Values) -> Array:
    if not isinstance(values, Categorical):
        return values
    return np.array([*map(_parse_label, values.names.to_pylist()), np.nan])[values.codes]


def _parse_label(text: str) -> float:
    """The number in `7`, `Q3` or `W05`, a month's by its name, or the seconds in `13:30`."""
    if number := re.fullmatch(r"(?i)[qwmh]?(\d+)(\.0*)?", text):
        return float(number[1])
    if re.fullmatch(r"24:00(:00)?", text):
        return DAY / 1000
    with suppress(ValueError, OverflowError):
        found = parser.parse(text, default=datetime(2000, 1, 1))
        seconds = 3600 * found.hour + 60 * found.minute + found.second
        return float(seconds if _TIME_OF_DAY.search(text) else found.month)
    return np.nan


def find_zone(instants: Array, offsets: Array, known: str | None = None) -> str | None:
    """A time zone whose clocks change when these offsets do. The `known` one is tried first."""
    is_given = ~np.isnan(offsets)
    spans = pd.Series(instants[is_given]).groupby([offsets[is_given], instants[is_given] // WEEK])
    edges: list[tuple[Any, float]] = list(
        pd.concat([spans.min(), spans.max()]).droplevel(1).items()
    )
    names = [known] if known and edges else []
    if len({offset for offset, _ in edges}) > 1:
        usual = ("Europe/", "America/", "Australia/")
        names += sorted(zoneinfo.available_timezones(), key=lambda n: (not n.startswith(usual), n))
    for zone in map(zoneinfo.ZoneInfo, names):
        found = (datetime.fromtimestamp(time / 1000, zone).utcoffset() for _, time in edges)
        if all(a == timedelta(milliseconds=b) for a, (b, _) in zip(found, edges, strict=True)):
            return zone.key
    return None


def in_zone(times: Array, zone: str | None, offset: float, *, is_local: bool) -> pd.DatetimeIndex:
    """Without a `zone`, the times keep the `offset`, which is NaN if they have none."""
    dates = pd.DatetimeIndex(times.astype(np.int64).astype("M8[ms]"))
    if np.isnan(offset):
        return dates
    tz: str | tzinfo = zone or timezone(timedelta(minutes=offset // MINUTE))
    if not is_local:
        return dates.tz_localize("UTC").tz_convert(tz)
    return dates.tz_localize(tz, ambiguous=np.ones(len(dates), bool), nonexistent="shift_forward")

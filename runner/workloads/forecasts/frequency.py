"""How often a series has a value. It turns times into whole steps, and steps into times."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np
import pandas as pd

from runner.workloads.tables.cells import Array

# Dates are counted in milliseconds since 1970.
MINUTE = 60_000
HOUR = 60 * MINUTE
DAY = 24 * HOUR
WEEK = 7 * DAY
_UNITS = {
    "week": WEEK,
    "day": DAY,
    "hour": HOUR,
    "minute": MINUTE,
    "second": 1000,
    "millisecond": 1,
}
_MONDAY_TO_FRIDAY = [0, 1, 4, 5, 6]  # 1970 began on a Thursday.
# A time may be this share of a step early or late, as with a logger's jitter or summer time.
_TOLERANCE = 0.25
_LONGEST_SEASON = 300
# A time of the week is no part of the series if it has less than this share of a usual one's rows.
_RARE_SLOT = 0.15
_LAST_DAY = 30


@dataclass(frozen=True)
class Frequency:
    unit: Literal["number", "millisecond", "day of the month", "month"]
    step: float
    cycle: int = 1
    slots: Sequence[int] = (0,)
    """Of each `cycle` of steps, those that count: five of seven for business days."""
    is_local: bool = False
    """Whether steps follow the local clock, on which a day may have 23 hours, rather than UTC."""

    @classmethod
    def of_dates(cls, instants: Array, offsets: Array, series: Array) -> Self | None:
        """On the local clock, unless the times are more regular in UTC."""
        local = cls.of(instants + offsets, series, are_dates=True)
        if local is None:
            return None
        in_utc, at_home = ((np.diff(t) == local.step).sum() for t in (instants, instants + offsets))
        if in_utc > at_home or (local.cycle == 1 and local.duration <= HOUR):
            return cls.of(instants, series, are_dates=True) if offsets.any() else local
        return replace(local, is_local=True)

    @classmethod
    def of(cls, times: Array, series: Array, *, are_dates: bool) -> Self | None:
        """The rows are sorted by series and time. None if no series has two times."""
        is_step = (np.diff(series) == 0) & (np.diff(times) > 0)
        if not len(steps := np.diff(times)[is_step]):
            return None
        step = _find_usual_step(steps)
        if not are_dates:
            is_year_and_month = times.min() > 180_000 and times.max() < 230_000 and step == 1
            if is_year_and_month and np.isin(times % 100, range(1, 13)).all():  # As in 202401.
                return cls("number", 1, 100, list(range(1, 13)))
            return cls("number", step)
        is_weekly = not (steps % WEEK).any() and len(steps) > 3
        if step >= 365 * DAY or (step >= 26 * DAY and not is_weekly and (steps != step).any()):
            months = np.diff(to_months(times))[is_step]
            if (months > 0).mean() > 0.99:
                return cls("month", _find_usual_step(months[months > 0]))
        if step > 6 * DAY and (steps % step).any() and (days := _find_days_of_month(times)):
            return cls("day of the month", 1, _LAST_DAY + 1, days)
        for unit in _UNITS.values():  # Jitter must not make a minute 59.98 seconds.
            if abs(round(step / unit) * unit - step) < 0.02 * min(step, unit):
                step = round(step / unit) * unit
                break
        plain = cls("millisecond", step)
        if step > DAY or WEEK % step or np.ptp(times) < 2.5 * WEEK:
            return plain
        cycle = int(WEEK // step)
        counts = np.bincount(plain.steps(times, series)[0] % cycle)
        slots = np.flatnonzero(counts > _RARE_SLOT * np.quantile(counts[counts > 0], 0.75))
        is_part_of_week = len(slots) < 0.9 * cycle and len(times) > 2.5 * len(slots)
        return cls("millisecond", step, cycle, slots.tolist()) if is_part_of_week else plain

    def steps(self, times: Array, series: Array) -> tuple[Array, Array, Array]:
        """Each time's step on a clock that all series share.

        Also whether it lies between two steps, and whether it is outside the slots.
        """
        exact = self._measure(times)
        steps = np.rint(offset := exact - _phases(exact, series)).astype(np.int64)
        cycles, slots = np.divmod(steps, self.cycle)
        counted = cycles * len(self.slots) + np.searchsorted(self.slots, slots)
        return counted, np.abs(offset - steps) > _TOLERANCE, ~np.isin(slots, self.slots)

    def _measure(self, times: Array) -> Array:
        if self.unit != "day of the month":
            return (to_months(times) if self.unit == "month" else times) / self.step
        days, is_last = _days_of_month(times)
        days = np.where(is_last, np.maximum(days, self.slots[-1]), days)
        return np.asarray(to_months(times) * self.cycle + days, float)

    def start_of(self, steps: Array) -> Array:
        """The time at which each step begins."""
        cycles, slots = np.divmod(steps, len(self.slots))
        within = np.array(self.slots)[slots]
        if self.unit == "day of the month":
            last = from_months(cycles + 1) - DAY
            return np.asarray(np.minimum(from_months(cycles) + within * DAY, last))
        exact = (cycles * self.cycle + within) * self.step
        return from_months(exact) if self.unit == "month" else np.asarray(exact, float)

    def extend(self, times: Array, steps: Array) -> Array:
        """The times of these later `steps` of one series, whose latest `times` these are."""
        series = np.zeros(len(times), int)
        if self.unit == "month":
            return _months_after(times, (steps - self.steps(times, series)[0][-1]) * int(self.step))
        if self.unit == "day of the month":
            return np.asarray(self.start_of(steps) + times[-1] % DAY)
        found = self.start_of(steps) + _phases(times / self.step, series)[-1] * self.step
        are_whole = self.unit != "number" or not (self.step % 1 or (times % 1).any())
        return np.asarray(found.round(0 if are_whole else 9))

    @property
    def duration(self) -> float:
        """The usual milliseconds in a step of dates."""
        if self.unit == "day of the month":
            return 30.5 * DAY / len(self.slots)
        return self.step * 30.5 * DAY if self.unit == "month" else self.step

    @property
    def _seasons(self) -> list[int]:
        """The steps in a year or else a week, then in a day and in an hour."""
        if self.unit == "number":
            return [len(self.slots)]
        if self.duration >= WEEK:
            return [max(1, round(365 * DAY / self.duration))]
        week = len(self.slots) if self.cycle > 1 else WEEK / self.step
        days = len({slot * self.step // DAY for slot in self.slots}) if self.cycle > 1 else 7
        return [max(1, round(steps)) for steps in (week, week / days, HOUR / self.step)]

    @property
    def longest_season(self) -> int:
        """The longest that a window can hold."""
        return next((steps for steps in self._seasons if steps <= _LONGEST_SEASON), 1)

    @property
    def season(self) -> int:
        """That of the seasonal naive forecast. For steps within a day, it is usually the day."""
        shorter = (steps for steps in self._seasons[1:] if 1 < steps <= _LONGEST_SEASON)
        return next(shorter, self.longest_season)

    def __str__(self) -> str:
        if self.unit == "number":
            return "every month" if self.cycle > 1 else f"in steps of {self.step:g}"
        if self.unit == "day of the month":
            return f"on days {', '.join(str(slot + 1) for slot in self.slots)} of each month"
        if self.step == DAY and list(self.slots) == _MONDAY_TO_FRIDAY:
            return "every business day"
        units = {"year": 12, "quarter": 3, "month": 1} if self.unit == "month" else _UNITS
        name, size = next((name, size) for name, size in units.items() if not self.step % size)
        every = f"every {name}" if self.step == size else f"every {self.step / size:g} {name}s"
        return f"{every}, {len(self.slots)} times a week" if self.cycle > 1 else every

    def format_time(self, time: float) -> str:
        if self.unit == "number":
            return f"{time:.15g}"
        return str(pd.Timestamp(np.datetime64(int(time), "ms"))).removesuffix(" 00:00:00")


def _find_usual_step(steps: Array) -> float:
    """The shortest step that is common, since the longer ones span missing times."""
    low = np.quantile(steps, 0.2, method="lower")
    alike = steps[np.abs(steps - low) <= 2 * _TOLERANCE * low]
    usual = np.quantile(alike, 0.5, method="lower")
    least = steps.min()
    if (steps % usual > 0).mean() > 0.25 and usual <= 8 * least and not (steps % least).any():
        usual = least if (steps == least).mean() > 0.02 else usual  # Most times are absent.
    return float(f"{usual:.9g}" if usual % 1 else usual)  # 0.3 - 0.2 is not quite 0.1.


def _phases(exact: Array, series: Array) -> Array:
    """For each row, how far into a step the times of its series usually are."""
    first = pd.Series(exact).groupby(series).transform("first")
    drift = (exact - first + 0.5) % 1 - 0.5
    # A little before a step counts as at it, or jitter or summer time would decide the step.
    return np.asarray((first + drift.groupby(series).transform("median") + 0.2) % 1 - 0.2)


def to_months(times: Array) -> Array:
    return times.astype(np.int64).astype("M8[ms]").astype("M8[M]").astype(np.int64)


def from_months(months: Array) -> Array:
    return months.astype(np.int64).astype("M8[M]").astype("M8[ms]").astype(np.int64).astype(float)


def _days_of_month(times: Array) -> tuple[Array, Array]:
    """From 0, and whether each is the last."""
    months = to_months(times)
    return (times - from_months(months)) // DAY, to_months(times + DAY) > months


def _find_days_of_month(times: Array) -> list[int]:
    """The few on which all the times lie, such as the 1st and the 15th. Else none."""
    days, is_last = _days_of_month(np.unique(times))
    slots = np.unique(days[~is_last]).astype(int).tolist()
    if is_last.any() and max(slots, default=0) < 27:
        slots.append(_LAST_DAY)
    return slots if 1 < len(slots) <= min(4, len(days) / 3) else []


def _months_after(times: Array, months: Array) -> Array:
    """On the same day of the month, or at its start or its end if that is where `times` are."""
    dates = pd.DatetimeIndex(times.astype(np.int64).astype("M8[ms]"))
    offsets = pd.offsets
    anchors = (offsets.MonthEnd, offsets.MonthBegin, offsets.BMonthEnd, offsets.BMonthBegin)
    anchor = next((one for one in anchors if all(map(one().is_on_offset, dates))), None)
    day = int(dates.day.max() if dates[-1].is_month_end else dates[-1].day)
    later = [
        dates[-1] + (anchor(count) if anchor else pd.DateOffset(months=count, day=day))
        for count in months.tolist()
    ]
    return np.array(later, "M8[ms]").astype(np.int64).astype(float)

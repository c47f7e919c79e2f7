"""How often a series has a value. It turns times into whole steps, and steps into times."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
import pandas as pd

from runner.workloads.tables.cells import Array

# Dates are counted in milliseconds since 1970.
HOUR = 3_600_000
DAY = 24 * HOUR
WEEK = 7 * DAY
_UNITS = {
    "week": WEEK,
    "day": DAY,
    "hour": HOUR,
    "minute": 60_000,
    "second": 1000,
    "millisecond": 1,
}
_MONDAY_TO_FRIDAY = [0, 1, 4, 5, 6]  # 1970 began on a Thursday.
# A time may be this share of a step early or late, as with a logger's jitter or summer time.
_TOLERANCE = 0.25
_LONGEST_SEASON = 300


@dataclass(frozen=True)
class Frequency:
    unit: Literal["number", "millisecond", "month"]
    step: float
    cycle: int = 1
    slots: Sequence[int] = (0,)
    """Of each `cycle` of steps, those that count: five of seven for business days."""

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
            months = np.diff(_months(times))[is_step]
            if (months > 0).mean() > 0.99:
                return cls("month", _find_usual_step(months[months > 0]))
        for unit in _UNITS.values():  # Jitter must not make a minute 59.98 seconds.
            if abs(round(step / unit) * unit - step) < 0.02 * min(step, unit):
                step = round(step / unit) * unit
                break
        plain = cls("millisecond", step)
        if step > DAY or WEEK % step or np.ptp(times) < 2.5 * WEEK:
            return plain
        cycle = int(WEEK // step)
        slots = np.unique(plain.steps(times, series)[0] % cycle)
        is_part_of_week = len(slots) < 0.9 * cycle and len(times) > 2.5 * len(slots)
        return cls("millisecond", step, cycle, slots.tolist()) if is_part_of_week else plain

    def steps(self, times: Array, series: Array) -> tuple[Array, Array]:
        """Each time's step on a clock that all series share, and whether it fits none."""
        exact = (_months(times) if self.unit == "month" else times) / self.step
        steps = np.rint(offset := exact - _phases(exact, series)).astype(np.int64)
        cycles, slots = np.divmod(steps, self.cycle)
        is_off = (np.abs(offset - steps) > _TOLERANCE) | ~np.isin(slots, self.slots)
        return cycles * len(self.slots) + np.searchsorted(self.slots, slots), is_off

    def after(self, times: Array, count: int) -> Array:
        """The next times of one series, whose latest `times` these are."""
        ahead = np.arange(1, count + 1)
        if self.unit == "month":
            return _months_after(times, ahead * int(self.step))
        series = np.zeros(len(times), int)
        cycles, slots = np.divmod(self.steps(times, series)[0][-1] + ahead, len(self.slots))
        phase = _phases(times / self.step, series)[-1]
        found = (cycles * self.cycle + np.array(self.slots)[slots]) * self.step + phase * self.step
        are_whole = self.unit != "number" or not (self.step % 1 or (times % 1).any())
        return np.asarray(found.round(0 if are_whole else 9))

    @property
    def season(self) -> int:
        """The steps in a week, a day, an hour or a year: the longest that a window can hold."""
        if self.unit == "number":
            return len(self.slots)
        if self.unit == "month":
            return max(1, round(12 / self.step))
        if self.step >= WEEK:
            return max(1, round(52 * WEEK / self.step))
        week = len(self.slots) if self.cycle > 1 else WEEK / self.step
        days = len({slot * self.step // DAY for slot in self.slots}) if self.cycle > 1 else 7
        seasons = (week, week / days, HOUR / self.step)
        return next((max(1, round(steps)) for steps in seasons if steps <= _LONGEST_SEASON), 1)

    def __str__(self) -> str:
        if self.unit == "number":
            return "every month" if self.cycle > 1 else f"in steps of {self.step:g}"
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
    return float(f"{usual:.9g}" if usual % 1 else usual)  # 0.3 - 0.2 is not quite 0.1.


def _phases(exact: Array, series: Array) -> Array:
    """For each row, how far into a step the times of its series usually are."""
    first = pd.Series(exact).groupby(series).transform("first")
    drift = (exact - first + 0.5) % 1 - 0.5
    # A little before a step counts as at it, or jitter or summer time would decide the step.
    return np.asarray((first + drift.groupby(series).transform("median") + 0.2) % 1 - 0.2)


def _months(times: Array) -> Array:
    return times.astype(np.int64).astype("M8[ms]").astype("M8[M]").astype(np.int64)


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

"""A table's rows as series with one value for each step, for training and for forecasting."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view

from runner.errors import DataError
from runner.serving.signature import Json
from runner.workloads.forecasts.frequency import DAY, Frequency
from runner.workloads.tables.cells import Array, Categorical
from runner.workloads.tables.columns import OneHotInputs
from runner.workloads.tables.schema import Values, is_missing
from runner.workloads.tables.spellings import spelling_key

Repeated = Literal["error", "mean", "sum", "last"]
LocateRow = Callable[[int], str]
"""Names the file and the line of a row."""


@dataclass(frozen=True, kw_only=True)
class SeriesLayout:
    """Which columns make a table a set of series, and what is done about its faults."""

    time: str
    groups: Sequence[str]
    targets: Sequence[str]
    has_dates: bool
    max_gap: int
    repeated: Repeated

    def describe(self, key: Sequence[str]) -> str:
        """A series, as in `store=3, item=tea`."""
        pairs = zip(self.groups, key, strict=True)
        return ", ".join(f"{name}={value}" for name, value in pairs) or "the series"


@dataclass(frozen=True, kw_only=True)
class Series:
    """All series, one after another. Each array has an entry for each step."""

    frequency: Frequency
    keys: list[tuple[str, ...]]
    """Each series' values in the group columns."""
    series: Array
    steps: Array
    """On the clock that all series share."""
    rows: Array
    """The table's row for the step. A filled step has the row, and the time, before it."""
    times: Array
    targets: Array
    """Where a value is missing, the one before it, so that nothing comes from the future."""
    observed: Array
    history: Array
    """How many steps in a row, up to and including this one, have all their targets."""
    filled: int
    gaps: Array
    """The steps that a long gap follows."""
    merged: int

    @classmethod
    def of(
        cls,
        values: Mapping[str, Values],
        layout: SeriesLayout,
        where: LocateRow,
        frequency: Frequency | None,
    ) -> Self:
        """The rows may come in any order. Without a `frequency`, it is inferred."""
        targets = np.column_stack([np.asarray(values[name]) for name in layout.targets])
        if not len(rows := np.flatnonzero(~np.isnan(targets).all(1))):
            raise DataError(f"No row has a value for {' or '.join(layout.targets)}.")
        _require_complete(values, [layout.time, *layout.groups], rows, where)
        keys, series = _keys(values, layout.groups, rows)
        times = np.asarray(values[layout.time])[rows]
        times = np.rint(times * DAY) if layout.has_dates else times
        order = np.lexsort((times, series))
        rows, series, times = rows[order], series[order], times[order]

        frequency = frequency or Frequency.of(times, series, are_dates=layout.has_dates)
        if frequency is None:
            raise DataError(
                f"No series has two different values of {layout.time}. Check data.time and "
                "data.group."
            )
        steps, is_off = frequency.steps(times, series)
        if is_off.any():
            first = is_off.argmax()
            raise DataError(
                f"{where(rows[first])}: {layout.time} comes {frequency}, and "
                f"{frequency.format_time(times[first])} does not fit that (rows that do not: "
                f"{is_off.sum():,}). Resample the series to regular times, or delete those rows."
            )
        targets = targets[rows]
        is_last = np.append((np.diff(series) != 0) | (np.diff(steps) != 0), True)
        if merged := int((~is_last).sum()):
            if layout.repeated == "error":
                first = is_last.argmin()
                raise DataError(
                    f"{layout.time} {frequency.format_time(times[first])} is repeated in "
                    f"{layout.describe(keys[series[first]])}: {where(rows[first])} and "
                    f"{where(rows[first + 1])} (repeats in all: {merged:,}). If the file holds "
                    "several series, train with data.group=COLUMN. Otherwise delete the repeats, "
                    "or train with data.repeated=mean, sum or last."
                )
            alike = pd.DataFrame(targets).groupby(np.cumsum(is_last) - is_last)
            targets = alike.agg(layout.repeated).where(alike.count() > 0).to_numpy()
            rows, series, times, steps = (one[is_last] for one in (rows, series, times, steps))

        missing = np.where(np.diff(series) == 0, np.diff(steps) - 1, 0)
        is_gap = missing > layout.max_gap
        spans = np.append(np.where(is_gap, 0, missing), 0) + 1
        source = np.repeat(np.arange(len(rows)), spans)
        since = np.arange(len(source)) - (np.cumsum(spans) - spans)[source]
        stretch = np.append(0, np.cumsum(is_gap | (np.diff(series) != 0)))[source]
        known = np.where(since[:, None] == 0, targets[source], np.nan)
        carried = known
        if layout.max_gap:
            carried = pd.DataFrame(known).groupby(stretch).ffill(limit=layout.max_gap).to_numpy()
        return cls(
            frequency=frequency,
            keys=keys,
            series=series[source],
            steps=steps[source] + since,
            rows=rows[source],
            times=times[source],
            targets=carried,
            observed=~np.isnan(known),
            history=_run_lengths(np.isnan(carried).sum(1) == 0, stretch),
            filled=int((np.isnan(known) & ~np.isnan(carried)).any(1).sum()),
            gaps=(np.cumsum(spans) - 1)[:-1][is_gap],
            merged=merged,
        )

    @property
    def ends(self) -> Array:
        """The last step of each series."""
        return np.flatnonzero(np.diff(self.series, append=-1))

    def moments(self, chosen: Array) -> tuple[Array, Array]:
        """The mean and the spread of each series' targets, over the `chosen` steps."""
        values = pd.DataFrame(np.where(self.observed & chosen[:, None], self.targets, np.nan))
        by_series = values.groupby(self.series)
        mean, spread = by_series.mean().fillna(0), by_series.std(ddof=0)
        spread = spread.where(spread > 1e-9 * mean.abs())
        return mean.to_numpy(), spread.fillna(spread.median()).fillna(1).to_numpy()

    def moments_as_trained(self, chosen: Array, encoding: Json) -> tuple[Array, Array]:
        """Those of training, and `moments` for a series that training did not have."""
        mean, scale = map(np.array, self.moments(chosen))
        exact = {tuple(key): index for index, key in enumerate(encoding["series"])}
        loose = {_spelling_keys(key): index for key, index in exact.items()}
        for index, key in enumerate(self.keys):
            if (found := exact.get(key, loose.get(_spelling_keys(key)))) is not None:
                mean[index], scale[index] = encoding["mean"][found], encoding["scale"][found]
        return mean, scale

    def standardise(self, mean: Array, scale: Array) -> Array:
        scaled = (self.targets - mean[self.series]) / scale[self.series]
        return np.asarray(np.nan_to_num(scaled), np.float32)

    def inputs(self, targets: Array, others: OneHotInputs, ends: Array, window: int) -> Array:
        """What a model is given at these steps: the standardised `targets`, then the `others`."""
        own = windows(targets, ends, window)
        if not others.width:
            return own
        return np.concatenate([own, others[windows(self.rows, ends, window)]], -1)


def windows(values: Array, ends: Array, length: int) -> Array:
    """The `length` steps up to each of `ends`. Only those are copied, out of a view of them all."""
    view = np.moveaxis(sliding_window_view(values, length, axis=0), -1, 1)
    return np.asarray(view[ends + 1 - length])


def _require_complete(
    values: Mapping[str, Values], names: Sequence[str], rows: Array, where: LocateRow
) -> None:
    for name in names:
        is_empty = is_missing(values[name].take(rows))
        if is_empty.any():
            raise DataError(
                f"{where(rows[is_empty.argmax()])}: {name} is empty (rows where it is: "
                f"{is_empty.sum():,}). Fill or delete those."
            )


def _keys(
    values: Mapping[str, Values], groups: Sequence[str], rows: Array
) -> tuple[list[tuple[str, ...]], Array]:
    """The distinct series, and each row's index among them."""
    columns = [column for name in groups if isinstance(column := values[name], Categorical)]
    series = np.zeros(len(rows), np.int64)
    for column in columns:
        series = pd.factorize(series * len(column.names) + column.codes[rows], sort=True)[0]
    firsts = rows[np.unique(series, return_index=True)[1]]
    names = [column.names.take(column.codes[firsts]).to_pylist() for column in columns]
    return list(zip(*names, strict=True)) or [()], series


def _spelling_keys(key: Sequence[str]) -> tuple[str, ...]:
    """Equal for the shop 007 and for the 7 that pandas makes of it."""
    return tuple(spelling_key(name, as_written=True) for name in key)


def _run_lengths(is_usable: Array, stretch: Array) -> Array:
    index = np.arange(len(stretch))
    starts = np.where(is_usable, np.where(np.diff(stretch, prepend=-1), index, 0), index + 1)
    return np.asarray(index + 1 - np.maximum.accumulate(starts))

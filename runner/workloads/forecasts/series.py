"""A table's rows as series with at most one value for each step, for training and forecasting."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Literal, Self

import numpy as np
import pandas as pd

from runner.errors import DataError
from runner.serving.signature import Json
from runner.workloads.forecasts.clock import Clock, TimeColumn, find_zone
from runner.workloads.forecasts.frequency import DAY, HOUR, MINUTE, Frequency
from runner.workloads.tables.cells import Array, Categorical
from runner.workloads.tables.schema import Values, is_missing
from runner.workloads.tables.spellings import spelling_key

Repeated = Literal["error", "mean", "sum", "last"]
Absent = Literal["missing", "zero"]
LocateRow = Callable[[int], str]
"""Names the file and the line of a row."""
Key = tuple[str, ...]
"""A series' values in the group columns."""

_MOST_STRAY_ROWS = 0.1
_GAPS_TO_A_LONE_TIME = 20
_MOST_ROWS_OF_A_MISSPELLING, _MOST_MISSPELLINGS = 3, 100
_MONTHS_OF_CLOCK_CHANGES = (3, 4, 9, 10, 11)


@dataclass(frozen=True, kw_only=True)
class SeriesLayout:
    """Which columns make a table a set of series, and what is done about its faults."""

    time: str
    groups: Sequence[str]
    targets: Sequence[str]
    has_dates: bool
    max_gap: int | None
    repeated: Repeated
    absent: Absent | None = None
    time_columns: Sequence[Json] = ()
    """Those of its `Clock`, of which `time` is the first."""
    zone: str | None = None

    @property
    def clock(self) -> Clock:
        return Clock([TimeColumn(**column) for column in self.time_columns])

    @property
    def times(self) -> list[str]:
        return [column["name"] for column in self.time_columns] or [self.time]

    def describe(self, key: Sequence[str]) -> str:
        """A series, as in `store=3, item=tea`."""
        pairs = zip(self.groups, key, strict=True)
        return ", ".join(f"{name}={value}" for name, value in pairs) or "the series"


@dataclass(frozen=True, kw_only=True)
class Series:
    """All series, one after another. Each array has an entry for each step that is not absent."""

    frequency: Frequency
    zone: str | None
    keys: list[Key]
    series: Array
    steps: Array
    """On the clock that all series share."""
    rows: Array
    """The table's row for the step. An added step has the row, and the time, before it."""
    times: Array
    offsets: Array
    """From UTC, or NaN."""
    local_times: Array
    """Each step's own, on the local clock."""
    targets: Array
    observed: Array
    history: Array
    """The steps so far, including this one. With a `max_gap`, those since a longer gap."""
    blanks: "pd.Series[int]"
    """The table's rows that have no target, by series and step."""
    notes: list[str]

    @classmethod
    def of(
        cls,
        values: Mapping[str, Values],
        utc_offsets: Array,
        layout: SeriesLayout,
        where: LocateRow,
        frequency: Frequency | None,
    ) -> Self:
        """The rows may come in any order. Without a `frequency`, it is inferred."""
        targets = np.column_stack([np.asarray(values[name]) for name in layout.targets])
        table, keys = _read_rows(values, ~np.isnan(targets).all(1), layout, where)
        table["offset"] = utc_offsets[table["row"]].astype(float) * MINUTE
        zone = find_zone(table["time"].to_numpy(), table["offset"].to_numpy(), layout.zone)
        frequency = frequency or _infer_frequency(table[table["has_target"]], layout)
        notes: list[str] = []
        table = _assign_steps(table, frequency, layout, where, notes)
        table, keys = _merge_misspelt(table, keys, layout, notes)
        blanks = table[~table["has_target"]].groupby(["series", "step"])["row"].last()
        table = table[table["has_target"]].sort_values(["series", "step"], kind="stable")
        _refuse_lone_time(table, frequency, layout, where)
        table, targets = _merge_repeats(table, targets, keys, frequency, layout, where, notes)

        series, steps = table["series"].to_numpy(), table["step"].to_numpy()
        is_end = np.diff(series, append=-1) != 0
        added = np.where(is_end, steps.max() - steps, np.diff(steps, append=0) - 1)
        if layout.absent != "zero":
            added = np.where(is_end | (added > (layout.max_gap or 0)), 0, added)
        source = np.repeat(np.arange(len(table)), added + 1)
        since = np.arange(len(source)) - source.searchsorted(source)
        series, steps, table = series[source], steps[source] + since, table.iloc[source]
        targets = np.where(since[:, None] == 0, targets[source], np.nan)
        if layout.absent == "zero":
            is_blank = pd.MultiIndex.from_arrays([series, steps]).isin(blanks.index)
            targets[(since > 0) & ~is_blank] = 0
            notes.append(f"absent steps taken for 0: {np.count_nonzero(since):,}")
        carried, history = _bridge_gaps(targets, series, steps, layout.max_gap)
        times, offsets = table["time"].to_numpy(), table["offset"].to_numpy()
        local = times + (frequency.start_of(steps) - frequency.start_of(steps - since))
        return cls(
            frequency=frequency,
            zone=zone,
            keys=keys,
            series=series,
            steps=steps,
            rows=table["row"].to_numpy(),
            times=times,
            offsets=offsets,
            local_times=local if frequency.is_local else local + np.nan_to_num(offsets),
            targets=carried,
            observed=~np.isnan(targets),
            history=history,
            blanks=blanks,
            notes=notes,
        )

    @property
    def ends(self) -> Array:
        """The last step of each series."""
        return np.flatnonzero(np.diff(self.series, append=-1))

    def last_within(self, distance: int) -> Array:
        """For each step, its series' last one that is at most this many steps later."""
        places = self.series * (np.ptp(self.steps) + abs(distance) + 1) + self.steps
        return np.asarray(places.searchsorted(places + distance, "right") - 1)

    def future_rows(self, horizon: int) -> Array:
        """The table's rows for the steps that follow each series, and -1 where it has none."""
        series = np.arange(len(self.keys)).repeat(horizon)
        steps = self.steps[self.ends, None] + np.arange(1, horizon + 1)
        wanted = pd.MultiIndex.from_arrays([series, steps.ravel()])
        return self.blanks.reindex(wanted, fill_value=-1).to_numpy().reshape(steps.shape)

    def moments(self, chosen: Array) -> tuple[Array, Array]:
        """The mean and the spread of each series' targets over the `chosen` steps, or NaN."""
        values = pd.DataFrame(np.where(self.observed & chosen[:, None], self.targets, np.nan))
        by_series = values.groupby(self.series)
        mean, spread = by_series.mean(), by_series.std(ddof=0)
        return mean.to_numpy(), spread.where(spread > 1e-9 * mean.abs()).to_numpy()

    def moments_as_trained(self, chosen: Array, encoding: Json) -> tuple[Array, Array]:
        """Those of training, and `moments` for a series that training did not have."""
        mean, scale = self.moments(chosen)
        mean, scale = np.nan_to_num(mean), with_usual_spread(scale)
        exact = {tuple(key): index for index, key in enumerate(encoding["series"])}
        loose = {_spelling_keys(key): index for key, index in exact.items()}
        for index, key in enumerate(self.keys):
            if (found := exact.get(key, loose.get(_spelling_keys(key)))) is not None:
                mean[index], scale[index] = encoding["mean"][found], encoding["scale"][found]
        return mean, scale


def with_usual_spread(spread: Array) -> Array:
    """A series that never varies gets the median of the others."""
    frame = pd.DataFrame(spread)
    return np.array(frame.fillna(frame.median()).fillna(1))


def _read_rows(
    values: Mapping[str, Values], has_target: Array, layout: SeriesLayout, where: LocateRow
) -> tuple[pd.DataFrame, list[Key]]:
    """The rows that have a time and a series, sorted by those, and the series' keys."""
    if not has_target.any():
        raise DataError(f"No row has a value for {' or '.join(layout.targets)}.")
    times = np.asarray(values[layout.time])
    if layout.time_columns:
        times = layout.clock.read(values)
    elif layout.has_dates:
        times = np.rint(times * DAY)
    faults = {f"{n} is empty": is_missing(values[n]) for n in (*layout.times, *layout.groups)}
    faults[f"there is no such {' and '.join(layout.times)}"] = np.isnan(times)
    for fault, is_faulty in faults.items():
        if len(rows := np.flatnonzero(is_faulty & has_target)):
            raise DataError(
                f"{where(rows[0])}: {fault} (rows like it: {len(rows):,}). Correct or delete those."
            )
    rows = np.flatnonzero(~np.any([*faults.values()], 0))
    columns = [one for name in layout.groups if isinstance(one := values[name], Categorical)]
    series = np.zeros(len(rows), np.int64)
    for column in columns:
        series = pd.factorize(series * len(column.names) + column.codes[rows], sort=True)[0]
    firsts = rows[np.unique(series, return_index=True)[1]]
    names = [column.names.take(column.codes[firsts]).to_pylist() for column in columns]
    table = {"row": rows, "series": series, "time": times[rows], "has_target": has_target[rows]}
    order = np.lexsort((times[rows], series))
    return pd.DataFrame(table).iloc[order], list(zip(*names, strict=True)) or [()]


def _infer_frequency(table: pd.DataFrame, layout: SeriesLayout) -> Frequency:
    times, series = table["time"].to_numpy(), table["series"].to_numpy()
    if layout.has_dates:
        frequency = Frequency.of_dates(times, table["offset"].fillna(0).to_numpy(), series)
    else:
        frequency = Frequency.of(times, series, are_dates=False)
    if frequency is None:
        raise DataError(
            f"No series has two different values of {layout.time}. Check data.time and data.group."
        )
    return frequency


def _assign_steps(
    table: pd.DataFrame,
    frequency: Frequency,
    layout: SeriesLayout,
    where: LocateRow,
    notes: list[str],
) -> pd.DataFrame:
    """A few rows outside the usual days or hours are left out. Other irregular ones are refused."""
    times = (table["time"] + table["offset"].fillna(0) * frequency.is_local).to_numpy()
    steps, is_between, is_stray = frequency.steps(times, table["series"].to_numpy())
    has_target, rows = table["has_target"].to_numpy(), table["row"].to_numpy()
    strays = np.flatnonzero(is_stray & has_target)
    is_off = has_target & (is_between | is_stray & (len(strays) > _MOST_STRAY_ROWS * len(table)))
    if is_off.any():
        first = is_off.argmax()
        raise DataError(
            f"{where(rows[first])}: {layout.time} comes {frequency}, and "
            f"{frequency.format_time(times[first])} does not fit that (rows that do not: "
            f"{is_off.sum():,}). Resample the series to regular times, or delete those rows."
        )
    if len(strays):
        first_time = frequency.format_time(times[strays[0]])
        notes.append(f"rows left out at unusual times, such as {first_time}: {len(strays):,}")
    return table.assign(time=times, step=steps)[~(is_between | is_stray)]


def _refuse_lone_time(
    table: pd.DataFrame, frequency: Frequency, layout: SeriesLayout, where: LocateRow
) -> None:
    """One row far before or after all the others may have a mistyped year, and would move them."""
    steps = np.unique(table["step"])
    gaps = np.diff(steps)
    for end in (0, -1) if len(gaps) else ():
        lone = table[table["step"] == steps[end]]
        if len(lone) > 1 or gaps[end] < _GAPS_TO_A_LONE_TIME * np.median(gaps):
            continue
        row, own = lone["row"].item(), table["row"][table["series"] == lone["series"].item()]
        # After a closure, the first new row comes last in the file, and not so late.
        if own.min() < row < own.max() or 2 * gaps[end] > gaps.sum():
            raise DataError(
                f"{where(row)}: {layout.time} {frequency.format_time(lone['time'].item())} is "
                f"{gaps[end]:,} steps from every other row. Correct or delete it."
            )


def _merge_misspelt(
    table: pd.DataFrame, keys: list[Key], layout: SeriesLayout, notes: list[str]
) -> tuple[pd.DataFrame, list[Key]]:
    """A name with hardly any rows is a similar one's, if they are just the rows that it lacks.

    The series are numbered again, without those that have no target.
    """
    steps = table[table["has_target"]].groupby("series")["step"]
    sizes, owners = steps.size(), np.arange(len(keys))
    rare = sizes.index[sizes <= _MOST_ROWS_OF_A_MISSPELLING]
    for series in rare if len(rare) <= _MOST_MISSPELLINGS else ():
        own, name = steps.get_group(series), " ".join(keys[series]).lower()
        fits = (steps.min() - 1 <= own.min()) & (own.max() <= steps.max() + 1)
        fits &= sizes > 5 * len(own)
        fits &= ~sizes.index.isin(table["series"][table["step"].isin(own) & table["has_target"]])
        names = {" ".join(keys[other]).lower(): other for other in sizes.index[fits]}
        digits = list(filter(str.isdigit, name))  # Shop 12 is no misspelling of shop 11.
        alike = [other for other in names if list(filter(str.isdigit, other)) == digits]
        for match in get_close_matches(name, alike, 1, 0.7):
            owners[series] = names[match]
            written, meant = (layout.describe(keys[one]) for one in (series, names[match]))
            notes.append(f"{written} is taken for {meant}, whose gap it fills")
    kept = np.unique(owners[sizes.index])
    table = table.assign(series=pd.Index(kept).get_indexer(pd.Index(owners))[table["series"]])
    return table[table["series"] >= 0], [keys[series] for series in kept]


def _merge_repeats(
    table: pd.DataFrame,
    targets: Array,
    keys: Sequence[Key],
    frequency: Frequency,
    layout: SeriesLayout,
    where: LocateRow,
    notes: list[str],
) -> tuple[pd.DataFrame, Array]:
    """The last row of each step, and the step's targets."""
    targets = targets[table["row"]]
    is_last = ~table.duplicated(["series", "step"], keep="last").to_numpy()
    if is_last.all():
        return table, targets
    alike = pd.DataFrame(targets).groupby(np.cumsum(is_last) - is_last)
    how = "mean" if layout.repeated == "error" else layout.repeated
    if layout.repeated == "error":
        repeats = table[~is_last]
        differs = (alike.transform("max") > alike.transform("min")).any(axis=1).to_numpy()
        doubtful = np.flatnonzero(~is_last)[
            differs[~is_last] & ~_is_clock_change(repeats, frequency)
        ]
        if len(doubtful):
            first, second = table.iloc[doubtful[0]], table.iloc[doubtful[0] + 1]
            raise DataError(
                f"{layout.time} {frequency.format_time(first['time'])} is repeated in "
                f"{layout.describe(keys[first['series']])}: {where(first['row'])} and "
                f"{where(second['row'])} (repeats that differ: {len(doubtful):,}). If the file "
                "holds several series, train with data.group=COLUMN. If another column has the "
                f"rest of the time, use data.time=[{','.join(layout.times)},COLUMN]. Otherwise "
                "delete the repeats, or train with data.repeated=mean, sum or last."
            )
    notes.append(f"repeated times merged by their {how}: {(~is_last).sum():,}")
    return table[is_last], alike.agg(how).where(alike.count() > 0).to_numpy()


def _is_clock_change(repeats: pd.DataFrame, frequency: Frequency) -> Array:
    """Whether each repeat could be of the hour that comes twice when summer time ends."""
    if frequency.unit != "millisecond" or frequency.step > HOUR:
        return np.zeros(len(repeats), bool)
    night = pd.to_datetime(repeats["time"] + HOUR, unit="ms").dt  # Some clocks change at midnight.
    is_then = (
        (night.day_of_week == 6) & (night.hour < 5) & night.month.isin(_MONTHS_OF_CLOCK_CHANGES)
    )
    counts = repeats.groupby(["series", night.year, night.quarter])["row"].transform("size")
    return np.asarray(is_then & (counts * frequency.step <= HOUR))


def _bridge_gaps(
    targets: Array, series: Array, steps: Array, max_gap: int | None
) -> tuple[Array, Array]:
    """The targets, carried across gaps of up to `max_gap` steps, and each step's `history`."""
    if max_gap is None:
        return targets, steps - steps[series.searchsorted(series)] + 1
    is_start = (np.diff(series, prepend=-1) != 0) | (np.diff(steps, prepend=0) != 1)
    if max_gap:
        targets = pd.DataFrame(targets).groupby(is_start.cumsum()).ffill(limit=max_gap).to_numpy()
    index = np.arange(len(series))
    starts = np.where(np.isnan(targets).any(1), index + 1, np.where(is_start, index, 0))
    return targets, index + 1 - np.maximum.accumulate(starts)


def _spelling_keys(key: Sequence[str]) -> Key:
    """Equal for the shop 007 and for the 7 that pandas makes of it."""
    return tuple(spelling_key(name, as_written=True) for name in key)

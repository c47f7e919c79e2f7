"""What a model is given: windows of series, cut the same way for training and for forecasting."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from runner.serving.signature import Json
from runner.workloads.forecasts.calendar import Calendar, encode_calendar
from runner.workloads.forecasts.series import Series
from runner.workloads.tables.cells import Array
from runner.workloads.tables.columns import OneHotInputs
from runner.workloads.tables.encoder import TableEncoding
from runner.workloads.tables.schema import Values, is_missing

_SAMPLE, _CLEARLY_LESS = 1000, 0.9


@dataclass(frozen=True, kw_only=True)
class WindowLayout:
    """The size of an example, and what is in it."""

    window: int
    horizon: int
    season: int
    is_named: bool = False
    """Whether the inputs are the named arrays of `model=forecaster`, rather than one."""
    known: Sequence[str] = ()
    """The columns whose future is given."""
    calendar: Calendar = field(default_factory=dict)

    @classmethod
    def of(cls, encoding: Json, spec: Json) -> "WindowLayout":
        sizes = {"window": spec["input_shape"][0], "horizon": spec["target_shape"][0]}
        return cls(**sizes | {"season": 1} | encoding.get("windows", {}))


class Windows:
    """Cuts windows a batch at a time. Each is known by `end`, the index of its last step."""

    def __init__(
        self,
        series: Series,
        layout: WindowLayout,
        table: TableEncoding,
        values: Mapping[str, Values],
        mean: Array,
        scale: Array,
    ) -> None:
        self._layout, count = layout, len(is_missing(next(iter(values.values()))))
        known = [column for column in table.columns if column.name in layout.known]
        self.others = OneHotInputs(table.columns, table.schema, values, count)
        self._known = OneHotInputs(known, table.schema, values, count)
        # Each of these has one more entry, for the index -1 of a step that is absent.
        scaled = (series.targets - mean[series.series]) / scale[series.series]
        self._targets = np.pad(scaled.astype(np.float32), [(0, 1), (0, 0)], constant_values=np.nan)
        self._observed = np.pad(series.observed, [(0, 1), (0, 0)]).astype(np.float32)
        self._zeros, self._series = (-mean / scale).astype(np.float32), series.series
        self._rows = np.append(series.rows, -1)
        calendar = encode_calendar(layout.calendar, series.local_times)
        self._calendar = np.pad(calendar, [(0, 1), (0, 0)])
        # The steps on one line, on which no gap is longer than an example can reach.
        reach = max(layout.window, 2 * layout.season, layout.horizon) + 1
        is_start = np.diff(series.series, prepend=-1) != 0
        distances = np.where(is_start, reach, np.diff(series.steps, prepend=0).clip(0, reach))
        self._places = np.cumsum(distances)
        self._line = np.full(self._places[-1] + reach, -1)
        self._line[self._places] = np.arange(len(distances))

    def _steps(self, ends: Array, before: int, after: int) -> Array:
        view = sliding_window_view(self._line, before + after)
        return np.asarray(view[self._places[ends] + 1 - before])

    def inputs(self, ends: Array, future: tuple[Array, Array] | None = None) -> dict[str, Array]:
        """By their keys in a batch. `future` has rows and local times, if the series end here."""
        window, horizon = self._layout.window, self._layout.horizon
        steps = self._steps(ends, window, 0)
        history = fill_gaps(self._targets.take(steps, 0), self._layout.season)
        others = _take(self.others, self._rows[steps]) if self.others.width else history[..., :0]
        if not self._layout.is_named:
            return {"inputs": np.concatenate([history, others], -1)}
        inputs = {"history": history, "observed": self._observed.take(steps, 0), "columns": others}
        inputs["zero"] = self._zeros[self._series[ends]]  # Where 0 lies, once standardised.
        if self._known.width or self._layout.calendar:
            steps = self._steps(ends, window, horizon)
            rows, calendar = self._rows[steps], self._calendar.take(steps, 0)
            if future:
                rows[:, window:] = future[0]
                calendar[:, window:] = encode_calendar(self._layout.calendar, future[1])
            inputs["known"] = np.concatenate([_take(self._known, rows), calendar], -1)
        return {f"inputs/{name}": array for name, array in inputs.items() if array.shape[-1]}

    def targets(self, ends: Array) -> dict[str, Array]:
        steps = self._steps(ends, 0, self._layout.horizon)
        targets = np.nan_to_num(self._targets.take(steps, 0), copy=False)
        return {"targets": targets, "observed": self._observed.take(steps, 0)}

    def seasonal_naive(self, ends: Array) -> Array:
        """The last season, repeated."""
        season = self._layout.season
        history = fill_gaps(self._targets.take(self._steps(ends, 2 * season, 0), 0), season)
        return history.take(season + np.arange(self._layout.horizon) % season, -2)

    def repeats_each_season(self, ends: Array) -> bool:
        """Whether the mean of a window's seasons clearly forecasts better than its last value."""
        season, count = self._layout.season, self._layout.window // self._layout.season
        if not (count and len(ends)):
            return False
        ends = ends[:: 1 + len(ends) // _SAMPLE]
        history = fill_gaps(self._targets.take(self._steps(ends, count * season, 0), 0), season)
        usual = history.reshape(len(ends), count, season, -1).mean(1)
        usual, future = usual[:, np.arange(self._layout.horizon) % season], self.targets(ends)
        of_usual, of_last = (
            (np.abs(guess - future["targets"]) * future["observed"]).sum()
            for guess in (usual, history[:, -1:])
        )
        return bool(of_usual < _CLEARLY_LESS * of_last)


def _take(columns: OneHotInputs, rows: Array) -> Array:
    """The row -1 is all zeros, which for a number is its mean."""
    inputs = columns[rows]
    inputs[rows < 0] = 0
    return inputs


def fill_gaps(windows: Array, season: int) -> Array:
    """Fill each NaN, in place, between the nearest values at that point of the window's seasons.

    If there are none, it takes the window's mean. The axes end in steps and targets.
    """
    is_faulty = np.isnan(windows).any((-2, -1))
    if not is_faulty.any():
        return windows
    faulty, (length, width) = windows[is_faulty], windows.shape[-2:]
    mean = np.nansum(faulty, 1) / np.maximum((~np.isnan(faulty)).sum(1, np.float32), 1)
    padded = np.pad(faulty, [(0, 0), (-length % season, 0), (0, 0)], constant_values=np.nan)
    values = padded.reshape(len(faulty), -1, season, width)
    count, is_absent = values.shape[1], np.isnan(values)
    index = np.arange(count, dtype=np.int32)[:, None, None]
    before = np.maximum.accumulate(np.where(is_absent, -1, index), 1)
    after = np.minimum.accumulate(np.where(is_absent, count, index)[:, ::-1], 1)[:, ::-1]
    before, after = np.where(before < 0, after, before), np.where(after == count, before, after)
    low, high = (np.take_along_axis(values, at % count, 1) for at in (before, after))
    filled = low + (high - low) * (index - before) / np.maximum(after - before, 1)
    filled = filled.reshape(padded.shape)[:, -length:]
    windows[is_faulty] = np.where(np.isnan(filled), mean[:, None], filled)
    return windows

"""Forecasting: the latest history of each series in, and its next times and values out."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from runner.errors import ConfigError, DataError
from runner.serving.inputs import Encoder, Network, Request, Warn
from runner.serving.outputs import Array, Decoder
from runner.serving.signature import Json, Signature
from runner.workloads.forecasts.frequency import Frequency
from runner.workloads.forecasts.series import Series, SeriesLayout, windows
from runner.workloads.tables.columns import Column, OneHotInputs
from runner.workloads.tables.encoder import TableEncoder, TableEncoding, parse_pieces
from runner.workloads.tables.schema import concatenate_values

_MOST_VALUES_IN_A_BATCH = 1 << 22
_WITH_OFFSET = r":\d\d(\.\d+)? ?(Z|UTC|[+-]\d\d(:?\d\d)?)$"


class SeriesEncoder(Encoder):
    reads_columns = True
    keeps_rows = False

    def predict(self, network: Network, raw: Any, request: Request) -> Iterator[pd.DataFrame]:
        yield forecast(network, self.signature, raw, request.keep, request.warn, request.stated)

    def column_widths(self) -> Iterator[tuple[str, str, int | None]]:
        """The targets' own history comes first."""
        yield from ((name, "inputs", 1) for name in self.signature.encoding["layout"]["targets"])
        yield from TableEncoder(self.signature).column_widths()


class FutureDecoder(Decoder):
    averaged_as = "outputs"

    def pair_numbers(self, batch: Mapping[str, Array]) -> tuple[Array, Array]:
        scale, mean = batch["scale"][:, None].astype(float), batch["mean"][:, None]
        y_true, y_pred = (batch[part] * scale + mean for part in ("targets", "outputs"))
        has_floor = self.signature.decoding.get("non_negative", False)
        return y_true, np.where(has_floor, np.maximum(y_pred, 0), y_pred)


def forecast(
    network: Callable[[Array], Array],
    signature: Signature,
    raw: Any,
    keep: Sequence[str],
    warn: Warn,
    stated: Mapping[str, Any],
) -> pd.DataFrame:
    """A row for each series and future time."""
    if keep:
        raise ConfigError("A forecast's rows are in the future, so there is nothing to --keep.")
    encoding, (window, width) = signature.encoding, signature.input_shape
    layout = SeriesLayout(**encoding["layout"])
    series, others, is_utc = _read(raw, encoding, layout, warn, stated)
    ends = _with_enough_history(series, layout, window, warn)
    if filled := np.count_nonzero(~windows(series.observed, ends, window).all(2)):
        warn(f"missing steps in the latest history are filled with the value before: {filled:,}.")
    is_recent = np.arange(len(series.series)) > series.ends[series.series] - window
    mean, scale = series.moments_as_trained(is_recent, encoding)
    targets = series.standardise(mean, scale)
    size = 1 + _MOST_VALUES_IN_A_BATCH // (window * width)
    batches = np.split(ends, range(size, len(ends), size))
    outputs = np.concatenate(
        [network(series.inputs(targets, others, at, window)) for at in batches]
    )

    chosen, horizon = series.series[ends], outputs.shape[1]
    values = outputs * scale[chosen, None] + mean[chosen, None]
    was_negative = pd.DataFrame(series.targets < 0).groupby(series.series).any().loc[chosen]
    has_floor = signature.decoding.get("non_negative", False) & ~was_negative.to_numpy()[:, None]
    values = np.where(has_floor, np.maximum(values, 0), values)
    keys = np.array(series.keys, object).reshape(len(series.keys), -1)
    frame = pd.DataFrame(keys[chosen.repeat(horizon)], columns=list(layout.groups))
    if isinstance(raw, pd.DataFrame):
        for name in layout.groups:
            if name in raw and raw[name].dtype.kind in "iu":  # So that the two can be joined.
                frame[name] = frame[name].astype(raw[name].dtype)
    frame[layout.time] = _future_times(series, ends, window, horizon, is_utc)
    for name, column in zip(layout.targets, values.reshape(len(frame), -1).T, strict=True):
        frame["prediction" if len(layout.targets) == 1 else f"prediction_{name}"] = column
    return frame


def _read(
    raw: Any, encoding: Json, layout: SeriesLayout, warn: Warn, stated: Mapping[str, Any]
) -> tuple[Series, OneHotInputs, bool]:
    """The series, the other columns, and whether the times had offsets from UTC."""
    model = TableEncoding.of(encoding)
    # No time or target is suspiciously far from training: a series is expected to move on.
    own = [
        Column(name=name, kind=model.schema[name].kind, scale=math.inf, has_gaps=True)
        for name in (layout.time, *layout.targets)
    ]
    for name, keys in zip(layout.groups, zip(*encoding["series"], strict=True), strict=True):
        own.append(Column(name=name, kind="category", categories=list(dict.fromkeys(keys))))
    pieces, places, is_utc = [], [], False
    for table, piece in parse_pieces(
        raw, replace(model, columns=own + model.columns), warn, stated
    ):
        times = table.columns[table.column(layout.time, "the model")]
        is_utc |= bool(times.matching(_WITH_OFFSET).any())
        pieces.append(piece)
        places.append((f"{table.name}, {'line' if table.separator else 'row'}", table.lines))
    values = {name: concatenate_values([piece[name] for piece in pieces]) for name in pieces[0]}
    files = np.repeat(range(len(places)), [len(lines) for _, lines in places])
    lines = np.concatenate([lines for _, lines in places])

    def where(row: int) -> str:
        return f"{places[files[row]][0]} {lines[row]}"

    series = Series.of(values, layout, where, Frequency(**encoding["frequency"]))
    others = OneHotInputs(model.columns, model.schema, values, len(lines))
    return series, others, is_utc


def _with_enough_history(series: Series, layout: SeriesLayout, window: int, warn: Warn) -> Array:
    """The last steps of the series that can be forecast."""
    ends = series.ends
    is_short = series.history[ends] < window
    if is_short.any():
        first = is_short.argmax()
        problem = (
            f"{layout.describe(series.keys[first])} ends with {series.history[ends[first]]:,} "
            f"steps ({series.frequency}) without a long gap, and the model needs {window:,}"
        )
        if is_short.all():
            raise DataError(
                f"Too little history: {problem}. Give more rows, or train with a shorter "
                "data.window."
            )
        warn(f"{is_short.sum():,} of {len(ends):,} series get no forecast: {problem}.")
    return np.asarray(ends[~is_short])


def _future_times(series: Series, ends: Array, window: int, horizon: int, is_utc: bool) -> Any:
    # Most series end alike, and each calendar is worked out once.
    latest, which = np.unique(windows(series.times, ends, window), axis=0, return_inverse=True)
    times = np.array([series.frequency.after(one, horizon) for one in latest])[which].ravel()
    if series.frequency.unit == "number":
        return times if (times % 1).any() else times.astype(np.int64)
    return pd.DatetimeIndex(times.astype(np.int64).astype("M8[ms]"), tz="UTC" if is_utc else None)

"""Forecasting: the latest history of each series in, and its next times and values out."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from runner.core.batch import nest
from runner.errors import ConfigError, DataError
from runner.serving.inputs import Encoder, Network, Request
from runner.serving.outputs import Array, Decoder
from runner.serving.signature import Json, Signature
from runner.workloads.forecasts.clock import in_zone
from runner.workloads.forecasts.frequency import Frequency
from runner.workloads.forecasts.series import Series, SeriesLayout
from runner.workloads.forecasts.windows import WindowLayout, Windows
from runner.workloads.tables.columns import Column
from runner.workloads.tables.encoder import TableEncoding, parse_pieces
from runner.workloads.tables.schema import Values, concatenate_values, is_missing

_MOST_VALUES_IN_A_BATCH = 1 << 22


class SeriesEncoder(Encoder):
    reads_columns = True
    keeps_rows = False

    def predict(self, network: Network, raw: Any, request: Request) -> Iterator[pd.DataFrame]:
        yield forecast(network, self.signature, raw, request)

    def column_widths(self) -> Iterator[tuple[str, str, int | None]]:
        """The targets' own history comes first."""
        encoding = self.signature.encoding
        sizes, columns = (
            WindowLayout.of(encoding, self.signature.spec),
            TableEncoding.of(encoding).columns,
        )
        own, others = (
            ("inputs/history", "inputs/columns") if sizes.is_named else ("inputs", "inputs")
        )
        yield from ((name, own, 1) for name in encoding["layout"]["targets"])
        yield from ((column.name, others, column.width) for column in columns)
        yield from ((c.name, "inputs/known", c.width) for c in columns if c.name in sizes.known)
        yield from ((name, "inputs/known", len(values)) for name, values in sizes.calendar.items())


def select_network(batch: Mapping[str, Array], outputs: Array) -> Array:
    """Of the two networks of `model=forecaster`, the one that has not seen each step."""
    if "networks" not in batch:
        return outputs
    return np.asarray((outputs * batch["networks"][..., None]).sum(1))


class FutureDecoder(Decoder):
    averaged_as = "outputs"

    def pair_numbers(self, batch: Mapping[str, Array]) -> tuple[Array, Array]:
        scale, mean = batch["scale"][:, None].astype(float), batch["mean"][:, None]
        y_true = batch["targets"] * scale + mean
        y_pred = select_network(batch, batch["outputs"]) * scale + mean
        has_floor = self.signature.decoding.get("non_negative", False)
        return y_true, np.where(has_floor, np.maximum(y_pred, 0), y_pred)


def forecast(network: Network, signature: Signature, raw: Any, request: Request) -> pd.DataFrame:
    """A row for each series and future time."""
    if request.keep:
        raise ConfigError("A forecast's rows are in the future, so there is nothing to --keep.")
    encoding = signature.encoding
    layout, sizes = SeriesLayout(**encoding["layout"]), WindowLayout.of(encoding, signature.spec)
    series, values = _read(raw, encoding, layout, request)
    ends, rows = series.ends, series.future_rows(sizes.horizon)
    if sizes.is_named:
        _check_future_rows(rows, values, encoding, sizes, request)
    is_recent = series.steps > series.steps[ends][series.series] - sizes.window
    mean, scale = series.moments_as_trained(is_recent, encoding)
    windows = Windows(series, sizes, TableEncoding.of(encoding), values, mean, scale)
    times, local = _future_times(series, sizes)

    width = sum(math.prod(field["shape"]) for field in signature.input_fields.values())
    size, parts = 1 + _MOST_VALUES_IN_A_BATCH // width, []
    for at in (slice(start, start + size) for start in range(0, len(ends), size)):
        outputs = network(nest(windows.inputs(ends[at], (rows[at], local[at])), "inputs"))
        parts.append(outputs[:, -1] if sizes.is_named else outputs)
    found = np.concatenate(parts) * scale[:, None] + mean[:, None]
    was_negative = pd.DataFrame(series.targets < 0).groupby(series.series).any()
    has_floor = signature.decoding.get("non_negative", False) & ~was_negative.to_numpy()[:, None]
    found = np.where(has_floor, np.maximum(found, 0), found)

    keys = np.array(series.keys, object).reshape(len(series.keys), -1)
    frame = pd.DataFrame(keys.repeat(sizes.horizon, 0), columns=list(layout.groups))
    if isinstance(raw, pd.DataFrame):
        for name in layout.groups:
            if name in raw and raw[name].dtype.kind in "iu":  # So that the two can be joined.
                frame[name] = frame[name].astype(raw[name].dtype)
    written = layout.clock.write(local.ravel()) if layout.time_columns else {layout.time: times}
    for name, column in written.items():
        frame[name] = column
    for name, column in zip(layout.targets, found.reshape(len(frame), -1).T, strict=True):
        frame["prediction" if len(layout.targets) == 1 else f"prediction_{name}"] = column
    return frame


def _read(
    raw: Any, encoding: Json, layout: SeriesLayout, request: Request
) -> tuple[Series, dict[str, Values]]:
    """The series, and the values of all the model's columns."""
    model = TableEncoding.of(encoding)
    # No time or target is suspiciously far from training: a series is expected to move on.
    own = [
        Column(name=name, kind=model.schema[name].kind, scale=math.inf, has_gaps=True)
        for name in (layout.time, *layout.targets)
    ]
    own += [Column(name=name, kind="text") for name in layout.times[1:]]
    for name, keys in zip(layout.groups, zip(*encoding["series"], strict=True), strict=True):
        own.append(Column(name=name, kind="category", categories=list(dict.fromkeys(keys))))
    own += [replace(column, has_gaps=True) for column in model.columns]  # As the future has.
    pieces, places, offsets = [], [], []
    for table, piece in parse_pieces(
        raw, replace(model, columns=own), request.warn, request.stated
    ):
        offsets.append(table.columns[table.column(layout.time, "the model")].utc_offsets())
        pieces.append(piece)
        places.append((f"{table.name}, {'line' if table.separator else 'row'}", table.lines))
    values = {name: concatenate_values([piece[name] for piece in pieces]) for name in pieces[0]}
    files = np.repeat(range(len(places)), [len(lines) for _, lines in places])
    lines = np.concatenate([lines for _, lines in places])

    def where(row: int) -> str:
        return f"{places[files[row]][0]} {lines[row]}"

    frequency = Frequency(**encoding["frequency"])
    return Series.of(values, np.concatenate(offsets), layout, where, frequency), values


def _check_future_rows(
    rows: Array, values: Mapping[str, Values], encoding: Json, sizes: WindowLayout, request: Request
) -> None:
    known, is_given = " and ".join(sizes.known), rows >= 0
    if known and not is_given.all(1).any():
        raise DataError(
            f"The model needs {known} for the {sizes.horizon:,} steps that it forecasts, and has "
            f"rows for {is_given.sum(1).max():,}. Add the others, with the target empty, or train "
            "with data.known=[]."
        )
    if known and (lacking := np.count_nonzero(~is_given.all(1))):
        request.warn(f"{lacking:,} series lack rows to forecast, so {known} is taken as average.")
    for name in (column["name"] for column in encoding["columns"]):
        if name not in sizes.known and not is_missing(values[name].take(rows[is_given])).all():
            request.warn(
                f"to use the {name} of the rows to forecast, train with data.known={name}."
            )


def _future_times(series: Series, sizes: WindowLayout) -> tuple[Any, Array]:
    """As a column of the output, and on the local clock with a row for each series."""
    ends, frequency = series.ends, series.frequency
    firsts = series.series.searchsorted(series.series[ends])
    recent = series.times[
        np.maximum(ends[:, None] + np.arange(1 - sizes.window, 1), firsts[:, None])
    ]
    # Most series end alike, and each calendar is worked out once.
    endings = np.column_stack([series.steps[ends], series.offsets[ends], recent])
    _, alike, which = np.unique(np.nan_to_num(endings), True, True, axis=0)
    ahead = np.arange(1, sizes.horizon + 1)
    times = [frequency.extend(recent[one], series.steps[ends[one]] + ahead) for one in alike]
    if frequency.unit == "number":
        numbers = np.array(times)[which]
        return (numbers if (numbers % 1).any() else numbers.astype(np.int64)).ravel(), numbers
    dates = [
        in_zone(one, series.zone, offset, is_local=frequency.is_local)
        for one, offset in zip(times, series.offsets[ends[alike]], strict=True)
    ]
    local = np.array([one.tz_localize(None) for one in dates], "M8[ms]").astype(np.int64)
    column = dates[0].append(dates[1:])[(which[:, None] * sizes.horizon + ahead - 1).ravel()]
    return column, local[which].astype(float)

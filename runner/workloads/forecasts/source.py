"""`data=series`: series split by time, with a window of steps for each example."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd

from runner.core.constraints import Count, CountOrZero, Fraction, Name, Names, Paths
from runner.core.source import SPLITS, Array, Batch, Context, Split
from runner.core.spec import Spec
from runner.datasets.arrays import ArraySource
from runner.errors import ConfigError, DataError
from runner.serving.cells import find_name
from runner.utils.digests import digest_of
from runner.utils.terminal import format_count
from runner.workloads.forecasts.frequency import Frequency
from runner.workloads.forecasts.series import Repeated, Series, SeriesLayout, windows
from runner.workloads.tables.columns import OneHotInputs
from runner.workloads.tables.encoder import TableEncoding
from runner.workloads.tables.learned_columns import LearnedColumns, learn_columns
from runner.workloads.tables.parsed import Declarations, DeclaredType, ParsedTable, load_table
from runner.workloads.tables.source import (
    abbreviate_names,
    find_table_files,
    store_options,
    warn_of_skipped_files,
)
from runner.workloads.tables.spellings import DECIMAL_MARKS
from runner.workloads.tables.table import ReadOptions

_MUCH_FILLED = 0.1

_FEWEST_DEFAULT_STEPS = 24
_HORIZONS_IN_A_WINDOW, _SEASONS_IN_A_WINDOW = 3, 2


def series(
    context: Context,
    *,
    path: Paths,
    time: Name,
    target: Names,
    horizon: Count,
    window: Count | None,
    group: Names | None,
    drop: Names,
    types: dict[Name, DeclaredType],
    max_gap: CountOrZero,
    repeated: Repeated,
    val_fraction: Fraction,
    test_fraction: Fraction,
    missing: Names,
    header: Literal[False] | Count | None,
    names: Names,
    sheet: Name | None,
    encoding: str | None,
    decimal: Literal["point", "comma"] | None,
    day_first: bool | None,
) -> ArraySource:
    """Time series in a table. An example is a window of steps, and the `horizon` steps after it."""
    known, groups = TableEncoding.of(context.encoding) if context.spec else None, group or []
    if len({time, *target, *groups}) < 1 + len(target) + len(groups):
        raise ConfigError("data.time, data.target and data.group must name different columns.")
    options = ReadOptions(
        encoding=encoding,
        decimal=DECIMAL_MARKS.get(decimal),
        day_first=day_first,
        header=header,
        names=names,
        sheet=sheet,
        missing=missing,
    )
    declarations: list[tuple[str, DeclaredType, str]] = [
        *((name, kind, "data.types") for name, kind in types.items()),
        *((name, "ignore", "data.drop") for name in drop),
        *((name, "number", "data.target") for name in target),
        *((name, "category", "data.group") for name in groups),
    ]
    declared = Declarations(targets=target, types=declarations, time=time)
    if known:
        options = known.options_for(context.table_format)
    table = _table(path, options, declared, known)
    time, *groups = (find_name(name, table.schema) or name for name in (time, *groups))
    layout = SeriesLayout(
        time=time,
        groups=groups,
        targets=table.targets,
        has_dates=table.schema[time].kind == "date",
        max_gap=max_gap,
        repeated=repeated,
    )
    frequency = Frequency(**context.encoding["frequency"]) if known else None
    data = Series.of(
        table.values, layout, lambda row: "{}, line {}".format(*table.where(row)), frequency
    )

    if context.spec:
        period, window = np.full(len(data.steps), SPLITS.index("test")), context.spec.input_shape[0]
    else:
        period = assign_periods(data, horizon, val_fraction, test_fraction)
        window = window or default_window(data, period == 0, horizon)
    ends = window_ends(data, period, window, horizon)
    _require_examples(data, period, ends, window, horizon)
    # A series that starts late is scaled by its first window, which no target is in.
    is_early = pd.Series(data.series).groupby(data.series).cumcount().to_numpy() < window
    if known:
        learned = LearnedColumns(known.columns)
        mean, scale = data.moments_as_trained(is_early, context.encoding)
    else:
        learned = _other_columns(table, layout, np.unique(data.rows[period == 0]))
        mean, scale = data.moments((period == 0) | is_early)
    targets = data.standardise(mean, scale)
    others = OneHotInputs(learned.columns, table.schema, table.values, len(table.lines))

    def fetch(ends: Array) -> Batch:
        return {
            "inputs": data.inputs(targets, others, ends, window),
            "targets": windows(targets, ends + horizon, horizon),
            "observed": windows(data.observed, ends + horizon, horizon).astype(np.float32),
            "mean": mean[data.series[ends]].astype(np.float32),
            "scale": scale[data.series[ends]].astype(np.float32),
        }

    def show_rows(ends: Array) -> list[dict[str, str]]:
        return [
            dict(zip(groups, data.keys[data.series[end]], strict=True))
            | {time: data.frequency.format_time(data.times[end])}
            for end in ends
        ]

    spec = Spec(
        input_shape=(window, len(layout.targets) + others.width),
        outputs=len(layout.targets),
        target="future",
        classes=tuple(layout.targets),
        target_shape=(horizon,),
        target_min=tuple(np.nanmin(data.targets, 0).tolist()),
    )
    inputs = (others.numbers[data.rows], others.ones[data.rows])
    digest = digest_of(
        data.targets,
        data.observed,
        data.steps,
        *inputs,
        *ends.values(),
        np.array([window, horizon]),
    )
    source = ArraySource(spec, digest, ends, fetch)
    source.default_batch_size = min(context.batch_size, len(ends["train"])) or None
    source.encoding = context.encoding or _store_encoding(table, learned, options, layout) | {
        "frequency": asdict(data.frequency),
        "series": data.keys,
        "mean": mean.tolist(),
        "scale": scale.tolist(),
    }
    source.show_rows = show_rows
    source.notes = list(_describe(table, data, layout, learned, period, spec))
    source.warnings = [*warn_of_skipped_files(path), *table.warnings, *learned.warnings]
    source.warnings += _warn_of_gaps(data, layout, ends, window + horizon)
    return source


def _table(
    path: Paths, options: ReadOptions, declared: Declarations, known: TableEncoding | None
) -> ParsedTable:
    files: dict[Split, list[Path]] = {"test" if known else "train": find_table_files(path)}
    table = load_table(files, options, declared, known)
    field = table.schema.get(time := table.roles["time"])
    if known or not field or field.kind != "number" or field.declared:
        return table
    times = pd.Series(table.values[time]).dropna()
    if times.between(18_000_101, 23_000_101).all() and not (times % 1).any():
        dates = pd.to_datetime(times.astype(int).astype(str), format="%Y%m%d", errors="coerce")
        if dates.notna().all():  # As numbers, 20240131 and 20240201 would be 70 steps apart.
            as_dates = replace(declared, types=[*declared.types, (time, "date", "data.time")])
            return load_table(files, options, as_dates)
    return table


def _other_columns(table: ParsedTable, layout: SeriesLayout, train: Array) -> LearnedColumns:
    for name in layout.targets:
        if pd.Series(table.values[name].take(train)).nunique() < 2:
            raise DataError(f"{name} never varies in the training period. Check data.target.")
    roles = {name: name for name in (layout.time, *layout.groups)}
    return learn_columns(replace(table, roles=roles), train, may_be_none=True)


def _require_examples(
    data: Series, period: Array, ends: Mapping[Split, Array], window: int, horizon: int
) -> None:
    for index, split in enumerate(SPLITS):
        is_needed = (period == index).any() or (index == 0 and len(np.unique(period)) > 1)
        if is_needed and not len(ends[split]):
            longest = data.history[period == index].max(initial=0)
            raise DataError(
                f"There is no {split} example. One needs {window + horizon:,} steps without a "
                f"long gap (a window of {window:,} and a horizon of {horizon:,}), with the horizon "
                f"inside the {split} period. The data comes {data.frequency}, and its longest such "
                f"stretch has {longest:,} steps. Lower data.window or data.horizon, raise "
                "data.max_gap, or change data.val_fraction and data.test_fraction."
            )


def _store_encoding(
    table: ParsedTable, learned: LearnedColumns, options: ReadOptions, layout: SeriesLayout
) -> dict[str, Any]:
    """What `TableEncoding` and `SeriesEncoder` read."""
    used = [layout.time, *layout.groups, *layout.targets, *(c.name for c in learned.columns)]
    return {
        "kind": "series",
        "reading": store_options(options, table),
        "schema": [table.schema[name].to_stored() for name in used],
        "columns": [dict(vars(column)) for column in learned.columns],
        "layout": asdict(layout),
    }


def _describe(
    table: ParsedTable,
    data: Series,
    layout: SeriesLayout,
    learned: LearnedColumns,
    period: Array,
    spec: Spec,
) -> Iterator[str]:
    if table.notes:
        yield f"read with: {abbreviate_names(table.notes)}"
    steps, window = format_count(spec.target_shape[0], "step"), spec.input_shape[0]
    yield f"target: {abbreviate_names(layout.targets)}, {steps} ahead from a window of {window:,}"
    by = (
        f", in {len(data.keys):,} series by {abbreviate_names(layout.groups)}"
        if layout.groups
        else ""
    )
    yield f"time: {layout.time}, {data.frequency}{by}"
    times = {
        split: data.times[(period == index) & data.observed.any(1)]
        for index, split in enumerate(SPLITS)
    }
    written = data.frequency.format_time
    yield ", ".join(f"{split} from {written(at.min())}" for split, at in times.items() if len(at))
    if learned.columns:
        yield f"other inputs: {abbreviate_names([column.name for column in learned.columns])}"
    if learned.left_out:
        yield f"left out: {abbreviate_names(learned.left_out)}"
    if data.filled:
        steps = format_count(data.filled, "missing step")
        yield f"{steps} filled with the value before, and not scored"
    if data.merged:
        repeats = format_count(data.merged, "repeated time")
        yield f"{repeats} merged, by data.repeated={layout.repeated}"


def _warn_of_gaps(
    data: Series, layout: SeriesLayout, ends: Mapping[Split, Array], needed: int
) -> Iterator[str]:
    if len(data.gaps):
        first = data.gaps[0]
        start, end = map(data.frequency.format_time, data.times[first : first + 2])
        of = f" in {layout.describe(data.keys[data.series[first]])}" if layout.groups else ""
        yield (
            f"there is a gap from {start} to {end}{of}. No window crosses a gap of more than "
            f"data.max_gap={layout.max_gap} steps (gaps in all: {len(data.gaps):,})."
        )
    if unfilled := np.isnan(data.targets).any(1).sum():
        steps = format_count(unfilled, "step")
        yield f"no window holds the {steps} at which a target is long missing."
    if data.filled > _MUCH_FILLED * len(data.steps):
        yield (
            f"{data.filled / len(data.steps):.0%} of the steps are missing. If a missing row means "
            "zero, as it may with sales, add those rows."
        )
    used = data.series[np.concatenate([*ends.values()])]
    if len(unused := np.setdiff1d(np.arange(len(data.keys)), used)):
        yield (
            f"{len(unused):,} of {len(data.keys):,} series, such as "
            f"{layout.describe(data.keys[unused[0]])}, are left out, since an example needs "
            f"{needed:,} steps. A shorter data.window may keep them."
        )


def assign_periods(
    series: Series, horizon: int, val_fraction: float, test_fraction: float
) -> Array:
    """Each step's index in `SPLITS`. All series are cut at the same times.

    A held-out period is at least one horizon long, or nothing in it could be scored.
    """
    if val_fraction + test_fraction >= 1:
        raise ConfigError(
            f"data.val_fraction={val_fraction} and data.test_fraction={test_fraction} leave "
            "nothing to train on. Make their sum less than 1."
        )
    steps = np.sort(series.steps)
    start, starts = steps[-1] + 1, []
    for fraction in (test_fraction, val_fraction):
        if fraction:
            earlier = int(np.searchsorted(steps, start))
            wanted = steps[max(0, earlier - max(1, round(fraction * len(steps))))]
            start = min(wanted, steps[max(0, earlier - 1)] + 1 - horizon)
        starts.append(start)
    return np.searchsorted(starts[::-1], series.steps, "right")


def default_window(series: Series, is_training: Array, horizon: int) -> int:
    """Three horizons or two seasons, in whole seasons. Less, if that costs half the examples."""
    season = series.frequency.season
    wanted = max(
        _HORIZONS_IN_A_WINDOW * horizon, _SEASONS_IN_A_WINDOW * season, _FEWEST_DEFAULT_STEPS
    )
    room = series.history[is_training] - horizon
    most = int(np.median(room[room > 0])) if (room > 0).any() else 1
    window = min(wanted + -wanted % season, most)
    return window - window % season or window


def window_ends(series: Series, period: Array, window: int, horizon: int) -> dict[Split, Array]:
    """The last input step of each example. Its targets all lie in its split's period."""
    ends = np.flatnonzero(series.history >= window + horizon) - horizon
    seen = np.cumsum(series.observed.any(1))
    ends = ends[(period[ends + 1] == period[ends + horizon]) & (seen[ends + horizon] > seen[ends])]
    return {split: ends[period[ends + 1] == index] for index, split in enumerate(SPLITS)}

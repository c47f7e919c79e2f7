"""`data=series`: series split by time, with a window of steps for each example."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd

from runner.core.constraints import Count, CountOrZero, Fraction, Name, Names, Paths
from runner.core.source import SPLITS, Array, Context, Split
from runner.core.spec import Field, Spec
from runner.errors import ConfigError, DataError
from runner.serving.cells import find_name
from runner.utils.digests import digest_of
from runner.utils.terminal import format_count
from runner.workloads.forecasts import periods
from runner.workloads.forecasts.calendar import choose_calendar
from runner.workloads.forecasts.clock import Clock
from runner.workloads.forecasts.examples import WHOLE_HORIZONS, Examples, SeriesSource
from runner.workloads.forecasts.frequency import Frequency
from runner.workloads.forecasts.series import Absent, Repeated, Series, SeriesLayout
from runner.workloads.forecasts.windows import WindowLayout, Windows
from runner.workloads.tables.encoder import TableEncoding
from runner.workloads.tables.learned_columns import LearnedColumns, learn_columns
from runner.workloads.tables.parsed import Declarations, DeclaredType, ParsedTable, load_table
from runner.workloads.tables.schema import is_missing
from runner.workloads.tables.source import (
    abbreviate_names,
    find_table_files,
    store_options,
)
from runner.workloads.tables.spellings import DECIMAL_MARKS
from runner.workloads.tables.table import ReadOptions

_LARGEST_BATCH = 512
_FEWEST_GAPS, _SHARE_OF_GAPS, _SHARE_OF_GAPS_IN_SMALL_COUNTS = 5, 0.1, 0.03


def series(
    context: Context,
    *,
    path: Paths,
    time: Names,
    target: Names,
    horizon: Count,
    window: Count | None,
    group: Names | None,
    drop: Names,
    types: dict[Name, DeclaredType],
    max_gap: CountOrZero | None,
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
    season: Count | None = None,
    known: Names | None = None,
    absent: Absent | None = None,
    keep: Names | None = None,
) -> SeriesSource:
    """Time series in a table. An example is a window of steps, and the `horizon` steps after it."""
    trained, groups = TableEncoding.of(context.encoding) if context.spec else None, group or []
    if not time or len({*time, *target, *groups}) < len(time) + len(target) + len(groups):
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
        *((name, "category", "data.time") for name in time[1:]),
    ]
    schema = context.pinned.get("schema", ())  # A stored run's cells are read as they were.
    declared = Declarations(
        targets=target, types=declarations, keep=keep or (), time=time[0], schema=schema
    )
    if trained:
        options = trained.options_for(context.table_format)
    files: dict[Split, list[Path]] = {"test" if trained else "train": find_table_files(path)}
    table = load_table(files, options, declared, trained)
    if context.spec:
        source = _open_as_trained(table, context, context.spec)
    else:
        times = [find_name(name, table.schema) or name for name in time]
        has_dates = table.schema[times[0]].kind == "date"
        parts = {name: table.values[name] for name in times}
        clock = Clock([]) if schema else Clock.of(parts, has_dates=has_dates)
        layout = SeriesLayout(
            time=times[0],
            time_columns=list(map(asdict, clock.columns)),
            has_dates=has_dates or bool(clock.columns),
            groups=[find_name(name, table.schema) or name for name in groups],
            targets=table.targets,
            max_gap=max_gap,
            repeated=repeated,
            absent=absent,
        )
        frequency = context.pinned.get("frequency")
        data = _read_series(table, layout, Frequency(**frequency) if frequency else None)
        if absent is None and max_gap is None:
            _refuse_possible_zeros(data, layout)
        cuts = periods.find_cuts(data, horizon, val_fraction, test_fraction)
        sizes = WindowLayout(
            window=window or periods.default_window(data, cuts, horizon, season, max_gap),
            horizon=horizon,
            season=season or data.frequency.season,
            is_named=context.embeds_columns,
        )
        kinds = context.pinned.get("columns")
        source = _open_for_training(table, options, data, layout, cuts, sizes, known, kinds)
        source.pins = dict(context.pinned) or None
        if test_fraction and not source.size("test"):
            too_short = f"no test split, since the data is too short for {horizon=}."
            source.warnings = [*source.warnings, too_short]
        # Many series have much to teach, and their batches are noisy.
        wanted = min(1 << len(data.keys).bit_length() - 1, _LARGEST_BATCH) if sizes.is_named else 0
        source.default_batch_size = min(max(context.batch_size, wanted), source.size("train"))
    source.warnings = [*table.warnings, *source.warnings]
    is_pinned = WHOLE_HORIZONS in (context.encoding or context.pinned)
    return source.with_whole_horizons() if is_pinned else source


def _open_for_training(
    table: ParsedTable,
    options: ReadOptions,
    data: Series,
    layout: SeriesLayout,
    cuts: Array,
    sizes: WindowLayout,
    known: Sequence[str] | None,
    kinds: Mapping[str, str] | None,
) -> SeriesSource:
    is_training = data.steps < cuts[0]
    is_usable = periods.has_future(data, sizes.window, sizes.horizon, layout.max_gap)
    ends = periods.split_examples(data, is_usable, cuts, sizes.window, sizes.horizon)
    periods.require_examples(data, cuts, ends, sizes.horizon)
    learned = _learn_columns(table, data, layout, is_training, kinds)
    mean, scale = periods.fit_scales(data, is_training)
    if sizes.is_named:
        sizes = replace(sizes, known=_choose_known(table, data, learned, sizes.horizon, known))
    elif known:
        raise ConfigError("data.known needs model=forecaster. Other models get only the past.")
    if sizes.is_named and layout.has_dates:
        scaled = ((data.targets - mean[data.series]) / scale[data.series])[is_training]
        times = data.local_times[is_training]
        sizes = replace(
            sizes, calendar=choose_calendar(times, scaled, data.frequency, sizes.window)
        )
    encoding = _store_encoding(table, learned, options, replace(layout, zone=data.zone)) | {
        "frequency": asdict(data.frequency),
        "windows": asdict(sizes),
        "last_step": int(data.steps.max()),
        "series": data.keys,
        "mean": mean.tolist(),
        "scale": scale.tolist(),
    }
    units = periods.fit_mase_units(data, is_training, sizes.season, scale)
    source = _make_source(table, data, encoding, ends, cuts, (mean, scale, units))
    source.notes = [*source.notes, *_describe_inputs(learned, sizes)]
    source.warnings = learned.warnings
    return source


def _open_as_trained(table: ParsedTable, context: Context, spec: Spec) -> SeriesSource:
    """Another file for a trained model, all of which is the test split."""
    sizes = WindowLayout.of(context.encoding, vars(spec))
    encoding = context.encoding | {"windows": asdict(sizes)}
    layout = SeriesLayout(**encoding["layout"])
    data = _read_series(table, layout, Frequency(**encoding["frequency"]))
    cuts = np.full(2, data.steps.min())
    is_usable = periods.has_future(data, sizes.window, sizes.horizon, layout.max_gap)
    is_usable &= periods.has_past(data, sizes.window)
    ends = periods.split_examples(data, is_usable, cuts, sizes.window, sizes.horizon)
    periods.require_examples(data, cuts, ends, sizes.horizon)
    is_early = np.arange(len(data.series)) - data.series.searchsorted(data.series) < sizes.window
    mean, scale = data.moments_as_trained(is_early, encoding)
    units = periods.fit_mase_units(data, np.ones_like(is_early), sizes.season, scale)
    return _make_source(table, data, encoding, ends, cuts, (mean, scale, units))


def _make_source(
    table: ParsedTable,
    data: Series,
    encoding: dict[str, Any],
    ends: dict[Split, Array],
    cuts: Array,
    scales: tuple[Array, Array, Array],
) -> SeriesSource:
    layout, sizes = SeriesLayout(**encoding["layout"]), WindowLayout(**encoding["windows"])
    windows = Windows(data, sizes, TableEncoding.of(encoding), table.values, *scales[:2])
    examples = Examples(
        series=data,
        windows=windows,
        layout=sizes,
        by_series=dict(zip(("mean", "scale", "mase_unit"), scales, strict=True)),
        cuts=cuts,
        last_step=encoding.get("last_step", 0),
    )
    drawn = periods.has_future(data, sizes.window, sizes.horizon, layout.max_gap)
    drawn &= periods.has_past(data, sizes.window)
    drawn[ends["train"]] = True
    inputs = {
        key: Field(one.shape[1:], "float32") for key, one in windows.inputs(data.ends[:1]).items()
    }
    spec = Spec(
        input_shape=next(iter(inputs.values())).shape,  # type: ignore[arg-type]
        outputs=len(layout.targets),
        target="future",
        classes=tuple(layout.targets),
        target_shape=(sizes.horizon,),
        target_min=tuple(np.nanmin(data.targets, 0).tolist()),
    )
    if sizes.is_named:
        rows = data.targets[data.steps < cuts[0]]
        counts = {"series": len(data.keys), "values": rows.size, "zeros": int((rows == 0).sum())}
        counts["season"] = sizes.season if windows.repeats_each_season(ends["train"]) else 0
        targets = {"targets": Field(spec.output_shape, "float32")}
        spec = replace(spec, table=counts, fields=inputs | targets)
    digest = digest_of(
        data.targets,
        data.observed,
        data.steps,
        *windows.others.contents(data.rows),
        *ends.values(),
        np.array([sizes.window, sizes.horizon]),
    )

    def show_rows(ends: Array) -> list[dict[str, str]]:
        return [
            dict(zip(layout.groups, data.keys[data.series[end]], strict=True))
            | {layout.time: data.frequency.format_time(data.local_times[end])}
            for end in ends
        ]

    source = SeriesSource(spec, digest, ends, examples, np.flatnonzero(drawn))
    source.encoding, source.show_rows = encoding, show_rows
    source.notes = list(_describe(table, data, layout, sizes, cuts))
    return source


def _read_series(table: ParsedTable, layout: SeriesLayout, frequency: Frequency | None) -> Series:
    def where(row: int) -> str:
        return "{}, line {}".format(*table.where(row))

    return Series.of(table.values, table.utc_offsets, layout, where, frequency)


def _refuse_possible_zeros(data: Series, layout: SeriesLayout) -> None:
    """Counts or amounts that are often absent, and never 0, may be a log of only what happened."""
    values = pd.DataFrame(data.targets).groupby(data.series)
    if not np.nanmin(data.targets) > 0:
        return
    is_gap = (np.diff(data.steps) > 1) & (np.diff(data.series) == 0)
    after = pd.MultiIndex.from_arrays([data.series[:-1], data.steps[:-1] + 1])
    gaps = np.bincount(data.series[:-1], is_gap & ~after.isin(data.blanks.index), len(data.keys))
    are_counts = not np.nan_to_num(data.targets % 1).any()
    is_near_zero = (values.min() <= 0.25 * values.median()).all(axis=1)
    is_small = are_counts & (values.min() <= 2).all(axis=1)
    share = np.where(is_small, _SHARE_OF_GAPS_IN_SMALL_COUNTS, _SHARE_OF_GAPS)
    is_doubtful = (are_counts | is_near_zero) & (gaps >= (share * values.size()).clip(_FEWEST_GAPS))
    if is_doubtful.any():
        first = int(is_doubtful.argmax())
        absent = 1 - values.size()[first] / data.history[data.ends[first]]
        raise ConfigError(
            f"{absent:.0%} of the times have no row in {layout.describe(data.keys[first])}, and "
            f"{layout.targets[0]} is never 0. If an absent row means 0, as with days without a "
            "sale, add data.absent=zero. If its value is unknown, add data.absent=missing."
        )


def _learn_columns(
    table: ParsedTable,
    data: Series,
    layout: SeriesLayout,
    is_training: Array,
    kinds: Mapping[str, str] | None,
) -> LearnedColumns:
    for name, count in zip(
        layout.targets, pd.DataFrame(data.targets[is_training]).nunique(), strict=True
    ):
        if count < 2:
            raise DataError(f"{name} never varies in the training period. Check data.target.")
    roles = {name: name for name in (*layout.times, *layout.groups)}
    rows = np.unique(data.rows[is_training])
    return learn_columns(replace(table, roles=roles), rows, may_be_none=True, kinds=kinds)


def _choose_known(
    table: ParsedTable,
    data: Series,
    learned: LearnedColumns,
    horizon: int,
    named: Sequence[str] | None,
) -> list[str]:
    """Unless they are named, the columns that are filled in for the rows to forecast."""
    inputs = [column.name for column in learned.columns]
    if named is not None:
        if unknown := [name for name in named if not find_name(name, inputs)]:
            raise ConfigError(
                f"data.known names {unknown[0]}, which is not an input. The inputs are: "
                f"{', '.join(inputs) or 'none'}."
            )
        return [name for name in inputs if find_name(name, named)]
    rows = data.future_rows(horizon)
    is_planned = (rows >= 0).all(1)
    if 2 * is_planned.sum() < (data.steps[data.ends] == data.steps.max()).sum():
        return []
    given = {name: ~is_missing(table.values[name]) for name in inputs}
    return [n for n in inputs if 2 * given[n][rows[is_planned]].mean() > given[n].mean()]


def _store_encoding(
    table: ParsedTable, learned: LearnedColumns, options: ReadOptions, layout: SeriesLayout
) -> dict[str, Any]:
    """What `TableEncoding` and `SeriesEncoder` read."""
    used = [*layout.times, *layout.groups, *layout.targets, *(c.name for c in learned.columns)]
    return {
        "kind": "series",
        "reading": store_options(options, table),
        "schema": [table.schema[name].to_stored() for name in used],
        "columns": [dict(vars(column)) for column in learned.columns],
        "layout": asdict(layout),
    }


def _describe(
    table: ParsedTable, data: Series, layout: SeriesLayout, sizes: WindowLayout, cuts: Array
) -> Iterator[str]:
    if table.notes:
        yield f"read with: {abbreviate_names(table.notes)}"
    steps, targets = format_count(sizes.horizon, "step"), abbreviate_names(layout.targets)
    yield f"target: {targets}, {steps} ahead from a window of {sizes.window:,}"
    by = (
        f", in {len(data.keys):,} series by {abbreviate_names(layout.groups)}"
        if layout.groups
        else ""
    )
    yield f"time: {' and '.join(layout.times)}, {data.frequency}{by}"
    period = np.where(data.observed.any(1), cuts.searchsorted(data.steps, "right"), -1)
    times = {split: data.local_times[period == index] for index, split in enumerate(SPLITS)}
    written = data.frequency.format_time
    yield ", ".join(f"{split} from {written(at.min())}" for split, at in times.items() if len(at))
    yield from data.notes
    spans = np.diff(data.steps)[np.diff(data.series) == 0].sum() + len(data.keys)
    if missing := int(spans - data.observed.all(1).sum()):
        yield f"{format_count(missing, 'missing step')}, never learned from or scored"


def _describe_inputs(learned: LearnedColumns, sizes: WindowLayout) -> Iterator[str]:
    if learned.columns:
        yield f"other inputs: {abbreviate_names([column.name for column in learned.columns])}"
    if sizes.known or sizes.calendar:
        yield f"known ahead: {abbreviate_names([*sizes.known, *sizes.calendar])}"
    if learned.left_out:
        yield f"left out: {abbreviate_names(learned.left_out)}"

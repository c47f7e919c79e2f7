"""`data=csv`: a table's files as examples, with the notes for a run's header."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, Unpack

import numpy as np
import pandas as pd

from runner.core.batch import flatten, select
from runner.core.constraints import Count, Name, Names, Paths
from runner.core.source import Array, Batch, Context
from runner.core.spec import Field, Spec
from runner.datasets.arrays import ArraySource
from runner.datasets.paths import matches
from runner.datasets.splits import (
    Splits,
    Splitting,
    is_split_open,
    read_parts,
    sizes_within,
    split_examples,
)
from runner.datasets.targets import Targets
from runner.errors import DataError
from runner.utils.buffers import take_aligned
from runner.utils.digests import digest_of
from runner.utils.terminal import format_count
from runner.workloads.tables.cells import Categorical
from runner.workloads.tables.columns import VERSION, Column, EmbeddedColumn, EmbeddedInputs
from runner.workloads.tables.encoder import TableEncoding
from runner.workloads.tables.files import TABLES_HINT, list_tables
from runner.workloads.tables.leaks import leak_warnings
from runner.workloads.tables.learned_columns import LearnedColumns, learn_columns, summarise_targets
from runner.workloads.tables.parsed import Declarations, DeclaredType, ParsedTable, load_table
from runner.workloads.tables.roles import Group, RoleFinder, Time, to_inputs
from runner.workloads.tables.schema import Values, is_missing
from runner.workloads.tables.spellings import DECIMAL_MARKS
from runner.workloads.tables.table import ReadOptions
from runner.workloads.tables.targets import check_classes, read_targets

_LARGEST_BATCH = 256
# A matrix up to this size is expanded once, and a larger one a batch at a time.
_MOST_VALUES_TO_EXPAND = 1 << 24

_MOST_NAMES_SHOWN = 30


def csv(
    context: Context,
    *,
    path: Paths,
    target: Names,
    drop: Names,
    categories: Names,
    numbers: Names,
    weight: Name | None,
    group: Name | None,
    time: Name | None,
    val_path: Paths | None,
    test_path: Paths | None,
    missing: Names,
    encoding: str | None,
    decimal: Literal["point", "comma"] | None,
    day_first: bool | None,
    types: dict[Name, DeclaredType] | None = None,
    keep: Names | None = None,
    header: Literal[False] | Count | None = None,
    names: Names | None = None,
    sheet: Name | None = None,
    **splitting: Unpack[Splitting],
) -> ArraySource:
    """A table of numbers, dates and categories, from text, Excel, JSON Lines or Parquet files."""
    known = TableEncoding.of(context.encoding) if context.spec else None
    options = ReadOptions(
        encoding=encoding,
        decimal=DECIMAL_MARKS.get(decimal),
        day_first=day_first,
        header=header,
        names=names or (),
        sheet=sheet,
        missing=missing,
    )
    declarations: list[tuple[str, DeclaredType, str]] = [
        *((name, "category", "data.categories") for name in categories),
        *((name, "number", "data.numbers") for name in numbers),
        *((name, kind, "data.types") for name, kind in (types or {}).items()),
        *((name, "ignore", "data.drop") for name in drop),
    ]
    declared = Declarations(
        targets=target, types=declarations, keep=keep or (), weight=weight, group=group, time=time
    )
    declared = replace(declared, schema=context.pinned.get("schema", ()))
    files = context.parts(read_parts(find_table_files, path, val_path, test_path))
    if is_split_open(files, splitting):  # Rows stay related when the column that shows it goes.
        ignored = [name for name, kind, _ in declarations if kind == "ignore"]
        declared = replace(declared, still_read=ignored)
    if known:
        options = known.options_for(context.table_format)
    table = load_table(files, options, declared, known)

    targets, examples, warnings = read_targets(table, context)
    table, splits = _split(table, examples, targets, context, splitting)
    rows = splits.rows
    if targets.kind == "class" and not known:
        warnings += check_classes(" and ".join(table.targets), targets, rows, list(files))
    arrays = {"targets": targets.values}
    if (weights := _read_role(table, "weight", examples)) is not None:
        if (weights < 0).any():
            raise DataError(f"data.weight={weight} has values below 0. A weight is 0 or more.")
        arrays["weights"] = weights.astype(np.float32)

    train = examples[rows["train"]]
    outcomes = summarise_targets(targets, rows["train"]) if context.embeds_columns else None
    if known:
        learned = LearnedColumns(known.columns)
    else:
        kinds = context.pinned.get("columns")
        learned = learn_columns(table, train, outcomes=outcomes, kinds=kinds)
    encoder = TableEncoding(learned.columns, table.schema, options)
    inputs = encoder.encode(table.values, len(table.lines))
    is_small = len(examples) * inputs.width <= _MOST_VALUES_TO_EXPAND
    expanded = flatten("inputs", inputs[examples]) if is_small else {}

    def fetch(rows: Array) -> Batch:
        batch = {name: take_aligned(values, rows) for name, values in (expanded | arrays).items()}
        return batch if expanded else flatten("inputs", inputs[examples[rows]]) | batch

    contents = inputs.contents(examples)
    digest = digest_of(*contents, *arrays.values(), *rows.values(), np.array(targets.names))
    source = ArraySource(targets.spec((inputs.width,), rows["train"]), digest, rows, fetch)
    if isinstance(inputs, EmbeddedInputs):
        source.spec = _with_embedded(source.spec, inputs, fetch(np.arange(1)), len(train))
        source.default_batch_size = _batch_size_for(len(train))
    source.encoding = (
        context.encoding if known else _store_encoding(table, learned.columns, options)
    )
    source.notes = [f"target: {', '.join(table.targets)}, {targets}", *_describe(table, learned)]
    used = [] if known else [c.name for c in learned.columns if c.kind != "text"]
    leaks = leak_warnings(table, used, targets, examples, rows["train"])
    source.warnings = [*warnings, *table.warnings, *learned.warnings, *leaks]
    splits.report_in(source)
    if known:
        lacks = np.any([is_missing(table.values[name]) for name in table.targets], axis=0)
        source.unknown_targets = int((~lacks).sum()) - len(examples)
    source.pins = dict(context.pinned) or None
    source.show_rows = partial(show_rows, table, examples)
    return source


def _split(
    table: ParsedTable,
    examples: Array,
    targets: Targets,
    context: Context,
    splitting: Splitting,
) -> tuple[ParsedTable, Splits]:
    """The splits, and the table without the columns that only served to draw them."""
    sizes, aside = sizes_within(table.sizes, examples), {*table.targets, *table.roles.values()}
    rows = slice(None) if len(examples) == len(table.lines) else examples
    names = sorted(table.schema.keys() - aside)
    columns = {name: _take(table.values[name], rows) for name in names}
    groups, times = (_read_role(table, role, examples) for role in ("group", "time"))
    found, notes, dropped = None, [], table.still_read
    if columns and groups is None and times is None and is_split_open(sizes, splitting):
        drawn = {name: _take(values, slice(sizes["train"])) for name, values in columns.items()}
        found = RoleFinder(table, drawn, dropped, targets).find()
    if isinstance(found, Group):
        groups, dropped = found.codes(columns), [*dropped, found.column]
        notes.append(f"rows with {found} stay in one split, and it is not an input")
    elif isinstance(found, Time):
        times = found.values(columns)
        notes.append(f"the latest rows by {found.column} are held out")
    inputs = partial(
        to_inputs, table, {name: columns[name] for name in names if name not in dropped}
    )
    splits = split_examples(context, sizes, splitting, inputs, targets, groups=groups, times=times)
    splits.notes.extend(f"{note} (data.split_by=random undoes that)" for note in notes)
    unused = set(dropped) - aside
    schema = {name: field for name, field in table.schema.items() if name not in unused}
    return replace(table, schema=schema), splits


def _take(values: Values, rows: Array | slice) -> Values:
    if isinstance(values, Categorical):
        return values._replace(codes=values.codes[rows])
    return values[rows]


def _with_embedded(spec: Spec, inputs: EmbeddedInputs, batch: Batch, rows: int) -> Spec:
    fields = {key: Field(array.shape[1:], array.dtype.name) for key, array in batch.items()}
    shape, dtype = next(iter(select(fields, "inputs").values()))
    table = inputs.sizes | {"rows": rows}
    return replace(spec, input_shape=shape, input_dtype=dtype, fields=fields, table=table)


def _batch_size_for(rows: int) -> int:
    """A power of two that gives an epoch of about 16 steps, or more on a large table."""
    return min(_LARGEST_BATCH, 1 << (rows // 16).bit_length())


def _read_role(table: ParsedTable, role: str, examples: Array) -> Array | None:
    """The column that has this role, which must have a value in every row."""
    if (name := table.roles.get(role)) is None:
        return None
    values = table.values[name].take(examples)
    if count := is_missing(values).sum():
        raise DataError(
            f"data.{role}={name} is empty in {format_count(count, 'row')}. Fill or delete those."
        )
    return values.codes if isinstance(values, Categorical) else values


def _store_encoding(
    table: ParsedTable, columns: Sequence[Column], options: ReadOptions
) -> dict[str, Any]:
    """What `TableEncoding` reads."""
    stated = store_options(options, table)
    encoding: dict[str, Any] = {
        "kind": "table",
        "columns": [dict(vars(column)) for column in columns],
        "reading": stated,
    }
    if isinstance(columns[0], EmbeddedColumn):
        encoding["embedded"] = VERSION
    stated["targets"] = table.targets
    used = {*(column.name for column in columns), *table.targets}
    fields = [field for name, field in table.schema.items() if name in used or field.kind == "text"]
    return encoding | {"schema": [field.to_stored() for field in fields]}


def _describe(table: ParsedTable, learned: LearnedColumns) -> Iterator[str]:
    columns = learned.columns
    fields = [table.schema[column.name] for column in columns]
    embedded = [column for column in columns if isinstance(column, EmbeddedColumn)]
    lists = {
        "read with": table.notes,
        "numbers": [column.name for column in columns if column.kind == "number"],
        "dates": [column.name for column in columns if column.kind == "date"],
        "categories": [f"{c.name} ({len(c.categories)})" for c in columns if c.kind == "category"],
        "text": [f"{c.name} ({len(c.terms):,} terms)" for c in embedded if c.terms],
        "true or false": [f.name for f in fields if f.booleans and f.is_categorical],
        "decimal comma": [field.name for field in fields if field.decimal == ","],
        "day first": [field.name for field in fields if field.day_first],
        "month first": [field.name for field in fields if field.day_first is False],
        "with missing values": [column.name for column in columns if column.has_gaps],
        "left out": learned.left_out,
    }
    for heading, names in lists.items():
        if names:
            yield f"{heading}: {abbreviate_names(names)}"


def find_table_files(paths: Sequence[Path]) -> list[Path]:
    if not (files := [file for path in matches(paths) for file in list_tables(path)]):
        raise DataError(f"There is no table in {', '.join(map(str, paths))}. {TABLES_HINT}")
    return list(dict.fromkeys(files))


def store_options(options: ReadOptions, table: ParsedTable) -> dict[str, Any]:
    """The training files' format, as `TableEncoding` reads it."""
    keys = ("missing", "encoding", "decimal", "day_first")
    stated = {key: getattr(options, key) for key in keys}
    header = False if table.is_headless else None
    return stated | {"sheet": options.sheet, "header": header, "names": table.names}


def abbreviate_names(names: Sequence[str]) -> str:
    hidden = len(names) - _MOST_NAMES_SHOWN
    return ", ".join(names[:_MOST_NAMES_SHOWN]) + (f" and {hidden} more" if hidden > 0 else "")


def show_rows(table: ParsedTable, examples: Array, indices: Array) -> list[dict[str, str]]:
    """For each of these examples, its `line` in the file and then every cell but the target's."""
    shown = []
    for row in examples[indices]:
        file, line = table.where(row)
        cells = {
            name: _cell(table, name, row) for name in table.schema if name not in table.targets
        }
        if "line" in cells:
            cells["line (column)"] = cells.pop("line")
        shown.append({"line": f"{file}:{line}" if len(table.files) > 1 else str(line)} | cells)
    return shown


def _cell(table: ParsedTable, name: str, row: int) -> str:
    values = table.values[name]
    if isinstance(values, Categorical):
        return "" if (code := values.codes[row]) < 0 else str(values.names[code].as_py())
    if np.isnan(value := values[row]):
        return ""
    if table.schema[name].kind == "date":
        return str(pd.Timestamp(round(value * 86_400), unit="s")).removesuffix(" 00:00:00")
    return f"{value:.10g}"

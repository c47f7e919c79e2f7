"""A data set's files as one table of typed columns, which is cached by the files' contents."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa
from pyarrow import feather

from runner.core.source import Array, Split
from runner.datasets.cache import CacheError, Facts, cached
from runner.errors import ConfigError
from runner.utils.files import file_sha256
from runner.utils.terminal import say
from runner.workloads.tables.cells import Categorical, Cells
from runner.workloads.tables.encoder import TableEncoding, settle_format
from runner.workloads.tables.files import make_rereadable, partitions, read_tables
from runner.workloads.tables.schema import (
    CellWarnings,
    ColumnKind,
    SchemaField,
    Values,
    apply_schema,
    concatenate_values,
    read_by_own_format,
)
from runner.workloads.tables.table import ReadOptions, Table
from runner.workloads.tables.type_inference import TypeInference

DeclaredType = ColumnKind | Literal["ignore"]

# Raise it whenever the same files and settings would be parsed differently.
_VERSION = 11
_MOST_BYTES = 2 << 30
_ARRAYS, _NAMES = "arrays.bin", "names.feather"
_SLOW_BYTES = 10 << 20


@dataclass(frozen=True, kw_only=True)
class Declarations:
    """What the user says of the columns, by their names as typed."""

    targets: Sequence[str]
    types: Sequence[tuple[str, DeclaredType, str]] = ()
    """Each is a column, its type, and the setting that gave it."""
    still_read: Sequence[str] = ()
    """Ignored columns to read as categories all the same, if every file has them."""
    keep: Sequence[str] = ()
    schema: Sequence[Mapping[str, Any]] = ()
    """The stored fields of a run that has begun. They are not inferred, and no others are added."""
    weight: str | None = None
    group: str | None = None
    time: str | None = None


@dataclass(frozen=True)
class ParsedTable:
    """The typed values of all the files, with what was guessed in reading them."""

    schema: dict[str, SchemaField]
    values: dict[str, Values]
    """By column, for the rows of all the files, in order."""
    lines: Array
    """Each row's line in its file."""
    utc_offsets: Array
    """Those of each row's `time`, in minutes. NaN where it has none."""
    files: list[tuple[str, Split, int]]
    """Each file's name, its split and its number of rows."""
    targets: list[str]
    roles: dict[str, str]
    """The columns that are the `weight`, the `group` and the `time`."""
    names: list[str] = field(default_factory=list)
    """The columns in the files' order, if the files did not name them."""
    is_headless: bool = False
    first_column: str = ""
    still_read: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def sizes(self) -> dict[Split, int]:
        sizes: dict[Split, int] = {}
        for _, split, rows in self.files:
            sizes[split] = sizes.get(split, 0) + rows
        return sizes

    def where(self, row: int) -> tuple[str, int]:
        """A row's file and line."""
        ends = np.cumsum([rows for *_, rows in self.files])
        return self.files[np.searchsorted(ends, row, "right")][0], int(self.lines[row])


def parse(
    files: Mapping[Split, Sequence[Path]],
    options: ReadOptions,
    declared: Declarations,
    known: TableEncoding | None,
) -> ParsedTable:
    """The schema is inferred from the files of the first split, unless it is `known`."""
    _announce([file for paths in files.values() for file in paths])
    wanted = {"weight": declared.weight, "group": declared.group, "time": declared.time}
    expected = [*declared.targets, *filter(None, wanted.values())]
    parts = {
        split: [table for file in paths for table in read_tables(file, options, expected)]
        for split, paths in files.items()
    }
    tables = [table for part in parts.values() for table in part]
    training = next(iter(parts.values()))
    first = training[0]
    if not known:
        _add_later_columns(training)
    targets = [first.column(name, "data.target") for name in declared.targets]
    roles = {role: first.column(name, f"data.{role}") for role, name in wanted.items() if name}
    types = {} if known else _types(first, declared, [*targets, *roles.values()])
    _refuse_totals(tables, types, known)
    still_read = [
        name
        for name in map(first.find, declared.still_read)
        if name and types.get(name) == "ignore" and all(table.find(name) for table in tables)
    ]
    types |= dict.fromkeys(still_read, "category")

    inference = TypeInference(training, declared.keep)
    fields = {one["name"]: SchemaField(**one) for one in declared.schema}
    if known:
        for table in tables:
            known.require_columns(table)
        inputs = {column.name for column in known.columns}
        fields = {n: one for n, one in known.schema.items() if one.kind != "text" or n in inputs}
        targets = [next((n for n in fields if first.find(n) == name), name) for name in targets]
    for name in [*targets, *roles.values()] if fields else first.columns:
        if name not in fields and (kind := types.get(name)) != "ignore":
            role = "target" if name in targets else _role_of(name, roles)
            fields[name] = inference.field(name, kind, role)
    schema = inference.with_usual_decimal(list(fields.values()))

    problems = CellWarnings()
    used = [one for one in schema if one.name not in still_read]
    pieces = [
        _values(table, used, not known and table in training, problems)
        | {name: table.columns[table.column(name, "data.drop")].categories() for name in still_read}
        for table in tables
    ]
    if known:
        for table, piece in zip(tables, pieces, strict=True):
            known.report_out_of_distribution(table, piece, problems)
    nested = [] if known else [name for name in sorted(first.nested) if name not in types]
    notes = [f"{table.encoding} text" for table in training if table.encoding]
    notes += [*(note for table in training for note in table.notes), *inference.notes]
    return ParsedTable(
        {one.name: one for one in schema},
        {name: concatenate_values([piece.pop(name) for piece in pieces]) for name in fields},
        np.concatenate([table.lines for table in tables]),
        np.concatenate([_utc_offsets(table, roles.get("time")) for table in tables]),
        [(table.name, split, len(table)) for split, part in parts.items() for table in part],
        targets,
        roles,
        names=list(first.columns) if first.is_headless or options.names else [],
        is_headless=first.is_headless,
        still_read=still_read,
        first_column=next(iter(first.columns)),
        left_out=[f"{name} (lists or structs)" for name in nested],
        notes=list(dict.fromkeys(notes)),
        warnings=[*_file_warnings(first, nested), *inference.warnings, *problems.warnings()],
    )


def _announce(files: Sequence[Path]) -> None:
    if (size := sum(file.stat().st_size for file in files)) >= _SLOW_BYTES:
        what = files[0].name if len(files) == 1 else f"{len(files)} files"
        say(f"Reading {what} ({size / 1e6:,.0f} MB). The result is cached for later runs.")


def _add_later_columns(tables: Sequence[Table]) -> None:
    """A column that the first file lacks is missing in the rows of any file that lacks it."""
    later = (name for table in tables[1:] for name in table.columns if not tables[0].find(name))
    for name in list(later):
        for table in tables:
            if not table.find(name):
                table.columns[name] = Cells(pa.nulls(len(table), pa.string()), ())


def _utc_offsets(table: Table, time: str | None) -> Array:
    if time is None:
        return np.full(len(table), np.nan, np.float16)
    return table.columns[table.column(time, "data.time")].utc_offsets().astype(np.float16)


def _types(table: Table, declared: Declarations, needed: Sequence[str]) -> dict[str, DeclaredType]:
    types: dict[str, DeclaredType] = {}
    for wanted, kind, setting in declared.types:
        is_nested = kind == "ignore" and wanted in table.nested
        name = wanted if is_nested else table.column(wanted, setting)
        if kind == "ignore" and name in needed:
            if setting == "data.types":
                raise ConfigError(f"data.types ignores {name}, which the run needs. Leave it out.")
            continue  # Such a column is never an input anyway.
        types[name] = kind
    return types


def _role_of(name: str, roles: Mapping[str, str]) -> str | None:
    return next((role for role, column in roles.items() if column == name), None)


def _values(
    table: Table, schema: Sequence[SchemaField], is_training: bool, problems: CellWarnings
) -> dict[str, Values]:
    if not is_training:
        settled = [settle_format(one, table, lambda: [table], problems) for one in schema]
        return apply_schema(table, settled)
    # Training files that were saved by different programs each keep their own format.
    guessed = {one.name: read_by_own_format(table, one) for one in schema if not one.stated}
    return guessed | apply_schema(table, [one for one in schema if one.stated])


def _refuse_totals(
    tables: Sequence[Table], types: Mapping[str, DeclaredType], known: TableEncoding | None
) -> None:
    """Unless the word is a category: declared, known to the model, or in another row too."""
    for table in tables:
        if len(table) < 2 or not (label := table.totals_label()):
            continue
        name, word = label
        columns = [other.columns[key] for other in tables if (key := other.find(name))]
        is_known = known and any(word in column.categories for column in known.columns)
        is_alone = sum(cells.categories().counts().get(word, 0) for cells in columns) == 1
        if is_alone and not is_known and types.get(name) not in ("category", "text"):
            problem = (
                f"{word} looks like a row of totals, which is not an example. Delete the line or, "
                "if it is a category, declare the column in data.types."
            )
            raise table.error(name, -1, problem)


def _file_warnings(first: Table, nested: Sequence[str]) -> list[str]:
    options = first.options
    warnings = [f"{name} holds lists or structs, and is left out." for name in nested]
    if first.is_headless and options.header is None and not options.names:
        warnings.append(f"the first row of {first.name} looks like the rest. {first.header_hint()}")
    return warnings


def load_table(
    files: Mapping[Split, Sequence[Path]],
    options: ReadOptions,
    declared: Declarations,
    known: TableEncoding | None = None,
) -> ParsedTable:
    with ExitStack() as stack:
        files = {
            split: [stack.enter_context(make_rereadable(file)) for file in paths]
            for split, paths in files.items()
        }

        parse_files = partial(parse, files, options, declared, known)
        contents = {split: list(map(_identity, paths)) for split, paths in files.items()}
        key = [_VERSION, contents, asdict(options), asdict(declared), known and asdict(known)]
        try:
            folder, facts = cached(
                "tables", key, lambda draft: _save(parse_files(), draft), _MOST_BYTES
            )
            return _load(folder, facts)
        except (CacheError, FileNotFoundError):  # Another process may have trimmed it.
            return parse_files()


def _identity(file: Path) -> list[Any]:
    """The name is in messages, and a partition's folders are columns."""
    try:
        return [file_sha256(file), file.name, partitions(file)]
    except OSError as error:
        raise ConfigError(f"{file} cannot be read: {error.strerror}. Check the path.") from error


def _save(table: ParsedTable, folder: Path) -> Facts:
    """The arrays follow each other in one file. A Feather table is slow to open if it is wide."""
    columns, names = [], []
    with (folder / _ARRAYS).open("wb") as stream:
        for values in (table.lines, table.utc_offsets, *table.values.values()):
            array, count = values, None
            if isinstance(values, Categorical):
                array, count = values.codes, len(values.names)
                names.append(values.names)
            stream.write(np.ascontiguousarray(array).data)
            columns.append((np.asarray(array).dtype.str, count))
    joined = pa.table({"names": pa.chunked_array(names, pa.string())})
    feather.write_feather(joined.combine_chunks(), folder / _NAMES, "uncompressed")
    arrays = ("values", "lines", "utc_offsets")
    facts = {key: value for key, value in vars(table).items() if key not in arrays}
    schema = [field.to_stored() for field in table.schema.values()]
    return {"table": facts | {"schema": schema}, "columns": columns, "rows": len(table.lines)}


def _load(folder: Path, facts: Facts) -> ParsedTable:
    names, start = feather.read_table(folder / _NAMES)["names"].combine_chunks(), 0
    columns: list[Any] = []
    rows = facts["rows"]
    with (folder / _ARRAYS).open("rb") as stream:
        for dtype, count in facts["columns"]:
            array = np.frombuffer(stream.read(rows * np.dtype(dtype).itemsize), dtype, rows)
            if count is None:
                columns.append(array)
            else:
                columns.append(Categorical(array, names.slice(start, count)))
                start += count
    schema = {field["name"]: SchemaField(**field) for field in facts["table"]["schema"]}
    values = dict(zip(schema, columns[2:], strict=True))
    table = ParsedTable(**facts["table"], values=values, lines=columns[0], utc_offsets=columns[1])
    return replace(table, schema=schema)

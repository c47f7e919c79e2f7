"""A new table, from a file or a data frame, as batches of inputs for a trained model."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from runner.errors import ConfigError, DataError
from runner.serving.inputs import Encoder, Inputs, Request, Warn, join_views
from runner.serving.signature import Json, Signature
from runner.workloads.tables.cells import Array, Cells
from runner.workloads.tables.columns import (
    VERSION,
    Column,
    EmbeddedColumn,
    EmbeddedInputs,
    OneHotInputs,
)
from runner.workloads.tables.files import (
    TABLES_HINT,
    list_tables,
    make_rereadable,
    read_pieces,
    read_table,
)
from runner.workloads.tables.format_options import FORMAT_OPTIONS
from runner.workloads.tables.schema import (
    CellProblem,
    CellWarnings,
    SchemaField,
    Values,
    apply_schema,
)
from runner.workloads.tables.spellings import (
    DECIMAL_MARKS,
    PANDAS_MISSING,
    YEAR_LAST,
    numbers_in,
)
from runner.workloads.tables.table import (
    ReadOptions,
    Table,
    choose_day_first,
    choose_decimal,
    detect_day_first,
    detect_decimal,
    from_frame,
)

_PANDAS_FIX = (
    "Give the cells as strings, and an empty one for a missing value: send JSON, or use "
    "pandas.read_csv(..., dtype=str, keep_default_na=False)"
)

_MOST_ROWS_IN_A_BATCH = 8192
_MOST_VALUES_IN_A_BATCH = 1 << 22


@dataclass(frozen=True)
class TableEncoding:
    """What a signature stores about the table that its model was trained on."""

    columns: list[Column]
    schema: dict[str, SchemaField]
    trained: ReadOptions

    @classmethod
    def of(cls, encoding: Json) -> "TableEncoding":
        if encoding.get("embedded", VERSION) > VERSION:
            raise ConfigError("This model was written by a newer trialrun. Upgrade trialrun.")
        kind = EmbeddedColumn if "embedded" in encoding else Column
        columns = [kind(**column) for column in encoding["columns"]]
        schema = [SchemaField(**field) for field in encoding["schema"]]
        trained = ReadOptions(**encoding["reading"])
        return cls(columns, {field.name: field for field in schema}, trained)

    @property
    def embedded(self) -> list[EmbeddedColumn]:
        """The columns, if the model embeds them. Empty if it takes them one-hot."""
        return [column for column in self.columns if isinstance(column, EmbeddedColumn)]

    def encode(self, values: Mapping[str, Values], count: int) -> OneHotInputs | EmbeddedInputs:
        """The model's inputs for `count` rows."""
        if self.embedded:
            return EmbeddedInputs(self.embedded, self.schema, values, count)
        return OneHotInputs(self.columns, self.schema, values, count)

    def options_for(self, stated: Mapping[str, Any]) -> ReadOptions:
        """For a new file, of which the user may have stated something."""
        if unknown := stated.keys() - set(FORMAT_OPTIONS):
            raise ConfigError(
                f"A file has no {min(unknown)}. Choose from: {', '.join(FORMAT_OPTIONS)}."
            )
        given = dict(stated)
        if "decimal" in given:
            if given["decimal"] not in DECIMAL_MARKS:
                raise ConfigError(f"The decimal mark is point or comma, not {given['decimal']}.")
            given["decimal"] = DECIMAL_MARKS[given["decimal"]]
        trained = self.trained
        return ReadOptions(**given, missing=trained.missing, trained=trained)

    def require_columns(self, table: Table) -> None:
        names = [column.name for column in self.columns]
        if absent := [n for n in names if table.find(n) is None and n not in table.nested]:
            hint = table.header_hint() or f"Its columns are: {', '.join(table.columns)}."
            raise DataError(
                f"{table.name} lacks {', '.join(absent)}, which the model needs. {hint}"
            )

    def report_out_of_distribution(
        self, table: Table, values: Mapping[str, Values], problems: CellWarnings
    ) -> None:
        for column in self.columns:
            field = self.schema[column.name]
            for problem in column.out_of_distribution(values[column.name], field):
                problems.add(table, column.name, problem)


def encode_pieces(
    raw: Any, encoding: Json, keep: Sequence[str], warn: Warn, stated: Mapping[str, Any]
) -> Iterator[tuple[OneHotInputs | EmbeddedInputs, pd.DataFrame]]:
    """The inputs a piece of the table at a time, each with the columns to `keep` beside it."""
    model = TableEncoding.of(encoding)
    for table, values in parse_pieces(raw, model, warn, stated):
        yield model.encode(values, len(table)), _select_kept(table, keep, raw)


def parse_pieces(
    raw: Any, model: TableEncoding, warn: Warn, stated: Mapping[str, Any]
) -> Iterator[tuple[Table, dict[str, Values]]]:
    """Each piece of a file or a data frame, with the values of the model's columns."""
    problems = CellWarnings()
    options, names = model.options_for(stated), [column.name for column in model.columns]
    for source in _files(Path(raw).expanduser()) if isinstance(raw, str | Path) else [raw]:
        with ExitStack() as stack:
            if isinstance(source, Path):
                read = partial(
                    read_pieces, stack.enter_context(make_rereadable(source)), options, names
                )
            else:
                read = partial(iter, [_from_pandas(source, model, options)])
            schema = [model.schema[name] for name in names]
            for table in read():
                model.require_columns(table)
                schema = [settle_format(field, table, read, problems) for field in schema]
                values = apply_schema(table, schema)
                model.report_out_of_distribution(table, values, problems)
                yield table, values
            _report_totals(table, model, problems)
    for warning in problems.warnings():
        warn(warning)


def _files(path: Path) -> list[Path]:
    if not (files := list_tables(path)):
        raise DataError(f"There is no table in {path}. {TABLES_HINT}")
    return files


def _select_kept(table: Table, keep: Sequence[str], source: Any) -> pd.DataFrame:
    """As they were given. A data frame's columns keep their types."""
    kept = {}
    for name in (table.column(wanted, "--keep") for wanted in keep):
        if isinstance(source, pd.DataFrame) and name in source.columns:
            kept[name] = source[name].reset_index(drop=True)
        else:
            cells = table.columns[name].array.to_pandas(integer_object_nulls=True)
            kept[name] = cells.str.lstrip(" ") if table.separator else cells
    return pd.DataFrame(kept, pd.RangeIndex(len(table)))


def settle_format(
    field: SchemaField, table: Table, read: Callable[[], Iterable[Table]], problems: CellWarnings
) -> SchemaField:
    """A decimal mark or an order of day and month that training left open, the new file settles."""
    options = table.options
    if not (field.has_known_mark or options.decimal):
        name = table.column(field.name, "the model")
        shown = next(filter(None, (detect_decimal(piece, name) for piece in read())), None)
        return replace(field, decimal=choose_decimal(table, name, shown), has_known_mark=True)
    if field.kind != "date" or field.day_first is not None or options.day_first is not None:
        return field
    name = table.column(field.name, "the model")
    if not table.columns[name].year_last_dates():
        return field
    orders = (detect_day_first(piece, name) for piece in read())
    order = choose_day_first(table, name, next((one for one in orders if one is not None), None))
    if order is not None:
        first = "day" if order else "month"
        problem = f"dates are written unlike those in training, and read with the {first} first"
        rows = np.flatnonzero(table.columns[name].matching(YEAR_LAST))
        problems.add(table, name, CellProblem("date_order", rows, problem))
    return replace(field, day_first=order)


def _report_totals(table: Table, model: TableEncoding, problems: CellWarnings) -> None:
    if label := table.totals_label():
        name, word = label
        if not any(word in c.categories for c in model.columns if table.find(c.name) == name):
            problem = CellProblem("totals", np.array([-1]), f"{word} looks like a row of totals")
            problems.add(table, name, problem)


def _from_pandas(source: Any, model: TableEncoding, options: ReadOptions) -> Table:
    """A frame may have come through `pandas.read_csv`, which gives different cells one value."""
    frame = source if isinstance(source, pd.DataFrame) else pd.DataFrame(source, dtype=object)
    table = from_frame(frame, "The input", options)
    for column in model.columns:
        if (name := table.find(column.name)) is None:
            continue
        field = model.schema[column.name]
        if column.kind == "category":
            array = _restore_categories(table, name, column)
        elif field.dotted and table.columns[name].is_numeric and not options.decimal:
            array = pa.array(_restore_thousands(table, name, column, field), from_pandas=True)
        else:
            continue
        table.columns[name] = Cells(array, options.missing)
    return table


def _restore_categories(table: Table, name: str, column: Column) -> pa.Array:
    """Each cell as the one category that it can have been. It is an error if there are two."""
    cells = table.columns[name]
    lost = [category for category in column.categories if category in PANDAS_MISSING]
    if lost and cells.array.null_count:
        problem = f"NaN could be the category {lost[0]}, or a missing value. {_PANDAS_FIX}."
        raise table.error(name, cells.array.to_pylist().index(None), problem)
    codes, distinct = cells.distinct
    texts = distinct.to_pylist()
    if not (cells.is_numeric or set(texts) <= {"True", "False", ""}):
        return cells.array
    by_value: dict[object, list[str]] = {}
    for category in column.categories:
        by_value.setdefault(_parse_as_pandas(category), []).append(category)
    for index, text in enumerate(texts):
        texts[index], *others = by_value.get(_parse_as_pandas(text), [text])
        if others:
            problem = f"{text} could be the category {texts[index]} or {others[0]}. {_PANDAS_FIX}."
            raise table.error(name, int(np.argmax(codes == index)), problem)
    return pa.array(texts, pa.string()).take(codes)


def _parse_as_pandas(text: str) -> object:
    """Equal for texts that pandas reads as one number or boolean."""
    return Decimal(text) if numbers_in([text]) else text.lower()


def _restore_thousands(table: Table, name: str, column: Column, field: SchemaField) -> Array:
    """Training had 237.333 for 237333, which pandas does not know."""
    cells = table.columns[name]
    values = cells.numbers(".")
    size, thousands = np.abs(values), (values * 1000).round()
    could_be = (size >= 1) & (size < 1000) & (np.abs(values * 1000 - thousands) < 1e-6)
    could_be &= pa.types.is_floating(cells.array.type)
    is_certain = could_be & field.whole & (thousands % 10 != 0)
    if len(rows := np.flatnonzero(could_be & ~is_certain & ~column.is_far(thousands))):
        problem = f"{cells[rows[0]]} could be {thousands[rows[0]]:.0f}, since training had dots "
        raise table.error(name, rows[0], f"{problem}between thousands. {_PANDAS_FIX}.")
    return np.where(is_certain, thousands, values)


class TableEncoder(Encoder):
    reads_columns = True

    def batches(self, raw: Any, request: Request) -> Iterator[Inputs]:
        views = self.signature.member_signatures or [self.signature]
        is_read_again = len(views) > 1 and isinstance(raw, str | Path)
        with (
            make_rereadable(Path(raw).expanduser()) if is_read_again else nullcontext(raw) as table
        ):
            readers = (
                encode_pieces(table, view.encoding, own.keep, own.warn, own.stated)
                for view, own in zip(views, request.for_views(len(views)), strict=True)
            )
            for pieces in zip(*readers, strict=True):
                kept, width = pieces[0][1], sum(encoded.width for encoded, _ in pieces)
                width = max(width, len(self.signature.classes))  # Each gets a column of the answer.
                size = min(_MOST_ROWS_IN_A_BATCH, 1 + _MOST_VALUES_IN_A_BATCH // width)
                for rows in (slice(start, start + size) for start in range(0, len(kept), size)):
                    yield Inputs(join_views([encoded[rows] for encoded, _ in pieces]), kept[rows])

    def column_widths(self) -> Iterator[tuple[str, str, int | None]]:
        table = TableEncoding.of(self.signature.encoding)
        if not table.embedded:
            yield from ((column.name, "inputs", column.width) for column in table.columns)
        for column in table.embedded:
            yield column.name, "inputs/numbers", int(column.kind in ("number", "date"))
            yield column.name, "inputs/codes", len(column.code_counts)
            yield column.name, "inputs/terms", column.length
            yield column.name, "inputs/term_weights", column.length

    def can_share_input_with(self, other: Signature) -> bool:
        return other.encoder == self.signature.encoder


def read_columns(
    file: Path, names: Sequence[str], numbers: Sequence[str], request: Request
) -> dict[str, Any]:
    """A table's cells, for a model of plain arrays that takes `names`, some of them `numbers`."""
    mark = DECIMAL_MARKS.get(request.stated.get("decimal"))
    options = ReadOptions(**{**request.stated, "decimal": mark}, trained=ReadOptions())
    table = read_table(file, options, [*names, *request.keep])
    first = next(iter(table.columns))
    if len(table.columns) == 1 and not (table.is_headless or table.find(names[0])):
        request.warn(
            f"the first line of {file}, {first!r}, is its header. If not, add --header false."
        )
    columns = {name: cells.array.to_pandas() for name, cells in table.columns.items()}
    if mark == ",":
        for name in filter(None, map(table.find, numbers)):
            columns[name] = columns[name].astype(str).str.replace(",", ".")
    return columns

"""A table's schema: each column's type and format. It turns cells into values."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, cast

import numpy as np
import pyarrow as pa

from runner.workloads.tables.cells import Array, Categorical, Cells
from runner.workloads.tables.spellings import BOOLEANS, GARBLED, ROUNDED_CODE, DecimalMark
from runner.workloads.tables.table import (
    ReadOptions,
    Table,
    choose_day_first,
    choose_decimal,
    find_ambiguous_rows,
)

ColumnKind = Literal["number", "date", "category", "text"]
Values = Array | Categorical
"""Numbers, or dates as days since 1970, with NaN where missing. Or categories or text."""


@dataclass(frozen=True, kw_only=True)
class SchemaField:
    """A column's type, and the format that its cells are read by."""

    name: str
    kind: ColumnKind
    declared: bool = False
    """The user gave the type, so categories are taken as written."""
    decimal: DecimalMark = "."
    has_known_mark: bool = True
    """False if the decimal mark in training is not on record, so each file shows its own."""
    day_first: bool | None = None
    """None if no date in training had its year last."""
    stated: bool = False
    """The user gave the format."""
    keep: Sequence[str] = ()
    """Categories that would otherwise count as missing."""
    booleans: Sequence[str] = ()
    """What every spelling of false, and of true, is read as."""
    markers: Sequence[float | str] = ()
    """What stands for a missing value: -999 among numbers, or *** among labels."""
    whole: bool = False
    dotted: bool = False
    """Under a decimal comma: all numbers were whole, and some had dots between thousands."""

    def to_stored(self) -> dict[str, Any]:
        """What differs from the defaults, which keeps a wide table's signature short."""
        return {k: v for k, v in vars(self).items() if v not in ([], getattr(SchemaField, k, None))}

    @property
    def is_categorical(self) -> bool:
        return self.kind in ("category", "text")

    @property
    def usual_booleans(self) -> dict[str, str]:
        """What each word for true or false is read as, if the column holds those."""
        if not self.booleans:
            return {}
        return {word: self.booleans[truth] for word, truth in BOOLEANS.items()}

    def as_stated(self, options: ReadOptions) -> "SchemaField":
        if self.kind == "number" and options.decimal:
            return replace(self, decimal=options.decimal, stated=True)
        if self.kind == "date" and options.day_first is not None:
            return replace(self, day_first=options.day_first, stated=True)
        return self

    def with_other_format(self) -> "SchemaField":
        decimal: DecimalMark = "," if self.decimal == "." else "."
        return replace(self, decimal=decimal, day_first=not self.day_first)


class CellProblem(NamedTuple):
    """Something in a column's rows that does not stop the reading."""

    kind: Literal["unseen", "far", "missing", "date_order", "totals"]
    rows: Array
    message: str
    """About the first of the rows."""


class CellWarnings:
    """One warning for each column and kind of problem, with a count of the rows."""

    def __init__(self) -> None:
        self._first: dict[tuple[str, str], str] = {}
        self._counts: dict[tuple[str, str], int] = {}

    def add(self, table: Table, column: str, problem: CellProblem) -> None:
        key = column, problem.kind
        self._first.setdefault(key, str(table.error(column, problem.rows[0], problem.message)))
        self._counts[key] = self._counts.get(key, 0) + len(problem.rows)

    def warnings(self) -> list[str]:
        return [
            f"{self._first[key]}{f' (and {count - 1:,} more like it)' if count > 1 else ''}."
            for key, count in self._counts.items()
        ]


def apply_schema(table: Table, schema: Sequence[SchemaField]) -> dict[str, Values]:
    """Each field's values. A cell that is not of its field's kind is an error.

    A cell is read by its field's format, and by the other only if that fails. So no row's values
    depend on another row.
    """
    schema = [field.as_stated(table.options) for field in schema]
    cells = {field.name: _intact_cells(table, field) for field in schema}
    values: dict[str, Any] = {field.name: _read(cells[field.name], field) for field in schema}
    for kind in ("number", "date"):
        alike = [field for field in schema if field.kind == kind]
        if any(_unread(cells[field.name], values[field.name]).any() for field in alike):
            values |= _read_with_fallback(table, alike, cells, values)
    return {field.name: _without_markers(values[field.name], field) for field in schema}


def _intact_cells(table: Table, field: SchemaField) -> Cells:
    """The field's column, unless it has lost what it held."""
    name = table.column(field.name, "the model")
    cells, options = table.columns[name], table.options
    if name in table.uncalculated:
        problem = (
            "this formula was saved without its value. Open the workbook in a spreadsheet and save "
            "it, or train without the column, by data.drop."
        )
        raise table.error(name, table.uncalculated[name], problem)
    if field.kind == "category" and (rounded := cells.distinct_matching(ROUNDED_CODE)):
        problem = (
            f"{rounded[0]} is a code that has lost digits, as it does in a spreadsheet or as a "
            "float. Give the codes as text, or list the column in data.numbers or data.drop."
        )
        raise table.error(name, cells.to_text().index(rounded[0]), problem)
    is_stated = options.encoding or (options.trained or options).encoding
    if field.is_categorical and (is_stated or table.encoding):
        rows = np.flatnonzero(cells.matching("\ufffd" if is_stated else GARBLED))
        if len(rows) > max(1, len(table) / 100, cells.matching("[^ -~]").sum() / 2):
            problem = (
                f"{cells[rows[0]][:40]} looks garbled, as do {len(rows) - 1:,} more cells. Name "
                f"the file's encoding with {options.setting('encoding')}, such as utf-8 or cp1251."
            )
            raise table.error(name, rows[0], problem)
    return cells


def _without_markers(values: Any, field: SchemaField) -> Values:
    if field.is_categorical:
        return cast(Values, values)
    for marker in field.markers:
        if (is_marker := values == marker).any():
            values = np.where(is_marker, np.nan, values)
    return cast(Values, values)


def _read_with_fallback(
    table: Table,
    schema: Sequence[SchemaField],
    cells: dict[str, Cells],
    first: dict[str, Array],
) -> dict[str, Array]:
    second: dict[str, Any] = {f.name: _read(cells[f.name], f.with_other_format()) for f in schema}
    only_first, only_second = np.zeros((2, len(table)), bool)
    for name, values in second.items():
        only_first |= np.isnan(values) & ~np.isnan(first[name])
        only_second |= np.isnan(first[name]) & ~np.isnan(values)
    found = {}
    for field in schema:
        name = field.name
        # Beside 5,25 in the same row, 1.500 is fifteen hundred.
        is_other = only_second & ~only_first & (not field.stated)
        values = np.where(is_other | np.isnan(first[name]), second[name], first[name])
        found[name] = _require_all_read(table, field, cells[name], values)
        doubtful = find_ambiguous_rows(np.where(is_other, np.nan, values), second[name])
        setting = "decimal" if field.kind == "number" else "day_first"
        if len(doubtful) and only_second.any() and getattr(table.options, setting) is None:
            problem = (
                f"{cells[name][doubtful[0]]} can be read in two ways. Training had "
                f"{_format_name(field)}, and other cells here have not. State this file's format "
                f"with {table.options.setting(setting)}."
            )
            raise table.error(name, doubtful[0], problem)
    return found


def _format_name(field: SchemaField) -> str:
    if field.kind == "number":
        return f"a decimal {'point' if field.decimal == '.' else 'comma'}"
    return f"the {'day' if field.day_first else 'month'} first"


def read_by_own_format(table: Table, field: SchemaField) -> Values:
    """By the format that a training file itself shows. The field's format settles a doubt."""
    name, cells = table.column(field.name, "the model"), _intact_cells(table, field)
    if field.kind == "number":
        field = replace(field, decimal=choose_decimal(table, name, field.decimal))
    elif field.kind == "date":
        field = replace(field, day_first=choose_day_first(table, name, field.day_first))
    values: Any = _read(cells, field)
    if not field.is_categorical:
        _require_all_read(table, field, cells, values)
    return _without_markers(values, field)


def _read(cells: Cells, field: SchemaField) -> Values:
    if field.kind == "date":
        return cells.dates(bool(field.day_first))
    if field.kind == "number":
        numbers = cells.numbers(field.decimal)
        if field.booleans and not cells.is_plain:
            codes, texts = cells.distinct
            booleans = np.array([BOOLEANS.get(text.lower(), np.nan) for text in texts.to_pylist()])
            return np.where(np.isnan(numbers) & cells.present, booleans[codes], numbers)
        return numbers
    if field.markers:
        cells = cells.without(field.markers)
    coded = cells.categories(field.keep, as_written=field.declared)
    if not field.booleans:
        return coded
    usual = field.usual_booleans
    return coded.rename(lambda name: usual.get(name.lower(), name))


def _unread(cells: Cells, values: Array) -> Array:
    return np.asarray(cells.present & np.isnan(values))


def _require_all_read(table: Table, field: SchemaField, cells: Cells, values: Array) -> Array:
    if not len(rows := np.flatnonzero(_unread(cells, values))):
        return values
    more = f", nor are {len(rows) - 1} more cells" if len(rows) > 1 else ""
    fix = "For training, data.missing lists what stands for a missing value, and data.types sets a "
    fix += "column's type."
    other: Any = _read(cells, field.with_other_format())
    if not np.isnan(other[rows[0]]):
        setting = table.options.setting("decimal" if field.kind == "number" else "day_first")
        fix = f"Other cells have {_format_name(field)}. If both are meant, set {setting}."
    problem = f"{cells[rows[0]]} is not a {field.kind}{more}. Correct or empty it. {fix}"
    raise table.error(field.name, rows[0], problem)


def is_missing(values: Values) -> Array:
    return values.codes < 0 if isinstance(values, Categorical) else np.asarray(np.isnan(values))


def concatenate_values(pieces: Sequence[Values]) -> Values:
    """One column's values, from those of several tables."""
    coded = [piece for piece in pieces if isinstance(piece, Categorical)]
    if len(pieces) == 1:
        return pieces[0]
    if not coded:
        return np.concatenate(pieces)
    starts = np.cumsum([0, *(len(piece.names) for piece in coded)])
    codes = [np.where(p.codes < 0, -1, p.codes + s) for p, s in zip(coded, starts, strict=False)]
    return Categorical.of(np.concatenate(codes), pa.concat_arrays([piece.names for piece in coded]))

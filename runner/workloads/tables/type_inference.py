"""Inferring each column's type and format from the training files."""

import shlex
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from runner.workloads.tables.cells import Array, Cells
from runner.workloads.tables.schema import ColumnKind, SchemaField
from runner.workloads.tables.spellings import BOOLEAN_PAIRS, BOOLEANS, PERIOD, DecimalMark
from runner.workloads.tables.table import (
    Table,
    choose_day_first,
    choose_decimal,
    detect_day_first,
    detect_decimal,
)

Format = TypeVar("Format")

# A column this near to being all numbers has typing errors. One further off is text.
_SHARE_THAT_DECIDES = 0.9
_MOST_SPELLINGS = 50


class TypeInference:
    """Infers fields from the training files, and collects what to warn of."""

    def __init__(self, tables: Sequence[Table], keep: Sequence[str] = ()) -> None:
        self._reading, self._keep = tables[0].options, keep
        self._tables = tables
        self._shown: dict[str, DecimalMark | None] = {}
        self.warnings: list[str] = []

    def field(self, name: str, declared: ColumnKind | None = None) -> SchemaField:
        columns = self._columns(name)
        field = SchemaField(
            name=name, kind=declared or self._kind(columns), declared=bool(declared)
        )
        if field.kind == "number":
            return self._number(field, columns)
        if field.kind == "date":
            return self._date(field, columns)
        return field if declared else self.category(name)

    def time(self, name: str) -> SchemaField:
        """The field for a column of times that does not look like numbers or dates throughout."""
        columns = (table.columns[key] for table, key in self._columns(name))
        has_numbers = any(self._are_numbers(cells).any() for cells in columns)
        return self.field(name, "number" if has_numbers else "date")

    def with_usual_decimal(self, fields: Sequence[SchemaField]) -> list[SchemaField]:
        """A column of whole numbers shows no decimal mark, and takes that of the others."""
        usual = _pick_commonest((mark, 1) for mark in self._shown.values()) or "."
        return [
            replace(field, decimal=usual) if self._shown.get(field.name, "") is None else field
            for field in fields
        ]

    def _columns(self, name: str) -> list[tuple[Table, str]]:
        return [(table, table.column(name, self._tables[0].name)) for table in self._tables]

    def _kind(self, columns: Sequence[tuple[Table, str]]) -> ColumnKind:
        cells = [table.columns[key] for table, key in columns]
        present = sum(int(one.present.sum()) for one in cells)
        needed = max(1, min(_SHARE_THAT_DECIDES * present, max(3, present - 2)))
        are_numbers = [self._are_numbers(one) for one in cells]
        numbers = sum(int(found.sum()) for found in are_numbers)
        if numbers < present and _booleans(cells):
            return "category"
        if numbers >= needed:
            return "category" if self._are_codes(columns) else "number"
        if sum(map(_count_dates, cells)) >= needed:
            return "date"
        for (table, key), found in zip(columns, are_numbers, strict=True):
            others = np.flatnonzero(table.columns[key].present & ~found)
            if len(others) and 2 * numbers > present:
                problem = (
                    f"{table.columns[key][others[0]]} is not a number, so the column counts as "
                    "categories, although most of it is numbers. List missing values in "
                    "data.missing, or set the column's type in data.types."
                )
                self.warnings.append(str(table.error(key, others[0], problem)))
                break
        return "category"

    def _are_numbers(self, cells: Cells) -> Array:
        is_sampled = not cells.is_plain and cells.random_sample is not cells
        if is_sampled and not self._are_numbers(cells.random_sample).any():
            return np.zeros(len(cells.array), bool)
        point = ~np.isnan(cells.numbers("."))
        if not cells.has_commas:
            return point
        return point | ~np.isnan(cells.numbers(","))

    def _are_codes(self, columns: Sequence[tuple[Table, str]]) -> bool:
        """Whole numbers with leading zeros, which nobody would add up."""
        for table, key in columns:
            if padded := table.columns[key].zero_padded():
                self.warnings.append(
                    f"{key} has leading zeros, as in {padded[0]}, so it counts as "
                    f"categories. {suggest_declaration(key, 'number')} makes it a number."
                )
                return True
        return False

    def _number(self, field: SchemaField, columns: Sequence[tuple[Table, str]]) -> SchemaField:
        field = field.as_stated(self._reading)
        if not field.stated:
            shown = _pick_commonest(
                (detect_decimal(table, key), len(table)) for table, key in columns
            )
            if not shown:
                for table, key in columns:
                    choose_decimal(table, key, None)  # Stops at a doubt.
            self._shown[field.name] = shown
            field = replace(field, decimal=shown or ".")
        cells = [table.columns[key] for table, key in columns]
        values = [one.numbers(field.decimal) for one in cells]
        if not any(((one != 0) & (one != 1) & ~np.isnan(one)).any() for one in values):
            field = replace(field, booleans=["0", "1"])
        if field.decimal == "," and any(one.has_points for one in cells):
            whole = not any((one % 1 > 0).any() for one in values)
            field = replace(field, dotted=True, whole=whole)
        return field

    def _date(self, field: SchemaField, columns: Sequence[tuple[Table, str]]) -> SchemaField:
        if (field := field.as_stated(self._reading)).stated:
            return field
        shown = _pick_commonest(
            (detect_day_first(table, key), len(table)) for table, key in columns
        )
        orders = ((choose_day_first(table, key, shown), len(table)) for table, key in columns)
        return replace(field, day_first=_pick_commonest(orders) if shown is None else shown)

    def category(self, name: str) -> SchemaField:
        """The field for categories that were not declared."""
        field, keep = SchemaField(name=name, kind="category"), list(self._keep)
        cells = [table.columns[key] for table, key in self._columns(name)]
        if booleans := _booleans(cells):
            return replace(field, booleans=booleans, keep=keep)
        special = {word for one in cells for word in one.distinct_matching(r"^(\+|NA)$")}
        if "+" in special:
            keep.append("-")
        if "NA" in special and _are_two_letter_codes(cells) and "NA" not in self._reading.missing:
            keep.append("NA")
            self.warnings.append(
                f"in {field.name}, NA counts as a value, since the others are codes like it. "
                "data.missing=[NA] makes it a missing value."
            )
        return replace(field, keep=keep)


def suggest_declaration(name: str, kind: ColumnKind) -> str:
    """What to type in a shell to declare a column as numbers or as categories."""
    if name.isidentifier() and name.isascii():
        return f"data.types={{{name}:{kind}}}"
    return shlex.quote(f"data.{'numbers' if kind == 'number' else 'categories'}={name}")


def _pick_commonest(votes: Iterable[tuple[Format | None, int]]) -> Format | None:
    totals: Counter[Format] = Counter()
    for choice, weight in votes:
        if choice is not None:
            totals[choice] += weight
    return totals.most_common(1)[0][0] if totals else None


def _count_dates(cells: Cells) -> int:
    if cells.random_sample is not cells and not _count_dates(cells.random_sample):
        return 0
    is_date = ~np.isnan(cells.dates(day_first=False))
    if is_date.sum() < cells.present.sum():
        is_date |= ~np.isnan(cells.dates(day_first=True))
    return int((is_date & ~cells.matching(PERIOD)).sum()) if is_date.any() else 0


def _are_two_letter_codes(cells: Sequence[Cells]) -> bool:
    """Such as EU and AS, among which NA is North America, or Namibia."""
    if any(len(one.distinct[1]) > 26 * 26 for one in cells):
        return False
    names = {name for one in cells for name in one.categories().names.to_pylist()}
    codes = [name for name in names if len(name) == 2 and name.isalpha() and name.isupper()]
    return len(codes) > 1 and 2 * len(codes) > len(names)


def _booleans(cells: Sequence[Cells]) -> list[str]:
    """The usual spellings of false and of true, if the column holds nothing else."""
    if any(len(one.random_sample.distinct[1]) > _MOST_SPELLINGS for one in cells):
        return []
    counts: Counter[str] = Counter()
    for one in cells:
        counts.update(one.categories().counts())
    words = {name.lower() for name in counts}
    if not words <= BOOLEANS.keys() or len({BOOLEANS[word] for word in words}) < 2:
        return []
    # T, F and N may be any three labels, so a letter needs its opposite or its word.
    opposites = {a: b for pair in BOOLEAN_PAIRS for a, b in (pair, pair[::-1])}
    initials = {word[0] for word in words if len(word) > 1}
    letters = {word for word in words if len(word) == 1 and word.isalpha()}
    if any(opposites[letter] not in words for letter in letters - initials):
        return []
    ranked = sorted(counts, key=lambda name: (name[0].isdigit(), -counts[name], name))
    return [next(name for name in ranked if BOOLEANS[name.lower()] == truth) for truth in (0, 1)]

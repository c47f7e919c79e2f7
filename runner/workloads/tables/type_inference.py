"""Inferring each column's type and format from the training files."""

import shlex
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from runner.errors import DataError
from runner.workloads.tables.cells import Array, Cells, cell_text
from runner.workloads.tables.markers import find_markers, find_odd_labels, find_usual_markers
from runner.workloads.tables.schema import ColumnKind, SchemaField
from runner.workloads.tables.spellings import (
    BOOLEAN_PAIRS,
    BOOLEANS,
    DIGITS_OF_A_FLOAT,
    PERIOD,
    SERIAL_DATE,
    DecimalMark,
    numbers_in,
    words_in,
)
from runner.workloads.tables.table import (
    Table,
    choose_day_first,
    choose_decimal,
    detect_day_first,
    detect_decimal,
)

Format = TypeVar("Format")
Columns = Sequence[tuple[Table, str]]
"""One column in each training file, by the name that it has there."""

# A column this near to being all numbers has typing errors. One further off is text.
_SHARE_THAT_DECIDES = 0.9
_MOST_SPELLINGS = 50
_DIGITS_OF_A_CODE, _ROWS_OF_A_CODE = 10, 5
_CODE_WORDS = {"id", "code", "barcode", "sku", "key"}
_SHORT_CODE_WORDS = {"code", "sku", "zip", "zipcode", "postcode", "postalcode", "plz"}
_DATE_WORDS = {"date", "datetime", "datum", "fecha", "dob"}
_TIME_WORDS = {"time", "timestamp", "ts", "epoch", "day", "week", "month", "at", "on"}
_TIME_WORDS |= {"start", "end", "since", "until"}
_SERIALS, _RECENT_SERIALS = (20_000, 60_000), (36_526, 49_310)  # 1954 to 2064, and 2000 to 2034.
_UNIX_SECONDS = (3e8, 4.2e9)  # 1979 to 2103.
_SHARE_OF_A_CLASS, _ROWS_OF_A_CLASS = 0.05, 5


class TypeInference:
    """Infers fields from the training files, and collects what to warn of."""

    def __init__(self, tables: Sequence[Table], keep: Sequence[str] = ()) -> None:
        self._reading, self._keep = tables[0].options, keep
        self._tables = tables
        self._shown: dict[str, DecimalMark | None] = {}
        self.notes: list[str] = []
        self.warnings: list[str] = []

    def field(self, name: str, declared: ColumnKind | None, role: str | None) -> SchemaField:
        """A column with a role has one of the kinds that the role allows."""
        columns = self._columns(name)
        if role == "weight":
            kind: ColumnKind = "number"
        elif role == "group":
            kind, declared = "category", declared if declared == "category" else None
        else:
            kind = declared or self._kind(columns, role)
        if role == "time" and kind in ("category", "text"):
            has_numbers = any(self._are_numbers(table.columns[key]).any() for table, key in columns)
            kind = declared = "number" if has_numbers else "date"
        elif role == "target" and kind in ("date", "text"):
            kind = "category"
        field = SchemaField(name=name, kind=kind, declared=bool(declared))
        if kind == "number":
            return self._number(field, columns, role)
        if kind == "date":
            return self._date(field, columns)
        return field if declared else self._category(field, columns, role)

    def with_usual_decimal(self, fields: Sequence[SchemaField]) -> list[SchemaField]:
        """A column of whole numbers shows no decimal mark, and takes that of the others."""
        usual = _pick_commonest((mark, 1) for mark in self._shown.values()) or "."
        return [
            replace(field, decimal=usual) if self._shown.get(field.name, "") is None else field
            for field in fields
        ]

    def _columns(self, name: str) -> list[tuple[Table, str]]:
        return [(table, table.column(name, self._tables[0].name)) for table in self._tables]

    def _kind(self, columns: Columns, role: str | None) -> ColumnKind:
        cells = [table.columns[key] for table, key in columns]
        present = sum(int(one.present.sum()) for one in cells)
        needed = max(1, min(_SHARE_THAT_DECIDES * present, max(3, present - 2)))
        are_numbers = [self._are_numbers(one) for one in cells]
        numbers = sum(int(found.sum()) for found in are_numbers)
        if numbers < present and _booleans(cells):
            return "category"
        if numbers >= needed:
            if role != "target" and _are_serials(columns[0][1], cells, role == "time"):
                return "date"
            return "category" if role != "time" and self._are_codes(columns) else "number"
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

    def _are_codes(self, columns: Columns) -> bool:
        """Whole numbers that nobody would add up: long ones, or those with leading zeros."""
        for table, key in columns:
            cells = table.columns[key]
            numbers = cells.numbers(".")
            if any((some > np.floor(some)).any() for some in (numbers[:100], numbers)):
                continue
            if _are_long_codes(key, cells) or _are_named_codes(key, numbers[~np.isnan(numbers)]):
                return True
            padded = cells.zero_padded()
            is_slip = len(padded) == 1 and len(padded[0]) <= 3  # As 05 is, and 02134 is not.
            if padded and not is_slip:
                self.notes.append(f"{key} as codes such as {padded[0]}")
                return True
        return False

    def _number(self, field: SchemaField, columns: Columns, role: str | None) -> SchemaField:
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
        values = np.concatenate([one.numbers(field.decimal) for one in cells])
        values = values[~np.isnan(values)]
        changes: dict[str, Any] = {}
        if role in (None, "target") and len(values):
            changes["markers"] = self._markers(field.name, values, role == "target")
        if ((values == 0) | (values == 1)).all():
            changes["booleans"] = ["0", "1"]
        if field.decimal == "," and any(one.has_points for one in cells):
            changes |= {"dotted": True, "whole": not (values % 1).any()}
        return replace(field, **changes)

    def _markers(self, name: str, values: Array, is_target: bool) -> list[float]:
        """The numbers that stand for a missing value, in these files or in any later one.

        A model is told where an input is missing, so it loses nothing if that was a value after
        all. A row without a target is lost, so a doubt about a target stops the run.
        """
        kept = numbers_in(self._keep)
        found = {marker: is_sure for marker, is_sure in find_markers(values) if marker not in kept}
        for marker, is_sure in found.items():
            text = cell_text(marker)
            if is_target and not (is_sure or self._is_marker_elsewhere(marker, name)):
                raise DataError(
                    f"In {name}, {text} stands apart from the other values. If it means a missing "
                    f"value, set data.missing=[{text}]. If it is a value, set data.keep=[{text}]."
                )
            self.notes.append(f"{text} as missing in {name}")
        usual = find_usual_markers(values[~np.isin(values, list(found))] if found else values)
        return sorted({*found, *(marker for marker in usual if marker not in kept)})

    def _is_marker_elsewhere(self, marker: float, name: str) -> bool:
        others = (cells for key, cells in self._tables[0].columns.items() if key != name)
        columns = (cells.numbers(".") for cells in others if self._are_numbers(cells).any())
        return any(
            marker in dict(find_markers(values[~np.isnan(values)]))
            for values in columns
            if marker in values
        )

    def _date(self, field: SchemaField, columns: Columns) -> SchemaField:
        if (field := field.as_stated(self._reading)).stated:
            return field
        shown = _pick_commonest(
            (detect_day_first(table, key), len(table)) for table, key in columns
        )
        orders = ((choose_day_first(table, key, shown), len(table)) for table, key in columns)
        return replace(field, day_first=_pick_commonest(orders) if shown is None else shown)

    def _category(self, field: SchemaField, columns: Columns, role: str | None) -> SchemaField:
        """For categories that were not declared."""
        cells, keep = [table.columns[key] for table, key in columns], list(self._keep)
        if role == "target":
            if odd := [word for word in find_odd_labels(cells) if word not in keep]:
                field = replace(field, markers=odd)
                cells = [one.without(odd) for one in cells]
                self.notes += [f"{word} as missing in {field.name}" for word in odd]
            keep += self._classes_spelt_na(field.name, cells)
        if booleans := _booleans(cells, keep):
            return replace(field, booleans=booleans, keep=keep)
        special = {word for one in cells for word in one.distinct_matching(r"^(\+|NA)$")}
        if "+" in special:
            keep.append("-")
        if "NA" in special - {*keep, *self._reading.missing} and _are_two_letter_codes(cells):
            keep.append("NA")
        self.notes += [f"{word} as a value in {field.name}" for word in keep[len(self._keep) :]]
        return replace(field, keep=keep)

    def _classes_spelt_na(self, name: str, cells: Sequence[Cells]) -> list[str]:
        """A frequent NA is a class. It is in doubt if the file uses it for missing values too."""
        counts: Counter[str] = Counter()
        for one in cells:
            for word in one.distinct_matching("(?i)^n/?a$"):
                counts[word] += int(one.matching(f"^{word}$").sum())
        least = max(_ROWS_OF_A_CLASS, _SHARE_OF_A_CLASS * sum(map(len, self._tables)))
        settled = {word.lower() for word in (*self._keep, *self._reading.missing)}
        words = [w for w, count in counts.items() if count >= least and w.lower() not in settled]
        if not words or _are_two_letter_codes(cells):
            return words
        word = words[0]
        others = (one for table in self._tables for one in table.columns.values())
        if _booleans(cells) or any(
            one.is_plain and one.matching(f"^{word}$").any() for one in others
        ):
            raise DataError(
                f"{name} is {word} in {counts[word]:,} rows. If that is a class, set "
                f"data.keep=[{word}]. If those rows have no label, set data.missing=[{word}]."
            )
        return words


def suggest_declaration(name: str, kind: ColumnKind) -> str:
    """What to type in a shell to declare a column's type."""
    if name.isidentifier() and name.isascii():
        return f"data.types={{{name}:{kind}}}"
    lists = {"number": "numbers", "category": "categories"}
    return shlex.quote(
        f"data.{lists[kind]}={name}" if kind in lists else f"data.types={{{name}:{kind}}}"
    )


def _pick_commonest(votes: Iterable[tuple[Format | None, int]]) -> Format | None:
    totals: Counter[Format] = Counter()
    for choice, weight in votes:
        if choice is not None:
            totals[choice] += weight
    return totals.most_common(1)[0][0] if totals else None


def _are_long_codes(name: str, cells: Cells) -> bool:
    """Whole numbers too long for a float, or long ones of one length that keep coming again."""
    values = np.abs(cells.numbers("."))
    if not (values >= 10 ** (_DIGITS_OF_A_CODE - 1)).any():
        return False
    words = words_in(name)
    values = values[values > 0]
    if (_DATE_WORDS | _TIME_WORDS).intersection(words[-1:]) and _may_be_times(values):
        return False
    is_long = values >= 10**DIGITS_OF_A_FLOAT
    # A float says nothing of its digits, and may be a large quantity.
    is_in_digits = bool(cells.distinct_matching(rf"^-?\d{{{DIGITS_OF_A_FLOAT + 1},}}$"))
    if is_in_digits and (2 * is_long.sum() > len(values) or _repeat(values[is_long])):
        return True
    if _CODE_WORDS.intersection(words[-1:]):
        return _repeat(values)
    is_even = np.ptp(np.floor(np.log10(values))) == 0
    # Amounts, and the times of whole minutes, end in zeros.
    return bool(is_even and _repeat(values) and (is_long.all() or (values % 10).any()))


def _are_named_codes(name: str, values: Array) -> bool:
    """Recurring numbers of four digits or more, under a name such as zip or product_code."""
    is_long = len(values) > 0 and values.min() >= 1000
    return is_long and bool(_SHORT_CODE_WORDS.intersection(words_in(name)[-1:])) and _repeat(values)


def _may_be_times(values: Array) -> bool:
    """Seconds or less since 1970, or times such as 202401311200."""
    first, last = _UNIX_SECONDS
    middle = np.median(values)
    return any(first <= middle / 10**zeros < last for zeros in (0, 2, 3, 4, 6, 7, 9))


def _repeat(values: Array) -> bool:
    return len(values) >= _ROWS_OF_A_CODE * len(np.unique(values))


def _are_serials(name: str, cells: Sequence[Cells], is_time: bool) -> bool:
    """Whether the numbers are a spreadsheet's dates, saved without their format.

    Ids, postcodes and salaries are in the same range, so it takes a name or a role to tell.
    """
    words = words_in(name)
    is_date = bool(_DATE_WORDS.intersection(words)) and "to" not in words  # Not sales_to_date.
    is_event = any(word in _TIME_WORDS or word.endswith("ed") for word in words[-1:])
    if not (is_date or is_event or is_time):
        return False
    days = np.concatenate([one.numbers(".")[one.present] for one in cells])
    first, last = _SERIALS if is_date else _RECENT_SERIALS
    return bool(((first <= days) & (days < last)).all()) and all(
        one.matching(SERIAL_DATE)[one.present].all() for one in cells
    )


def _count_dates(cells: Cells) -> int:
    if cells.has_iso_dates:
        return int(cells.present.sum())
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


def _booleans(cells: Sequence[Cells], keep: Sequence[str] = ()) -> list[str]:
    """The usual spellings of false and of true, if the column holds nothing else."""
    if any(len(one.random_sample.distinct[1]) > _MOST_SPELLINGS for one in cells):
        return []
    counts: Counter[str] = Counter()
    for one in cells:
        counts.update(one.categories(keep).counts())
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

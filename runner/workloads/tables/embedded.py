"""A table's values as inputs for a model that embeds them.

`numbers` are robustly scaled. `codes` are rows of one table of embeddings, and stand for
categories, for a number's common values, and for the parts of a date. `terms` are rows of another,
and stand for the words in text, each with its weight in `term_weights`.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from runner.workloads.tables.cells import Array, Coded
from runner.workloads.tables.columns import Column
from runner.workloads.tables.schema import Field
from runner.workloads.tables.terms import distinct_terms

VERSION = 1
"""Stored with the columns. Raise it if the same columns would ever give other inputs."""
OTHER_CODE, MISSING_CODE, FIRST_CODE = range(3)
LIMIT = 3.0
"""A scaled number is squashed to within this of zero."""
CALENDAR = {"month": 12, "day": 31, "weekday": 7, "hour": 24}


@dataclass(frozen=True, kw_only=True)
class EmbeddedColumn(Column):
    median: float = 0.0
    spread: float = 1.0
    common: list[float] = field(default_factory=list)
    """The numbers that have a code of their own, in order."""
    calendar: list[str] = field(default_factory=list)
    """The parts of a date that have codes."""
    rare: int = 0
    """How many of the last `categories` share the code of an unknown one."""
    terms: list[str] = field(default_factory=list)
    """The rarest come first, and are the ones that a text keeps if it has more than `length`."""
    idf: list[float] = field(default_factory=list)
    length: int = 0
    letters: bool = False

    @property
    def code_counts(self) -> list[int]:
        """For each code that the column gives, the number of values that it can have."""
        if self.kind == "category":
            return [FIRST_CODE + len(self.categories) - self.rare]
        own = [len(self.common)] if self.has_own_code else []
        parts = [CALENDAR[name] for name in self.calendar]
        return [FIRST_CODE + count for count in (*own, *parts)]

    @property
    def has_own_code(self) -> bool:
        return self.kind != "text" and bool(self.common or self.has_gaps)

    def squash(self, numbers: Any, xp: Any = np) -> Any:
        """Scale the numbers so that no outlier can swamp the other columns."""
        z = (numbers - self.median) / self.spread
        squashed = z / (1 + (z / LIMIT) ** 2) ** 0.5
        return xp.where(~xp.isnan(squashed), squashed, 0)

    def codes(self, values: Any, xp: Any = np) -> Iterator[Any]:
        """One array for each of `code_counts`."""
        is_missing = self.is_missing(values, xp)
        others = xp.where(is_missing & self.has_gaps, MISSING_CODE, OTHER_CODE)
        if self.kind == "category":
            is_own = (values >= 0) & (values < len(self.categories) - self.rare)
            yield xp.where(is_own, FIRST_CODE + values, others)
            return
        numbers = xp.where(~is_missing, values, 0)
        if self.has_own_code:
            common = np.array([*self.common, np.inf])
            indices = xp.searchsorted(common, numbers)
            yield xp.where(xp.take(common, indices) == values, FIRST_CODE + indices, others)
        parts = calendar_parts(numbers) if self.calendar else {}
        for name in self.calendar:
            yield xp.where(is_missing, others, FIRST_CODE + xp.astype(parts[name], "int32"))


def calendar_parts(days: Any) -> dict[str, Any]:
    """Each part counts from 0. Only arithmetic is used, so that this works on tensors too."""
    hours = (days * 86_400 + 0.5) // 3600
    days = hours // 24
    # Howard Hinnant's civil_from_days, in which an era is 400 years and a year begins in March.
    in_era = (days + 719_468) % 146_097
    year = (in_era - in_era // 1460 + in_era // 36_524 - in_era // 146_096) // 365
    in_year = in_era - (365 * year + year // 4 - year // 100)
    month = (5 * in_year + 2) // 153
    return {
        "month": (month + 2) % 12,
        "day": in_year - (153 * month + 2) // 5,
        "weekday": (days + 3) % 7,
        "hour": hours % 24,
    }


def first_codes(columns: Sequence[EmbeddedColumn]) -> Array:
    """Where each code's rows begin in the table of embeddings, and last of all its size."""
    return np.cumsum([0, *(count for column in columns for count in column.code_counts)])


def first_terms(columns: Sequence[EmbeddedColumn]) -> Array:
    """The same for each column's terms. Row 0 pads a short text."""
    return np.cumsum([1, *(len(column.terms) for column in columns)])


def embed(
    columns: Sequence[EmbeddedColumn], values: Mapping[str, Any], xp: Any = np
) -> dict[str, Any]:
    """The inputs `numbers` and `codes`, if any column gives them."""
    numbers, codes, starts = [], [], iter(first_codes(columns).tolist())
    for column in columns:
        if column.kind in ("number", "date"):
            numbers.append(xp.astype(column.squash(values[column.name], xp), "float32"))
        if column.code_counts:
            for code in column.codes(values[column.name], xp):
                codes.append(xp.astype(code + next(starts), "int32"))
    found = {"numbers": numbers, "codes": codes}
    return {name: xp.stack(parts, 1) for name, parts in found.items() if parts}


def weigh_terms(
    indices: Any, is_term: Any, idf: Array, start: int, xp: Any = np
) -> tuple[Any, Any]:
    """A column's `terms` and `term_weights`, from each text's padded indices of terms."""
    weights = xp.take(idf, indices) * xp.astype(is_term, "float32")
    weights /= xp.maximum(xp.sqrt(xp.sum(weights * weights, -1, keepdims=True)), 1)
    return (start + indices) * xp.astype(is_term, "int32"), weights


class Embedded:
    """The inputs by name. Each text is split into terms once, and padded when it is asked for."""

    def __init__(
        self,
        columns: Sequence[EmbeddedColumn],
        schema: Mapping[str, Field],
        values: Mapping[str, Any],
        count: int,
    ) -> None:
        self._count = count
        self.sizes = {
            "codes": int(first_codes(columns)[-1]),
            "terms": int(first_terms(columns)[-1]),
        }
        """The number of rows in each table of embeddings."""
        plain = [column for column in columns if column.kind != "text"]
        self._arrays = embed(
            columns, {c.name: c.look_up(values[c.name], schema[c.name]) for c in plain}
        )
        self._bags = [
            _Bags(column, values[column.name], start)
            for column, start in zip(columns, first_terms(columns).tolist(), strict=False)
            if column.kind == "text"
        ]
        self.width = sum(array.shape[1] for array in self._arrays.values())
        self.width += 2 * sum(column.length for column in columns)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, rows: Array | slice) -> dict[str, Array]:
        inputs = {name: array[rows] for name, array in self._arrays.items()}
        if self._bags:
            terms, weights = zip(*(bags[rows] for bags in self._bags), strict=True)
            inputs["terms"] = np.concatenate(terms, -1)
            inputs["term_weights"] = np.concatenate(weights, -1)
        return inputs

    def contents(self, rows: Array) -> list[Array]:
        """Arrays that change whenever the inputs of these rows do."""
        texts = (part for bags in self._bags for part in bags.contents(rows))
        return [*(array[rows] for array in self._arrays.values()), *texts]


class _Bags:
    """A column of text as TF-IDF: each row's distinct terms, with weights whose norm is 1."""

    def __init__(self, column: EmbeddedColumn, values: Coded, start: int) -> None:
        vocabulary = pa.array(column.terms, pa.string())
        # One more, empty, text is what a missing one's code of -1 refers to.
        sizes, indices = np.zeros(len(values.names) + 1, int), []
        for owners, found in distinct_terms(values.names, vocabulary, letters=column.letters):
            sizes += np.bincount(owners, minlength=len(sizes))
            indices.append(found.astype(np.int32))
        self._indices = np.concatenate([*indices, np.zeros(1, np.int32)])
        self._starts, self._sizes = (np.cumsum(sizes) - sizes)[values.codes], sizes[values.codes]
        self._idf, self._start = np.array(column.idf, np.float32), start
        self._places = np.arange(column.length)

    def contents(self, rows: Array) -> list[Array]:
        return [self._indices, self._idf, self._starts[rows], self._sizes[rows]]

    def __getitem__(self, rows: Array | slice) -> tuple[Array, Array]:
        is_term = self._places < self._sizes[rows][..., None]
        indices = self._indices.take(self._starts[rows][..., None] + self._places, mode="clip")
        return weigh_terms(indices, is_term, self._idf, self._start)

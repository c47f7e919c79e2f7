"""A table's columns as a model's inputs, by what was learned from the training rows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ..errors import DataError
from . import cells
from .tables import Table

Kind = Literal["number", "date", "category"]
Warn = Callable[[str], None]

# No training value is this many standard deviations out. One that is has another unit or format.
_SUSPICIOUSLY_FAR = 30


@dataclass(frozen=True, kw_only=True)
class Column:
    name: str
    kind: Kind
    mean: float = 0.0
    scale: float = 1.0
    has_gaps: bool = False
    """Training had missing values, so the model is told where one is."""
    categories: list[str] = field(default_factory=list)

    @property
    def width(self) -> int:
        return (len(self.categories) if self.kind == "category" else 1) + self.has_gaps

    def encode(self, values: pd.Series) -> NDArray[np.float32]:
        """A missing number counts as the mean, and an unknown category as none of the known."""
        if self.kind == "category":
            encoded = self.places(values)[:, None] == np.arange(len(self.categories))
        else:
            encoded = ((values - self.mean) / self.scale).fillna(0).to_numpy()[:, None]
        gaps = [values.isna().to_numpy()[:, None]] * self.has_gaps
        return np.hstack([encoded, *gaps]).astype(np.float32)

    def places(self, values: pd.Series) -> NDArray[np.int32]:
        """Each value's place among the categories, or -1."""
        exact = {each: place for place, each in enumerate(self.categories)}
        loose = {spelling_key(each): place for each, place in exact.items()}
        known = {
            each: exact.get(each, loose.get(spelling_key(each), -1))
            for each in values.dropna().unique()
        }
        return values.map(known).fillna(-1).to_numpy(np.int32)


def spelling_key(category: str) -> str:
    """Equal for what are probably spellings of one category."""
    key = category.casefold().rstrip(".").removesuffix(".0")
    return key.lstrip("0") if key.isdigit() else key  # pandas reads the postcode 02134 as 2134.


def values_in(table: Table, column: str, kind: Kind, labels: Sequence[str] = ()) -> pd.Series:
    """A value for each row, or NaN where it is missing. A cell of another kind is an error."""
    values = texts = cells.texts(table, column, labels)
    if kind != "category":
        values = (cells.numbers if kind == "number" else cells.dates)(table, column, texts)
        if (strays := values.isna()).any():
            row: Any = strays.idxmax()
            more = f", nor are {strays.sum() - 1} more cells" if strays.sum() > 1 else ""
            raise table.error(
                column,
                row,
                f"{texts[row]} is not a {kind}{more}. Mend or empty it. For training, data.missing "
                "lists what stands for a gap, and data.categories the columns that are labels.",
            )
    return values.reindex(table.frame.index)


def encode(table: Table, columns: Sequence[Column], warn: Warn) -> NDArray[np.float32]:
    if absent := [each.name for each in columns if table.find(each.name) is None]:
        raise DataError(
            f"{table.name} lacks {', '.join(absent)}, which the model needs. Its columns are: "
            f"{', '.join(table.frame.columns)}."
        )
    parts = []
    for column in columns:
        values = values_in(
            table, table.column(column.name, "the model"), column.kind, column.categories
        )
        parts.append(column.encode(values))
        for problem, rows in _unfamiliar(column, values):
            more = f", like {len(rows) - 1} more" if len(rows) > 1 else ""
            warn(str(table.error(column.name, rows[0], f"{problem}{more}.")))
    return np.hstack(parts)


def _unfamiliar(column: Column, values: pd.Series) -> Iterator[tuple[str, pd.Index]]:
    """What the model never met in training, each with the rows that have it."""
    if column.kind == "category":
        odd, what = values[values.notna() & (column.places(values) < 0)], "was not seen in"
    else:
        is_far = (values - column.mean).abs() > _SUSPICIOUSLY_FAR * column.scale
        odd, what = values[is_far], "is far outside"
    if len(odd):
        yield f"{odd.iloc[0]} {what} the training data", odd.index
    if not column.has_gaps and values.hasnans:
        yield "the value is missing, which it never was in training", values.index[values.isna()]

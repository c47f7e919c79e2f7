"""A table's values as a model's inputs: standardised numbers and one-hot categories.

A function that takes `xp` computes with NumPy, or with the TensorFlow ops that the `raw` endpoint
gives it under NumPy's names. It takes a category as its index, and a missing number as NaN.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from runner.workloads.tables.cells import Array, Coded
from runner.workloads.tables.schema import Field, Kind, Problem, Values
from runner.workloads.tables.spellings import PANDAS_MISSING, spelling_key

UNSEEN, MISSING = -1, -2
# No training value is this many standard deviations out. One that is has another unit or format.
_SUSPICIOUSLY_FAR = 30


@dataclass(frozen=True, kw_only=True)
class Column:
    """What was learned about a column from the training rows."""

    name: str
    kind: Kind
    mean: float = 0.0
    scale: float = 1.0
    has_gaps: bool = False
    """Training had missing values, so the model is told where one is."""
    categories: list[str] = field(default_factory=list)

    @property
    def width(self) -> int:
        own = len(self.categories) if self.kind == "category" else 1
        return own + 1 if self.has_gaps else own

    @property
    def exact_indices(self) -> dict[str, int]:
        """The categories' indices by their names."""
        exact = {name: index for index, name in enumerate(self.categories)}
        # pandas makes these NaN, and a row must mean the same by either route.
        return dict.fromkeys(PANDAS_MISSING, MISSING) | exact

    def loose_indices(self, source: Field) -> dict[str, int]:
        """The categories' indices by their spelling keys."""
        keys = (spelling_key(name, as_written=source.declared) for name in self.categories)
        return {key: index for index, key in enumerate(keys)}

    def look_up(self, values: Values, source: Field) -> Array:
        """Each category's index, or `UNSEEN`, or `MISSING`. Numbers stay as they are."""
        if not isinstance(values, Coded):
            return values
        exact = self.exact_indices
        names = values.names.to_pylist()
        found = [exact.get(name, UNSEEN) for name in names]
        if UNSEEN in found:
            loose = self.loose_indices(source)
            found = [
                loose.get(spelling_key(name, as_written=source.declared), UNSEEN)
                if index == UNSEEN
                else index
                for name, index in zip(names, found, strict=True)
            ]
        return np.array([*found, MISSING], np.int32)[values.codes]

    def is_missing(self, values: Any, xp: Any = np) -> Any:
        return values == MISSING if self.kind == "category" else xp.isnan(values)

    def standardise(self, numbers: Any, xp: Any = np) -> Any:
        """A missing number counts as the mean."""
        return xp.where(~xp.isnan(numbers), (numbers - self.mean) / self.scale, 0)

    def hot_position(self, values: Any, start: int, xp: Any = np) -> Any:
        """The input that is 1, counting from `start`. -1 for none, as for an unseen category."""
        marker = start + self.width - 1 if self.has_gaps else -1
        position = xp.where(self.is_missing(values, xp), marker, -1)
        if self.kind == "category":
            return xp.where(values >= 0, start + values, position)
        return position

    def out_of_distribution(self, values: Values, source: Field) -> Iterator[Problem]:
        """The rows that hold something which the model never met in training."""
        if self.kind == "text":  # Nearly every text is new.
            return
        found = self.look_up(values, source)
        if isinstance(values, Coded):
            if len(rows := np.flatnonzero(found == UNSEEN)):
                name = values.names[values.codes[rows[0]]]
                yield Problem("unseen", rows, f"{name} was not seen in training")
        elif len(rows := np.flatnonzero(abs(found - self.mean) > _SUSPICIOUSLY_FAR * self.scale)):
            yield Problem("far", rows, f"{found[rows[0]]} is far outside the training data")
        if not self.has_gaps and len(rows := np.flatnonzero(self.is_missing(found))):
            yield Problem("missing", rows, "the value is missing, which it never was in training")


class Encoded:
    """The matrix of inputs. Categories stay as indices until their rows are asked for."""

    def __init__(
        self,
        columns: Sequence[Column],
        schema: Mapping[str, Field],
        values: Mapping[str, Values],
        count: int,
    ) -> None:
        self.width = sum(column.width for column in columns)
        numeric = sum(column.kind != "category" for column in columns)
        marked = sum(column.kind == "category" or column.has_gaps for column in columns)
        numbers = np.empty((numeric, count), np.float32)
        ones = np.empty((marked, count), np.int16 if self.width < 1 << 15 else np.int32)
        self._positions: list[int] = []
        start, free = 0, iter(ones)
        for column in columns:
            value = column.look_up(values[column.name], schema[column.name])
            if column.kind != "category":
                numbers[len(self._positions)] = column.standardise(value)
                self._positions.append(start)
            if column.kind == "category" or column.has_gaps:
                next(free)[:] = column.hot_position(value, start)
            start += column.width
        self.numbers = np.ascontiguousarray(numbers.T)
        self.ones = np.ascontiguousarray(ones.T)
        """For each row, the positions that hold a 1, with -1 for none."""

    def __len__(self) -> int:
        return len(self.numbers)

    def contents(self, rows: Array) -> list[Array]:
        """Arrays that change whenever the inputs of these rows do."""
        return [self.numbers[rows], self.ones[rows]]

    def __getitem__(self, rows: Array | slice) -> Array:
        numbers, ones = self.numbers[rows], self.ones[rows]
        if not ones.shape[-1]:
            return numbers
        matrix = np.zeros((*numbers.shape[:-1], self.width), np.float32)
        matrix[..., self._positions] = numbers
        starts = np.arange(0, matrix.size, self.width).reshape(*numbers.shape[:-1], 1)
        matrix.reshape(-1)[(starts + ones)[ones >= 0]] = 1
        return matrix

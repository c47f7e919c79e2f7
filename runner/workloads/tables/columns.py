"""A table's values as a model's inputs: standardised numbers and one-hot categories."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from runner.workloads.tables.cells import Array, Coded
from runner.workloads.tables.schema import Field, Kind, Values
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
        return (len(self.categories) if self.kind == "category" else 1) + self.has_gaps

    def indices(self, values: Coded, source: Field) -> Array:
        """Each value's index among the categories, or `UNSEEN`, or `MISSING`."""
        exact = {name: index for index, name in enumerate(self.categories)}
        # pandas makes these NaN, and a row must mean the same by either route.
        exact = dict.fromkeys(PANDAS_MISSING, MISSING) | exact
        names = values.names.to_pylist()
        found = [exact.get(name, UNSEEN) for name in names]
        if UNSEEN in found:
            loose = self.spellings(source)
            found = [
                loose.get(spelling_key(name, as_written=source.declared), UNSEEN)
                if index == UNSEEN
                else index
                for name, index in zip(names, found, strict=True)
            ]
        return np.array([*found, MISSING], np.int32)[values.codes]

    def spellings(self, source: Field) -> dict[str, int]:
        """The categories' indices by their spelling keys."""
        keys = (spelling_key(name, as_written=source.declared) for name in self.categories)
        return {key: index for index, key in enumerate(keys)}

    def unfamiliar(self, values: Values, source: Field) -> Iterator[tuple[Array, str]]:
        """The rows that hold something which the model never met in training, and what it is."""
        if isinstance(values, Coded):
            indices = self.indices(values, source)
            is_missing = indices == MISSING
            if len(rows := np.flatnonzero(indices == UNSEEN)):
                yield rows, f"{values.names[values.codes[rows[0]]]} was not seen in training"
        else:
            is_missing = np.isnan(values)
            is_far = np.abs(values - self.mean) > _SUSPICIOUSLY_FAR * self.scale
            if len(rows := np.flatnonzero(is_far)):
                yield rows, f"{values[rows[0]]} is far outside the training data"
        if not self.has_gaps and is_missing.any():
            yield np.flatnonzero(is_missing), "the value is missing, which it never was in training"


class Encoded:
    """The matrix of inputs. Categories stay as indices until their rows are asked for.

    A missing number counts as the mean, and an unknown category as none of the known ones.
    """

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
            value = values[column.name]
            marker = start + column.width - 1 if column.has_gaps else -1
            if isinstance(value, Coded):
                indices = column.indices(value, schema[column.name])
                others = np.where(indices == MISSING, marker, -1)
                next(free)[:] = np.where(indices >= 0, start + indices, others)
            else:
                is_missing = np.isnan(value)
                scaled = (value - column.mean) / column.scale
                numbers[len(self._positions)] = np.where(is_missing, 0, scaled)
                self._positions.append(start)
                if column.has_gaps:
                    next(free)[:] = np.where(is_missing, marker, -1)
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

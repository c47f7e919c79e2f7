"""A table's columns as a model's inputs, in one of two encodings.

One-hot: one matrix of standardised numbers and one-hot categories.

Embedded: `numbers` are robustly scaled. `codes` are rows of one table of embeddings, and stand for
categories, for a number's common values, and for the parts of a date. `terms` are rows of another,
and stand for a text's words, pairs of words and runs of letters, with weights in `term_weights`.

A function that takes `xp` computes with NumPy, or with the TensorFlow ops that the `raw` endpoint
gives it under NumPy's names. It takes a category as its index, and a missing number as NaN.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from runner.workloads.tables.cells import Array, Categorical
from runner.workloads.tables.schema import CellProblem, ColumnKind, SchemaField, Values
from runner.workloads.tables.spellings import PANDAS_MISSING, spelling_key

UNSEEN, MISSING = -1, -2
# No training value is this many standard deviations out. One that is has another unit or format.
_SUSPICIOUSLY_FAR = 30

VERSION = 1
"""Stored with the columns. Raise it if the same columns would ever give other inputs."""
OTHER_CODE, MISSING_CODE, FIRST_CODE = range(3)
LIMIT = 3.0
"""A scaled number is squashed to within this of zero."""
CALENDAR = {"month": 12, "day": 31, "weekday": 7, "hour": 24}

# The patterns are for RE2, which Arrow and TensorFlow both use.
UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]"
OWN_WORD = rf"({UNSPACED}\pM*|[^\pL\pM\pN\s])"
"""Punctuation and emoji count as words. So does each character of a script without spaces."""
MOST_WORDS = 1000
RUN_LENGTHS = (3, 4)
LONGEST_WORD = 24
"""Runs of letters come from no further into a word than this."""
RUN_MARK = "#"
"""Begins a run of letters. No word can, so the two never meet."""

_TEXTS_AT_ONCE = 8192


@dataclass(frozen=True, kw_only=True)
class Column:
    """What was learned about a column from the training rows."""

    name: str
    kind: ColumnKind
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

    def loose_indices(self, field: SchemaField) -> dict[str, int]:
        """The categories' indices by their spelling keys."""
        keys = (spelling_key(name, as_written=field.declared) for name in self.categories)
        return {key: index for index, key in enumerate(keys)}

    def look_up(self, values: Values, field: SchemaField) -> Array:
        """Each category's index, or `UNSEEN`, or `MISSING`. Numbers stay as they are."""
        if not isinstance(values, Categorical):
            return values
        exact = self.exact_indices
        names = values.names.to_pylist()
        found = [exact.get(name, UNSEEN) for name in names]
        if UNSEEN in found:
            loose = self.loose_indices(field)
            found = [
                loose.get(spelling_key(name, as_written=field.declared), UNSEEN)
                if index == UNSEEN
                else index
                for name, index in zip(names, found, strict=True)
            ]
        return np.array([*found, MISSING], np.int32)[values.codes]

    def is_missing(self, values: Any, xp: Any = np) -> Any:
        return values == MISSING if self.kind == "category" else xp.isnan(values)

    def is_far(self, numbers: Array) -> Array:
        return np.asarray(abs(numbers - self.mean) > _SUSPICIOUSLY_FAR * self.scale)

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

    def out_of_distribution(self, values: Values, field: SchemaField) -> Iterator[CellProblem]:
        """The rows that hold something which the model never met in training."""
        if self.kind == "text":  # Nearly every text is new.
            return
        found = self.look_up(values, field)
        if isinstance(values, Categorical):
            if len(rows := np.flatnonzero(found == UNSEEN)):
                name = values.names[values.codes[rows[0]]]
                yield CellProblem("unseen", rows, f"{name} was not seen in training")
        elif len(rows := np.flatnonzero(self.is_far(found))):
            yield CellProblem("far", rows, f"{found[rows[0]]} is far outside the training data")
        if not self.has_gaps and len(rows := np.flatnonzero(self.is_missing(found))):
            yield CellProblem(
                "missing", rows, "the value is missing, which it never was in training"
            )


class OneHotInputs:
    """The matrix of inputs. Categories stay as indices until their rows are asked for."""

    def __init__(
        self,
        columns: Sequence[Column],
        schema: Mapping[str, SchemaField],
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


@dataclass(frozen=True, kw_only=True)
class EmbeddedColumn(Column):
    """What more is learned about a column, for a model that embeds it."""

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


class EmbeddedInputs:
    """The inputs by name. Each text is split into terms once, and padded when it is asked for."""

    def __init__(
        self,
        columns: Sequence[EmbeddedColumn],
        schema: Mapping[str, SchemaField],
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

    def __init__(self, column: EmbeddedColumn, values: Categorical, start: int) -> None:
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


def terms_of(texts: pa.Array, *, letters: bool) -> Iterator[tuple[Array, pa.Array]]:
    """For some of the texts at a time: each occurrence's text, by its index, and its term."""
    for start in range(0, len(texts), _TEXTS_AT_ONCE):
        lower = pc.utf8_lower(texts[start : start + _TEXTS_AT_ONCE])
        spaced = pc.ascii_trim_whitespace(pc.replace_substring_regex(lower, OWN_WORD, r" \1 "))
        split = pc.list_slice(pc.ascii_split_whitespace(spaced), 0, MOST_WORDS)
        owners, words = pc.list_parent_indices(split).to_numpy() + start, pc.list_flatten(split)
        is_pair = owners[1:] == owners[:-1]
        pairs = pc.binary_join_element_wise(words[:-1], words[1:], " ").filter(is_pair)
        parts = [(owners, words), (owners[1:][is_pair], pairs)]
        if letters:
            parts += _runs(owners, words)
        indices, terms = zip(*parts, strict=True)
        yield np.concatenate(indices), pa.concat_arrays(terms)


def _runs(owners: Array, words: pa.Array) -> Iterator[tuple[Array, pa.Array]]:
    """These are what a misspelt or inflected word has in common with its usual form."""
    words = pc.binary_join_element_wise("<", words, ">", "")
    sizes = pc.utf8_length(words).to_numpy()
    for start in range(LONGEST_WORD):
        for length in RUN_LENGTHS:
            fits = sizes >= start + length
            runs = pc.utf8_slice_codeunits(words.filter(fits), start, start + length)
            yield owners[fits], pc.binary_join_element_wise(RUN_MARK, runs, "")


def distinct_terms(
    texts: pa.Array, vocabulary: pa.Array, *, letters: bool
) -> Iterator[tuple[Array, Array]]:
    """Each text's known terms, once each and in order: indices of texts, and of terms."""
    for owners, terms in terms_of(texts, letters=letters):
        indices = pc.index_in(terms, vocabulary).fill_null(-1).to_numpy()
        keys = sort_unique((owners * len(vocabulary) + indices)[indices >= 0])
        yield np.divmod(keys, len(vocabulary))


def sort_unique(keys: Array) -> Array:
    """`np.unique` of numbers that are not negative. That hashes them, which is far slower."""
    keys = np.sort(keys)
    return np.asarray(keys[np.diff(keys, prepend=-1) != 0])

"""The cells of one column, read as text, numbers or dates. Each distinct cell is read once."""

import re
import unicodedata
from collections.abc import Callable, Collection
from contextlib import suppress
from datetime import UTC, datetime
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from dateutil import parser
from numpy.typing import NDArray

from runner.serving.cells import as_text, clean_text
from runner.workloads.tables import spellings
from runner.workloads.tables.spellings import DecimalMark

Array = NDArray[Any]

_DAY_SECONDS = 86_400
_SERIAL_OF_1970 = 25_569
_LARGEST_EXACT_FLOAT = 2**53
_CELLS_TO_TRY = 50
_SAMPLE_ROWS = 1000
_COMMONLY_MISSING = pa.array(["", "NA", "N/A", "NaN", "nan", "null", "NULL", "?"])
_NO_TEXT = pa.scalar(None, pa.string())


class Categorical(NamedTuple):
    """A column of categories or text."""

    codes: Array
    """Each row's index in `names`, or -1 where the value is missing."""
    names: pa.Array
    """Distinct and sorted."""

    @classmethod
    def of(cls, codes: Array, names: pa.Array) -> "Categorical":
        """From names in any order, which may repeat, and are null where they mean missing."""
        distinct = pc.unique(names).drop_null().sort()
        indices = pc.index_in(names, distinct).fill_null(-1).to_numpy()
        return cls(np.append(indices, np.int32(-1))[codes], distinct)

    def take(self, rows: Array) -> "Categorical":
        return Categorical(self.codes[rows], self.names)

    def rename(self, new_name: Callable[[str], str]) -> "Categorical":
        """Names that become equal are merged."""
        return Categorical.of(
            self.codes, _strings([new_name(name) for name in self.names.to_pylist()])
        )

    def counts(self) -> dict[str, int]:
        """How many rows have each name, for the names that any has."""
        counts = np.bincount(self.codes + 1, minlength=len(self.names) + 1)[1:]
        used = np.flatnonzero(counts)
        return dict(zip(self.names.take(used).to_pylist(), counts[used].tolist(), strict=True))


class Cells:
    """A column as its file holds it: text, or numbers that were stored as numbers."""

    def __init__(self, array: pa.Array, missing: Collection[str]) -> None:
        self.array = array
        self.is_numeric = not pa.types.is_string(array.type)
        self._missing = missing
        self._parsed: dict[DecimalMark | bool, Array] = {}
        """The distinct cells' values, by the format that they were read in."""

    def first_present(self, rows: int = _SAMPLE_ROWS) -> "Cells":
        """The first cells that are not missing."""
        return Cells(self.array.take(np.flatnonzero(self.present)[:rows]), ())

    def without(self, words: Collection[Any]) -> "Cells":
        """The column, with these words missing too."""
        return Cells(self.array, [*self._missing, *words])

    @cached_property
    def random_sample(self) -> "Cells":
        """A sample from all over the column, without missing cells. Few cells are their own."""
        is_categorical = not (self.is_plain or self.has_iso_dates)
        if is_categorical and len(self.distinct[1]) <= _SAMPLE_ROWS:
            return self
        if len(rows := np.flatnonzero(self.present)) <= _SAMPLE_ROWS:
            return self
        chosen = np.random.default_rng(0).choice(rows, _SAMPLE_ROWS)
        return Cells(self.array.take(chosen), ())

    def to_text(self) -> list[str]:
        """Each cell as text, with nothing taken for missing."""
        codes, texts = self.distinct
        return list(texts.take(codes).to_pylist())

    @cached_property
    def distinct(self) -> tuple[Array, pa.Array]:
        """Each row's index among the distinct cells, and those cells as cleaned text."""
        encoded = pc.dictionary_encode(self.array, "encode")
        texts = encoded.dictionary
        if self.is_numeric:
            texts = pa.array(map(cell_text, texts.to_pylist()), pa.string())
        texts = pc.ascii_trim_whitespace(texts.fill_null(""))
        return encoded.indices.to_numpy(), _replace_matching(texts, r"[^ -~]|  ", clean_text)

    def categories(self, keep: Collection[str] = (), *, as_written: bool = False) -> Categorical:
        """Nothing in `keep` is missing. `as_written`, only an empty or a listed cell is."""
        codes, texts = self.distinct
        words = {""} if as_written else spellings.MISSING
        is_missing = pc.and_not(self._is_any_of(words), pc.is_in(texts, _strings(keep)))
        return Categorical.of(codes, pc.if_else(is_missing, _NO_TEXT, texts))

    def _is_any_of(self, words: Collection[str]) -> pa.Array:
        listed = (clean_text(word).lower() for word in self._missing)
        return pc.is_in(pc.utf8_lower(self.distinct[1]), _strings({*words, *listed}))

    @cached_property
    def present(self) -> Array:
        """Whether each row has a value, if this is a column of numbers or dates."""
        if self._plain is not None:
            return ~np.isnan(self._plain)
        if self._iso_dates is not None:
            return ~np.isnan(self._iso_dates)
        found = ~_mask(self._is_any_of(spellings.MISSING_NUMBERS))
        found &= ~_mask(pc.match_substring_regex(self.distinct[1], spellings.NO_NUMBER))
        if self._missing:
            found &= ~np.isin(self._parse_numbers("."), spellings.numbers_in(self._missing))
        return self._for_rows(found)

    @cached_property
    def _plain(self) -> Array | None:
        """The numbers, if all are written as a program writes them. That needs no cleaning."""
        if self.is_numeric:
            values = _floats(self.array)
        elif (cast := _cast(self.array, pa.float64())) is None:
            return None
        else:
            values = _floats(cast)
        if self._missing:
            values = np.where(np.isin(values, spellings.numbers_in(self._missing)), np.nan, values)
        return values

    @cached_property
    def _iso_dates(self) -> Array | None:
        """Likewise the dates, if all are written as 2024-01-31 or 2024-01-31 12:00:00."""
        if self.is_plain or self._missing:
            return None
        if (cast := _cast(self.array, pa.timestamp("us"))) is None:
            return None
        return np.asarray(_floats(cast.cast(pa.int64())) / 1e6 / _DAY_SECONDS)

    @property
    def is_plain(self) -> bool:
        return self._plain is not None

    @property
    def has_iso_dates(self) -> bool:
        return self._iso_dates is not None

    def numbers(self, decimal: DecimalMark) -> Array:
        """NaN where a cell is missing, or is not a number under this decimal mark."""
        if self.is_plain and (decimal == "." or self.is_numeric):
            return self._finite_plain
        values = self._for_rows(_finite(self._parse_numbers(decimal)))
        return np.where(self.present, values, np.nan)

    @cached_property
    def _finite_plain(self) -> Array:
        return _finite(np.asarray(self._plain))

    @cached_property
    def _are_words(self) -> bool:
        """Whether no cell is a number or a date, which saves compiling the patterns for those."""
        texts, word = self.distinct[1], r"^[ -/:-~]*$|^[A-Za-z]+_"  # No digit, or as in plan_2.
        return bool(pc.match_substring_regex(texts, word).true_count == len(texts))

    def _parse_numbers(self, decimal: DecimalMark) -> Array:
        if self._are_words:
            return np.full(len(self.distinct[1]), np.nan)
        if decimal not in self._parsed:
            texts = self._bare_numbers
            is_number = pc.match_substring_regex(texts, spellings.number(decimal))
            texts = pc.if_else(is_number, texts, _NO_TEXT)
            for grouping in ("," if decimal == "." else ".", " ", "'"):
                texts = pc.replace_substring(texts, grouping, "")
            self._parsed[decimal] = _floats(
                pc.replace_substring(texts, ",", ".").cast(pa.float64())
            )
        return self._parsed[decimal]

    @cached_property
    def _bare_numbers(self) -> pa.Array:
        """The distinct cells without currencies, and with any minus sign in front."""
        texts = _replace_matching(self.distinct[1], r"[^\P{Nd}0-9]", _with_ascii_digits)
        is_decorated = pc.match_substring_regex(texts, r"[^\d.,].*\d|\d.*[^\d.,]")
        if not is_decorated.true_count:
            return texts
        bare = texts.filter(is_decorated)
        for pattern, replacement in spellings.decorations():
            bare = pc.replace_substring_regex(bare, pattern, replacement)
        return pc.replace_with_mask(texts, is_decorated, bare)

    def dates(self, day_first: bool) -> Array:
        """Days since 1970. NaN where a cell is missing, or is not a date in this order."""
        if self._iso_dates is not None:
            return self._iso_dates
        if self._are_words:
            return np.full(len(self.array), np.nan)
        texts = self.distinct[1]
        if day_first not in self._parsed:
            is_date = pc.match_substring_regex(texts, spellings.date())
            self._parsed[day_first] = days = np.full(len(texts), np.nan)
            if is_date.true_count:
                days[_mask(is_date)] = _days(texts.filter(is_date), day_first)
            if (is_serial := pc.match_substring_regex(texts, spellings.SERIAL_DATE)).true_count:
                serials = pc.replace_substring(texts.filter(is_serial), ",", ".").cast("double")
                seconds = ((_floats(serials) - _SERIAL_OF_1970) * _DAY_SECONDS).round()
                days[_mask(is_serial)] = seconds / _DAY_SECONDS
        return np.where(self.present, self._for_rows(self._parsed[day_first]), np.nan)

    def utc_offsets(self) -> Array:
        """In minutes, for the times that are written with one. NaN for other cells."""
        if self.is_plain or self.has_iso_dates:
            return np.full(len(self.array), np.nan)
        found = pc.extract_regex(self.distinct[1], spellings.UTC_OFFSET)
        sign, hours, minutes = (pc.struct_field(found, index) for index in range(3))
        hours, minutes = (_floats(pc.utf8_lpad(n, 1, "0").cast("double")) for n in (hours, minutes))
        is_behind = _mask(pc.equal(sign, "-").fill_null(False))
        return self._for_rows(np.where(is_behind, -1, 1) * (60 * hours + minutes))

    def year_last_dates(self) -> list[str]:
        """The distinct cells such as 01/02/2024."""
        is_other = self.is_plain or self.has_iso_dates
        return [] if is_other else self.distinct_matching(spellings.YEAR_LAST)

    def matching(self, pattern: str) -> Array:
        """Whether each row's cell matches a regular expression."""
        if self.is_plain and not self.is_numeric:
            return _mask(pc.match_substring_regex(self.array, pattern).fill_null(False))
        return self._for_rows(_mask(pc.match_substring_regex(self.distinct[1], pattern)))

    def _for_rows(self, values: Array) -> Array:
        """From a value for each distinct cell."""
        is_uniform = len(values) and np.array_equal(values[1:], values[:-1], equal_nan=True)
        return np.full(len(self.array), values[0]) if is_uniform else values[self.distinct[0]]

    def distinct_matching(self, pattern: str) -> list[str]:
        texts = self.distinct[1]
        return list(texts.filter(pc.match_substring_regex(texts, pattern)).to_pylist())

    def zero_padded(self) -> list[str]:
        """Some of the cells that are whole numbers with leading zeros, if there are any."""
        if self._plain is None:
            return self.distinct_matching(r"^0\d+$")
        rows = np.flatnonzero((self._plain == np.floor(self._plain)) & (self._plain != 0))
        if self.is_numeric or not len(rows):
            return []
        texts = self.array.take(rows)
        texts = texts.filter(pc.starts_with(texts, "0"))[:_CELLS_TO_TRY]
        return [text for text in texts.to_pylist() if text.isdigit()]

    @cached_property
    def has_points(self) -> bool:
        """Whether any cell that is text, and not missing, has a point in it."""
        if self._plain is None:
            return bool((self.matching(r"\.") & self.present).any())
        if self.is_numeric:
            return False
        is_fraction = self._plain[:_CELLS_TO_TRY] > np.floor(self._plain[:_CELLS_TO_TRY])
        return bool(is_fraction.any() or pc.match_substring(self.array, ".").true_count)

    @cached_property
    def has_commas(self) -> bool:
        return not self.is_plain and bool((self.matching(",") & self.present).any())

    def __getitem__(self, row: int) -> str:
        return clean_text(cell_text(self.array[int(row)].as_py()))


def cell_text(value: object) -> str:
    """A float that is too large to be exact keeps its exponent, and gains no made-up digits."""
    is_rounded = isinstance(value, float) and abs(value) > _LARGEST_EXACT_FLOAT
    return str(value) if is_rounded else as_text(value)


def _cast(texts: pa.Array, to: pa.DataType) -> pa.Array | None:
    """None unless Arrow can read every cell."""
    # Failing is slow, so fail early.
    first = texts[0].as_py() if len(texts) else None
    if first and first[0].isalpha() and first.lower() not in spellings.MISSING:
        return None
    if len(texts) > 100 * _CELLS_TO_TRY and _cast(texts[:_CELLS_TO_TRY], to) is None:
        return None
    is_missing = pc.is_in(texts, _COMMONLY_MISSING)
    if is_missing.true_count:
        texts = pc.if_else(is_missing, _NO_TEXT, texts)
    try:
        return texts.cast(to)
    except pa.ArrowInvalid:
        return None


def _days(dates: pa.Array, day_first: bool) -> Array:
    for pattern, replacement in spellings.date_rewrites(day_first):
        dates = pc.replace_substring_regex(dates, pattern, replacement)
    moments = pd.to_datetime(dates.to_pandas(), format="ISO8601", errors="coerce", utc=True)
    microseconds = moments.dt.tz_localize(None).to_numpy("datetime64[us]")
    seconds = np.where(np.isnat(microseconds), np.nan, microseconds.astype(np.int64) / 1e6)
    rest = np.flatnonzero(np.isnan(seconds))
    seconds[rest] = [_seconds(text) for text in dates.take(rest).to_pylist()]
    return seconds / _DAY_SECONDS


def _seconds(text: str) -> float:
    """For what is not ISO 8601. A date in digits has its month before its day by now."""
    month = re.match(r"(?:\d{4}-)?(\d\d?)[/-]\d", text)
    if not (month and int(month[1]) > 12):  # dateutil would swap them.
        with suppress(ValueError, OverflowError):
            if "-W" in text:
                return datetime.fromisoformat(text).replace(tzinfo=UTC).timestamp()
            moment: datetime = parser.parse(text, default=datetime(1970, 1, 1))
            return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    return np.nan


def _replace_matching(texts: pa.Array, pattern: str, function: Any) -> pa.Array:
    """With a Python function applied to only those texts that need it."""
    needs_it = pc.match_substring_regex(texts, pattern)
    changed = [function(text) for text in texts.filter(needs_it).to_pylist()]
    return pc.replace_with_mask(texts, needs_it, _strings(changed)) if changed else texts


def _with_ascii_digits(text: str) -> str:
    return "".join(str(unicodedata.decimal(letter, letter)) for letter in text)


def _strings(texts: Collection[str]) -> pa.Array:
    return pa.array(list(texts), pa.string())


def _finite(values: Array) -> Array:
    is_infinite = np.isinf(values)
    return np.where(is_infinite, np.nan, values) if is_infinite.any() else values


def _mask(array: pa.Array) -> Array:
    return np.asarray(array.to_numpy(zero_copy_only=False), bool)


def _floats(array: pa.Array) -> Array:
    return np.asarray(array.to_numpy(zero_copy_only=False), float)

"""A table from a file or a data frame, which can say where each of its cells came from."""

import gzip
import io
import re
import unicodedata
import zlib
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import pandas as pd

from ..errors import ConfigError, DataError, did_you_mean
from .delimited import Row, read_rows

_ROWS_ABOVE_A_HEADER = 50
_INVISIBLE = re.compile(r"\x1b\[[\d;]*m|[\u200b\ufeff]")
_TOTAL = re.compile(r"((grand )?totals?|sum|summe|average):?", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class Reading:
    """What a file cannot always tell of itself."""

    encoding: str | None = None
    decimal: Literal[".", ","] | None = None
    day_first: bool | None = None
    missing: Sequence[str] = ()
    is_a_habit: bool = False
    """It is that of the training data, and so counts only where this file leaves a doubt."""


@dataclass(frozen=True, eq=False)
class Table:
    name: str
    frame: pd.DataFrame
    """Its index is each row's line in the file, or its place in a table that has no lines."""
    reading: Reading
    separator: str | None = None

    def find(self, wanted: str) -> str | None:
        """The column of that name or, failing that, the only one that is spelt much like it."""
        if wanted in self.frame.columns:
            return wanted
        alike = [each for each in self.frame.columns if folded(each) == folded(wanted)]
        return alike[0] if len(alike) == 1 else None

    def column(self, wanted: str, setting: str) -> str:
        if (found := self.find(wanted)) is None:
            hint = did_you_mean(wanted, self.frame.columns)
            raise ConfigError(f"{self.name} has no column {wanted}, which {setting} names. {hint}")
        return found

    def error(self, column: str, row: object, problem: str) -> DataError:
        unit = "line" if self.separator else "row"
        return DataError(f"{self.name}, {unit} {row}, column {column}: {problem}")


def cleaned(text: str) -> str:
    """Text without the differences that nobody sees."""
    return " ".join(unicodedata.normalize("NFKC", _INVISIBLE.sub("", text)).split())


def folded(name: str) -> str:
    """Equal for names that differ only in letter case and in how their words are joined."""
    return re.sub(r"[\s_.-]+", "", cleaned(name).casefold()) or name


def from_frame(frame: pd.DataFrame, name: str, reading: Reading) -> Table:
    names = _checked_names(map(str, frame.columns), name)
    return Table(name, frame.set_axis(names, axis=1).set_axis(range(1, len(frame) + 1)), reading)


def read_table(file: Path, reading: Reading, expected: Sequence[str]) -> Table:
    """A CSV, TSV or Parquet file. Its header is the first full row with an `expected` name."""
    name, content = file.name, _content(file)
    if content.startswith(b"PAR1"):
        try:
            return from_frame(pd.read_parquet(io.BytesIO(content)), name, reading)
        except (ValueError, OSError) as error:
            raise DataError(f"{file} is a damaged Parquet file: {error}") from error
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise DataError(f"{file} is a workbook or a zip file. Save the sheet as CSV.")
    rows, separator = read_rows(
        content, name, None if reading.is_a_habit and _is_utf8(content) else reading.encoding
    )
    if not rows:
        raise DataError(f"{file} is empty. It needs a header and rows.")
    start = _header_at(rows[:_ROWS_ABOVE_A_HEADER], expected)
    header, body = rows[start], rows[start + 1 :]
    if not body:
        raise DataError(f"{file} has a header on line {header.line}, and no rows below it.")
    frame = _framed(header, body, name)
    _refuse_totals(frame, name)
    return Table(name, frame, reading, separator)


def _is_utf8(content: bytes) -> bool:
    return content.decode(errors="replace").encode() == content


def _content(file: Path) -> bytes:
    try:
        content = file.read_bytes()
    except OSError as error:
        raise ConfigError(f"{file} cannot be read: {error.strerror}. Check the path.") from error
    try:
        return gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"{file} is a damaged gzip file: {error}.") from error


def _header_at(rows: Sequence[Row], expected: Sequence[str]) -> int:
    filled = [sum(map(bool, map(str.strip, row.cells))) for row in rows]
    full = [index for index, count in enumerate(filled) if 2 * count > max(filled)]
    names = set(map(folded, expected))
    return next((index for index in full if names & set(map(folded, rows[index].cells))), full[0])


def _framed(header: Row, body: Sequence[Row], name: str) -> pd.DataFrame:
    named = max(index for index, cell in enumerate(header.cells) if cell.strip()) + 1
    for line, cells in body:
        if len(cells) < named or any(map(str.strip, cells[named:])):
            raise DataError(
                f"{name}, line {line}: there are {len(cells)} cells, and the header on line "
                f"{header.line} names {named}. Mend or delete the line. A cell that holds the "
                "separator needs quotes."
            )
    names = _checked_names(header.cells[:named], name)
    lines = [row.line for row in body]
    return pd.DataFrame([row.cells[:named] for row in body], lines, names, dtype=object)


def _checked_names(given: Iterable[str], name: str) -> list[str]:
    names = [cleaned(each) or f"unnamed {place}" for place, each in enumerate(given, 1)]
    if twice := [each for each, count in Counter(names).items() if count > 1]:
        raise DataError(f"{name} has two columns named {twice[0]}. Rename one, or add a header.")
    return names


def _refuse_totals(frame: pd.DataFrame, name: str) -> None:
    last = frame.iloc[-1]
    # Elsewhere in a full row, such a word is a category.
    for column, cell in (last[:1] if all(map(str.strip, last)) else last).items():
        if _TOTAL.fullmatch(cell.strip()) and (frame[column] == cell).sum() == 1 < len(frame):
            raise DataError(
                f"{name}, line {frame.index[-1]}, column {column}: {cell.strip()} looks like a row "
                "of totals, which is not an example. Delete the line."
            )

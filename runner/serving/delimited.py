"""The rows of a CSV or TSV file, however it was saved."""

import codecs
import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from ..errors import ConfigError, DataError

_SEPARATORS = ",;\t|"
_ROWS_TO_SNIFF = 200
_LONGEST_CELL = 1 << 24
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_EXCELS_HINT = re.compile(r'"?sep=(.)"?\s*[\r\n]')
# Western text has accents here and there. Runs of them are another script, misread.
_NOT_WESTERN = re.compile(rb"[\x80-\xff]{4}|[\x81\x8d\x8f\x90\x9d]")


class Row(NamedTuple):
    line: int
    cells: list[str]


def read_rows(content: bytes, name: str, encoding: str | None) -> tuple[list[Row], str]:
    """The rows that hold anything, and the separator between their cells."""
    csv.field_size_limit(_LONGEST_CELL)
    text = _decoded(content, name, encoding).replace("\0", "")
    hint = _EXCELS_HINT.match(text)
    separator = hint[1] if hint else max(_SEPARATORS, key=lambda each: _regularity(text, each))
    text = re.sub(rf'" +(?=[{re.escape(separator)}\r\n]|$)', '"', text)  # Spaces after a quote.
    return list(_rows(text, separator, name))[bool(hint) :], separator


def _decoded(content: bytes, name: str, asked: str | None) -> str:
    encoding = next((each for mark, each in _MARKS.items() if content.startswith(mark)), None)
    head = content[:1000]
    if encoding is None and 4 * head.count(0) > len(head):
        encoding = "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
    try:
        return content.decode(encoding or asked or "utf-8")
    except LookupError:
        raise ConfigError(f"data.encoding={asked} is unknown. Try cp1251 or shift_jis.") from None
    except UnicodeError as error:
        strange = _NOT_WESTERN.search(content)
        if not (encoding or asked or strange):
            return content.decode("cp1252")
        line = content.count(b"\n", 0, strange.start() if strange else getattr(error, "start", 0))
        raise DataError(
            f"{name}, line {line + 1}: this is not {encoding or asked or 'UTF-8 or Windows-1252'} "
            "text. Save the file as UTF-8, or name its encoding with data.encoding."
        ) from error


def _regularity(text: str, separator: str) -> tuple[int, int]:
    """How many of the first rows a separator cuts into equally many cells, and into how many."""
    reader = csv.reader(
        io.StringIO(text[: 1 << 20], ""), delimiter=separator, skipinitialspace=True
    )
    widths = Counter(len(row) for row in itertools.islice(reader, _ROWS_TO_SNIFF) if len(row) > 1)
    return max(((count, width) for width, count in widths.items()), default=(0, 0))


def _rows(text: str, separator: str, name: str) -> Iterator[Row]:
    reader = csv.reader(
        io.StringIO(text, ""), delimiter=separator, skipinitialspace=True, strict=True
    )
    line = 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)) and not cells[0].startswith("```"):
                yield Row(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise DataError(
            f"{name}, line {line}: a quoted cell is not closed properly ({error}). Inside quotes, "
            'write a quote twice: "".'
        ) from error

"""Text with separators between its cells, cut into columns a block at a time."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import IO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..errors import DataError
from .cells import Array
from .headers import ROWS_TO_LOOK_AT, Layout, Row, find_layout
from .spellings import cleaned, folded
from .tables import Reading, Table

_SEPARATORS = ",;\t|"
_ROWS_TO_SNIFF = 200
_LONGEST_CELL = 1 << 24
_CELLS_TO_GLANCE_AT = 8
_BLOCK = 1 << 22
_EXCELS_HINT = re.compile(r'"?sep=(.)"?[^\S\n]*\n')


class _Block(NamedTuple):
    rows: pa.ListArray
    lines: Array


def read_delimited(
    text: IO[str], name: str, reading: Reading, expected: Sequence[str]
) -> Iterator[Table]:
    """The table in pieces, in order."""
    csv.field_size_limit(_LONGEST_CELL)
    start = _next_lines(text)
    hint = _EXCELS_HINT.match(start)
    separator = hint[1] if hint else _separator(start[: 1 << 20], reading, expected)
    blocks = _blocks(f"\n{start[hint.end() :]}" if hint else start, text, separator, name)
    first = next(blocks, None)
    head = list(itertools.islice(_rows(first), ROWS_TO_LOOK_AT + (reading.header or 0)))
    layout = find_layout(head, name, reading, expected)
    notes = layout.notes if separator != " " else ["spaces between cells", *layout.notes]
    is_empty = True
    for block in itertools.chain([first] if first else [], blocks):
        arrays, lines = _columns(block, layout, name, reading.rules)
        if len(lines):
            is_empty = False
            rest = {"separator": separator, "notes": notes, "is_headless": not layout.header}
            yield Table.of(name, arrays, lines, reading, **rest)
    if is_empty:
        raise DataError(f"{name} has a header, and no rows below it.")


def _next_lines(text: IO[str]) -> str:
    return (text.read(_BLOCK) + text.readline()).replace("\0", "")


def _separator(sample: str, reading: Reading, expected: Sequence[str]) -> str:
    def widths(separator: str) -> list[int]:
        lines = io.StringIO(re.sub(r" +$", "", sample, flags=re.M) if separator == " " else sample)
        rows = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        return [len(row) for row in itertools.islice(rows, _ROWS_TO_SNIFF)]

    def regularity(separator: str) -> tuple[int, int]:
        """How many rows it cuts into equally many cells, and into how many."""
        counts = Counter(width for width in widths(separator) if width > 1)
        return max(((count, width) for width, count in counts.items()), default=(0, 0))

    best = max(_SEPARATORS, key=regularity)
    top = sample.lstrip().partition("\n")[0]
    # Spaces are everywhere, so they separate only where nothing else could.
    is_one_name = folded(top.strip('"')) in map(folded, expected)
    if reading.rules == 1 or is_one_name or best in top or f"{best} " in sample:
        return best
    return " " if regularity(" ")[0] > regularity(best)[0] else best


def _blocks(block: str, text: IO[str], separator: str, name: str) -> Iterator[_Block]:
    line = 1
    while block:
        if '"' in block or separator == " ":
            rows, lines, line = _split_quoted(block, text, separator, name, line)
        else:
            whole_lines = pc.split_pattern(pa.array([block.removesuffix("\n")]), "\n").values
            rows = pc.split_pattern(whole_lines, separator)
            lines, line = np.arange(line, line + len(rows)), line + len(rows)
        yield _Block(rows, lines)
        block = _next_lines(text)


def _split_quoted(
    block: str, text: IO[str], separator: str, name: str, line: int
) -> tuple[pa.ListArray, Array, int]:
    """The rows, their lines, and the next line. A quoted cell may run on past the block."""
    ends = "" if separator == " " else re.escape(separator)
    spaces_after_a_quote = re.compile(rf'" +(?=[{ends}\n]|$)')
    own = io.StringIO(spaces_after_a_quote.sub('"', block)).readlines()
    further = (spaces_after_a_quote.sub('"', more.replace("\0", "")) for more in text)
    # Unlike Arrow's reader, this one takes rows of any width and spaces before a quote.
    reader = csv.reader(
        itertools.chain(own, further), delimiter=separator, skipinitialspace=True, strict=True
    )
    rows, lines = [], []
    try:
        while reader.line_num < len(own):
            lines.append(line + reader.line_num)
            rows.append(tuple(next(reader)) or ("",))
    except csv.Error as error:
        raise DataError(
            f"{name}, line {lines[-1]}: a quoted cell is not closed properly ({error}). Inside "
            'quotes, write a quote twice: "".'
        ) from error
    return pa.array(rows, pa.list_(pa.string())), np.array(lines), line + reader.line_num


def _rows(block: _Block | None) -> Iterator[Row]:
    for line, row in zip(block.lines, block.rows, strict=True) if block else ():
        if not _is_blank(cells := row.values.to_pylist()):
            yield Row(int(line), cells)


def _is_blank(cells: Sequence[str]) -> bool:
    return not any(map(str.strip, cells)) or cells[0].lstrip(" ").startswith("```")


def _columns(
    block: _Block, layout: Layout, name: str, rules: int
) -> tuple[dict[str, pa.Array], Array]:
    """The block's examples by column, and their lines."""
    cells, offsets, width = block.rows.values, block.rows.offsets.to_numpy(), len(layout.names)
    starts, widths = offsets[:-1], np.diff(offsets)
    is_kept = block.lines >= layout.first_line
    header = [cleaned(cell) for cell in layout.header.cells] if layout.header else []
    for index in np.flatnonzero(is_kept & _are_odd(cells, starts, widths, width, header)):
        row = cells[starts[index] : offsets[index + 1]].to_pylist()
        if _is_blank(row) or (rules > 1 and _repeats(row, header)):
            is_kept[index] = False
        elif len(row) < width or any(map(str.strip, row[width:])):
            other = f"the header on line {layout.header.line}" if layout.header else "the table"
            raise DataError(
                f"{name}, line {block.lines[index]}: there are {len(row)} cells, and {other} has "
                f"{width}. Correct or delete the line. Quote a cell that holds the separator."
            )
    starts, count = starts[is_kept], int(is_kept.sum())
    by_column = cells.take((starts + np.arange(width, dtype=starts.dtype)[:, None]).ravel())
    arrays = {key: by_column.slice(i * count, count) for i, key in enumerate(layout.names)}
    return arrays, block.lines[is_kept]


def _are_odd(
    cells: pa.Array, starts: Array, widths: Array, width: int, header: Sequence[str]
) -> Array:
    """Which rows need a closer look: those that may be blank, a header, too short or too long."""

    def match(rows: Array, offset: int, pattern: str) -> Array:
        found = cells.take(starts[rows] + np.minimum(offset, widths[rows] - 1))
        return np.asarray(pc.match_substring_regex(found, pattern).to_numpy(zero_copy_only=False))

    is_odd, rows = widths < width, np.arange(len(starts))
    for offset in range(min(width, _CELLS_TO_GLANCE_AT)):
        name = rf"|\Q{header[offset]}\E" if offset < len(header) else ""
        rows = rows[match(rows, offset, rf'^[\s\pZ\x{{feff}}"]*(```.*{name}|)[\s\pZ"]*$')]
    is_odd[rows] = True
    for offset in range(width, widths.max()):
        rows = np.flatnonzero(~is_odd & (widths > offset))
        is_odd[rows] = ~match(rows, offset, r"^\s*$")
    return is_odd


def _repeats(row: Sequence[str], header: Sequence[str]) -> bool:
    """Files that were joined end to end each bring their header."""
    pairs = zip(row, header, strict=False)
    return len(row) == len(header) > 1 and all(cleaned(a).strip('"') == b for a, b in pairs)

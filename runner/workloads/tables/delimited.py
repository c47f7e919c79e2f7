"""Text with separators between its cells, cut into columns a block at a time."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from typing import IO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from runner.errors import DataError
from runner.serving.cells import clean_text, fold_name
from runner.workloads.tables.cells import Array
from runner.workloads.tables.headers import ROWS_TO_LOOK_AT, FileRow, TableLayout, find_layout
from runner.workloads.tables.table import ReadOptions, Table

_SEPARATORS = ",;\t|"
_ROWS_TO_SNIFF = 200
_LONGEST_CELL = 1 << 24
_CELLS_TO_GLANCE_AT = 8
_BLOCK = 1 << 23
_EXCELS_HINT = re.compile(r'"?sep=(.)"?[^\S\n]*\n')


class _Block(NamedTuple):
    """Some rows. A row's cells are `stride` apart among `cells`, from its start on."""

    cells: pa.Array
    starts: Array
    widths: Array
    stride: int
    lines: Array
    next_line: int

    def row(self, index: int) -> list[str]:
        indices = self.starts[index] + self.stride * np.arange(self.widths[index])
        return list(self.cells.take(indices).to_pylist())

    def match(self, rows: Array, column: int, pattern: str) -> Array:
        """For a row that is too short, its last cell stands in."""
        indices = self.starts[rows] + self.stride * np.minimum(column, self.widths[rows] - 1)
        found = pc.match_substring_regex(self.cells.take(indices), pattern)
        return np.asarray(found.to_numpy(zero_copy_only=False))


def read_delimited(
    text: IO[str], name: str, options: ReadOptions, expected: Sequence[str]
) -> Iterator[Table]:
    """The table in pieces, in order."""
    csv.field_size_limit(_LONGEST_CELL)
    start = _next_lines(text)
    hint = _EXCELS_HINT.match(start)
    separator = hint[1] if hint else _guess_separator(start[: 1 << 20], options, expected)
    blocks = _blocks(f"\n{start[hint.end() :]}" if hint else start, text, separator, name)
    first = next(blocks, None)
    head = list(
        itertools.islice(_rows(first) if first else (), ROWS_TO_LOOK_AT + (options.header or 0))
    )
    layout = find_layout(head, name, options, expected)
    notes = layout.notes if separator != " " else ["spaces between cells", *layout.notes]
    is_empty = True
    for block in itertools.chain([first] if first else [], blocks):
        arrays, lines = _columns(block, layout, name)
        if len(lines):
            is_empty = False
            rest = {"separator": separator, "notes": notes, "is_headless": not layout.header}
            yield Table.of(name, arrays, lines, options, **rest)
    if is_empty:
        raise DataError(f"{name} has a header, and no rows below it.")


def _next_lines(text: IO[str]) -> str:
    return (text.read(_BLOCK) + text.readline()).replace("\0", "")


def _guess_separator(sample: str, options: ReadOptions, expected: Sequence[str]) -> str:
    @cache
    def split(separator: str) -> list[list[str]]:
        if separator not in sample:
            return []
        lines: Iterator[str] = io.StringIO(sample)
        if separator == " ":
            lines = (re.sub(r" +$", "", line) for line in lines)
        rows = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        return [row for row in itertools.islice(rows, _ROWS_TO_SNIFF) if len(row) > 1]

    def regularity(separator: str) -> tuple[int, int]:
        """How many rows it cuts into equally many cells, and into how many."""
        counts = Counter(map(len, split(separator)))
        return max(((count, width) for width, count in counts.items()), default=(0, 0))

    # Quoted cells of many lines can make another separator look the more regular.
    names = {name for name in expected if not name.isdigit()}
    in_header = [one for one in _SEPARATORS if any(names.intersection(row) for row in split(one))]
    best = max(in_header or _SEPARATORS, key=regularity)
    top = sample.lstrip().partition("\n")[0]
    # Spaces are everywhere, so they separate only where nothing else could.
    is_one_name = " " not in top.strip() or fold_name(top.strip('"')) in map(fold_name, expected)
    if is_one_name or best in top or f"{best} " in sample:
        return best
    return " " if regularity(" ")[0] > regularity(best)[0] else best


def _blocks(lines: str, text: IO[str], separator: str, name: str) -> Iterator[_Block]:
    line = 1
    while lines:
        block = _parse_regular(lines, separator, line) or _parse_irregular(
            lines, text, separator, name, line
        )
        yield block
        lines, line = _next_lines(text), block.next_line


def _parse_regular(block: str, separator: str, line: int) -> _Block | None:
    """By Arrow, if each line is a row, all are equally wide, and quotes are only around cells."""
    if separator == " " or not separator.isascii():
        return None
    content = block.encode()
    if b'"' in content:
        mark = rf"\x{ord(separator):02x}"
        cell = rf'(?:"(?:[^"\n]|"")*"|[^"\n{mark}]*)'
        if not pc.match_substring_regex(content, rf"^{cell}(?:[{mark}\n]{cell})*$").as_py():
            return None
    width = len(next(csv.reader([block.partition("\n")[0]], delimiter=separator))) or 1
    names = list(map(str, range(width)))
    try:
        table = pyarrow.csv.read_csv(
            pa.py_buffer(content),
            pyarrow.csv.ReadOptions(
                use_threads=False, block_size=len(content) + 1, column_names=names
            ),
            pyarrow.csv.ParseOptions(delimiter=separator, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(
                check_utf8=False, column_types=dict.fromkeys(names, pa.string())
            ),
        )
    except pa.ArrowInvalid:
        return None
    cells = pa.concat_arrays([chunk for column in table.columns for chunk in column.chunks])
    rows = np.arange(count := len(table))
    return _Block(cells, rows, np.full(count, width), count, line + rows, line + count)


def _parse_irregular(block: str, text: IO[str], separator: str, name: str, line: int) -> _Block:
    """Rows of any width, with spaces around quotes. A quoted cell may run on past the block."""
    ends = "" if separator == " " else re.escape(separator)
    spaces_after_a_quote = re.compile(rf'" +(?=[{ends}\n]|$)')
    own = io.StringIO(spaces_after_a_quote.sub('"', block)).readlines()
    further = (spaces_after_a_quote.sub('"', more.replace("\0", "")) for more in text)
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
    lists = pa.array(rows, pa.list_(pa.string()))
    offsets, next_line = lists.offsets.to_numpy(), line + reader.line_num
    return _Block(lists.values, offsets[:-1], np.diff(offsets), 1, np.array(lines), next_line)


def _rows(block: _Block) -> Iterator[FileRow]:
    for index, line in enumerate(block.lines):
        if not _is_blank(cells := block.row(index)):
            yield FileRow(int(line), cells)


def _is_blank(cells: Sequence[str]) -> bool:
    return not any(map(str.strip, cells)) or cells[0].lstrip(" ").startswith("```")


def _columns(block: _Block, layout: TableLayout, name: str) -> tuple[dict[str, pa.Array], Array]:
    """The block's examples by column, and their lines."""
    width, is_kept = len(layout.names), block.lines >= layout.first_line
    header = [clean_text(cell) for cell in layout.header.cells] if layout.header else []
    for index in np.flatnonzero(is_kept & _are_odd(block, width, header)).tolist():
        row = block.row(index)
        is_rule = len(row) < width and not any(map(str.isalnum, "".join(row)))  # Such as ***.
        if is_rule or _is_blank(row) or _repeats(row, header):
            is_kept[index] = False
        elif len(row) < width or any(map(str.strip, row[width + layout.spare :])):
            other = f"the header on line {layout.header.line}" if layout.header else "the table"
            raise DataError(
                f"{name}, line {block.lines[index]}: there are {len(row)} cells, and {other} has "
                f"{width + layout.spare}. Correct or delete the line. Quote a cell that holds the "
                "separator."
            )
    starts, cells = block.starts[is_kept], block.cells
    if (count := len(starts)) != block.stride or not is_kept.all():  # Or it is by column already.
        cells = cells.take((starts + block.stride * np.arange(width)[:, None]).ravel())
    arrays = {key: cells.slice(i * count, count) for i, key in enumerate(layout.names)}
    return arrays, block.lines[is_kept]


def _are_odd(block: _Block, width: int, header: Sequence[str]) -> Array:
    """Which rows need a closer look: those that may be blank, a header, too short or too long."""
    widths = block.widths
    is_odd, rows = widths < width, np.arange(len(widths))
    for column in range(min(width, _CELLS_TO_GLANCE_AT)):
        # The header's names have been cleaned, so only their plain letters are sure to match.
        name = re.sub(r"[^A-Za-z0-9]+", ".+", header[column]) if column < len(header) else ""
        rows = rows[block.match(rows, column, rf'^[\s\pZ\x{{feff}}"]*(```.*|{name}|)[\s\pZ"]*$')]
    is_odd[rows] = True
    for column in range(width, widths.max()):
        rows = np.flatnonzero(~is_odd & (widths > column))
        is_odd[rows] = ~block.match(rows, column, r"^\s*$")
    return is_odd


def _repeats(row: Sequence[str], header: Sequence[str]) -> bool:
    """Files that were joined end to end each bring their header."""
    pairs = zip(row, header, strict=False)
    return len(row) == len(header) > 1 and all(clean_text(a).strip('"') == b for a, b in pairs)

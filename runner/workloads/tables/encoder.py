"""Tables for a served model: a file or a data frame in, as batches of encoded rows."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from runner.serving.inputs import Encoder, Inputs, Request, join_views
from runner.serving.signature import Signature
from runner.workloads.tables.files import read_table, rereadable
from runner.workloads.tables.inputs import TableEncoding, encoded_pieces
from runner.workloads.tables.spellings import DECIMAL_MARKS
from runner.workloads.tables.table import Reading

_MOST_ROWS_IN_A_BATCH = 8192
_MOST_VALUES_IN_A_BATCH = 1 << 22


class TableEncoder(Encoder):
    reads_columns = True

    def batches(self, raw: Any, request: Request) -> Iterator[Inputs]:
        views = self.signature.views or [self.signature]
        is_read_again = len(views) > 1 and isinstance(raw, str | Path)
        with rereadable(Path(raw).expanduser()) if is_read_again else nullcontext(raw) as table:
            readers = (
                encoded_pieces(table, view.encoding, own.keep, own.warn, own.stated)
                for view, own in zip(views, request.for_views(len(views)), strict=True)
            )
            for pieces in zip(*readers, strict=True):
                kept, width = pieces[0][1], sum(encoded.width for encoded, _ in pieces)
                width = max(width, len(self.signature.classes))  # Each gets a column of the answer.
                size = min(_MOST_ROWS_IN_A_BATCH, 1 + _MOST_VALUES_IN_A_BATCH // width)
                for rows in (slice(start, start + size) for start in range(0, len(kept), size)):
                    yield Inputs(join_views([encoded[rows] for encoded, _ in pieces]), kept[rows])

    def column_widths(self) -> Iterator[tuple[str, str, int | None]]:
        table = TableEncoding.of(self.signature.encoding)
        if not table.embedded:
            yield from ((column.name, "inputs", column.width) for column in table.columns)
        for column in table.embedded:
            yield column.name, "inputs/numbers", int(column.kind in ("number", "date"))
            yield column.name, "inputs/codes", len(column.code_counts)
            yield column.name, "inputs/terms", column.length
            yield column.name, "inputs/term_weights", column.length

    def can_share_input_with(self, other: Signature) -> bool:
        return other.encoder == self.signature.encoder


def read_columns(
    file: Path, names: Sequence[str], numbers: Sequence[str], request: Request
) -> dict[str, Any]:
    """A table's cells, for a model of plain arrays that takes `names`, some of them `numbers`."""
    mark = DECIMAL_MARKS.get(request.stated.get("decimal"))
    reading = Reading(**{**request.stated, "decimal": mark}, trained=Reading())
    table = read_table(file, reading, [*names, *request.keep])
    for warning in table.warnings:
        request.warn(warning)
    first = next(iter(table.columns))
    if len(table.columns) == 1 and not (table.is_headless or table.find(names[0])):
        request.warn(
            f"the first line of {file}, {first!r}, is its header. If not, add --header false."
        )
    columns = {name: cells.array.to_pandas() for name, cells in table.columns.items()}
    if mark == ",":
        for name in filter(None, map(table.find, numbers)):
            columns[name] = columns[name].astype(str).str.replace(",", ".")
    return columns

"""Parsed tables, kept in the user's cache by their files' contents."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import feather

from runner.core.source import Split
from runner.datasets.cache import CacheError, Facts, cached
from runner.errors import ConfigError
from runner.utils.files import file_sha256
from runner.utils.terminal import console, say
from runner.workloads.tables.cells import Coded
from runner.workloads.tables.files import partitions, rereadable
from runner.workloads.tables.inputs import TableEncoding
from runner.workloads.tables.parsed import Declarations, ParsedTable, parse
from runner.workloads.tables.schema import Field, Values
from runner.workloads.tables.table import Reading

# Raise it whenever the same files and settings would be parsed differently.
_VERSION = 4
_MOST_BYTES = 2 << 30
_FILE = "table.feather"
_SLOW_BYTES = 10 << 20


def parsed_table(
    files: Mapping[Split, Sequence[Path]],
    reading: Reading,
    declared: Declarations,
    known: TableEncoding | None = None,
) -> ParsedTable:
    with ExitStack() as stack:
        files = {
            split: [stack.enter_context(rereadable(file)) for file in paths]
            for split, paths in files.items()
        }

        def parsed() -> ParsedTable:
            with _progress([file for paths in files.values() for file in paths]) as on_rows:
                return parse(files, reading, declared, known, on_rows)

        contents = {split: list(map(_identity, paths)) for split, paths in files.items()}
        key = [_VERSION, contents, asdict(reading), asdict(declared), known and asdict(known)]
        try:
            folder, facts = cached("tables", key, lambda draft: _save(parsed(), draft), _MOST_BYTES)
            return _load(folder, facts)
        except (CacheError, FileNotFoundError):  # Another process may have trimmed it.
            return parsed()


def _identity(file: Path) -> list[Any]:
    """The name is in messages, and a partition's folders are columns."""
    try:
        return [file_sha256(file), file.name, partitions(file)]
    except OSError as error:
        raise ConfigError(f"{file} cannot be read: {error.strerror}. Check the path.") from error


@contextmanager
def _progress(files: Sequence[Path]) -> Iterator[Callable[[int], object]]:
    size, done = sum(file.stat().st_size for file in files), 0
    if size < _SLOW_BYTES:
        yield lambda rows: None
        return
    what = files[0].name if len(files) == 1 else f"{len(files)} files"
    say(f"Reading {what} ({size / 1e6:,.0f} MB). The result is cached for later runs.")
    with console.status("Reading") as status:

        def advance(rows: int) -> None:
            nonlocal done
            done += rows
            status.update(f"Read {done:,} rows")

        yield advance


def _save(table: ParsedTable, folder: Path) -> Facts:
    columns = [_to_arrow(values) for values in (table.lines, *table.values.values())]
    stored = pa.table(columns, ["line", *table.values])
    feather.write_feather(stored, folder / _FILE, "uncompressed", chunksize=len(stored))
    facts = {key: value for key, value in vars(table).items() if key not in ("values", "lines")}
    return facts | {"schema": [field.stored() for field in table.schema.values()]}


def _load(folder: Path, facts: Facts) -> ParsedTable:
    schema = {field["name"]: Field(**field) for field in facts["schema"]}
    lines, *columns = (column.chunk(0) for column in feather.read_table(folder / _FILE).columns)
    values = dict(zip(schema, map(_from_arrow, columns), strict=True))
    return ParsedTable(**facts | {"schema": schema}, values=values, lines=lines.to_numpy())


def _to_arrow(values: Values) -> pa.Array:
    if isinstance(values, Coded):
        return pa.DictionaryArray.from_arrays(values.codes, values.names, mask=values.codes < 0)
    return pa.array(values)


def _from_arrow(column: pa.Array) -> Values:
    if isinstance(column, pa.DictionaryArray):
        return Coded(column.indices.fill_null(-1).to_numpy(), column.dictionary)
    return np.asarray(column)

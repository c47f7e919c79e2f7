"""What the sources that read tables share: their files, their format and their header's lists."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from runner.datasets.paths import matches
from runner.errors import DataError
from runner.workloads.tables.files import TABLES_HINT, skipped_tables, tables_in
from runner.workloads.tables.parsed import ParsedTable
from runner.workloads.tables.table import Reading

_MOST_NAMES_SHOWN = 30


def table_files(paths: Sequence[Path]) -> list[Path]:
    if not (files := [file for path in matches(paths) for file in tables_in(path)]):
        raise DataError(f"There is no table in {', '.join(map(str, paths))}. {TABLES_HINT}")
    return list(dict.fromkeys(files))


def skipped_files(*settings: Sequence[Path] | None) -> Iterator[str]:
    """Warnings of the tables that `table_files` leaves out of each setting's paths."""
    for paths in filter(None, settings):
        read = table_files(paths)
        for path in matches(paths):
            yield from skipped_tables(path, read)


def stored_reading(reading: Reading, table: ParsedTable) -> dict[str, Any]:
    """The training files' format, as `TableEncoding` reads it."""
    keys = ("missing", "encoding", "decimal", "day_first")
    stated = {key: getattr(reading, key) for key in keys}
    header = False if table.is_headless else None
    return stated | {"sheet": reading.sheet, "header": header, "names": table.names}


def first_names(names: Sequence[str]) -> str:
    hidden = len(names) - _MOST_NAMES_SHOWN
    return ", ".join(names[:_MOST_NAMES_SHOWN]) + (f" and {hidden} more" if hidden > 0 else "")

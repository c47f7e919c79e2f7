"""Opening a table's file, whatever its format, compression and encoding."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import re
import shutil
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import IO, Any, cast
from urllib.parse import unquote

import chardet
import pandas as pd
import pyarrow as pa
from python_calamine import CalamineError

from runner.errors import ConfigError, DataError, did_you_mean
from runner.serving.cells import as_text
from runner.serving.files import files_in, format_list
from runner.workloads.tables.delimited import read_delimited
from runner.workloads.tables.headers import ROWS_TO_LOOK_AT, FileRow, find_layout, names_any
from runner.workloads.tables.table import ReadOptions, Table, from_frame

_SUFFIXES = (".csv", ".tsv", ".csv.gz", ".tsv.gz", ".parquet")
"""What is read of a folder. `_OTHER_SUFFIXES` count in a folder that has none of these."""
_OTHER_SUFFIXES = (
    *(".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".jsonl", ".ndjson", ".jsonl.gz", ".pq"),
    *(f".{a}.{b}" for a in ("csv", "tsv", "jsonl") for b in ("bz2", "xz", "zst", "zip")),
)
TABLES_HINT = "A folder's tables end in .csv, .tsv, .parquet, .xlsx, .jsonl or the like."

_SAMPLE = 1 << 20
_DECOMPRESSORS: dict[bytes, Callable[[Path], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d1AY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    rb"\x28\xb5\x2f\xfd": lambda path: pa.input_stream(path, "zstd"),
}
_TAR_SUFFIXES = (".tar", ".tar.gz", ".tar.bz2", ".tar.xz")
_ZIP = b"PK\x03\x04"
_WORKBOOK = rb"\xd0\xcf\x11\xe0"
_NOT_READ = {
    rb"(?i)(\s*%.*\n)*\s*@relation\s": "an ARFF",
    rb"SQLite format": "an SQLite",
    rb"\x89HDF": "an HDF5",
    rb"ARROW1": "a Feather",
    rb"\x93NUMPY": "a NumPy",
    rb"\x80[\x02-\x05]": "a pickle",
    rb"\$FL[23]@": "an SPSS",
    rb"<stata_dta>": "a Stata",
    rb"RD[AX][23]\n|X\n\0\0": "an R data",
    rb"%PDF-": "a PDF",
    rb"(?i)\s*<(\?xml|!doctype|html|table)": "an XML or HTML",
}
_JSON = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
# Among all the encodings that chardet knows, it takes most short Western files for another.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
# Western text has accents here and there. Runs of them are another script, misread.
_NOT_WESTERN = re.compile(rb"[\x80-\xff]{4}")
_DAMAGE = (
    *(OSError, EOFError, ValueError, zlib.error, lzma.LZMAError, zipfile.BadZipFile),
    *(tarfile.TarError, CalamineError),
)


def list_tables(path: Path) -> list[Path]:
    """A folder's tables, or the file itself. A workbook beside a CSV file is most often a copy."""
    if not path.is_dir():
        return [path]
    return files_in(path, _SUFFIXES) or _other_tables(path)


def warn_of_skipped_tables(path: Path, read: Sequence[Path]) -> Iterator[str]:
    """A warning, if the path is a folder with tables other than those that are `read`."""
    if path.is_dir() and (skipped := sorted({*_other_tables(path)} - {*read})):
        heading = f"{path.name} has tables of another format, which are read only if you name them:"
        yield format_list(heading, [file.relative_to(path) for file in skipped])


def _other_tables(folder: Path) -> list[Path]:
    """Without the lock file that Excel keeps beside an open workbook."""
    return [file for file in files_in(folder, _OTHER_SUFFIXES) if not file.name.startswith("~$")]


def read_table(
    file: Path,
    options: ReadOptions,
    expected: Sequence[str],
    on_rows: Callable[[int], object] = lambda rows: None,
) -> Table:
    """All of a file. `on_rows` is told how many more rows have been read."""
    pieces = []
    for piece in read_pieces(file, options, expected):
        pieces.append(piece)
        on_rows(len(piece))
    first = pieces[0]
    if len(pieces) == 1:
        return first
    arrays = {
        name: pa.concat_arrays([piece.columns.pop(name).array for piece in pieces])
        for name in list(first.columns)
    }
    lines = pa.chunked_array([piece.lines for piece in pieces]).to_numpy()
    return replace(first, columns=Table.of("", arrays, lines, options).columns, lines=lines)


def read_pieces(file: Path, options: ReadOptions, expected: Sequence[str]) -> Iterator[Table]:
    """A file's rows, in order. Delimited text comes in pieces, and other formats whole."""
    try:
        with make_rereadable(file) as path:
            yield from _read_by_format(path, file, options, expected)
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise ConfigError(f"{file} cannot be read: {error.strerror}. Check the path.") from error
    except _DAMAGE as error:
        raise DataError(f"{file} is damaged, or is not one table: {error}") from error


@contextmanager
def make_rereadable(file: Path) -> Iterator[Path]:
    """The file or, since a pipe can be read only once, a copy of what came through it."""
    if not file.is_fifo():
        yield file
        return
    with tempfile.TemporaryDirectory() as folder:
        with file.open("rb") as pipe, (copy := Path(folder, file.name)).open("wb") as stream:
            shutil.copyfileobj(pipe, stream)
        yield copy


def _read_by_format(
    path: Path, file: Path, options: ReadOptions, expected: Sequence[str]
) -> Iterator[Table]:
    with _open_bytes(path) as stream:
        head = stream.read(4096)
        if head.startswith(b"PAR1"):
            yield _read_parquet(head + stream.read(), file, options)
            return
        if re.match(_WORKBOOK, head) or head.startswith(_ZIP):
            yield _read_workbook(head + stream.read(), file.name, options, expected)
            return
    if kind := next((kind for magic, kind in _NOT_READ.items() if re.match(magic, head)), None):
        raise DataError(f"{file} is {kind} file, which is not read. Save it as CSV or Parquet.")
    encoding = _detect_encoding(path, options)
    notes = [] if options.encoding or encoding.startswith("utf") else [f"{encoding} text"]
    try:
        with _open_bytes(path) as stream:
            text = io.TextIOWrapper(stream, encoding)
            if start := _JSON.match(head.decode(encoding, "ignore")):
                # pandas's own reader would guess at dates.
                records = json.load(text) if start[1] else map(json.loads, filter(str.strip, text))
                frame = pd.DataFrame(list(records))
                yield from_frame(frame, file.name, options, notes=notes)
                return
            for piece in read_delimited(text, file.name, options, expected):
                yield replace(piece, notes=[*notes, *piece.notes])
    except UnicodeError as error:
        with _open_bytes(path) as stream:
            before = stream.read().decode(encoding, "replace").partition("\ufffd")[0]
        raise _encoding_error(file.name, before.count("\n") + 1, encoding, options) from error


@contextmanager
def _open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """The file's bytes, decompressed."""
    with path.open("rb") as stream:
        head = stream.read(8)
    if path.name.lower().endswith(_TAR_SUFFIXES):
        with tarfile.open(path) as tar:
            files = [member.name for member in tar if member.isfile()]
            yield cast(IO[bytes], tar.extractfile(_only_file(files)))
    elif head.startswith(_ZIP) and not _is_workbook(path):
        with zipfile.ZipFile(path) as archive:
            files = [member.filename for member in archive.infolist() if not member.is_dir()]
            yield archive.open(_only_file(files))
    else:
        openers = (how for magic, how in _DECOMPRESSORS.items() if re.match(magic, head))
        opener: Callable[[Path], Any] = next(openers, partial(open, mode="rb"))
        with opener(path) as stream:
            yield stream


def _is_workbook(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        return not {"[Content_Types].xml", "mimetype"}.isdisjoint(archive.namelist())


def _only_file(names: Sequence[str]) -> str:
    if len(names) != 1:
        raise ValueError(f"it holds {len(names)} files. Unpack it.")
    return names[0]


def _detect_encoding(path: Path, options: ReadOptions) -> str:
    lines, sample = 1, b""
    with _open_bytes(path) as stream:
        # Plain ASCII tells nothing, so the sample is the first block that has anything else.
        while (sample := stream.read(_SAMPLE)) and sample.isascii() and b"\0" not in sample:
            lines += sample.count(b"\n")
        sample += stream.read(4)
    # chardet takes colour codes and padding for signs of a binary file.
    sample = sample.replace(b"\x1b", b" ").replace(b"\0" * 4, b" " * 4)
    found = chardet.detect(sample, include_encodings=_ENCODINGS, max_bytes=_SAMPLE)["encoding"]
    found = codecs.lookup(found or "utf-8").name
    if found in ("utf-8-sig", "utf-16", "utf-32"):  # A byte order mark leaves no doubt.
        return found
    trained = options.trained.encoding if options.trained and found == "cp1252" else None
    if stated := options.encoding or trained:
        try:
            return codecs.lookup(stated).name
        except LookupError:
            setting = options.setting("encoding")
            raise ConfigError(f"{setting}={stated} is unknown. Try cp1251 or shift_jis.") from None
    if found == "cp1252" and (strange := _NOT_WESTERN.search(sample)):
        line = lines + sample.count(b"\n", 0, strange.start())
        raise _encoding_error(path.name, line, "UTF-8 or Windows-1252", options)
    return found


def _encoding_error(name: str, line: int, encoding: str, options: ReadOptions) -> DataError:
    return DataError(
        f"{name}, line {line}: this is not {encoding} text. Save the file as UTF-8, or name its "
        f"encoding with {options.setting('encoding')}."
    )


def partitions(file: Path) -> dict[str, str]:
    """The columns that a Parquet file has in the names of its folders, such as `site=north`."""
    folders = takewhile(lambda folder: "=" in folder.name, file.absolute().parents)
    pairs = (unquote(folder.name).split("=", 1) for folder in folders)
    return {key: value.replace("__HIVE_DEFAULT_PARTITION__", "") for key, value in pairs}


def _read_parquet(content: bytes, file: Path, options: ReadOptions) -> Table:
    frame = pd.read_parquet(io.BytesIO(content))
    for key, value in partitions(file).items():
        if key not in frame.columns:
            frame[key] = value
    return from_frame(frame, file.name, options)


def _read_workbook(
    content: bytes, name: str, options: ReadOptions, expected: Sequence[str]
) -> Table:
    """The sheet that is asked for, or else the first that has an `expected` name."""
    as_written: Any = {"header": None, "dtype": object, "keep_default_na": False, "na_values": [""]}
    book = pd.ExcelFile(io.BytesIO(content), engine="calamine")
    sheets = pd.read_excel(book, None, **as_written)
    count = ROWS_TO_LOOK_AT + (options.header or 0)
    sheets = {title: sheet.dropna(how="all") for title, sheet in sheets.items()}
    heads = {title: _first_rows(sheet[:count]) for title, sheet in sheets.items()}
    usual = options.trained.sheet if options.trained else None
    if options.sheet is not None:
        numbered = {str(number): title for number, title in enumerate(sheets, 1)}
        title = options.sheet if options.sheet in sheets else numbered.get(options.sheet)
        if title is None:
            hint = did_you_mean(options.sheet, sheets)
            raise ConfigError(f"{name} has no sheet {options.sheet}. {hint}")
    else:
        fits = {key: any(names_any(row, expected) for row in heads[key]) for key in heads}
        title = max(sheets, key=lambda key: (key == usual, fits[key], len(heads[key]) > 1))
    layout = find_layout(heads[title], name, options, expected)
    sheet, width = sheets[title], len(layout.names)
    if sheet.loc[layout.first_line - 1 :].iloc[:, width:].notna().any(axis=None):
        raise DataError(f"{name}, sheet {title}: the last column has no name. Name or delete it.")
    if sheet.loc[layout.first_line - 1 :].isna().any(axis=None):
        merged = book.book.get_sheet_by_name(title).merged_cell_ranges
        _fill_merged(sheet, merged or (), layout.first_line - 1)
    sheet = sheet.iloc[:, :width].set_axis(layout.names, axis=1)
    body = sheet.loc[layout.first_line - 1 :]
    if layout.header:  # Sheets that were pasted together each bring theirs.
        body = body[(body.to_numpy() != sheet.loc[layout.header.line - 1].to_numpy()).any(axis=1)]
    notes = [f"sheet {title}", *layout.notes] if len(sheets) > 1 else layout.notes
    lines = body.index.to_numpy() + 1
    table = from_frame(body, name, options, lines, notes=notes, is_headless=not layout.header)
    if options.sheet is None and layout.header and title != usual:
        names = {*layout.header.cells} - {""}
        alike = [key for key in heads if any(names <= {*row.cells} for row in heads[key])]
        if others := [key for key in alike if key != title]:
            warning = (
                f"only the sheet {title} of {name} is read, and not {', '.join(others)}, with the "
                f"same columns. Choose one with {options.setting('sheet')}, or join them."
            )
            return replace(table, warnings=[warning])
    return table


def _fill_merged(sheet: pd.DataFrame, ranges: Iterable[Any], first_row: int) -> None:
    """A cell that is merged down several rows is stored in the first, and is meant for all."""
    for (top, left), (bottom, _) in ranges:
        if bottom > top >= first_row and top in sheet.index and left in sheet.columns:
            sheet.loc[top:bottom, left] = sheet.loc[top, left]


def _first_rows(sheet: pd.DataFrame) -> list[FileRow]:
    rows = [
        FileRow(index + 1, ["" if pd.isna(cell) else as_text(cell) for cell in cells])
        for index, *cells in sheet.itertuples()
    ]
    return [row for row in rows if any(map(str.strip, row.cells))]

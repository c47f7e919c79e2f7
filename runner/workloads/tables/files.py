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
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import groupby, takewhile
from pathlib import Path
from typing import IO, Any, cast
from urllib.parse import unquote

import chardet
import pandas as pd
import pyarrow as pa
from python_calamine import CalamineError

from runner.errors import ConfigError, DataError
from runner.serving.files import files_in, is_hidden
from runner.workloads.tables.delimited import read_delimited
from runner.workloads.tables.table import ReadOptions, Table, from_frame
from runner.workloads.tables.workbooks import read_workbook

_SUFFIXES = (".csv", ".tsv", ".csv.gz", ".tsv.gz", ".parquet")
"""What is read of a folder. So are `_OTHER_SUFFIXES`, but not together with these."""
_OTHER_SUFFIXES = (
    *(".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".jsonl", ".ndjson", ".jsonl.gz", ".pq"),
    *(f".{a}.{b}" for a in ("csv", "tsv", "jsonl") for b in ("bz2", "xz", "zst", "zip")),
)
TABLES_HINT = "A folder's tables end in .csv, .tsv, .parquet, .xlsx, .jsonl or the like."

_SAMPLE = 1 << 20
_LETTERS_FOR_A_STRAY_BYTE = 5
_DECOMPRESSORS: dict[bytes, Callable[[Path], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d1AY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    rb"\x28\xb5\x2f\xfd": lambda path: pa.input_stream(path, "zstd"),
}
_TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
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
    rb"(?s).{257}ustar[\0 ]": "a tar",
    rb"%PDF-": "a PDF",
    rb"(?i)\s*<(\?xml|!doctype|html|table)": "an XML or HTML",
}
_JSON = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
# Among all the encodings that chardet knows, it takes most short Western files for another.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_DAMAGE = (
    *(OSError, EOFError, ValueError, zlib.error, lzma.LZMAError, zipfile.BadZipFile),
    *(tarfile.TarError, CalamineError),
)


def list_tables(path: Path) -> list[Path]:
    """A folder's tables, or the file itself."""
    if not path.is_dir():
        return [path]
    usual = files_in(path, _SUFFIXES)
    # Excel keeps a lock file beside an open workbook.
    others = [file for file in files_in(path, _OTHER_SUFFIXES) if not file.name.startswith("~$")]
    if usual and others:
        first, second = (f"{files[0].parent}/*{files[0].suffix}" for files in (usual, others))
        raise DataError(
            f"{path} holds both {usual[0].name} and {others[0].name}, which may be more rows, a "
            f"copy or something else. Name the files to read: {first}, {second}, or both."
        )
    return usual or others


def read_tables(file: Path, options: ReadOptions, expected: Sequence[str]) -> Iterator[Table]:
    """All of a file. It is one table, unless several sheets of it are read."""
    for _, group in groupby(read_pieces(file, options, expected), lambda piece: piece.name):
        first, *_ = pieces = list(group)
        if len(pieces) > 1:
            arrays = {
                name: pa.concat_arrays([piece.columns.pop(name).array for piece in pieces])
                for name in list(first.columns)
            }
            lines = pa.chunked_array([piece.lines for piece in pieces]).to_numpy()
            first = replace(
                first, columns=Table.of("", arrays, lines, options).columns, lines=lines
            )
        yield first


def read_table(file: Path, options: ReadOptions, expected: Sequence[str]) -> Table:
    table, *others = read_tables(file, options, expected)
    if others:
        raise ConfigError(f"Only one sheet of {file.name} can be read here. Name it.")
    return table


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
            yield from read_workbook(head + stream.read(), file.name, options, expected)
            return
    if kind := next((kind for magic, kind in _NOT_READ.items() if re.match(magic, head)), None):
        raise DataError(f"{file} is {kind} file, which is not read. Save it as CSV or Parquet.")
    encoding = _detect_encoding(path, options)
    with _open_bytes(path) as stream:
        text = io.TextIOWrapper(stream, encoding, "replace")
        if start := _JSON.match(head.decode(encoding, "ignore")):
            # pandas's own reader would guess at dates, and make floats of long whole numbers.
            records = json.load(text) if start[1] else map(json.loads, filter(str.strip, text))
            pieces = iter([from_frame(pd.DataFrame(records, dtype=object), file.name, options)])
        else:
            pieces = read_delimited(text, file.name, options, expected)
        for piece in pieces:
            yield piece if encoding.startswith("utf") else replace(piece, encoding=encoding)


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
    """A Mac adds hidden files to every archive."""
    names = [name for name in names if not is_hidden(Path(name))]
    if len(names) != 1:
        raise ValueError(f"it holds {len(names)} files. Unpack it.")
    return names[0]


def _detect_encoding(path: Path, options: ReadOptions) -> str:
    with _open_bytes(path) as stream:
        # Plain ASCII tells nothing, so the sample is the first block that has anything else.
        blocks = iter(partial(stream.read, _SAMPLE), b"")
        sample = next((block for block in blocks if not block.isascii() or b"\0" in block), b"")
        sample += stream.read(4)
    sample = sample.replace(b"\0" * 4, b"")  # Padding is not text, and would pass for UTF-16.
    text = sample.decode(errors="replace")
    stray = text.count("\ufffd")
    if 0 < _LETTERS_FOR_A_STRAY_BYTE * stray < len(text) - len(text.encode("ascii", "ignore")):
        sample = text.encode()  # One garbled word does not make UTF-8 another encoding.
    found = chardet.detect(sample, include_encodings=_ENCODINGS, max_bytes=len(sample) + 1)
    name = codecs.lookup(found["encoding"] or "cp1252").name
    if name in ("utf-8-sig", "utf-16", "utf-32"):  # A byte order mark leaves no doubt.
        return name
    trained = options.trained.encoding if options.trained and name == "cp1252" else None
    try:
        return codecs.lookup(options.encoding or trained or name).name
    except LookupError as error:
        raise ConfigError(f"{options.setting('encoding')}: {error}. Try cp1251.") from None


def partitions(file: Path) -> dict[str, str]:
    """The columns that a Parquet file has in the names of its folders, such as `site=north`."""
    folders = takewhile(lambda folder: "=" in folder.name, file.absolute().parents)
    pairs = (unquote(folder.name).split("=", 1) for folder in folders)
    return {key: value.replace("__HIVE_DEFAULT_PARTITION__", "") for key, value in pairs}


def _read_parquet(content: bytes, file: Path, options: ReadOptions) -> Table:
    # By default, one missing value would make floats of a column of long whole numbers.
    frame = pd.read_parquet(io.BytesIO(content), dtype_backend="numpy_nullable")
    for key, value in partitions(file).items():
        if key not in frame.columns:
            frame[key] = value
    return from_frame(frame, file.name, options)

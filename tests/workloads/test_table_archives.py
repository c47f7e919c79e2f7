"""Tables that are compressed, or in an archive."""

import bz2
import gzip
import io
import lzma
import shutil
import zipfile

import pyarrow as pa
import pytest

from runner.errors import DataError
from runner.workloads.tables.files import read_table
from runner.workloads.tables.table import ReadOptions

SQUARES = [str(number**2) for number in range(3000)]
CONTENT = "".join(f"{square},Zoë\n" for square in ["square", *SQUARES]).encode()


def zipped(content, names=("t.csv",)):
    with zipfile.ZipFile(stream := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name in names:
            archive.writestr(name, content)
    return stream.getvalue()


def zstd(content):
    return pa.compress(content, "zstd", asbytes=True)


def squares(file):
    return read_table(file, ReadOptions(), ["square"]).columns["square"].to_text()


@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress, lzma.compress, zstd, zipped])
def test_a_compressed_table_is_read_whole_or_not_at_all(tmp_path, compress):
    file, content = tmp_path / "table", compress(CONTENT)
    file.write_bytes(content)
    assert squares(file) == SQUARES
    for size in (20, len(content) // 2, len(content) - 200, len(content) - 1):
        file.write_bytes(content[:size])
        with pytest.raises(DataError, match="is damaged"):
            squares(file)


@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress, lzma.compress, zstd])
def test_compressed_files_may_be_joined(tmp_path, compress):
    (file := tmp_path / "table").write_bytes(compress(CONTENT) * 2)
    assert squares(file) == SQUARES * 2


@pytest.mark.parametrize("kind", ["tar", "gztar", "zip"])
def test_an_archive_holds_one_file(tmp_path, kind):
    def archive():
        return tmp_path / shutil.make_archive(tmp_path / "archive", kind, tmp_path, "folder")

    (tmp_path / "folder").mkdir()
    (tmp_path / "folder/a.csv").write_bytes(CONTENT)
    (tmp_path / "folder/__MACOSX").mkdir()
    for added_by_a_mac in (".DS_Store", "._a.csv", "__MACOSX/._a.csv"):
        (tmp_path / "folder" / added_by_a_mac).write_bytes(b"\0\5\26\7")
    file = archive()
    assert squares(file) == SQUARES
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    with pytest.raises(DataError, match="is damaged"):
        squares(file)
    (tmp_path / "folder/b.csv").write_bytes(CONTENT)
    with pytest.raises(DataError, match="it holds 2 files"):
        squares(archive())

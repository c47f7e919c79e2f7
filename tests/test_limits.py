"""Past a stated limit, a file is refused by name, within a small allowance of memory."""

import gzip
import io
import resource
import struct
import tarfile
import zipfile
import zlib
from contextlib import contextmanager

import psutil
import pytest

from runner.artifacts import packages
from runner.config.compose import Composer
from runner.config.overrides import parse_overrides
from runner.datasets import tfrecords
from runner.errors import ConfigError, DataError
from runner.store.folder import Folder
from runner.workloads.go import sgf
from runner.workloads.images import images

ALLOWANCE = 150 << 20
LAUGHS = "a0: &a0 [ha, ha]\n" + "".join(
    f"a{level + 1}: &a{level + 1} [{', '.join([f'*a{level}'] * 9)}]\n" for level in range(12)
)


@contextmanager
def refused(error, message):
    before = resource.getrlimit(resource.RLIMIT_AS)
    cap = psutil.Process().memory_info().vms + ALLOWANCE
    resource.setrlimit(resource.RLIMIT_AS, (cap, before[1]))
    try:
        with pytest.raises(error, match=message):
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("#" * (2 << 20), "larger than 1 MB"),
        (LAUGHS, "100,000 values"),
        ("a: &a [*a]", "100,000 values"),
        ("a: " + "[" * 100_000, "nested 50 deep"),
    ],
    ids=["size", "aliases", "endless", "depth"],
)
def test_a_users_yaml(tmp_path, text, message):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/big.yaml").write_text(text)
    composer = Composer(tmp_path)
    assert "big" in composer.options("experiment")
    with refused(ConfigError, f"big.yaml.*{message}"):
        composer.compose(parse_overrides(["experiment=big"]))


@pytest.mark.parametrize("text", [LAUGHS, "a: " + "[" * 500 + "]" * 500], ids=["aliases", "depth"])
def test_a_stored_config(tmp_path, text):
    (tmp_path / "config.yaml").write_text(text)
    with refused(DataError, "config.yaml cannot be read: it has aliases, or is nested too deep"):
        Folder(tmp_path).config()


def test_an_override():
    with refused(ConfigError, "model.widths is nested more than 50 deep"):
        parse_overrides(["model.widths=" + "[" * 5000 + "]" * 5000])


@pytest.mark.parametrize("side", [12_300, 100_000])
def test_an_images_pixels(tmp_path, side):
    def chunk(content):
        return (
            struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))
        )

    header = chunk(b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0))
    pixels = chunk(b"IDAT" + zlib.compress(bytes(1000)))
    (file := tmp_path / "huge.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + pixels)
    with refused(DataError, "huge.png has more than 150,000,000 pixels"):
        images.load(file, (8, 8, 3))


@pytest.mark.parametrize("packed", [bytes, gzip.compress, zlib.compress])
def test_a_records_size(tmp_path, packed):
    length = struct.pack("<Q", (256 << 20) + 1)
    header = length + tfrecords.framed(length)[-4:]
    (file := tmp_path / "big.tfrecord").write_bytes(packed(tfrecords.framed(b"fine") + header))
    with refused(DataError, "big.tfrecord, record 1: it is larger than the limit of 256 MB"):
        list(tfrecords.read_records(file))


def test_a_games_nesting():
    def nested(depth):
        return b"(;SZ[9]" + b"(;C[]" * (depth - 1) + b")" * depth

    assert sgf.final_position(nested(5000), 9, "deep.sgf").shape == (9, 9, 17)
    content = nested(50_000)
    with refused(DataError, "deep.sgf cannot be used: its variations nest deeper than 5,000"):
        sgf.final_position(content, 9, "deep.sgf")


def member(name, size=0, kind=tarfile.REGTYPE):
    info = tarfile.TarInfo(name)
    info.size, info.type = size, kind
    return info.tobuf(tarfile.GNU_FORMAT)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (member("model.keras", 9 << 30), "more than 8 GB"),
        (b"".join(member(str(number)) for number in range(1001)), "1,000 files"),
        (member("name", 4 << 30, tarfile.GNUTYPE_LONGNAME), "a header is too long"),
    ],
    ids=["size", "members", "header"],
)
def test_an_archive(tmp_path, content, message):
    (file := tmp_path / "model.tar.gz").write_bytes(gzip.compress(content + bytes(1024)))
    with refused(DataError, f"model.tar.gz.*{message}"):
        packages.unpack_to_cache(file)


def test_a_keras_file(tmp_path):
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("model.weights.h5", bytes(1000))
        archive.filelist[0].file_size = 9 << 30
    (file := tmp_path / "model.keras").write_bytes(content.getvalue())
    with refused(DataError, "model.keras would unpack to more than 8 GB"):
        packages.kind_of(file)

"""Reading TFRecord files: plain, GZIP or ZLIB."""

import gzip
import io
import itertools
import struct
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any

import google_crc32c

from runner.core.source import Split
from runner.datasets.records import Shard
from runner.errors import DataError

LARGEST_RECORD = 1 << 28

_HEADER, _CHECKSUM = struct.Struct("<QI"), struct.Struct("<I")
_CHUNK_BYTES = 1 << 16


def _checksum(content: bytes) -> int:
    crc: int = google_crc32c.value(content)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def framed(record: bytes) -> bytes:
    """A record as it stands in a file."""
    length = struct.pack("<Q", len(record))
    return length + _CHECKSUM.pack(_checksum(length)) + record + _CHECKSUM.pack(_checksum(record))


def read_records(file: Path) -> Iterator[bytes]:
    """TensorFlow's reader takes a compressed file that was cut short for a shorter one."""
    number = 0
    try:
        with file.open("rb") as raw, _unpacked(raw) as stream:
            while header := stream.read(_HEADER.size):
                if not _is_header(header):
                    raise ValueError("it is damaged, or this is not a TFRecord file")
                if (length := _HEADER.unpack(header)[0]) > LARGEST_RECORD:
                    raise ValueError(f"it is larger than the limit of {LARGEST_RECORD >> 20} MB")
                record = stream.read(length)
                if stream.read(_CHECKSUM.size) != _CHECKSUM.pack(_checksum(record)):
                    raise ValueError("it is damaged or cut short")
                yield record
                number += 1
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise DataError(f"{file}, record {number}: {error}. Replace the file.") from error


def shards_of(files: list[Path], counts: list[int]) -> list[Shard]:
    def shard(file: Path, start: int, split: Split) -> Iterator[tuple[int, bytes]]:
        return enumerate(read_records(file), start)

    starts = itertools.accumulate(counts, initial=0)
    return [partial(shard, file, start) for file, start in zip(files, starts, strict=False)]


def _is_header(header: bytes) -> bool:
    return len(header) == _HEADER.size and _HEADER.unpack(header)[1] == _checksum(header[:8])


def _unpacked(raw: io.BufferedReader) -> IO[bytes] | gzip.GzipFile:
    head = raw.peek(_HEADER.size)[: _HEADER.size]
    if not head or _is_header(head):
        return raw
    if head.startswith(b"\x1f\x8b"):
        return gzip.GzipFile(fileobj=raw)
    is_zlib = head[0] & 0x0F == 8 and int.from_bytes(head[:2]) % 31 == 0
    return io.BufferedReader(_Inflating(raw), _CHUNK_BYTES) if is_zlib else raw


class _Inflating(io.RawIOBase):
    def __init__(self, raw: IO[bytes]) -> None:
        self._raw, self._inflater = raw, zlib.decompressobj()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        content = b""
        while not (content or self._inflater.eof):
            packed = self._inflater.unconsumed_tail or self._raw.read(_CHUNK_BYTES)
            content = self._inflater.decompress(packed, len(buffer))
            if not (packed or content or self._inflater.eof):
                raise EOFError("it is cut short")
        buffer[: len(content)] = content
        return len(content)

"""Recognising and opening image files."""

import io
import re
import struct
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from runner.errors import DataError

MOST_PIXELS = 150_000_000

# Pillow runs Ghostscript for EPS, which IPTC can wrap. The others it identifies but cannot decode.
_NEVER_OPENED = ("EPS", "IPTC", "BUFR", "GRIB", "HDF5", "MPEG", "WMF")
_DECODING_ERRORS = (
    *(OSError, ValueError, SyntaxError, EOFError),
    *(TypeError, LookupError, RuntimeError, struct.error),
)
_TRANSPOSE_FOR = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_16_BIT_COLOUR = re.compile(r"(RGB[AX]?;16)([BLN])")

File = Path | bytes
Decoded = Image.Image | NDArray[Any]
"""An 8-bit image, or a deeper one's values as (height, width, channels)."""


@cache
def _formats() -> tuple[str, ...]:
    Image.init()
    return tuple(name for name in Image.ID if name not in _NEVER_OPENED)


@cache
def _suffixes() -> frozenset[str]:
    formats = {*_formats(), "MPO"}  # The JPEG reader opens MPO.
    return frozenset(key for key, name in Image.registered_extensions().items() if name in formats)


def is_image(file: Path) -> bool:
    """By the file's suffix or, if that is not an image's, by its first bytes."""
    if file.suffix.lower() in _suffixes():
        return True
    if not file.is_file():
        return False
    try:
        with _open(file, _formats()):
            return True
    except DataError:
        return False


@contextmanager
def _open(file: File, formats: tuple[str, ...]) -> Iterator[ImageFile.ImageFile]:
    name, stream = (file, file) if isinstance(file, Path) else ("An image", io.BytesIO(file))
    try:
        with warnings.catch_warnings(action="ignore"):
            image = Image.open(stream, "r", formats)
        with image:
            if image.width * image.height > MOST_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise DataError(f"{name} has more than {MOST_PIXELS:,} pixels. Scale it down.") from None
    except UnidentifiedImageError:
        raise DataError(f"{name} is not an image, or is damaged.") from None
    except _DECODING_ERRORS as error:
        raise DataError(f"{name} cannot be read: {error}.") from error


def read(file: File) -> Image.Image:
    """The image, rotated as its EXIF tag says."""
    with _open(file, _formats()) as image:
        return _upright(image)


def read_full_depth(file: File) -> Decoded:
    """Like `read`, but an image of more than 8 bits comes as an array of its values."""
    with _open(file, _formats()) as opened:
        low_byte_tiles = _low_byte_tiles(opened)
        image = _upright(opened)
        if image.mode == "LAB":  # Pillow cannot turn it grey in one step.
            return image.convert("RGB")
    if image.mode.startswith(("I", "F")):
        return np.asarray(image)[..., None]
    if not low_byte_tiles:
        return image
    with _open(file, _formats()) as opened:
        opened.tile = low_byte_tiles
        low_bytes = np.asarray(_upright(opened))
    return np.asarray(np.asarray(image, np.uint16) << 8 | low_bytes)


def _low_byte_tiles(image: ImageFile.ImageFile) -> list[Any]:
    """Pillow keeps the high bytes of 16-bit colour or, told the other byte order, the low ones."""
    if image.format not in ("PNG", "TIFF"):
        return []
    tiles = []
    for tile in image.tile:
        raw_mode, *rest = tile.args if isinstance(tile.args, tuple) else [tile.args]
        if not (match := _16_BIT_COLOUR.fullmatch(str(raw_mode))):
            return []
        is_big_endian = match[2] == "B" or (match[2] == "N" and sys.byteorder == "big")
        tiles.append(tile._replace(args=(match[1] + ("L" if is_big_endian else "B"), *rest)))
    return tiles


def _upright(image: Image.Image) -> Image.Image:
    # ImageOps.exif_transpose also writes the tags back, which fails on some cameras' photos.
    image.load()
    try:
        method = _TRANSPOSE_FOR.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except _DECODING_ERRORS:
        method = None
    return image.copy() if method is None else image.transpose(method)


def size_of(image: Decoded) -> tuple[int, int]:
    """The width and the height."""
    return image.size if isinstance(image, Image.Image) else (image.shape[1], image.shape[0])

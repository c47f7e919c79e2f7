"""The one image decoder, for training and for prediction."""

import io
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from ..errors import DataError

SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
MOST_PIXELS = 150_000_000
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "PPM", "TIFF", "WEBP")
_WHITE_IN_16_BITS = 65_535

Pixels = NDArray[np.uint8]


def files_in(folder: Path, suffixes: Sequence[str] | None = None) -> list[Path]:
    """At any depth, without hidden ones, in an order that is the same on every machine."""
    found = []
    for entry in sorted(folder.iterdir(), key=lambda each: natural_order(each.name)):
        if is_hidden(entry):
            continue
        if entry.is_dir():
            found += files_in(entry, suffixes)
        elif suffixes is None or entry.name.lower().endswith(tuple(suffixes)):
            found.append(entry)
    return found


def is_hidden(path: Path) -> bool:
    return path.name.startswith(".") or path.name in ("__MACOSX", "Thumbs.db", "desktop.ini")


def natural_order(name: str) -> tuple[list[str | int], str]:
    """With this as the key, 2 comes before 10."""
    parts = re.split(r"([0-9]+)", name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name


@contextmanager
def opened(image: Path | bytes) -> Iterator[Image.Image]:
    """The image, turned as its EXIF tag says."""
    name, stream = (image, image) if isinstance(image, Path) else ("An image", io.BytesIO(image))
    try:
        with warnings.catch_warnings(action="ignore"):
            file = Image.open(stream, "r", _FORMATS)
        with file:
            if file.width * file.height > MOST_PIXELS:
                raise Image.DecompressionBombError
            yield ImageOps.exif_transpose(file)
    except Image.DecompressionBombError:
        raise DataError(f"{name} has more than {MOST_PIXELS:,} pixels. Scale it down.") from None
    except UnidentifiedImageError:
        raise DataError(f"{name} is not an image, or is damaged.") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise DataError(f"{name} cannot be read: {error}.") from error


def load(image: Path | bytes, shape: Sequence[int]) -> Pixels:
    with opened(image) as decoded:
        return fitted(decoded, shape)


def fitted(image: Image.Image, shape: Sequence[int]) -> Pixels:
    """Eight bits for each channel, stretched to (height, width, channels)."""
    height, width, channels = shape
    if image.mode.startswith(("I", "F")):  # Pillow would clip these, not scale them.
        white = 1 if image.mode == "F" else _WHITE_IN_16_BITS
        scaled = np.rint(np.clip(np.asarray(image) / white, 0, 1) * 255)
        image = Image.fromarray(scaled.astype(np.uint8))
    if image.has_transparency_data:  # What lies under a transparent pixel is arbitrary.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("L" if channels == 1 else "RGB")
    resized = image.resize((width, height), Image.Resampling.BILINEAR)
    return np.asarray(resized).reshape(shape)


def as_inputs(pixels: Pixels) -> NDArray[np.float32]:
    return np.divide(pixels, 255, dtype=np.float32)

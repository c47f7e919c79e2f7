"""Masks as files: a class number for each pixel."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from runner.core.source import Array
from runner.errors import DataError

_GOLDEN_TURN = 0.618034


def read_mask(
    mask: Image.Image, file: Path, shape: Sequence[int], size_of_image: tuple[int, int]
) -> Array:
    """A palette's indices, not its colours. Resized without ever mixing two classes."""
    if mask.size != size_of_image:
        sizes = ["x".join(map(str, size)) for size in (mask.size, size_of_image)]
        raise DataError(f"{file} is {sizes[0]}, and its image {sizes[1]}.")
    values = np.asarray(mask).astype(np.int32)
    if values.ndim == 3:
        if values.shape[2] > 2 and np.ptp(values[..., :3], axis=2).any():
            raise DataError(f"{file} is in colour. Save masks as class numbers, or with a palette.")
        values = values[..., 0]
    if values.max() > 255:
        raise DataError(f"{file} has values above 255, which are not class numbers.")
    resized = Image.fromarray(values.astype(np.uint8)).resize(
        (shape[1], shape[0]), Image.Resampling.NEAREST
    )
    return np.asarray(resized)


def colours(classes: int) -> Array:
    """Black, and then hues that lie far apart."""
    hues = 255 * (np.arange(classes) * _GOLDEN_TURN % 1)
    hsv = np.array([[hue, 220, 255] for hue in hues], np.uint8)
    hsv[0, 2] = 0
    return np.asarray(Image.frombytes("HSV", (classes, 1), hsv.tobytes()).convert("RGB")).reshape(
        -1, 3
    )


def as_image(mask: Array, classes: int) -> Image.Image:
    """Two classes as 0 and 255, and more as indices into a palette."""
    image = Image.fromarray((mask * (255 if classes == 2 else 1)).astype(np.uint8))
    if classes > 2:
        image.putpalette(colours(classes).tobytes())
    return image

"""Masks as files: a class number for each pixel."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from runner.core.source import Array
from runner.errors import DataError
from runner.serving import images

_GOLDEN_TURN = 0.618034


def read_mask(file: Path, shape: Sequence[int], size_of_image: tuple[int, int]) -> Array:
    """A palette's indices, not its colours. Resized without ever mixing two classes."""
    with images.opened(file) as mask:
        if mask.size != size_of_image:
            sizes = ["x".join(map(str, each)) for each in (mask.size, size_of_image)]
            raise DataError(f"{file} is {sizes[0]}, and its image {sizes[1]}.")
        values = np.asarray(mask).astype(np.int32)
    if values.ndim == 3:
        if values.shape[2] > 2 and np.ptp(values[..., :3], axis=2).any():
            raise DataError(f"{file} is in colour. Save masks as class numbers, or with a palette.")
        values = values[..., 0]
    if values.max() > 255:
        raise DataError(f"{file} has values above 255, which are no class numbers.")
    resized = Image.fromarray(values.astype(np.uint8)).resize(
        (shape[1], shape[0]), Image.Resampling.NEAREST
    )
    return np.asarray(resized)


def colours(classes: int) -> Array:
    """Black, and then hues that lie far apart."""
    hsv = np.array(
        [[[255 * (each * _GOLDEN_TURN % 1), 220, 255 * bool(each)] for each in range(classes)]],
        np.uint8,
    )
    return np.asarray(Image.frombytes("HSV", (classes, 1), hsv.tobytes()).convert("RGB")).reshape(
        -1, 3
    )


def as_picture(mask: Array, classes: int) -> Image.Image:
    """Two classes as 0 and 255, and more as indices into a palette."""
    picture = Image.fromarray((mask * (255 if classes == 2 else 1)).astype(np.uint8))
    if classes > 2:
        picture.putpalette(colours(classes).tobytes())
    return picture

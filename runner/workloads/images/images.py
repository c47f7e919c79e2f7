"""From an image to a network's input, in the same way for training and for prediction."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from runner.workloads.images.image_files import Decoded, File, read_full_depth

Pixels = NDArray[Any]
"""Unsigned integers, where the type's largest value is white."""
Ranges = Mapping[str, Sequence[float]]
"""The values for black and white in images of more than 8 bits, by `pixel_type`."""

_WHITE_IN_16_BITS = 65_535
_DEFAULT_RANGES: Ranges = {"integer": (0, _WHITE_IN_16_BITS), "float": (0, 1)}


def load(file: File, shape: Sequence[int], ranges: Ranges | None = None) -> Pixels:
    return to_pixels(read_full_depth(file), shape, ranges)


def to_pixels(image: Decoded, shape: Sequence[int], ranges: Ranges | None = None) -> Pixels:
    """The image stretched to (height, width, channels): 16 bits with `ranges`, and 8 without."""
    if not isinstance(image, Image.Image):
        if ranges:
            return _deep_pixels(image, shape, ranges)
        image = _in_8_bits(image)
    pixels = fit_image(image, shape)
    return pixels.astype(np.uint16) * (_WHITE_IN_16_BITS // 255) if ranges else pixels


def fit_image(image: Image.Image, shape: Sequence[int]) -> Pixels:
    """Eight bits for each channel, stretched to (height, width, channels)."""
    height, width, channels = shape
    if image.mode.startswith(("I", "F")):  # Pillow would clip these, not scale them.
        image = _in_8_bits(np.asarray(image)[..., None])
    if image.has_transparency_data:  # What lies under a transparent pixel is arbitrary.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("L" if channels == 1 else "RGB")
    resized = image.resize((width, height), Image.Resampling.BILINEAR)
    return np.asarray(resized).reshape(shape)


def as_inputs(pixels: Pixels) -> NDArray[np.float32]:
    return np.divide(pixels, np.iinfo(pixels.dtype).max, dtype=np.float32)


def pixel_type(values: NDArray[Any]) -> str:
    return "float" if values.dtype.kind == "f" else "integer"


def range_for(kind: str, ranges: Ranges | None) -> Sequence[float]:
    """A type that training never saw takes the other type's range."""
    ranges = ranges or _DEFAULT_RANGES
    return ranges.get(kind) or next(iter(ranges.values()))


def _from_0_to_1(values: NDArray[Any], ranges: Ranges | None) -> NDArray[Any]:
    black, white = range_for(pixel_type(values), ranges)
    values = values if values.dtype.kind == "f" else values.astype(np.float64)
    return np.asarray(np.nan_to_num(np.clip((values - black) / (white - black), 0, 1)))


def _in_8_bits(values: NDArray[Any]) -> Image.Image:
    if values.shape[2] > 1:  # As Pillow reads 16-bit colour.
        return Image.fromarray((values >> 8).astype(np.uint8))
    return Image.fromarray(np.rint(_from_0_to_1(values[..., 0], None) * 255).astype(np.uint8))


def _deep_pixels(values: NDArray[Any], shape: Sequence[int], ranges: Ranges) -> Pixels:
    height, width, channels = shape
    scaled = _from_0_to_1(values[..., :3], ranges)
    if values.shape[2] == 4:
        opacity = values[..., 3:] / _WHITE_IN_16_BITS
        scaled = scaled * opacity + 1 - opacity
    if scaled.shape[2] > channels:
        scaled = scaled @ np.array([[0.299], [0.587], [0.114]])  # Pillow's weights for grey.
    planes = [
        Image.fromarray(plane.astype(np.float32)).resize((width, height), Image.Resampling.BILINEAR)
        for plane in np.moveaxis(scaled, 2, 0)
    ]
    resized = np.broadcast_to(np.stack(list(map(np.asarray, planes)), 2), tuple(shape))
    return np.asarray(np.rint(resized * _WHITE_IN_16_BITS), np.uint16)

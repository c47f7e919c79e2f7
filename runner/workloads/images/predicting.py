"""Images for a served model: files or pixels in, resized and scaled as in training."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from runner.errors import DataError
from runner.serving.examples import (
    ArrayEncoder,
    batch_size_for,
    list_files,
    name_files,
    scale_pixels,
)
from runner.serving.inputs import Inputs, Warn
from runner.serving.outputs import Array
from runner.serving.signature import Signature
from runner.workloads.images import image_files, images
from runner.workloads.images.image_files import Decoded, File
from runner.workloads.images.pixel_ranges import extent_of, misfit

_MOST_CHANNELS = 4


class ImageEncoder(ArrayEncoder):
    def encode_array(self, array: Array, warn: Warn) -> Inputs:
        signature, sizes = self.signature, []
        if self._is_like_a_file(array):
            decoded = list(map(_as_image, array))
            sizes = list(map(image_files.size_of, decoded))
            array = np.stack([_pixels(image, None, signature, warn) for image in decoded])
        elif 0 <= array.min() <= array.max() <= 1:
            array = array.astype(np.float64)
        else:
            raise DataError("Give pixels as uint8 from 0 to 255, or as floats from 0 to 1.")
        values = scale_pixels(array, signature.encoding).astype(signature.inputs["dtype"])
        return Inputs(values, pd.DataFrame(index=range(len(values))), sizes)

    def takes_shape_of(self, array: Array) -> bool:
        are_pixels = array.ndim == 3 or (array.ndim == 4 and array.shape[3] <= _MOST_CHANNELS)
        return super().takes_shape_of(array) or (are_pixels and self._is_like_a_file(array))

    def parse_request(self, data: Any) -> Any:
        raw = super().parse_request(data)
        if not isinstance(raw, np.ndarray) or "ranges" in self.signature.encoding:
            return raw
        # JSON has only one kind of integer.
        return raw.astype(np.uint8) if raw.dtype.kind == "i" and not (raw >> 8).any() else raw

    def _is_like_a_file(self, array: Array) -> bool:
        """Whether the values are an image file's, which are scaled and resized as a file is."""
        return array.dtype == np.uint8 or "ranges" in self.signature.encoding


def read_pixels(given: Sequence[File], signature: Signature, warn: Warn) -> Iterator[Inputs]:
    """Image files as batches, for any model that takes pixels."""
    files, size = list_files(given, image_files.is_image, warn), batch_size_for(signature)
    for start in range(0, len(files), size):
        batch, pixels, sizes = files[start : start + size], [], []
        for file in batch:
            image = image_files.read_full_depth(file)
            pixels.append(_pixels(image, file, signature, warn))
            sizes.append(image_files.size_of(image))
        yield Inputs(scale_pixels(np.stack(pixels), signature.encoding), name_files(batch), sizes)


def _pixels(image: Decoded, file: File | None, signature: Signature, warn: Warn) -> Array:
    ranges = signature.encoding.get("ranges")
    if (extent := extent_of(image)) and (problem := misfit(extent, ranges)):
        name = file if isinstance(file, Path) else "an image"
        warn(f"{name} {problem} for this model, so it loses its contrast.")
    return images.to_pixels(image, signature.input_shape, ranges)


def _as_image(pixels: Array) -> Decoded:
    pixels = np.atleast_3d(pixels)
    if pixels.dtype == np.uint8:
        return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    if pixels.shape[2] not in (1, 3):
        raise DataError(f"Pixels of {pixels.dtype} need 1 or 3 channels, not {pixels.shape[2]}.")
    return pixels

"""Files and arrays as batches for a network: every kind of input but tables."""

import zipfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from PIL import Image

from runner.core.batch import Nested
from runner.errors import ConfigError, DataError
from runner.serving.files import files_in, listed
from runner.serving.signature import Json, Signature
from runner.workloads.bytes import predicting as next_byte
from runner.workloads.go import predicting as go
from runner.workloads.images import image_files, images
from runner.workloads.images.image_files import Decoded, File
from runner.workloads.images.pixel_ranges import extent_of, misfit
from runner.workloads.tables.files import read_table
from runner.workloads.tables.table import Reading

Array = NDArray[Any]
Warn = Callable[[str], None]

_BATCH_SIZE = 256
_MOST_VALUES_IN_A_BATCH = 1 << 20
_MOST_CHANNELS = 4
# For these kinds, the example is what a file ends with.
_ENDING_OF = {"go": go.last_position, "bytes": next_byte.last_bytes}
_IS_WANTED: dict[str, Callable[[Path], bool]] = {
    "go": lambda file: file.name.lower().endswith(go.SUFFIXES),
    "bytes": lambda file: True,
}


class Inputs(NamedTuple):
    values: Nested
    beside: pd.DataFrame
    """For each example, what identifies it in the output."""
    sizes: Sequence[tuple[int, int]] = ()
    """The width and height of each image before it was resized."""


def batches(raw: Any, signature: Signature, warn: Warn) -> Iterator[Inputs]:
    """`raw` is a path, an array, or a list of paths or of files' contents."""
    kind = signature.encoding["kind"]
    rows = int(np.clip(_MOST_VALUES_IN_A_BATCH // np.prod(signature.input_shape), 1, _BATCH_SIZE))
    if isinstance(raw, str | Path) and Path(raw).suffix.lower() in (".npy", ".npz"):
        raw = read_array(Path(raw).expanduser(), signature.encoding.get("key"))
    elif "names" in signature.encoding:
        raw = _in_order(raw, signature.encoding["names"])
    files = _files(raw, _IS_WANTED.get(kind, image_files.is_image), warn)
    if files is None:
        array = _with_batch_axis(np.asarray(raw), signature)
        for start in range(0, len(array), rows):
            yield _array(array[start : start + rows], signature, warn)
    elif kind in _ENDING_OF:
        for file in files:
            content = file.read_bytes() if isinstance(file, Path) else file
            values = _ENDING_OF[kind](content, signature, file)
            yield Inputs(values[None].astype(signature.inputs["dtype"]), _names([file]))
    else:
        _require_takes_images(signature)
        for start in range(0, len(files), rows):
            yield _images(files[start : start + rows], signature, warn)


def _in_order(raw: Any, names: Sequence[str]) -> Any:
    """For a model that was trained on a data frame: the same columns, in the same order."""
    if isinstance(raw, str | Path) and Path(raw).expanduser().is_file():
        table = read_table(Path(raw).expanduser(), Reading(trained=Reading()), names)
        raw = {name: cells.array.to_pandas() for name, cells in table.columns.items()}
    if not isinstance(raw, pd.DataFrame | dict):
        return raw
    columns = {str(name): column for name, column in raw.items()}
    if absent := [name for name in names if name not in columns]:
        raise DataError(
            f"The input lacks {', '.join(absent)}, which the model needs. It has: "
            f"{', '.join(columns)}."
        )
    try:
        return np.column_stack([np.asarray(columns[name], np.float64) for name in names])
    except ValueError as error:
        raise DataError(f"This model takes numbers: {error}.") from error


def _files(raw: Any, is_wanted: Callable[[Path], bool], warn: Warn) -> list[File] | None:
    """None if the input is numbers."""
    given = [raw] if isinstance(raw, str | Path | bytes) else raw
    is_list = isinstance(given, list | tuple)
    if not (is_list and all(isinstance(item, str | Path | bytes) for item in given)):
        return None
    found: list[File] = []
    skipped: list[File] = []
    for item in given:
        if isinstance(item, bytes):
            found.append(item)
        elif not (path := Path(item).expanduser()).exists():
            raise ConfigError(f"{path} does not exist. Check the path.")
        elif path.is_dir():
            for file in files_in(path):
                (found if is_wanted(file) else skipped).append(file)
        else:
            found.append(path)
    if skipped:
        warn(listed(f"files that this model cannot read are skipped: {len(skipped):,}", skipped))
    if not found:
        raise DataError(f"There is nothing to predict from in {raw}.")
    return found


def _names(files: Sequence[File]) -> pd.DataFrame:
    are_paths = all(isinstance(file, Path) for file in files)
    # As objects, since Arrow's strings cannot hold a name that is not UTF-8.
    names = {"file": list(map(str, files))} if are_paths else {}
    return pd.DataFrame(names, range(len(files)), dtype=object)


def with_raw_pixels(signature: Signature) -> Signature:
    """The signature of a model whose user says that its arrays were pixels from 0 to 255."""
    encoding = signature.encoding | {"raw_pixels": True}
    if signature.views:
        encoding["views"] = [vars(with_raw_pixels(view)) for view in signature.views]
    return replace(signature, encoding=encoding)


def _require_takes_images(signature: Signature) -> None:
    shape, encoding = signature.input_shape, signature.encoding
    problem = (
        f"This model takes arrays of shape {shape}, scaled as its training data was. Give a "
        ".npy or .npz file."
    )
    if len(shape) != 3 or shape[2] not in (1, 3):
        raise DataError(problem)
    if encoding["kind"] == "arrays" and not (_is_of_pixels(signature) or "raw_pixels" in encoding):
        raise DataError(
            f"{problem} If that data was resized images, with pixels from 0 to 255 and nothing "
            "else done to them, add --raw-pixels (in Python, raw_pixels=True)."
        )


def _images(files: Sequence[File], signature: Signature, warn: Warn) -> Inputs:
    is_scaled = signature.encoding["kind"] == "arrays"
    pixels, sizes = [], []
    for file in files:
        image = image_files.read_full_depth(file)
        pixels.append(_pixels(image, file, signature, warn))
        sizes.append(image_files.size_of(image))
    values = np.stack(pixels)
    inputs = scaled(values, signature.encoding) if is_scaled else _as_trained(values, signature)
    return Inputs(inputs, _names(files), sizes)


def _pixels(image: Decoded, file: File | None, signature: Signature, warn: Warn) -> Array:
    ranges = signature.encoding.get("ranges")
    if (extent := extent_of(image)) and (problem := misfit(extent, ranges)):
        name = file if isinstance(file, Path) else "an image"
        warn(f"{name} {problem} for this model, so it loses its contrast.")
    return images.to_pixels(image, signature.input_shape, ranges)


def _is_of_pixels(signature: Signature) -> bool:
    is_bytes = signature.encoding.get("dtype") == "uint8" or signature.encoding["scale"] == 255
    return is_bytes and len(signature.input_shape) == 3


def read_array(file: Path, key: str | None) -> Array:
    """A `.npy` file, memory-mapped, or from an `.npz` the array `key` or else its only one."""
    try:
        loaded = np.load(file, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return loaded
        with loaded:
            if key not in loaded and len(loaded) != 1:
                raise ConfigError(f"{file} has no array {key}. It has: {', '.join(loaded)}.")
            return np.asarray(loaded[key if key in loaded else loaded.files[0]])
    except FileNotFoundError:
        raise ConfigError(f"{file} does not exist. Check the path.") from None
    except MemoryError:
        raise DataError(
            f"{file} does not fit in memory. Save it as .npy, which is mapped."
        ) from None
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise DataError(
            f"{file} is damaged, or holds Python objects, which are never loaded. Save plain "
            "numbers or text with numpy.save or numpy.savez."
        ) from error


def _with_batch_axis(array: Array, signature: Signature) -> Array:
    shape, kind = signature.input_shape, signature.encoding["kind"]
    if array.dtype.kind not in "biuf":
        raise DataError(f"This model takes numbers, and the input holds {array.dtype}.")
    if array.shape in (shape, shape[:-1] if shape[-1] == 1 else shape):
        array = array[None]
    if shape[-1] == 1 and array.ndim == len(shape):
        array = array[..., None]
    are_pixels = array.ndim == 3 or (array.ndim == 4 and array.shape[3] <= _MOST_CHANNELS)
    is_resizable = _are_raw_pixels(array, signature) and are_pixels
    if not (array.shape[1:] == shape or is_resizable or (kind == "bytes" and array.ndim == 2)):
        raise DataError(
            f"The model takes examples of shape {shape}, and the input is {array.shape}."
        )
    if not len(array):
        raise DataError("The input has no examples.")
    return array


def _are_raw_pixels(array: Array, signature: Signature) -> bool:
    """Whether the values are an image file's, which are scaled and resized as a file is."""
    encoding = signature.encoding
    return encoding["kind"] == "images" and (array.dtype == np.uint8 or "ranges" in encoding)


def _array(array: Array, signature: Signature, warn: Warn) -> Inputs:
    kind, shape, sizes = signature.encoding["kind"], signature.input_shape, []
    if not np.isfinite(array).all():
        raise DataError("The input holds NaN or infinity. Replace those values.")
    if kind == "arrays":
        if _is_of_pixels(signature) and array.max() <= 1 and (array % 1).any():
            raise DataError("This model was trained on pixels from 0 to 255. Give them so.")
        array = scaled(array, signature.encoding)
    elif _are_raw_pixels(array, signature):
        decoded = list(map(_as_image, array))
        sizes = list(map(image_files.size_of, decoded))
        pixels = [_pixels(image, None, signature, warn) for image in decoded]
        array = _as_trained(np.stack(pixels), signature)
    elif kind == "tensors" and array.dtype == np.uint8 and len(shape) == 3:
        array = images.as_inputs(array)
    elif kind == "images" and not 0 <= array.min() <= array.max() <= 1:
        raise DataError("Give pixels as uint8 from 0 to 255, or as floats from 0 to 1.")
    elif kind == "images" and signature.encoding.get("scale") == 1:
        array = array * 255
    values = array.astype(signature.inputs["dtype"])
    return Inputs(values, pd.DataFrame(index=range(len(values))), sizes)


def _as_trained(pixels: Array, signature: Signature) -> Array:
    """From 0 to 1, or from 0 to 255 for a model that was given its images unscaled."""
    inputs = images.as_inputs(pixels)
    return inputs * np.float32(255) if signature.encoding.get("scale") == 1 else inputs


def _as_image(pixels: Array) -> Decoded:
    pixels = np.atleast_3d(pixels)
    if pixels.dtype == np.uint8:
        return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    if pixels.shape[2] not in (1, 3):
        raise DataError(f"Pixels of {pixels.dtype} need 1 or 3 channels, not {pixels.shape[2]}.")
    return pixels


def scaled(array: Array, encoding: Json) -> Array:
    mean, scale = (np.asarray(encoding[key], np.float32) for key in ("mean", "scale"))
    return np.asarray((array.astype(np.float32) - mean) / scale)

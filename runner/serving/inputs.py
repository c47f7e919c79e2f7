"""Raw input of any kind as batches for a network, by its signature's encoding."""

import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from PIL import Image

from ..errors import ConfigError, DataError
from . import columns, images, sgf, tables
from .columns import Column, Warn
from .signature import Json, Signature

Array = NDArray[Any]

_BATCH_SIZE = 256
_MOST_VALUES_IN_A_BATCH = 1 << 20
_BYTES_OF_CONTEXT = 1024
_MOST_CHANNELS = 4


class Inputs(NamedTuple):
    values: Array
    beside: pd.DataFrame
    """For each example, what identifies it in the output."""
    sizes: Sequence[tuple[int, int]] = ()
    """The width and height of each image before it was resized."""


def batches(raw: Any, signature: Signature, keep: Sequence[str], warn: Warn) -> Iterator[Inputs]:
    """`raw` is a path, a data frame, an array, or a list of paths or of files' contents."""
    kind, shape = signature.encoding["kind"], signature.input_shape
    rows = int(np.clip(_MOST_VALUES_IN_A_BATCH // np.prod(shape), 1, _BATCH_SIZE))
    if kind == "table":
        whole = _table(raw, signature.encoding, keep, warn)
        for start in range(0, len(whole.values), rows):
            yield Inputs(whole.values[start : start + rows], whole.beside[start : start + rows])
        return
    if keep:
        raise ConfigError("--keep names columns of a table, and this model does not read tables.")
    if isinstance(raw, str | Path) and Path(raw).suffix.lower() in (".npy", ".npz"):
        raw = read_array(Path(raw).expanduser(), signature.encoding.get("key"))
    files = _files(raw, {"bytes": None, "go": (".sgf",)}.get(kind, images.SUFFIXES))
    if files is None:
        array = _examples(np.asarray(raw), signature)
        for start in range(0, len(array), rows):
            yield _array(array[start : start + rows], signature)
    elif kind in ("bytes", "go"):
        yield from (_ending(file, signature) for file in files)
    else:
        for start in range(0, len(files), rows):
            yield _images(files[start : start + rows], signature)


def _table(raw: Any, encoding: Json, keep: Sequence[str], warn: Warn) -> Inputs:
    known = [Column(**each) for each in encoding["columns"]]
    reading = tables.Reading(**encoding["reading"], is_a_habit=True)
    if isinstance(raw, str | Path):
        table = tables.read_table(Path(raw).expanduser(), reading, [each.name for each in known])
    else:
        table = tables.from_frame(pd.DataFrame(raw), "The input", reading)
    if not len(table.frame):
        raise DataError("The input has no rows.")
    kept = table.frame[[table.column(name, "--keep") for name in keep]]
    return Inputs(columns.encode(table, known, warn), kept)


def _files(raw: Any, suffixes: Sequence[str] | None) -> list[Path | bytes] | None:
    """None if the input is numbers."""
    given = [raw] if isinstance(raw, str | Path | bytes) else raw
    is_listed = isinstance(given, list | tuple)
    if not (is_listed and all(isinstance(each, str | Path | bytes) for each in given)):
        return None
    found: list[Path | bytes] = []
    for each in given:
        if isinstance(each, bytes):
            found.append(each)
        elif not (path := Path(each).expanduser()).exists():
            raise ConfigError(f"{path} does not exist. Check the path.")
        else:
            found += images.files_in(path, suffixes) if path.is_dir() else [path]
    if not found:
        raise DataError(f"There is nothing to predict from in {raw}.")
    return found


def _names(files: Sequence[Path | bytes]) -> pd.DataFrame:
    named = all(isinstance(each, Path) for each in files)
    return pd.DataFrame({"file": list(map(str, files))} if named else {}, range(len(files)))


def _images(files: Sequence[Path | bytes], signature: Signature) -> Inputs:
    shape = signature.input_shape
    is_scaled = signature.encoding["kind"] == "arrays"
    if len(shape) != 3 or shape[2] not in (1, 3) or (is_scaled and not _is_of_pixels(signature)):
        raise DataError(
            f"This model takes arrays of shape {shape}, scaled as its training data was. Give a "
            ".npy or .npz file."
        )
    pixels, sizes = [], []
    for file in files:
        with images.opened(file) as image:
            pixels.append(images.fitted(image, shape))
            sizes.append(image.size)
    values = np.stack(pixels)
    inputs = scaled(values, signature.encoding) if is_scaled else images.as_inputs(values)
    return Inputs(inputs, _names(files), sizes)


def _is_of_pixels(signature: Signature) -> bool:
    is_bytes = signature.encoding.get("dtype") == "uint8" or signature.encoding["scale"] == 255
    return is_bytes and len(signature.input_shape) == 3


def _ending(file: Path | bytes, signature: Signature) -> Inputs:
    """What a text or a game ends on, from which the next byte or move is predicted."""
    content = file.read_bytes() if isinstance(file, Path) else file
    if signature.encoding["kind"] == "go":
        values = sgf.final_position(content, signature.input_shape[0], file)
    elif content:
        values = np.frombuffer(content[-_BYTES_OF_CONTEXT:], np.uint8)
    else:
        raise DataError(f"{file!s} is empty, so there is nothing to go on from.")
    return Inputs(values[None].astype(signature.inputs["dtype"]), _names([file]))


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


def _examples(array: Array, signature: Signature) -> Array:
    shape, kind = signature.input_shape, signature.encoding["kind"]
    if array.dtype.kind not in "biuf":
        raise DataError(f"This model takes numbers, and the input holds {array.dtype}.")
    if array.shape in (shape, shape[:-1] if shape[-1] == 1 else shape):
        array = array[None]
    if shape[-1] == 1 and array.ndim == len(shape):
        array = array[..., None]
    are_pixels = array.ndim == 3 or (array.ndim == 4 and array.shape[3] <= _MOST_CHANNELS)
    is_resizable = kind == "images" and array.dtype == np.uint8 and are_pixels
    if not (array.shape[1:] == shape or is_resizable or (kind == "bytes" and array.ndim == 2)):
        raise DataError(
            f"The model takes examples of shape {shape}, and the input is {array.shape}."
        )
    if not len(array):
        raise DataError("The input has no examples.")
    return array


def _array(array: Array, signature: Signature) -> Inputs:
    kind, shape, sizes = signature.encoding["kind"], signature.input_shape, []
    if not np.isfinite(array).all():
        raise DataError("The input holds NaN or infinity. Replace those values.")
    if kind == "arrays":
        if _is_of_pixels(signature) and array.max() <= 1 and (array % 1).any():
            raise DataError("This model was trained on pixels from 0 to 255. Give them so.")
        array = scaled(array, signature.encoding)
    elif kind in ("images", "tensors") and array.dtype == np.uint8 and len(shape) == 3:
        if kind == "images":
            is_grey = array.shape[3:] == (1,)
            opened = [Image.fromarray(each) for each in (array[..., 0] if is_grey else array)]
            sizes = [each.size for each in opened]
            array = np.stack([images.fitted(each, shape) for each in opened])
        array = images.as_inputs(array)
    elif kind == "images" and not 0 <= array.min() <= array.max() <= 1:
        raise DataError("Give pixels as uint8 from 0 to 255, or as floats from 0 to 1.")
    values = array.astype(signature.inputs["dtype"])
    return Inputs(values, pd.DataFrame(index=range(len(values))), sizes)


def scaled(array: Array, encoding: Json) -> Array:
    mean, scale = (np.asarray(encoding[key], np.float32) for key in ("mean", "scale"))
    return np.asarray((array.astype(np.float32) - mean) / scale)

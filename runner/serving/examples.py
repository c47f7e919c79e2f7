"""Raw input for a model that takes one array of numbers of a fixed shape."""

import base64
import zipfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from runner.core.workload import load_declared
from runner.errors import ConfigError, DataError
from runner.serving.files import files_in, format_list
from runner.serving.inputs import Encoder, Inputs, Request, Warn, join_views
from runner.serving.outputs import Array
from runner.serving.signature import Json, Signature

File = Path | bytes

_BATCH_SIZE = 256
_MOST_VALUES_IN_A_BATCH = 1 << 20


class ArrayEncoder(Encoder):
    """Takes arrays, which it scales as in training, and files where the arrays were pixels."""

    def batches(self, raw: Any, request: Request) -> Iterator[Inputs]:
        if request.keep:
            raise ConfigError(
                "--keep names columns of a table, and this model does not read tables."
            )
        if request.stated:
            raise ConfigError(
                f"{min(request.stated)} describes a table, and this model does not read tables."
            )
        views = [type(self)(view) for view in self.signature.member_signatures] or [self]
        requests = request.for_views(len(views))
        readers = (view.read(raw, own.warn) for view, own in zip(views, requests, strict=True))
        for parts in zip(*readers, strict=True):
            yield parts[0]._replace(values=join_views([part.values for part in parts]))

    def read(self, raw: Any, warn: Warn) -> Iterator[Inputs]:
        """The batches of one view."""
        encoding = self.signature.encoding
        if isinstance(raw, str | Path) and Path(raw).suffix.lower() in (".npy", ".npz"):
            raw = read_array(Path(raw).expanduser(), encoding.get("key", "x"))
        elif "names" in encoding:
            raw = in_order(raw, encoding["names"], warn)
        files = _as_files(raw)
        if files is not None:
            yield from self.encode_files(files, warn)
            return
        for array in map(self._with_batch_axis, _split_by_shape(raw)):
            size = batch_size_for(self.signature, array.shape[1:])
            for start in range(0, len(array), size):
                rows = array[start : start + size]
                if not np.isfinite(rows).all():
                    raise DataError("The input holds NaN or infinity. Replace those values.")
                yield self.encode_array(rows, warn)

    def encode_files(self, files: Sequence[File], warn: Warn) -> Iterator[Inputs]:
        """`files` are the paths of files or of folders, or the contents of files."""
        _require_takes_pixels(self.signature)
        yield from load_declared("readers", "pixels")(files, self.signature, warn)

    def encode_array(self, array: Array, warn: Warn) -> Inputs:
        signature, kind = self.signature, self.signature.encoding["kind"]
        if kind == "arrays":
            if _was_given_pixels(signature) and array.max() <= 1 and (array % 1).any():
                raise DataError("This model was trained on pixels from 0 to 255. Give them so.")
            array = scale_array(array, signature.encoding)
        elif kind == "tensors" and array.dtype == np.uint8 and len(signature.input_shape) == 3:
            array = scale_pixels(array, signature.encoding)
        values = array.astype(signature.inputs["dtype"])
        return Inputs(values, pd.DataFrame(index=range(len(values))))

    def takes_shape_of(self, array: Array) -> bool:
        return fits(array.shape[1:], self._shape)

    @property
    def _shape(self) -> tuple[int | None, ...]:
        """Of one example, with None for a size that is free."""
        return tuple(self.signature.input_fields["inputs"]["shape"])

    def parse_request(self, data: Any) -> Any:
        first = data[0] if isinstance(data, list) and data else data
        if "names" in self.signature.encoding and isinstance(first, dict | pd.DataFrame):
            return super().parse_request(data)
        # As objects, since NumPy's own type for bytes drops the zeros that a file ends in.
        cells = np.asarray(data, object if isinstance(data, list | bytes) else None)
        if cells.size and isinstance(cells.flat[0], str | bytes):
            return [_content(each) for each in cells.flat]
        if cells.dtype != object:
            return cells
        holds_arrays = cells.shape[1:] == (1,) and cells.size and np.iterable(cells.flat[0])
        rows = (cells[:, 0] if holds_arrays else cells).tolist()
        arrays = _split_by_shape(rows)
        return arrays[0] if len(arrays) == 1 else rows

    def can_share_input_with(self, other: Signature) -> bool:
        kinds = {self.signature.encoding["kind"], other.encoding["kind"]}
        return kinds == {"arrays"} and self.signature.inputs == other.inputs

    def _with_batch_axis(self, array: Array) -> Array:
        shape = self._shape
        if array.dtype.kind not in "biuf":
            raise DataError(f"This model takes numbers, and the input holds {array.dtype}.")
        if fits(array.shape, shape) or (shape[-1] == 1 and fits(array.shape, shape[:-1])):
            array = array[None]
        if shape[-1] == 1 and array.ndim == len(shape):
            array = array[..., None]
        if not self.takes_shape_of(array):
            raise DataError(
                f"The model takes examples of shape {shape}, and the input is {array.shape}."
            )
        if not len(array):
            raise DataError("The input has no examples.")
        return array


def fits(shape: Sequence[int], wanted: Sequence[int | None]) -> bool:
    pairs = zip(shape, wanted, strict=False)
    return len(shape) == len(wanted) and all(size in (None, found) for found, size in pairs)


def _split_by_shape(raw: Any) -> list[Array]:
    """One array, or one for each example if their shapes differ."""
    try:
        return [np.asarray(raw)]
    except ValueError:
        try:
            return [np.asarray(example)[None] for example in raw]
        except ValueError:
            raise DataError("An example's rows have different lengths. Make them equal.") from None


def batch_size_for(signature: Signature, shape: Sequence[int] = ()) -> int:
    if rows := signature.encoding.get("state_rows"):  # A stateful RNN takes no other size.
        return int(rows)
    values = max(1, int(np.prod(shape or signature.input_shape)))
    return int(np.clip(_MOST_VALUES_IN_A_BATCH // values, 1, _BATCH_SIZE))


def _content(cell: str | bytes) -> bytes:
    try:
        return base64.b64decode(cell) if isinstance(cell, str) else cell
    except ValueError:
        raise DataError("Give an image as its file's bytes, or as those in base64.") from None


def in_order(raw: Any, names: Sequence[str], warn: Warn) -> Any:
    """For a model that was trained on a data frame: the same columns, in the same order."""
    if isinstance(raw, str | Path) and Path(raw).expanduser().is_file():
        read_columns = load_declared("readers", "columns")
        raw = read_columns(Path(raw).expanduser(), names, names, Request(warn))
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


def _as_files(raw: Any) -> list[File] | None:
    """None if the input is numbers."""
    given = [raw] if isinstance(raw, str | Path | bytes) else raw
    is_list = isinstance(given, list | tuple)
    if not (is_list and all(isinstance(item, str | Path | bytes) for item in given)):
        return None
    if not given:
        raise DataError(f"There is nothing to predict from in {raw}.")
    files = [item if isinstance(item, bytes) else Path(item).expanduser() for item in given]
    for file in files:
        if isinstance(file, Path) and not file.exists():
            raise ConfigError(f"{file} does not exist. Check the path.")
    return files


def list_files(given: Sequence[File], is_wanted: Callable[[Path], bool], warn: Warn) -> list[File]:
    """With each folder replaced by the wanted files in it."""
    found: list[File] = []
    skipped: list[File] = []
    for item in given:
        if isinstance(item, Path) and item.is_dir():
            for file in files_in(item):
                (found if is_wanted(file) else skipped).append(file)
        else:
            found.append(item)
    if skipped:
        warn(
            format_list(f"files that this model cannot read are skipped: {len(skipped):,}", skipped)
        )
    if not found:
        raise DataError(f"There is nothing to predict from in {', '.join(map(str, given))}.")
    return found


def name_files(files: Sequence[File]) -> pd.DataFrame:
    """The column that identifies these examples, if they have paths."""
    are_paths = all(isinstance(file, Path) for file in files)
    # As objects, since Arrow's strings cannot hold a name that is not UTF-8.
    names = {"file": list(map(str, files))} if are_paths else {}
    return pd.DataFrame(names, range(len(files)), dtype=object)


def with_raw_pixels(signature: Signature) -> Signature:
    """The signature of a model whose user says that its arrays were pixels from 0 to 255."""
    encoding = signature.encoding | {"raw_pixels": True}
    if signature.member_signatures:
        encoding["views"] = [vars(with_raw_pixels(view)) for view in signature.member_signatures]
    return replace(signature, encoding=encoding)


def takes_pixels(signature: Signature) -> bool:
    """Whether a file of pixels can be turned into what the model was trained on."""
    if not _has_shape_of_pixels(signature):
        return False
    encoding = signature.encoding
    return encoding["kind"] != "arrays" or _was_given_pixels(signature) or "raw_pixels" in encoding


def _require_takes_pixels(signature: Signature) -> None:
    if takes_pixels(signature):
        return
    problem = (
        f"This model takes arrays of shape {signature.input_shape}, scaled as its training data "
        "was. Give a .npy or .npz file."
    )
    if _has_shape_of_pixels(signature):
        problem += (
            " If that data was resized images, with pixels from 0 to 255 and nothing else done to "
            "them, add --raw-pixels (in Python, raw_pixels=True)."
        )
    raise DataError(problem)


def _has_shape_of_pixels(signature: Signature) -> bool:
    return len(signature.input_shape) == 3 and signature.input_shape[2] in (1, 3)


def _was_given_pixels(signature: Signature) -> bool:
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


def scale_array(array: Array, encoding: Json) -> Array:
    mean, scale = (np.asarray(encoding[key], np.float32) for key in ("mean", "scale"))
    return np.asarray((array.astype(np.float32) - mean) / scale)


def scale_pixels(pixels: Array, encoding: Json) -> Array:
    """Pixels as the model got them in training. White is their type's largest value, or 1.0."""
    if encoding["kind"] == "arrays":
        return scale_array(pixels, encoding)
    if pixels.dtype.kind == "u":
        pixels = np.divide(pixels, np.iinfo(pixels.dtype).max, dtype=np.float32)
    return pixels * np.float32(255) if encoding.get("scale") == 1 else pixels

"""Arrays at addresses from which TensorFlow can read them without making a copy."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

_ALIGNMENT = 64


def take_aligned(array: Array, rows: Array) -> Array:
    """`array[rows]`, for rows that exist."""
    # In the mode that checks the rows, NumPy would fill a buffer of its own first.
    return array.take(rows, 0, _room_for(rows.shape, array), "clip")


def pad_rows(values: Array, rows: int) -> Array:
    """`values` with copies of its last row added, up to `rows`."""
    if len(values) == rows:
        return values
    full = _room_for((rows,), values)
    full[: len(values)] = values
    full[len(values) :] = values[-1]
    return full


def _room_for(shape: tuple[int, ...], array: Array) -> Array:
    """An empty array with a row like those of `array` at each place in `shape`."""
    if array.dtype.hasobject:
        return np.empty((*shape, *array.shape[1:]), array.dtype)
    size = math.prod(shape) * array[:1].nbytes
    room = np.empty(size + _ALIGNMENT, np.uint8)
    aligned = room[-room.ctypes.data % _ALIGNMENT :][:size].view(array.dtype)
    return aligned.reshape(*shape, *array.shape[1:])

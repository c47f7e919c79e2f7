"""Digests of arrays that need not fit in memory."""

import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

_CHUNK_BYTES = 1 << 24


def chunks(array: NDArray[Any]) -> Iterator[tuple[int, NDArray[Any]]]:
    """Slices of rows that fit in memory, each with the number of its first."""
    rows = max(1, _CHUNK_BYTES // max(1, array[:1].nbytes))
    return ((start, array[start : start + rows]) for start in range(0, len(array), rows))


def digest_of(*arrays: NDArray[Any]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(f"{array.dtype}{array.shape}".encode())
        for _, chunk in chunks(np.atleast_1d(array)):
            digest.update(
                repr(chunk.tolist()).encode() if chunk.dtype == object else chunk.tobytes()
            )
    return digest.hexdigest()

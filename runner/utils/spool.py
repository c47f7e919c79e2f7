"""A sequence that can be read many times, and that may be larger than the memory."""

import pickle
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

from runner.utils.files import explaining_the_disk

T = TypeVar("T")

_BYTES_IN_MEMORY = 1 << 22


class Spool(Generic[T]):
    """Large contents go to a temporary file without a name. Each reading gives fresh copies."""

    def __init__(self, items: Iterable[T]) -> None:
        self._file = tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._starts = []
        for item in items:
            self._starts.append(self._file.tell())
            with explaining_the_disk():
                pickle.dump(item, self._file, pickle.HIGHEST_PROTOCOL)

    def __iter__(self) -> Iterator[T]:
        for start in self._starts:
            self._file.seek(start)
            yield pickle.load(self._file)

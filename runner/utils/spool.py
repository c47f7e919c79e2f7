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

    def __getitem__(self, index: int) -> T:
        self._file.seek(self._starts[index])
        item: T = pickle.load(self._file)
        return item

    def __len__(self) -> int:
        return len(self._starts)

    def __iter__(self) -> Iterator[T]:
        return (self[index] for index in range(len(self._starts)))

"""Giving a user's code a state of its own for `random` and `np.random`, which are global."""

import itertools
import os
import pickle
import random
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

# A pipeline is read in one thread while hooks run in another.
_lock = threading.RLock()


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


@contextmanager
def undoing_draws() -> Iterator[None]:
    """Leave both generators as they were. No other thread gets at them meanwhile."""
    with _lock:
        python, numpy = random.getstate(), np.random.get_state()
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)


class GlobalDraws:
    """A state for both generators, which holds only while it is entered."""

    def __init__(self, seed: int) -> None:
        self._state: Any = random.Random(seed).getstate(), np.random.RandomState(seed).get_state()
        self._first = self._state

    @property
    def has_drawn(self) -> bool:
        return pickle.dumps(self._state) != pickle.dumps(self._first)

    @contextmanager
    def entered(self) -> Iterator[None]:
        with _lock:
            outer = _swap(self._state)
            try:
                yield
            finally:
                self._state = _swap(outer)

    def over(self, items: Iterable[Any]) -> Iterator[Any]:
        items = iter(items)
        while True:
            with self.entered():
                found = list(itertools.islice(items, 1))
            if not found:
                return
            yield found[0]

    def get_state(self) -> dict[str, Any]:
        (version, words, spare), numpy = self._state
        return {"random": [version, np.array(words), spare], "numpy": list(numpy)}

    def set_state(self, state: dict[str, Any]) -> None:
        version, words, spare = state["random"]
        self._state = (version, tuple(words.tolist()), spare), tuple(state["numpy"])


def _swap(state: Any) -> Any:
    earlier = random.getstate(), np.random.get_state()
    random.setstate(state[0])
    np.random.set_state(state[1])
    return earlier

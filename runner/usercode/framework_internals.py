"""Keras's and TensorFlow's global settings, which have public setters but no getters.

Neither library is imported here: one that is not loaded has nothing to keep.
"""

import copy
import random
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from itertools import count
from types import SimpleNamespace
from typing import Any

IMPORT_SEED = 1_618_033_988
"""The first seed of an op that a module made at its top level without any."""

_KERAS_SEEDS = "keras.src.random.seed_generator"
_SEEDS = "tensorflow.python.framework.random_seed"
_KERAS_STATE = "keras.src.backend.common.global_state"
_CONTEXT = "tensorflow.python.eager.context"
_CONFIG = "tensorflow.python.framework.config"
seeded_by_an_import = threading.Event()
"""Set once a module of the user's has set TensorFlow's global seed at its top level."""


@contextmanager
def keeping_keras_state() -> Iterator[None]:
    """Put back Keras's seed, its dtype policy and its counters for layer names."""
    state: Any = sys.modules.get(_KERAS_STATE)
    before = state.GLOBAL_STATE_TRACKER if state else threading.local()
    if state:
        state.GLOBAL_STATE_TRACKER = threading.local()
        vars(state.GLOBAL_STATE_TRACKER).update(vars(before))
    try:
        yield
    finally:
        if loaded := sys.modules.get(_KERAS_STATE):
            vars(loaded)["GLOBAL_STATE_TRACKER"] = before


@contextmanager
def keeping_tensorflow_state() -> Iterator[None]:
    """Put back TensorFlow's seed, its place in that seed's sequence, and op determinism."""
    seed, sequence, is_deterministic = None, random.Random(), False
    if _CONFIG in sys.modules:
        context = sys.modules[_CONTEXT].context()
        seed, sequence = context._seed, copy.copy(getattr(context, "_rng", sequence))
        is_deterministic = sys.modules[_CONFIG].is_op_determinism_enabled()
    try:
        yield
    finally:
        if config := sys.modules.get(_CONFIG):
            context = sys.modules[_CONTEXT].context()
            context._seed, context._rng = seed, sequence
            (config.enable_op_determinism if is_deterministic else config.disable_op_determinism)()


@contextmanager
def seeding_keras(seed: int) -> Iterator[None]:
    """Shift by `seed` the seeds that layers take from `random`, and fix `keras.random`'s draws."""
    if not (seeds := sys.modules.get(_KERAS_SEEDS)):
        yield
        return

    def randint(low: int, high: int) -> int:
        return low + (random.randint(low, high) - low + seed) % (high - low + 1)

    shared = cache(partial(seeds.SeedGenerator, 0))  # Only if it is needed, since it runs an op.
    with _replacing(
        seeds, python_random=SimpleNamespace(randint=randint), global_seed_generator=shared
    ):
        yield


@contextmanager
def seeding_tensorflow() -> Iterator[None]:
    """Give `IMPORT_SEED` to each random op that has no seed, neither its own nor a global one."""
    if not (seeds := sys.modules.get(_SEEDS)):
        yield
        return
    context, stock, numbers = sys.modules[_CONTEXT].context(), seeds.get_seed, count(1)

    def get_seed(op_seed: int | None) -> Any:
        is_unseeded = op_seed is None and context._seed is None
        return (IMPORT_SEED, next(numbers)) if is_unseeded else stock(op_seed)

    with (
        _replacing(context, _seed=None, _rng=random.Random()),
        _replacing(seeds, get_seed=get_seed),
    ):
        yield
        if has_tensorflow_seed():
            seeded_by_an_import.set()


def has_tensorflow_seed() -> bool:
    return _CONTEXT in sys.modules and sys.modules[_CONTEXT].context()._seed is not None


@contextmanager
def _replacing(owner: object, **values: Any) -> Iterator[None]:
    before = {name: vars(owner).get(name) for name in values}
    vars(owner).update(values)
    try:
        yield
    finally:
        vars(owner).update(before)

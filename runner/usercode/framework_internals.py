"""Keras's and TensorFlow's global settings, which have public setters but no getters.

Neither library is imported here: one that is not loaded has nothing to keep.
"""

import copy
import random
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_KERAS_STATE = "keras.src.backend.common.global_state"
_CONTEXT = "tensorflow.python.eager.context"
_CONFIG = "tensorflow.python.framework.config"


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

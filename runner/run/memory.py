"""What a run needs of memory, and what to say when that is too much."""

import math
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import keras
import psutil
import tensorflow as tf

from runner.backends.backend import Backend
from runner.config.settings import Settings
from runner.errors import TrialrunError
from runner.utils.machine import memory_limit
from runner.utils.terminal import log

# TensorFlow raises the same error for a full disk, and for too many open files.
_OUT_OF_MEMORY = re.compile(r"OOM|out of memory|allocat", re.IGNORECASE)
_SHAPE = re.compile(r"shape ?(\[[\d,]+\]|\([\d, ]+\))")
_BYTES_FOR_GRAPHS = 256 << 20


@contextmanager
def translate_memory_errors(settings: Settings, *, is_training: bool) -> Iterator[None]:
    try:
        yield
    except (MemoryError, tf.errors.ResourceExhaustedError) as error:
        if not (isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error))):
            raise
        log(str(error))
        shape = _SHAPE.search(str(error))
        what = f" for a tensor of shape {shape[1]}" if shape else ""
        fixes = _advice_for_a_step(settings) if is_training else _advice_for_a_model(settings)
        raise TrialrunError(f"There is not enough memory{what}. {fixes}") from error


def require_memory(
    settings: Settings,
    backend: Backend,
    model: keras.Model,
    optimizers: Iterable[keras.Optimizer] = (),
) -> None:
    """Refuse what cannot fit. Over a limit, the kernel kills a process before it can say why."""
    needed, limit = _least_bytes(backend, model, optimizers), memory_limit()
    if needed > limit and needed > limit + psutil.swap_memory().total:
        raise TrialrunError(
            f"There is not enough memory to train {model.count_params():,} parameters: that takes "
            f"at least {needed / 1e9:.2g} GB, and the limit here is {limit / 1e9:.2g} GB. "
            f"{_advice_for_a_model(settings)}"
        )


def expected_bytes(
    backend: Backend, model: keras.Model, optimizers: Iterable[keras.Optimizer]
) -> int:
    """About what this worker will hold by itself in training, from what it holds once built."""
    held = int(psutil.Process().memory_full_info().uss)
    return held + _least_bytes(backend, model, optimizers) + _BYTES_FOR_GRAPHS


def _least_bytes(
    backend: Backend, model: keras.Model, optimizers: Iterable[keras.Optimizer]
) -> int:
    """The best weights, a checkpoint's copy of the state and, on a CPU, the state itself."""
    weights = _bytes(model.weights)
    state = weights + sum(_bytes(optimizer.variables) for optimizer in optimizers)
    return weights + state * (2 if backend.device_kind == "CPU" else 1)


def _bytes(variables: Iterable[Any]) -> int:
    return sum(math.prod(one.shape) * int(tf.as_dtype(one.dtype).size) for one in variables)


def _advice_for_a_step(settings: Settings) -> str:
    train, fixes = settings.train, []
    if train.batch_size % (2 * train.micro_batches) == 0:
        fixes.append(f"train.micro_batches={2 * train.micro_batches} (which keeps the batch size)")
    if train.batch_size > 1:
        fixes.append(f"train.batch_size={train.batch_size // 2}")
    if settings.backend.precision == "float32":
        fixes.append("backend.precision=mixed_bfloat16")
    return _list_fixes([*fixes, "a smaller model"])


def _advice_for_a_model(settings: Settings) -> str:
    fixes = ["a smaller model", "train.trainable to train fewer of its layers"]
    if settings.choices.get("optimizer") != "sgd":
        fixes.append("optimizer=sgd (which keeps no copies of the weights)")
    return _list_fixes(fixes)


def _list_fixes(fixes: list[str]) -> str:
    *others, last = fixes
    return f"Try {', '.join(others)}, or {last}." if others else f"Try {last}."

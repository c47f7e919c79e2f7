"""The rates and the state of any Keras optimizer, whether it is plain or wraps others."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from runner.nn.graph_cache import Numbers
from runner.nn.internals import overriding, swapping
from runner.nn.keras_internals import given_learning_rate, scaling_rate, unbuild

_SAMPLED_STEPS = 32


def inner_optimizers(optimizer: keras.Optimizer) -> list[keras.Optimizer]:
    """Those that have a rate and make updates. A plain optimizer is its own."""
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        return inner_optimizers(optimizer.inner_optimizer)
    is_multi = isinstance(optimizer, keras.optimizers.MultiOptimizer)
    return list(optimizer.optimizers) if is_multi else [optimizer]


def has_plain_rate(optimizer: keras.Optimizer) -> bool:
    """Whether it has one rate, which can be assigned."""
    return isinstance(getattr(optimizer, "learning_rate", None), keras.Variable)


def current_rate(optimizer: keras.Optimizer) -> tf.Tensor:
    """The coming step's rate, or the highest of several."""
    rates = [tf.cast(each.learning_rate, tf.float32) for each in inner_optimizers(optimizer)]
    return tf.reduce_max(rates)


def peak_rate(optimizer: keras.Optimizer) -> float:
    """The rate that `optimizer.lr` stands for: the one after any warm-up, or the highest."""
    return max(_peak(given_learning_rate(each)) for each in inner_optimizers(optimizer))


def _peak(rate: Any) -> float:
    if not isinstance(rate, keras.optimizers.schedules.LearningRateSchedule):
        return (_shortest_float(rate()) or 1.0) if callable(rate) else _shortest_float(rate)
    for name in ("warmup_target", "initial_learning_rate"):
        if isinstance(named := getattr(rate, name, None), float) and named > 0:
            return named
    steps = [0, *(round(1.5**power) for power in range(_SAMPLED_STEPS))]
    return max(_shortest_float(rate(keras.ops.convert_to_tensor(step))) for step in steps) or 1.0


def _shortest_float(rate: Any) -> float:
    """0.001, and not the float32 that is nearest to it."""
    return float(str(np.float32(keras.ops.convert_to_numpy(rate))))


@contextmanager
def scaling_rates(optimizers: Iterable[keras.Optimizer], factor: tf.Tensor) -> Iterator[None]:
    with ExitStack() as stack:
        for optimizer in optimizers:
            for inner in inner_optimizers(optimizer):
                stack.enter_context(scaling_rate(inner, factor))
        yield


@contextmanager
def capturing_decay(optimizers: Iterable[keras.Optimizer], numbers: Numbers) -> Iterator[None]:
    """Trace under this, and another weight decay gives the same graph."""

    def apply(inner: keras.Optimizer, stock: Callable[..., Any], *given: Any, **named: Any) -> Any:
        """Only here, since the user's step may read the number."""
        with swapping(inner, {"weight_decay": numbers.capture(inner.weight_decay, tf.float32)}):
            return stock(*given, **named)

    with ExitStack() as stack:
        for inner in (each for optimizer in optimizers for each in inner_optimizers(optimizer)):
            # A subclass may need the number itself.
            if type(inner).__module__.startswith("keras.") and type(inner.weight_decay) is float:
                stack.enter_context(overriding(inner, "apply", partial(apply, inner)))
        yield


@contextmanager
def rebuilding(optimizers: list[keras.Optimizer]) -> Iterator[None]:
    """Within this, build them for other variables. Those that they knew keep their state."""
    inner = [each for optimizer in optimizers for each in inner_optimizers(optimizer)]
    earlier = [each.variables for each in inner]
    for optimizer in {*optimizers, *inner}:
        unbuild(optimizer)
    yield
    for optimizer, variables in zip(inner, earlier, strict=True):
        for new in optimizer.variables:
            alike = (old for old in variables if (old.name, old.shape) == (new.name, new.shape))
            if (old := next(alike, None)) is not None:
                new.assign(old)
                variables[:] = [other for other in variables if other is not old]

"""Dropout masks from a hash, which takes a CPU a fraction of the time of a random generator."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from runner.nn.graph_cache import Numbers
from runner.nn.internals import overriding

_MULTIPLIERS = np.array([0x9E3779B1, 0x85EBCA6B], np.uint32)
_SHIFT = np.uint32(15)


@dataclass
class HashedMasks:
    """Replaces the one function that all of Keras's dropout calls. Keras supplies the seeds."""

    is_on: bool
    _numbers: Numbers = field(default_factory=Numbers)

    def in_place(self, *, is_outline: bool = False) -> AbstractContextManager[None]:
        """An outline is never run, so a single op stands for the hash."""
        if not self.is_on:
            return nullcontext()
        dropout = partial(self._dropout, _placeholder_bits if is_outline else _random_bits)
        return overriding(tf.nn.experimental, "stateless_dropout", dropout)

    def _dropout(
        self,
        draw: Callable[[tf.Tensor, tf.Tensor], tf.Tensor],
        stock: Callable[..., tf.Tensor],
        x: tf.Tensor,
        rate: Any,
        seed: tf.Tensor,
        rng_alg: Any = None,
        noise_shape: Any = None,
        name: str | None = None,
    ) -> tf.Tensor:
        if rng_alg is not None or tf.is_tensor(rate) or not 0 < rate < 1:
            return stock(x, rate, seed, rng_alg, noise_shape, name)
        x = tf.convert_to_tensor(x)
        shape = tf.shape(x) if noise_shape is None else tf.cast(noise_shape, tf.int32)
        threshold = self._numbers.capture(int(float(rate) * (2**32 - 1)), tf.uint32)
        scaled = x * self._numbers.capture(1 / (1 - rate), x.dtype)
        kept = tf.where(draw(shape, seed) >= threshold, scaled, tf.zeros([], x.dtype))
        kept.set_shape(x.shape)
        return kept


def _placeholder_bits(shape: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    return tf.raw_ops.StatelessRandomUniformFullInt(shape=shape, seed=seed, dtype=tf.uint32)


def _random_bits(shape: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    """A multiply-add hash of each scrambled index. The indices' part is the same at every step."""
    indices = _scramble(tf.cast(tf.range(tf.reduce_prod(shape)), tf.uint32))
    # Layers differ in the seed's first half and a layer's draws in its second, so mix the two.
    halves = tf.cast(seed, tf.uint32)
    key = _scramble(halves + _scramble(tf.reverse(halves, [0]) + _MULTIPLIERS))
    factor, offset = tf.unstack(tf.bitwise.bitwise_or(key, np.array([1, 0], np.uint32)), 2)
    return tf.reshape(indices, shape) * factor + offset


def _scramble(bits: tf.Tensor) -> tf.Tensor:
    for multiplier in _MULTIPLIERS:
        bits *= multiplier
        bits = tf.bitwise.bitwise_xor(bits, tf.bitwise.right_shift(bits, _SHIFT))
    return bits

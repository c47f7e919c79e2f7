"""Arithmetic on gradients. An embedding's is sparse: a row for each id that the batch holds."""

from collections.abc import Sequence
from typing import TypeAlias

import tensorflow as tf

Gradient: TypeAlias = tf.Tensor | tf.IndexedSlices


def is_sparse(gradient: Gradient) -> bool:
    return isinstance(gradient, tf.IndexedSlices)


def add_gradients(parts: Sequence[Gradient]) -> Gradient:
    """Sparse parts are joined, so that the optimizer sees the rows of one whole batch."""
    if not all(map(is_sparse, parts)):
        return tf.add_n([tf.convert_to_tensor(part) for part in parts])
    values, indices = [part.values for part in parts], [part.indices for part in parts]
    return tf.IndexedSlices(tf.concat(values, 0), tf.concat(indices, 0), parts[0].dense_shape)


def divide_gradient(gradient: Gradient, divisor: tf.Tensor) -> Gradient:
    if is_sparse(gradient):
        return tf.IndexedSlices(gradient.values / divisor, gradient.indices, gradient.dense_shape)
    return gradient / divisor

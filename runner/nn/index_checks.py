"""Making an index that is out of range give NaN under XLA, which would take the nearest one."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial

import tensorflow as tf

from runner.nn.op_internals import replacing_results

Bounds = Callable[[tf.Operation], tuple[tf.Tensor, tf.Tensor]]
"""Gives an op's indices, and the sizes that they must stay below."""


def checking_indices(*, is_strict: bool) -> AbstractContextManager[None]:
    """The step is then not finite, and running it again without XLA raises TensorFlow's error.

    No integer is NaN, so if `is_strict`, a step that looks up integers cannot be traced.
    """
    return replacing_results(partial(_checked, is_strict=is_strict))


def _checked(op: tf.Operation, *, is_strict: bool) -> tf.Tensor | None:
    if op.type not in _BOUNDS or "gradient_tape/" in op.name:  # Those indices have been checked.
        return None
    indices, sizes = _BOUNDS[op.type](op)
    if tf.get_static_value(indices) is not None:
        return None
    result = op.outputs[0]
    if result.dtype.is_floating:
        are_valid = tf.reduce_all((indices >= 0) & (indices < tf.cast(sizes, indices.dtype)))
        return result * tf.cast(tf.where(are_valid, 1.0, math.nan), result.dtype)
    if is_strict:
        raise ValueError(f"XLA would not check the indices of {op.name}.")
    return None


def _shape(values: tf.Tensor) -> tf.Tensor:
    is_variable = values.dtype == tf.resource
    return tf.raw_ops.VariableShape(input=values) if is_variable else tf.shape(values)


def _on_first_axes(indices: tf.Tensor, shape: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    return indices, shape[: tf.shape(indices)[-1]]


_BOUNDS: dict[str, Bounds] = {
    "GatherV2": lambda op: (op.inputs[1], _shape(op.inputs[0])[op.inputs[2]]),
    "ResourceGather": lambda op: (op.inputs[1], _shape(op.inputs[0])[op.get_attr("batch_dims")]),
    "ScatterNd": lambda op: _on_first_axes(op.inputs[0], op.inputs[2]),
    **dict.fromkeys(
        ("GatherNd", "ResourceGatherNd", "TensorScatterUpdate", "TensorScatterAdd"),
        lambda op: _on_first_axes(op.inputs[1], _shape(op.inputs[0])),
    ),
}

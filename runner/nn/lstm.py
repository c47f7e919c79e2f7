"""A faster form of Keras's LSTM for a CPU. It applies while the step is traced."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

# The op saves overhead, but its arithmetic is slower than Keras's. It warns of odd sizes.
_FUSED_UNITS = range(2, 33, 2)


def fused_lstm(
    layer: keras.Layer,
    stock: Callable[..., Any],
    sequences: tf.Tensor,
    initial_state: Any,
    mask: Any,
    training: Any = False,
) -> Any:
    """The whole loop is one op. That knows no mask, so the unmasked steps are moved together."""
    cell = layer.cell
    is_plain = (
        (cell.activation, cell.recurrent_activation)
        == (keras.activations.tanh, keras.activations.sigmoid)
        and cell.implementation == 2
        and cell.units in _FUSED_UNITS
        and not cell.recurrent_dropout
        and (mask is None or (tf.is_tensor(mask) and mask.shape.rank == 2))
    )
    if not is_plain:
        return stock(sequences, initial_state, mask, training)
    if training and cell.dropout:
        sequences *= cell.get_dropout_mask(sequences[:, 0])[:, None]

    def by_time(tensor: tf.Tensor) -> tf.Tensor:
        tensor = tf.transpose(tensor, [1, 0, 2][: tensor.shape.rank])
        return tf.reverse(tensor, [0]) if layer.go_backwards else tensor

    steps = by_time(sequences)
    if mask is None:
        outputs, carries = _run(cell, steps, *initial_state)
        return outputs[-1], tf.transpose(outputs, [1, 0, 2]), [outputs[-1], carries[-1]]

    is_kept = by_time(tf.cast(tf.cast(mask, tf.bool), tf.int32))
    seen, (length, count, width) = tf.cumsum(is_kept), tf.unstack(tf.shape(steps))
    rows = tf.broadcast_to(tf.range(count), [length, count])
    # Place 0 stands for the time before an example's first step, and takes its masked ones.
    latest, own = (tf.stack([places, rows], -1) for places in (seen, seen * is_kept))
    together = _run(cell, tf.scatter_nd(own, steps, [length + 1, count, width])[1:], *initial_state)
    states = [
        tf.gather_nd(tf.concat([first[None], later], 0), latest[-1])
        for first, later in zip(initial_state, together, strict=True)
    ]
    padded = tf.pad(together[0], [[1, 0], [0, 0], [0, 0]])
    outputs = tf.gather_nd(padded, own if layer.zero_output_for_mask else latest)
    outputs.set_shape([*steps.shape[:2], cell.units])
    return outputs[-1], tf.transpose(outputs, [1, 0, 2]), states


def _run(cell: keras.Layer, steps: tf.Tensor, output: tf.Tensor, carry: tf.Tensor) -> Any:
    """The output and the carry after each step."""
    spare = [[0, steps.shape[-1] % 2]]
    kernel = tf.concat(
        [tf.pad(cell.kernel.value, [*spare, [0, 0]]), cell.recurrent_kernel.value], 0
    )
    bias = cell.bias.value if cell.use_bias else tf.zeros([4 * cell.units])
    # BlockLSTMV2 has Keras's order of gates, but TensorFlow gives it this op's gradient.
    results = tf.raw_ops.BlockLSTM(
        seq_len_max=tf.shape(steps, tf.int64)[0],
        x=tf.pad(steps, [[0, 0], [0, 0], *spare]),
        cs_prev=carry,
        h_prev=output,
        w=_reorder_gates(kernel),
        b=_reorder_gates(bias),
        forget_bias=0.0,
        cell_clip=-1.0,
        **dict.fromkeys(("wci", "wcf", "wco"), tf.zeros([cell.units])),
    )
    return results.h, results.cs


def _reorder_gates(weight: tf.Tensor) -> tf.Tensor:
    into, forget, candidate, out = tf.split(weight, 4, -1)
    return tf.concat([into, candidate, forget, out], -1)

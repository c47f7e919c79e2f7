"""A faster form of Keras's GRU for a CPU. It applies while the step is traced."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

_LONGEST_UNROLLED = 256


def unrolled_gru(
    layer: keras.Layer,
    stock: Callable[..., Any],
    sequences: tf.Tensor,
    initial_state: Any,
    mask: Any,
    training: Any = False,
) -> Any:
    """The inputs are projected once for the whole sequence, and the loop is unrolled."""
    cell, length = layer.cell, sequences.shape[1]
    is_plain = (
        cell.reset_after
        and cell.use_bias
        and (cell.activation, cell.recurrent_activation)
        == (keras.activations.tanh, keras.activations.sigmoid)
        and not (cell.dropout or cell.recurrent_dropout or layer.go_backwards)
    )
    if not (is_plain and mask is None and length and length <= _LONGEST_UNROLLED):
        return stock(sequences, initial_state, mask, training)
    by_time = _as_rows(tf.transpose(sequences, [1, 0, 2]))
    widths = [2 * cell.units, cell.units]  # The two gates, then the candidate state.
    kernels, recurrent, input_biases, recurrent_biases = (
        tf.split(weight, widths, -1)
        for weight in (cell.kernel.value, cell.recurrent_kernel.value, *tf.unstack(cell.bias.value))
    )
    biases = input_biases[0] + recurrent_biases[0], input_biases[1]
    projected = [
        tf.reshape(tf.nn.bias_add(by_time @ kernel, bias), [length, -1, width])
        for kernel, bias, width in zip(kernels, biases, widths, strict=True)
    ]
    states = _gru_steps(
        *projected, *recurrent, recurrent_biases[1], tf.nest.flatten(initial_state)[0]
    )
    return states[-1], tf.transpose(states, [1, 0, 2]), [states[-1]]


@tf.custom_gradient  # type: ignore[untyped-decorator]
def _gru_steps(
    into_gates: tf.Tensor,
    into_new: tf.Tensor,
    gate_kernel: tf.Tensor,
    new_kernel: tf.Tensor,
    new_bias: tf.Tensor,
    state: tf.Tensor,
) -> Any:
    """The state after each step. The custom gradient needs only one matmul for each kernel."""
    history, states = [], [state]
    for x_gates, x_new in zip(tf.unstack(into_gates), tf.unstack(into_new), strict=True):
        gates = tf.sigmoid(x_gates + state @ gate_kernel)
        update, reset = tf.split(gates, 2, 1)
        h_new = tf.nn.bias_add(state @ new_kernel, new_bias)
        new = tf.tanh(x_new + reset * h_new)
        delta = state - new
        history.append((gates, update, reset, new, h_new, delta))
        states.append(state := new + update * delta)
    stacked = tf.stack(states)

    def gradient(upstream: tf.Tensor) -> tuple[tf.Tensor, ...]:
        passed, rows = tf.zeros_like(state), []
        back_gates, back_new = tf.transpose(gate_kernel), tf.transpose(new_kernel)
        steps = zip(tf.unstack(tf.convert_to_tensor(upstream)), history, strict=True)
        for given, (gates, update, reset, new, h_new, delta) in reversed(list(steps)):
            whole = given + passed
            kept = whole * update
            d_new = tf.raw_ops.TanhGrad(y=new, dy=whole - kept)
            d_gates = tf.raw_ops.SigmoidGrad(
                y=gates, dy=tf.concat([whole * delta, d_new * h_new], 1)
            )
            d_h_new = d_new * reset
            passed = kept + d_gates @ back_gates + d_h_new @ back_new
            rows.append((d_gates, d_new, d_h_new))
        d_gates, d_new, d_h_new = (tf.stack(column[::-1]) for column in zip(*rows, strict=True))
        earlier = _as_rows(stacked[:-1])
        d_kernels = (tf.matmul(earlier, _as_rows(d), transpose_a=True) for d in (d_gates, d_h_new))
        return d_gates, d_new, *d_kernels, tf.reduce_sum(d_h_new, [0, 1]), passed

    return stacked[1:], gradient


def _as_rows(tensor: tf.Tensor) -> tf.Tensor:
    return tf.reshape(tensor, [-1, tensor.shape[-1]])

"""Faster forms of stock layers. They stand in while the step is traced, and are never saved."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from runner.training.variables import all_layers

_LONGEST_UNROLLED = 256


@contextmanager
def overriding(layer: keras.Layer, method: str, function: Callable[..., Any]) -> Iterator[None]:
    """`function` is called in the method's place, with the method as its first argument."""
    own = vars(layer)
    earlier, own[method] = own.get(method), partial(function, getattr(layer, method))
    try:
        yield
    finally:
        del own[method]
        if earlier:
            own[method] = earlier


@contextmanager
def faster_on_cpu(model: keras.Model) -> Iterator[None]:
    with ExitStack() as stack:
        for layer in (each for each in all_layers(model) if each.compute_dtype == "float32"):
            if type(layer) is keras.layers.BatchNormalization:
                stack.enter_context(overriding(layer, "call", partial(_fused_batch_norm, layer)))
            elif type(layer) is keras.layers.GRU:
                stack.enter_context(overriding(layer, "inner_loop", partial(_unrolled_gru, layer)))
        yield


def _fused_batch_norm(
    layer: keras.Layer,
    stock: Callable[..., Any],
    inputs: tf.Tensor,
    training: Any = None,
    mask: Any = None,
) -> tf.Tensor:
    """One op in place of Keras's dozen, forward and backward."""
    is_plain = mask is None and not (layer.synchronized or layer.renorm) and layer.axis in (-1, 3)
    if not (is_plain and training and layer.trainable and inputs.shape.rank == 4):
        return stock(inputs, training=training, mask=mask)
    channels, nothing = inputs.shape[-1], tf.zeros([0])
    outputs, mean, variance, *_ = tf.raw_ops.FusedBatchNormV3(
        x=inputs,
        scale=layer.gamma.value if layer.scale else tf.ones([channels]),
        offset=layer.beta.value if layer.center else tf.zeros([channels]),
        mean=nothing,
        variance=nothing,
        epsilon=layer.epsilon,
    )
    count = tf.cast(tf.size(inputs) // channels, tf.float32)
    biased = variance * (count - 1) / count  # As Keras keeps it.
    for moving, value in ((layer.moving_mean, mean), (layer.moving_variance, biased)):
        moving.assign(moving.value * layer.momentum + value * (1 - layer.momentum))
    return outputs


def _unrolled_gru(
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
    by_time = tf.reshape(tf.transpose(sequences, [1, 0, 2]), [-1, sequences.shape[-1]])
    input_bias, recurrent_bias = tf.unstack(cell.bias.value)
    projected = tf.nn.bias_add(tf.matmul(by_time, cell.kernel.value), input_bias)
    states = _gru_steps(
        tf.reshape(projected, [length, -1, 3 * cell.units]),
        tf.nest.flatten(initial_state)[0],
        tf.convert_to_tensor(cell.recurrent_kernel.value),
        recurrent_bias,
    )
    return states[-1], tf.transpose(states, [1, 0, 2]), [states[-1]]


@tf.custom_gradient  # type: ignore[untyped-decorator]
def _gru_steps(projected: tf.Tensor, state: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor) -> Any:
    """The state after each step. By hand, the kernel's gradient is a single product."""
    trail, states = [], []
    for step in tf.unstack(projected):
        x_update, x_reset, x_new = tf.split(step, 3, 1)
        h_update, h_reset, h_new = tf.split(tf.nn.bias_add(tf.matmul(state, kernel), bias), 3, 1)
        update, reset = tf.sigmoid(x_update + h_update), tf.sigmoid(x_reset + h_reset)
        new = tf.tanh(x_new + reset * h_new)
        gap = state - new
        trail.append((state, update, reset, new, h_new, gap))
        states.append(state := new + update * gap)

    def gradient(upstream: tf.Tensor) -> tuple[tf.Tensor, ...]:
        passed, transposed = tf.zeros_like(states[0]), tf.transpose(kernel)
        of_inputs: list[tf.Tensor] = []
        of_products: list[tf.Tensor] = []
        steps = zip(tf.unstack(tf.convert_to_tensor(upstream)), trail, strict=True)
        for given, (_, update, reset, new, h_new, gap) in reversed(list(steps)):
            whole = given + passed
            kept = whole * update
            d_new = tf.raw_ops.TanhGrad(y=new, dy=whole - kept)
            d_update = tf.raw_ops.SigmoidGrad(y=update, dy=whole * gap)
            d_reset = tf.raw_ops.SigmoidGrad(y=reset, dy=d_new * h_new)
            of_inputs.insert(0, tf.concat([d_update, d_reset, d_new], 1))
            of_products.insert(0, tf.concat([d_update, d_reset, d_new * reset], 1))
            passed = kept + tf.matmul(of_products[0], transposed)
        earlier, products = tf.concat([each[0] for each in trail], 0), tf.concat(of_products, 0)
        d_kernel = tf.matmul(earlier, products, transpose_a=True)
        return tf.stack(of_inputs), passed, d_kernel, tf.reduce_sum(products, 0)

    return tf.stack(states), gradient

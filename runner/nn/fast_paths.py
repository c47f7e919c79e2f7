"""Faster forms of stock layers and of Adam. They stand in only while the step is traced."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from runner.nn.gru import unrolled_gru
from runner.nn.variables import all_layers


@contextmanager
def overriding(owner: object, method: str, function: Callable[..., Any]) -> Iterator[None]:
    """`function` is called in the method's place, with the method as its first argument."""
    own = vars(owner)
    earlier, own[method] = own.get(method), partial(function, getattr(owner, method))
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
            elif type(layer) is keras.layers.MaxPooling2D:
                stack.enter_context(overriding(layer, "call", _pooling_before_relu))
            elif type(layer) is keras.layers.GRU:
                stack.enter_context(overriding(layer, "inner_loop", partial(unrolled_gru, layer)))
        yield


@contextmanager
def convolving_in_lanes(model: keras.Model, lanes: int) -> Iterator[None]:
    """For a model whose other layers must see the whole batch."""
    with ExitStack() as stack:
        for layer in all_layers(model):
            if type(layer) is keras.layers.Conv2D and layer.kernel_size != (1, 1):
                in_lanes = partial(_convolution_in_lanes, lanes)
                stack.enter_context(overriding(layer, "convolution_op", in_lanes))
        yield


def _convolution_in_lanes(
    lanes: int, stock: Callable[..., Any], inputs: tf.Tensor, kernel: Any
) -> tf.Tensor:
    """Its two gradients already run side by side, so they are left whole and need no copies."""

    @tf.custom_gradient  # type: ignore[untyped-decorator]
    def convolve(inputs: tf.Tensor, kernel: tf.Tensor) -> Any:
        def gradients(upstream: tf.Tensor) -> Any:
            with tf.GradientTape() as tape:
                tape.watch([inputs, kernel])
                whole = stock(inputs, kernel)  # Nothing reads it, so the graph drops it.
            return tape.gradient(whole, [inputs, kernel], upstream)

        return tf.concat([stock(rows, kernel) for rows in tf.split(inputs, lanes)], 0), gradients

    return convolve(inputs, tf.convert_to_tensor(kernel))


def _pooling_before_relu(stock: Callable[..., Any], inputs: tf.Tensor) -> tf.Tensor:
    """The two commute, and in this order the ReLU and its gradient have a quarter of the work."""
    if tf.is_symbolic_tensor(inputs) and inputs.op.type == "Relu":
        return tf.nn.relu(stock(inputs.op.inputs[0]))
    return stock(inputs)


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


def fused(optimizer: keras.Optimizer) -> AbstractContextManager[None]:
    """For one device."""
    if type(optimizer) in (keras.optimizers.Adam, keras.optimizers.AdamW) and not optimizer.amsgrad:
        return overriding(optimizer, "update_step", partial(_adam, optimizer))
    return nullcontext()


def _adam(
    adam: keras.Optimizer, stock: Callable[..., None], gradient: tf.Tensor, variable: Any, rate: Any
) -> None:
    """One pass over each tensor, in place of Keras's dozen."""
    if gradient.dtype != tf.float32:
        return stock(gradient, variable, rate)
    place, step = adam._get_variable_index(variable), tf.cast(adam.iterations + 1, tf.float32)
    tf.raw_ops.ResourceApplyAdam(
        var=variable.handle,
        m=adam._momentums[place].handle,
        v=adam._velocities[place].handle,
        beta1_power=tf.pow(float(adam.beta_1), step),
        beta2_power=tf.pow(float(adam.beta_2), step),
        lr=tf.cast(rate, tf.float32),
        beta1=float(adam.beta_1),
        beta2=float(adam.beta_2),
        epsilon=float(adam.epsilon),
        grad=gradient,
    )
    return None

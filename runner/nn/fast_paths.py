"""Faster forms of stock layers and optimizers. They apply only while the step is traced."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache, partial
from typing import Any

import keras
import tensorflow as tf

from runner.nn.gradients import is_sparse
from runner.nn.gru import unrolled_gru
from runner.nn.internals import overriding
from runner.nn.keras_internals import all_layers, slots_of, speeding_up
from runner.nn.lstm import fused_lstm
from runner.nn.op_internals import may_be_differentiated_twice

_LOOPS = {keras.layers.GRU: unrolled_gru, keras.layers.LSTM: fused_lstm}


@contextmanager
def faster_on_cpu(model: keras.Model) -> Iterator[None]:
    with ExitStack() as stack:
        for layer in (layer for layer in all_layers(model) if layer.compute_dtype == "float32"):
            if type(layer) is keras.layers.BatchNormalization:
                stack.enter_context(speeding_up(layer, "call", partial(_fused_batch_norm, layer)))
            elif type(layer) is keras.layers.MaxPooling2D:
                stack.enter_context(speeding_up(layer, "call", _pooling_before_relu))
            elif type(layer) in _LOOPS:
                stack.enter_context(speeding_up(layer, "inner_loop", partial(_faster_loop, layer)))
        yield


@contextmanager
def convolving_in_shards(model: keras.Model, shards: int) -> Iterator[None]:
    """Split only the convolutions into batch shards, where other layers need the whole batch."""
    with ExitStack() as stack:
        for layer in all_layers(model):
            if type(layer) is keras.layers.Conv2D and layer.kernel_size != (1, 1):
                sharded = partial(_sharded_convolution, shards)
                stack.enter_context(speeding_up(layer, "convolution_op", sharded))
        yield


def _sharded_convolution(
    shards: int, stock: Callable[..., Any], inputs: tf.Tensor, kernel: Any
) -> tf.Tensor:
    """Shard the forward pass. The two gradients already run in parallel, so they stay whole."""

    @tf.custom_gradient  # type: ignore[untyped-decorator]
    def convolve(inputs: tf.Tensor, kernel: tf.Tensor) -> Any:
        def gradients(upstream: tf.Tensor) -> Any:
            with tf.GradientTape() as tape:
                tape.watch([inputs, kernel])
                whole = stock(inputs, kernel)  # Nothing reads it, so the graph drops it.
            return tape.gradient(whole, [inputs, kernel], upstream)

        rows = keras.ops.shape(inputs)[0]
        parts = tf.split(inputs, [(rows + index) // shards for index in range(shards)])
        return tf.concat([stock(part, kernel) for part in parts], 0), gradients

    return convolve(inputs, tf.convert_to_tensor(kernel))


def _faster_loop(
    layer: keras.Layer, stock: Callable[..., Any], sequences: tf.Tensor, *others: Any, **named: Any
) -> Any:
    """Only Keras's loop has a gradient of its gradient."""
    if may_be_differentiated_twice([sequences, tf.convert_to_tensor(layer.cell.kernel)]):
        return stock(sequences, *others, **named)
    return _LOOPS[type(layer)](layer, stock, sequences, *others, **named)


def _pooling_before_relu(stock: Callable[..., Any], inputs: tf.Tensor) -> tf.Tensor:
    """Pool before the ReLU. The result is the same, and the ReLU has a quarter of the work."""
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
    """Batch normalization as one op, where Keras uses a dozen."""
    rank = inputs.shape.rank
    fits = inputs.dtype == tf.float32 and rank in (3, 4) and layer.axis in (-1, rank - 1)
    is_plain = mask is None and not (layer.synchronized or layer.renorm)
    if not (fits and is_plain and training and layer.trainable):
        return stock(inputs, training=training, mask=mask)
    channels, nothing = layer.moving_mean.shape[0], tf.zeros([0])
    outputs, mean, variance, *_ = tf.raw_ops.FusedBatchNormV3(
        x=inputs if rank == 4 else tf.expand_dims(inputs, 1),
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
    return outputs if rank == 4 else tf.squeeze(outputs, 1)


def faster_updates(optimizer: keras.Optimizer) -> AbstractContextManager[None]:
    """For one step on one device."""
    if type(optimizer) is keras.optimizers.Adagrad:
        return speeding_up(optimizer, "update_step", partial(_sparse_adagrad, optimizer))
    if type(optimizer) is keras.optimizers.RMSprop and not (
        optimizer.momentum or optimizer.centered
    ):
        return speeding_up(optimizer, "update_step", partial(_sparse_rmsprop, optimizer))
    if type(optimizer) in (keras.optimizers.Adam, keras.optimizers.AdamW) and not optimizer.amsgrad:
        numbers = cache(partial(_adam_numbers, optimizer))
        return speeding_up(optimizer, "update_step", partial(_adam, optimizer, numbers))
    return nullcontext()


def reading_rows(optimizer: keras.Optimizer) -> AbstractContextManager[None]:
    """Once single rows of a table have been updated, TensorFlow copies all of it for each read."""

    def gather(stock: Callable[..., Any], params: Any, *others: Any, **named: Any) -> Any:
        return stock(
            params.value if isinstance(params, keras.Variable) else params, *others, **named
        )

    updates_rows = isinstance(optimizer, keras.optimizers.SGD | keras.optimizers.Adagrad)
    return overriding(tf, "gather", gather) if updates_rows else nullcontext()


def _sparse_adagrad(
    adagrad: keras.Optimizer, stock: Callable[..., None], gradient: Any, variable: Any, rate: Any
) -> None:
    """Only a batch's rows of a table change, but Keras divides the whole table."""
    if not is_sparse(gradient) or not (slots := slots_of(adagrad, variable, "accumulators")):
        return stock(gradient, variable, rate)
    [sums] = slots
    adagrad.assign_add(sums, keras.ops.square(gradient))
    roots = tf.sqrt(tf.gather(sums.value, gradient.indices) + adagrad.epsilon)
    change = tf.cast(rate, variable.dtype) * gradient.values / roots
    adagrad.assign_sub(variable, tf.IndexedSlices(change, gradient.indices, gradient.dense_shape))
    return None


def _sparse_rmsprop(
    rmsprop: keras.Optimizer, stock: Callable[..., None], gradient: Any, variable: Any, rate: Any
) -> None:
    """The squares and the gradients are summed by row side by side, where Keras goes in turn."""
    if not is_sparse(gradient) or not (slots := slots_of(rmsprop, variable, "velocities")):
        return stock(gradient, variable, rate)
    [velocity] = slots
    squares = tf.convert_to_tensor(keras.ops.square(gradient))
    means = rmsprop.rho * velocity.value + (1 - rmsprop.rho) * squares
    velocity.assign(means)
    change = tf.cast(rate, variable.dtype) * tf.convert_to_tensor(gradient)
    variable.assign_sub(change * tf.math.rsqrt(means + rmsprop.epsilon))
    return None


def _adam(
    adam: keras.Optimizer,
    numbers: Callable[[], dict[str, tf.Tensor]],
    stock: Callable[..., None],
    gradient: tf.Tensor,
    variable: Any,
    rate: Any,
) -> None:
    """Adam's update in one pass over each tensor, where Keras makes a dozen."""
    is_plain = gradient.dtype == tf.float32 and not is_sparse(gradient)
    if not is_plain or not (moments := slots_of(adam, variable, "momentums", "velocities")):
        return stock(gradient, variable, rate)
    tf.raw_ops.ResourceApplyAdam(
        var=variable.handle,
        m=moments[0].handle,
        v=moments[1].handle,
        lr=tf.cast(rate, tf.float32),
        grad=gradient,
        **numbers(),
    )
    return None


def _adam_numbers(adam: keras.Optimizer) -> dict[str, tf.Tensor]:
    step = tf.cast(adam.iterations + 1, tf.float32)
    beta_1, beta_2 = (tf.convert_to_tensor(beta, tf.float32) for beta in (adam.beta_1, adam.beta_2))
    return {
        "beta1_power": tf.pow(beta_1, step),
        "beta2_power": tf.pow(beta_2, step),
        "beta1": beta_1,
        "beta2": beta_2,
        "epsilon": tf.constant(float(adam.epsilon)),
    }

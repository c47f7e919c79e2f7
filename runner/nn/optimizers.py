"""A faster form of a stock optimizer's update. It stands in while the step is traced."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from runner.nn.fast_paths import overriding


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

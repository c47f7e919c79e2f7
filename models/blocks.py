"""Building blocks that several networks share."""

from collections.abc import Callable
from typing import Any, TypeVar

import keras

_Function = TypeVar("_Function", bound=Callable[..., keras.Model])


def batch_shards(most: int | Callable[[dict[str, Any]], int]) -> Callable[[_Function], _Function]:
    """Set `max_batch_shards` on a model's function: a count, or a function of the model's settings.

    It suits a model whose ops are too small to share among threads.
    """

    def declare(function: _Function) -> _Function:
        vars(function)["max_batch_shards"] = most
        return function

    return declare


def convolution(
    x: keras.KerasTensor, channels: int, kernel_size: int, strides: int = 1, *, relu: bool = True
) -> keras.KerasTensor:
    x = keras.layers.Conv2D(
        channels, kernel_size, strides, "same", use_bias=False, kernel_initializer="he_normal"
    )(x)
    # Keras's momentum of 0.99 leaves the statistics far behind the weights in a short run.
    x = keras.layers.BatchNormalization(momentum=0.9)(x)
    return keras.layers.ReLU()(x) if relu else x


def cropped(x: keras.KerasTensor, like: keras.KerasTensor) -> keras.KerasTensor:
    """An odd side that was halved and doubled again is one too long."""
    spare = [(0, x.shape[axis] - like.shape[axis]) for axis in (1, 2)]
    return keras.layers.Cropping2D(spare)(x) if any(map(sum, spare)) else x

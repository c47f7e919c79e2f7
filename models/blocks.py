"""Building blocks that several networks share."""

import keras


def convolution(
    x: keras.KerasTensor, channels: int, kernel_size: int, strides: int = 1, *, relu: bool = True
) -> keras.KerasTensor:
    x = keras.layers.Conv2D(
        channels, kernel_size, strides, "same", use_bias=False, kernel_initializer="he_normal"
    )(x)
    # Keras's momentum of 0.99 leaves the statistics far behind the weights in a short run.
    x = keras.layers.BatchNormalization(momentum=0.9)(x)
    return keras.layers.ReLU()(x) if relu else x


def crop_like(x: keras.KerasTensor, like: keras.KerasTensor) -> keras.KerasTensor:
    """An odd side that was halved and doubled again is one too long."""
    spare = [(0, x.shape[axis] - like.shape[axis]) for axis in (1, 2)]
    return keras.layers.Cropping2D(spare)(x) if any(map(sum, spare)) else x

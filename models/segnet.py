import keras
import numpy as np
from keras import ops

from runner.core.constraints import Count
from runner.core.spec import Spec

from .blocks import convolution, crop_like
from .checks import require_target


def segnet(spec: Spec, *, filters: list[Count], kernel_size: Count) -> keras.Model:
    """An encoder and a decoder. All that passes across is where each maximum was found."""
    require_target(spec, "segnet", "pixels", data="masks")
    inputs = x = keras.Input(spec.input_shape)
    masks = []
    for channels in filters:
        x, where = pool_with_indices(convolution(x, channels, kernel_size))
        masks.append(where)
    for where, channels in zip(
        reversed(masks), reversed([*filters[:1], *filters[:-1]]), strict=True
    ):
        x = convolution(unpool(x, where), channels, kernel_size)
    return keras.Model(
        inputs, keras.layers.Conv2D(spec.outputs, 1, name="logits")(x), name="segnet"
    )


def pool_with_indices(x: keras.KerasTensor) -> tuple[keras.KerasTensor, keras.KerasTensor]:
    """The maxima of 2x2 windows, and a mask of where each was. Of equal values, the first counts.

    Keras has no such layer. Made of its own ops, the model loads and converts without our code.
    """
    pooled = keras.layers.MaxPooling2D(padding="same")(x)
    _, height, width, _ = x.shape
    rows, columns = np.indices((height, width, 1), np.float32)[:2] % 2
    is_largest = ops.cast(ops.equal(x, _upsample_like(pooled, x)), x.dtype)
    ranks = is_largest * (4 - 2 * rows[:, :1]) - is_largest * columns[:1]
    return pooled, ops.equal(
        ranks, _upsample_like(keras.layers.MaxPooling2D(padding="same")(ranks), x)
    )


def unpool(x: keras.KerasTensor, where: keras.KerasTensor) -> keras.KerasTensor:
    return _upsample_like(x, where) * ops.cast(where, x.dtype)


def _upsample_like(x: keras.KerasTensor, like: keras.KerasTensor) -> keras.KerasTensor:
    return crop_like(keras.layers.UpSampling2D()(x), like)

import keras

from runner.core.constraints import Count, Fraction
from runner.core.spec import Spec
from runner.errors import ConfigError

from .blocks import convolution
from .checks import require_images


def resnet(spec: Spec, *, depth: Count, width: Count, dropout: Fraction) -> keras.Model:
    """Three stages of residual blocks, each later one at half the size and twice the channels."""
    require_images(spec, "resnet")
    blocks, spare = divmod(depth - 2, 6)
    if spare or blocks < 1:
        raise ConfigError(
            f"model.depth={depth} is not of the form 6n+2. Try "
            f"model.depth={6 * max(blocks, 1) + 2}."
        )
    inputs = keras.Input(spec.input_shape)
    x = convolution(inputs, width, 3)
    for stage in range(3):
        for block in range(blocks):
            x = _block(x, width * 2**stage, strides=2 if stage and not block else 1)
    x = keras.layers.GlobalAveragePooling2D()(x)
    if dropout:
        x = keras.layers.Dropout(dropout)(x)
    return keras.Model(inputs, keras.layers.Dense(spec.outputs, name="logits")(x), name="resnet")


def _block(x: keras.KerasTensor, channels: int, strides: int) -> keras.KerasTensor:
    shortcut = x if strides == 1 else convolution(x, channels, 1, strides, relu=False)
    x = convolution(convolution(x, channels, 3, strides), channels, 3, relu=False)
    return keras.layers.ReLU()(keras.layers.Add()([x, shortcut]))

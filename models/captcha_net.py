import keras

from runner.core.constraints import Count, Fraction
from runner.core.spec import Spec
from runner.errors import ConfigError

from .blocks import convolution
from .checks import require_target


def captcha_net(
    spec: Spec,
    *,
    filters: list[Count],
    kernel_sizes: list[Count],
    widths: list[Count],
    dropout: Fraction,
) -> keras.Model:
    """Convolutions and dense layers, and then a head for each character."""
    require_target(spec, "captcha_net", "characters", data="captcha")
    if len(filters) != len(kernel_sizes):
        raise ConfigError("Give one of model.kernel_sizes for each of model.filters.")
    inputs = keras.Input(spec.input_shape)
    x = keras.layers.LayerNormalization([1, 2, 3], 1e-5, center=False, scale=False)(inputs)
    for channels, kernel_size in zip(filters, kernel_sizes, strict=True):
        x = keras.layers.MaxPooling2D(3, 2, "same")(convolution(x, channels, kernel_size))
    x = keras.layers.Flatten()(x)
    for width in widths:
        x = keras.layers.Dense(width, "relu")(x)
    x = keras.layers.Dropout(dropout)(x) if dropout else x
    heads = keras.layers.Dense(spec.target_shape[0] * spec.outputs, name="logits")(x)
    return keras.Model(inputs, keras.layers.Reshape(spec.output_shape)(heads), name="captcha_net")

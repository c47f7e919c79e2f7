import keras

from runner.core.constraints import Count, Fraction
from runner.core.spec import Spec
from runner.errors import ConfigError

from .checks import require_activation, require_images


def convnet(
    spec: Spec,
    *,
    filters: list[Count],
    kernel_size: Count,
    widths: list[Count],
    activation: str,
    batch_norm: bool,
    dropout: Fraction,
) -> keras.Model:
    """Stages of convolution and pooling, then dense layers."""
    require_images(spec, "convnet")
    require_activation(activation)
    _require_room_to_pool(spec, len(filters))
    inputs = x = keras.Input(spec.input_shape)
    for channels in filters:
        x = keras.layers.Conv2D(channels, kernel_size, padding="same", use_bias=not batch_norm)(x)
        if batch_norm:
            x = keras.layers.BatchNormalization(momentum=0.9)(x)
        x = keras.layers.Activation(activation)(x)
        x = keras.layers.MaxPooling2D()(x)
    x = keras.layers.Flatten()(x)
    hidden = [keras.layers.Dense(width, activation) for width in widths]
    for layer in [*hidden, keras.layers.Dense(spec.outputs, name="logits")]:
        x = layer(keras.layers.Dropout(dropout)(x) if dropout else x)
    return keras.Model(inputs, x, name="convnet")


def _require_room_to_pool(spec: Spec, stages: int) -> None:
    height, width, _ = spec.input_shape
    most = min(height, width).bit_length() - 1
    if stages > most:
        raise ConfigError(
            f"model.filters has {stages} stages, but images of {height}x{width} can be halved "
            f"only {most} times. List at most {most}."
        )

import keras

from runner.core.constraints import Count
from runner.core.spec import Spec

from .blocks import convolution, crop_like
from .checks import require_target


def unet(spec: Spec, *, filters: list[Count], convolutions: Count) -> keras.Model:
    """An encoder and a decoder, with each stage's features passed across."""
    require_target(spec, "unet", "pixels", data="masks")

    def stage(x: keras.KerasTensor, channels: int) -> keras.KerasTensor:
        for _ in range(convolutions):
            x = convolution(x, channels, 3)
        return x

    inputs = x = keras.Input(spec.input_shape)
    across: list[keras.KerasTensor] = []
    for channels in filters:
        if across:
            x = keras.layers.MaxPooling2D(padding="same")(x)
        x = stage(x, channels)
        across.append(x)
    for features in reversed(across[:-1]):
        channels = features.shape[-1]
        larger = crop_like(keras.layers.Conv2DTranspose(channels, 2, 2)(x), features)
        x = stage(keras.layers.Concatenate()([larger, features]), channels)
    return keras.Model(inputs, keras.layers.Conv2D(spec.outputs, 1, name="logits")(x), name="unet")

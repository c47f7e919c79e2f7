import keras

from runner.core.constraints import Count, CountOrZero
from runner.core.spec import Spec

from .checks import require_target


def dual_net(spec: Spec, *, width: Count, blocks: CountOrZero, value_width: Count) -> keras.Model:
    """Minigo's residual tower. It gives the policy's logits, and then the value, in one row."""
    require_target(spec, "dual_net", "go", data="go")
    inputs = keras.Input(spec.input_shape)
    x = keras.layers.ReLU()(_normalised_convolution(inputs, width))
    for _ in range(blocks):
        inner = keras.layers.ReLU()(_normalised_convolution(x, width))
        x = keras.layers.ReLU()(keras.layers.Add()([x, _normalised_convolution(inner, width)]))
    policy = keras.layers.Dense(spec.outputs - 1, name="policy")(_head(x, 2))
    hidden = keras.layers.Dense(value_width, "relu")(_head(x, 1))
    value = keras.layers.Dense(1, "tanh", name="value")(hidden)
    return keras.Model(inputs, keras.layers.Concatenate()([policy, value]), name="dual_net")


def _head(x: keras.KerasTensor, channels: int) -> keras.KerasTensor:
    x = _normalised_convolution(x, channels, kernel_size=1, is_affine=False)
    return keras.layers.Flatten()(keras.layers.ReLU()(x))


def _normalised_convolution(
    x: keras.KerasTensor, channels: int, kernel_size: int = 3, *, is_affine: bool = True
) -> keras.KerasTensor:
    x = keras.layers.Conv2D(channels, kernel_size, padding="same", use_bias=False)(x)
    return keras.layers.BatchNormalization(
        momentum=0.95, epsilon=1e-5, center=is_affine, scale=is_affine
    )(x)

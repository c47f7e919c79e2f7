import keras

from runner.constraints import Count
from runner.errors import ConfigError
from runner.spec import Spec


def q_net(
    spec: Spec, *, convolutions: list[tuple[Count, Count, Count]], widths: list[Count]
) -> keras.Model:
    """A value for each action. The convolutions are used only where the observations are images."""
    inputs = x = keras.Input(spec.input_shape, dtype=spec.input_dtype)
    for filters, kernel_size, stride in convolutions if len(spec.input_shape) == 3 else ():
        if kernel_size > min(x.shape[1:3]):
            raise ConfigError(
                f"Images of {spec.input_shape[0]}x{spec.input_shape[1]} are too small for "
                "model.convolutions. Try 'model.convolutions=[[16,3,1],[32,3,2]]'."
            )
        x = keras.layers.Conv2D(filters, kernel_size, stride, activation="relu")(x)
    x = keras.layers.Flatten()(x)
    for width in widths:
        x = keras.layers.Dense(width, "relu")(x)
    return keras.Model(inputs, keras.layers.Dense(spec.outputs, name="values")(x), name="q_net")

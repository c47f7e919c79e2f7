import keras

from runner.core.constraints import Count
from runner.core.spec import Spec


def q_net(
    spec: Spec, *, convolutions: list[tuple[Count, Count, Count]], widths: list[Count]
) -> keras.Model:
    """A value for each action. The convolutions are used only where the observations are images."""
    inputs = x = keras.Input(spec.input_shape)
    if len(spec.input_shape) == 3:
        for filters, kernel_size, stride in convolutions:
            # Unpadded, a stride that does not fit would hide the last rows and columns from it.
            fits = all(
                side >= kernel_size and not (side - kernel_size) % stride for side in x.shape[1:3]
            )
            padding = "valid" if fits else "same"
            x = keras.layers.Conv2D(filters, kernel_size, stride, padding, activation="relu")(x)
    x = keras.layers.Flatten()(x)
    for width in widths:
        x = keras.layers.Dense(width, "relu")(x)
    return keras.Model(inputs, keras.layers.Dense(spec.outputs, name="values")(x), name="q_net")

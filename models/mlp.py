import keras

from runner.core.constraints import Count, Fraction
from runner.core.spec import Spec

from .checks import require_activation, require_numbers


def mlp(spec: Spec, *, widths: list[Count], activation: str, dropout: Fraction) -> keras.Model:
    """Dense layers over flattened inputs."""
    require_numbers(spec, "mlp")
    require_activation(activation)
    inputs = keras.Input(spec.input_shape)
    x = keras.layers.Flatten()(inputs)
    for width in widths:
        x = keras.layers.Dense(width, activation)(x)
        if dropout:
            x = keras.layers.Dropout(dropout)(x)
    # Logits, because the loss is more stable doing its own softmax.
    return keras.Model(inputs, keras.layers.Dense(spec.outputs, name="logits")(x), name="mlp")

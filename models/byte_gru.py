import keras

from runner.core.constraints import Count, Fraction
from runner.core.spec import Spec

from .checks import require_target


def byte_gru(
    spec: Spec, *, width: Count, layers: Count, embedding: Count | None, dropout: Fraction
) -> keras.Model:
    """GRUs over bytes, of any length. The runner keeps their state between batches."""
    require_target(spec, "byte_gru", "bytes", data="text")
    inputs = keras.Input([None], dtype=spec.input_dtype)
    x = (
        keras.layers.Embedding(spec.outputs, embedding)(inputs)
        if embedding
        else keras.ops.one_hot(inputs, spec.outputs)
    )
    stack = [keras.layers.GRU(width, return_sequences=True) for _ in range(layers)]
    for layer in [*stack, keras.layers.Dense(spec.outputs, name="logits")]:
        x = layer(keras.layers.Dropout(dropout)(x) if dropout else x)
    return keras.Model(inputs, x, name="byte_gru")

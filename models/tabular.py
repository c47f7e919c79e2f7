"""A network for tables, after RealMLP (Holzmüller et al., 2024), of Keras's own layers."""

import math

import keras
from keras import layers
from keras.initializers import RandomNormal, RandomUniform

from runner.core.batch import name_of
from runner.core.constraints import Count, CountOrZero, Fraction, Positive
from runner.core.spec import Spec
from runner.errors import ConfigError

from .checks import require_activation

_WAVES, _NUMBER_SIZE, _CODE_SIZE = 16, 4, 8


def tabular(
    spec: Spec,
    *,
    width: Count | None,
    depth: CountOrZero,
    activation: str,
    dropout: Fraction,
    frequency: Positive,
    term_dropout: Fraction,
) -> keras.Model:
    """Embeddings of a table's numbers, categories and text, and dense layers over them all."""
    if not spec.table:
        raise ConfigError(
            "model=tabular needs a table, read by data=csv with model.embeds_columns=true. For "
            "other data, try model=mlp."
        )
    require_activation(activation)
    inputs = {
        name_of(key): keras.Input(shape, dtype=dtype, name=name_of(key))
        for key, (shape, dtype) in spec.input_fields.items()
    }
    parts = []
    if "numbers" in inputs:
        x = inputs["numbers"]
        waves = layers.EinsumDense(
            "bn,nw->bnw",
            (x.shape[1], _WAVES),
            bias_axes="nw",
            kernel_initializer=RandomNormal(0, 2 * math.pi * frequency),
            bias_initializer=RandomUniform(-math.pi, math.pi),
        )(x)
        mixed = layers.EinsumDense(
            "bnw,nwe->bne",
            (x.shape[1], _NUMBER_SIZE),
            kernel_initializer=RandomUniform(-0.25, 0.25),
        )(keras.ops.cos(waves))
        parts += [x, layers.Flatten()(mixed)]
    if "codes" in inputs:
        codes = layers.Embedding(spec.table["codes"], _CODE_SIZE, name="code_embedding")(
            inputs["codes"]
        )
        parts.append(layers.Flatten()(codes))
    text = []
    if "terms" in inputs:
        terms = layers.Embedding(spec.table["terms"], 64, name="term_embedding")(inputs["terms"])
        text = [layers.Dot(1)([layers.Dropout(term_dropout)(inputs["term_weights"]), terms])]
    x = layers.Concatenate()([*parts, *text])
    for _ in range(depth):
        x = layers.Dense(width or 256, activation)(x)
        if dropout:
            x = layers.Dropout(dropout)(x)
    x = layers.Concatenate()([x, *text]) if text else x
    return keras.Model(inputs, layers.Dense(spec.outputs, name="logits")(x), name="tabular")

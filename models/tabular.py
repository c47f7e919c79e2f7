"""A network for tables, after RealMLP (Holzmüller et al., 2024), in Keras's own layers."""

import math
from collections.abc import Iterator, Mapping

import keras
from keras import KerasTensor, layers
from keras.initializers import RandomNormal, RandomUniform

from runner.core.batch import name_of
from runner.core.constraints import Count, CountOrZero, Fraction, Positive
from runner.core.spec import Spec
from runner.errors import ConfigError

from .checks import require_activation

_WAVES, _NUMBER_SIZE = 16, 4
# With more numbers than this, their waves would be most of the work and of the overfitting.
_MOST_NUMBERS_TO_EMBED = 128
_MOST_CODES_FOR_SMALL_EMBEDDINGS = 1000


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
    parts = list(_embeddings(spec, inputs, frequency, term_dropout))
    x = features = layers.Concatenate(name="features")(parts) if len(parts) > 1 else parts[0]
    for _ in range(depth):
        x = layers.Dense(width or _width_for(spec.table["rows"]), activation)(x)
        if dropout:
            x = layers.Dropout(dropout)(x)
    if depth:  # A linear model is most of what there is to learn from text, or from few rows.
        x = layers.Concatenate(name="with_features")([x, features])
    logits = layers.Dense(spec.outputs, kernel_initializer="zeros", name="logits")(x)
    return keras.Model(inputs, logits, name="tabular")


def _width_for(rows: int) -> int:
    """The power of two below the square root."""
    return min(max(1 << int(math.log2(rows) / 2), 128), 512)


def _embeddings(
    spec: Spec, inputs: Mapping[str, KerasTensor], frequency: float, term_dropout: float
) -> Iterator[KerasTensor]:
    if "numbers" in inputs:
        yield inputs["numbers"]
        if inputs["numbers"].shape[1] <= _MOST_NUMBERS_TO_EMBED:
            yield _periodic(inputs["numbers"], frequency)
    if "codes" in inputs:
        size = 4 if spec.table["codes"] <= _MOST_CODES_FOR_SMALL_EMBEDDINGS else 8
        codes = layers.Embedding(spec.table["codes"], size, name="code_embedding")
        yield layers.Flatten()(codes(inputs["codes"]))
    if "terms" in inputs:
        size = min(max(2 * spec.outputs, 8), 64)
        terms = layers.Embedding(spec.table["terms"], size, name="term_embedding")
        weights = layers.Dropout(term_dropout)(inputs["term_weights"])
        yield layers.Dot(axes=1, name="text")([weights, terms(inputs["terms"])])


def _periodic(numbers: KerasTensor, frequency: float) -> KerasTensor:
    """Each number as a few learned mixtures of cosines, which can bend as sharply as a tree."""
    count = numbers.shape[1]
    angles = layers.EinsumDense(
        "bn,nw->bnw",
        (count, _WAVES),
        bias_axes="nw",
        kernel_initializer=RandomNormal(0, frequency),
        bias_initializer=RandomUniform(-math.pi, math.pi),
        name="waves",
    )(layers.Rescaling(2 * math.pi)(numbers))
    mixed = layers.EinsumDense(
        "bnw,nwe->bne",
        (count, _NUMBER_SIZE),
        kernel_initializer=RandomUniform(-0.25, 0.25),
        name="number_embedding",
    )(keras.ops.cos(angles))
    return layers.Flatten()(mixed)

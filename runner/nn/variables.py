"""The roles that a model's variables play in training."""

import math
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from runner.core.batch import Nested
from runner.core.source import Array
from runner.errors import ConfigError
from runner.nn.keras_internals import all_layers
from runner.nn.rnn_state import keep_state

_WITHOUT_L2 = ("bias", "beta")


def select_trainable(model: keras.Model, patterns: Sequence[str] | None) -> list[keras.Variable]:
    """The variables to update. A layer with none is frozen, so its batch norm stops adapting."""
    candidates = list(model.trainable_variables)
    if patterns is not None:
        for pattern in patterns:
            if not any(matches(variable, pattern) for variable in candidates):
                paths = ", ".join(variable.path for variable in candidates)
                raise ConfigError(
                    f"The pattern {pattern} in train.trainable matches no variable. There are: "
                    f"{paths}."
                )
        candidates = [
            variable for variable in candidates if any(matches(variable, p) for p in patterns)
        ]
        chosen = set(map(id, candidates))
        for layer in all_layers(model):
            if layer.trainable_weights and chosen.isdisjoint(map(id, layer.trainable_weights)):
                layer.trainable = False
    if not candidates:
        raise ConfigError("The model has no variable to train. Check train.trainable.")
    return candidates


def matches(variable: keras.Variable, pattern: str) -> bool:
    """Whether the pattern matches consecutive parts of the path, such as a layer's name."""
    return fnmatchcase(f"/{variable.path}/", f"*/{pattern}/*")


def takes_l2(variable: keras.Variable) -> bool:
    return variable.name not in _WITHOUT_L2


def unique_names(variables: Sequence[keras.Variable]) -> list[str]:
    """Each variable's path, with a number added to any that is repeated."""
    counts: dict[str, int] = {}
    names = []
    for variable in variables:
        counts[variable.path] = count = counts.get(variable.path, 0) + 1
        names.append(variable.path if count == 1 else f"{variable.path}_{count}")
    return names


def values_of(variables: Sequence[keras.Variable | tf.Variable]) -> list[Array]:
    return [np.array(tf.convert_to_tensor(variable)) for variable in variables]


def forward(model: keras.Model, weights: Sequence[Any], inputs: Nested) -> Nested:
    """The model's outputs in inference, with other values for its weights."""
    values = map(tf.convert_to_tensor, weights)
    with keras.StatelessScope(list(zip(model.weights, values, strict=True))) as scope:
        outputs = in_float32(model(inputs, training=False))
    keep_state(model, scope)
    return outputs


def in_float32(outputs: Nested) -> Nested:
    """A model's outputs, whatever its precision. Among several, integers and text stay so."""
    if not tf.nest.is_nested(outputs):
        return outputs if outputs.dtype == tf.string else tf.cast(outputs, tf.float32)
    return tf.nest.map_structure(
        lambda tensor: tf.cast(tensor, tf.float32) if tensor.dtype.is_floating else tensor, outputs
    )


def variables_like(values: Sequence[Any]) -> list[tf.Variable]:
    return [tf.Variable(value, trainable=False) for value in values_of(values)]


def count_weights(model: keras.Model) -> int:
    """`count_params` would refuse a model that has only its own step, and so is never built."""
    return sum(math.prod(weight.shape) for weight in model.weights)

"""The kernels that a learner works on, and settings that differ from one to the next."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import keras
import numpy as np
import tensorflow as tf

from runner.core.source import Array
from runner.errors import ConfigError
from runner.learners.learner import BitsByLayer
from runner.nn.flops import TRANSPOSED
from runner.nn.variables import matches

Value = TypeVar("Value")
Kernels = dict[int, keras.Variable]
"""Kernels by their index in `model.weights`."""
DEPTHWISE = (keras.layers.DepthwiseConv1D, keras.layers.DepthwiseConv2D)
_HALVINGS = 60


def kernels_of(model: keras.Model, *, spare_ends: bool) -> Kernels:
    found = [index for index, weight in enumerate(model.weights) if weight.name.endswith("kernel")]
    if not (chosen := found[1:-1] if spare_ends else found):
        fix = "Add learner.spare_ends=false." if found else "Try learner=plain."
        raise ConfigError(f"The model has no kernel for the learner to work on. {fix}")
    return {index: model.weights[index] for index in chosen}


def output_axis(layer: keras.Layer, weight: Any) -> int:
    return -2 if len(weight.shape) > 1 and isinstance(layer, (*TRANSPOSED, *DEPTHWISE)) else -1


def bits_for(model: keras.Model, bits: BitsByLayer, *, spare_ends: bool) -> dict[int, int]:
    return for_each(kernels_of(model, spare_ends=spare_ends), bits, "learner.bits")


def list_by_weight(model: keras.Model, values: Mapping[int, object], form: str = "") -> str:
    paths = [weight.path for weight in model.weights]
    return ", ".join(f"{paths[index]} {value:{form}}" for index, value in values.items())


def for_each(
    kernels: Kernels, given: Value | list[Value] | dict[str, Value], setting: str
) -> dict[int, Value]:
    """Each kernel's value, from one value, a list, or patterns (which skip other kernels)."""
    paths = ", ".join(kernel.path for kernel in kernels.values())
    if isinstance(given, dict):
        for pattern in given:
            if not any(matches(kernel, pattern) for kernel in kernels.values()):
                raise ConfigError(f"{setting}.{pattern} matches no kernel. There are: {paths}.")
        return {
            index: value
            for index, kernel in kernels.items()
            for pattern, value in given.items()
            if matches(kernel, pattern)
        }
    values = given if isinstance(given, list) else [given] * len(kernels)
    if len(values) != len(kernels):
        raise ConfigError(f"{setting} has {len(values)} values. Give one for each of: {paths}.")
    return dict(zip(kernels, values, strict=True))


def spread(shares: Sequence[float], count: int) -> Array:
    """`shares` stretched over `count` layers, so that one search space serves any depth."""
    return np.asarray(np.interp(np.linspace(0, 1, count), np.linspace(0, 1, len(shares)), shares))


def largest_scale(fits: Callable[[float], bool], most: float) -> float:
    """The largest number from 0 to `most` that fits, given that all smaller ones do."""
    low, high = 0.0, most
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        low, high = (middle, high) if fits(middle) else (low, middle)
    return low


def straight_through(weights: tf.Tensor, rounded: tf.Tensor) -> tf.Tensor:
    """Exactly `rounded`, with the gradient of `weights`."""
    return tf.stop_gradient(rounded) + (weights - tf.stop_gradient(weights))

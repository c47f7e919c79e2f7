"""Running one step op by op, to find the first layer at which a value stops being finite."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import keras
import tensorflow as tf

from runner.core.source import Batch
from runner.hooks.debugging import eagerly
from runner.nn.fast_paths import overriding
from runner.nn.variables import all_layers
from runner.training.engine import Engine


@dataclass(frozen=True)
class Culprit:
    layer: str
    kind: str
    """The layer's class."""
    what: Literal["output", "gradient"]
    input_range: tuple[float, float] | None
    """Of the layer's inputs, if those were finite."""


def first_non_finite(engine: Engine, batch: Batch, key: Any) -> Culprit | None:
    """The first layer with a bad output, or else the first to pass back a bad gradient.

    None means that the layers are sound, and the fault is in the loss or in a sum that overflows.
    """
    watch, replicas = _Watch(), engine.backend.replicas
    with eagerly(), ExitStack() as stack:
        for layer in all_layers(engine.model):
            stack.enter_context(overriding(layer, "call", partial(watch.call, layer)))
        whole = engine.prepared(tf.nest.map_structure(tf.constant, batch), tf.constant(key))
        for replica in range(replicas):
            share = {name: tf.split(values, replicas)[replica] for name, values in whole.items()}
            proposal = engine.replica.propose(
                share, tf.constant(key), tf.constant(replica, tf.int64)
            )
            if watch.forward or not _is_finite(list(proposal.losses.values())):
                return next(iter(watch.forward), None)
            for variable, gradient in reversed(
                list(zip(engine.trainable, proposal.gradients, strict=True))
            ):
                if not _is_finite(gradient):
                    return next(iter(watch.backward), None) or watch.blame_owner(variable)
    return None


class _Watch:
    def __init__(self) -> None:
        self.forward: list[Culprit] = []
        self.backward: list[Culprit] = []
        self._ranges: dict[keras.Layer, tuple[float, float] | None] = {}

    def call(
        self, layer: keras.Layer, call: Callable[..., Any], *arguments: Any, **options: Any
    ) -> Any:
        self._ranges[layer] = _range(arguments)
        outputs = call(*_map_floats(self._tap(layer), arguments), **options)
        if not _is_finite(outputs):
            self.forward.append(self._culprit(layer, "output"))
        return outputs

    def _tap(self, layer: keras.Layer) -> Callable[[tf.Tensor], tf.Tensor]:
        """The identity, which looks at the gradient that `layer` passes back."""

        def gradient(passed: tf.Tensor) -> tf.Tensor:
            if not _is_finite(passed):
                self.backward.append(self._culprit(layer, "gradient"))
            return passed

        tap: Callable[[tf.Tensor], tf.Tensor] = tf.custom_gradient(
            lambda x: (tf.identity(x), gradient)
        )
        return tap

    def blame_owner(self, variable: keras.Variable) -> Culprit | None:
        owners = [
            layer for layer in self._ranges if any(each is variable for each in layer.weights)
        ]
        return self._culprit(owners[-1], "gradient") if owners else None

    def _culprit(self, layer: keras.Layer, what: Literal["output", "gradient"]) -> Culprit:
        return Culprit(layer.name, type(layer).__name__, what, self._ranges[layer])


def _is_float(value: Any) -> bool:
    return isinstance(value, tf.Tensor) and value.dtype.is_floating


def _map_floats(function: Callable[[tf.Tensor], tf.Tensor], structure: Any) -> Any:
    return tf.nest.map_structure(
        lambda each: function(each) if _is_float(each) else each, structure
    )


def _is_finite(structure: Any) -> bool:
    return all(
        tf.reduce_all(tf.math.is_finite(each))
        for each in filter(_is_float, tf.nest.flatten(structure))
    )


def _range(structure: Any) -> tuple[float, float] | None:
    tensors = list(filter(_is_float, tf.nest.flatten(structure)))
    if not tensors or not _is_finite(tensors):
        return None
    values = tf.concat([tf.reshape(tf.cast(each, tf.float64), [-1]) for each in tensors], 0)
    return float(tf.reduce_min(values)), float(tf.reduce_max(values))

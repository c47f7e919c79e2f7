"""The arithmetic for one example: a product and a sum for each use of a weight in a kernel."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from runner.core.spec import Spec
from runner.nn.fast_paths import overriding
from runner.nn.variables import all_layers

TRANSPOSED = (
    keras.layers.Conv1DTranspose,
    keras.layers.Conv2DTranspose,
    keras.layers.Conv3DTranspose,
)


class Call(NamedTuple):
    operation: keras.Operation
    inputs: Sequence[Any]
    outputs: Sequence[Any]

    @property
    def flops(self) -> int:
        layer = self.operation
        sizes = [
            math.prod(each.shape)
            for each in getattr(layer, "weights", ())
            if each.name.endswith("kernel")
        ]
        if not sizes or (any(all_layers(layer)) and not isinstance(layer, keras.layers.RNN)):
            return 0  # Its inner layers are counted themselves.
        tensor = (
            self.inputs if isinstance(layer, (keras.layers.RNN, *TRANSPOSED)) else self.outputs
        )[0]
        return int(2 * math.prod(tensor.shape[1:-1]) * sum(sizes))


def flops(model: keras.Model, spec: Spec) -> int:
    return sum(call.flops for call in _calls_in_graph(model) or _calls_when_traced(model, spec))


def _calls_in_graph(model: keras.Model) -> list[Call]:
    """Where the model's own graph tells all, which saves tracing it."""
    if not isinstance(model, keras.Function) or None in model.inputs[0].shape[1:]:
        return []
    if any(len(each._inbound_nodes) != 1 or any(all_layers(each)) for each in model.layers):
        return []
    return [
        Call(each, tf.nest.flatten(each.input), tf.nest.flatten(each.output))
        for each in model.layers
        if each.weights
    ]


def _calls_when_traced(model: keras.Model, spec: Spec) -> list[Call]:
    calls = []

    def note(layer: keras.Layer, call: Any, *arguments: Any, **options: Any) -> Any:
        outputs = call(*arguments, **options)
        calls.append(Call(layer, tf.nest.flatten([arguments, options]), tf.nest.flatten(outputs)))
        return outputs

    layers = list(all_layers(model))
    cells = {
        id(part)
        for each in layers
        if isinstance(each, keras.layers.RNN)
        for part in all_layers(each)
    }
    with ExitStack() as stack:
        for layer in (each for each in layers if id(each) not in cells):
            stack.enter_context(overriding(layer, "call", partial(note, layer)))
        example = tf.TensorSpec([1, *spec.input_shape], spec.input_dtype)
        function = tf.function(lambda inputs: model(inputs, training=False), autograph=False)
        function.get_concrete_function(example)
    return calls

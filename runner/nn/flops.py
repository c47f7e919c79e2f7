"""Counting one example's FLOPs: a multiply and an add for each use of a kernel weight."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from runner.core.spec import Spec
from runner.nn.graphs import input_specs
from runner.nn.internals import overriding
from runner.nn.keras_internals import all_layers, is_called_once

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
            math.prod(weight.shape)
            for weight in getattr(layer, "weights", ())
            if weight.name.endswith("kernel")
        ]
        if not sizes or (any(all_layers(layer)) and not isinstance(layer, keras.layers.RNN)):
            return 0  # Its inner layers are counted themselves.
        tensor = (
            self.inputs if isinstance(layer, (keras.layers.RNN, *TRANSPOSED)) else self.outputs
        )[0]
        # An axis whose length varies counts as one position.
        return int(2 * math.prod(size or 1 for size in tensor.shape[1:-1]) * sum(sizes))


def flops(model: keras.Model, spec: Spec) -> int:
    return sum(call.flops for call in _calls_in_graph(model) or _calls_when_traced(model, spec))


def _calls_in_graph(model: keras.Model) -> list[Call]:
    """The calls in a simple functional model, found without tracing. Empty for any other."""
    inputs = isinstance(model, keras.Function | keras.Sequential) and getattr(model, "inputs", None)
    if not inputs or any(None in x.shape[1:] for x in inputs):
        return []
    if any(not is_called_once(layer) or any(all_layers(layer)) for layer in model.layers):
        return []
    return [
        Call(layer, tf.nest.flatten(layer.input), tf.nest.flatten(layer.output))
        for layer in model.layers
        if layer.weights
    ]


def _calls_when_traced(model: keras.Model, spec: Spec) -> list[Call]:
    calls = []

    def record(layer: keras.Layer, call: Any, *arguments: Any, **options: Any) -> Any:
        outputs = call(*arguments, **options)
        calls.append(Call(layer, tf.nest.flatten([arguments, options]), tf.nest.flatten(outputs)))
        return outputs

    layers = list(all_layers(model))
    cells = {
        id(part)
        for layer in layers
        if isinstance(layer, keras.layers.RNN)
        for part in all_layers(layer)
    }
    with ExitStack() as stack:
        for layer in (layer for layer in layers if id(layer) not in cells):
            stack.enter_context(overriding(layer, "call", partial(record, layer)))
        example = input_specs(spec, rows=1)
        function = tf.function(lambda inputs: model(inputs, training=False), autograph=False)
        function.get_concrete_function(example)
    return calls

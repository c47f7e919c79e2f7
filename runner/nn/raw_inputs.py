"""Finding the inputs that a model expects unscaled: token ids, and pixels that it rescales."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from runner.core.batch import Nested, flatten
from runner.core.spec import Spec
from runner.nn.graphs import input_specs
from runner.nn.internals import overriding
from runner.nn.keras_internals import all_layers

_TAKING_RAW = (
    keras.layers.Embedding,
    keras.layers.Rescaling,
    keras.layers.IntegerLookup,
    keras.layers.CategoryEncoding,
    keras.layers.Hashing,
)
_SHAPE_OPS = ("Shape", "Size", "Rank")


def raw_inputs(model: keras.Model, spec: Spec) -> frozenset[str]:
    """The keys of the inputs that reach such a layer before any that has weights."""
    layers = list(all_layers(model))
    if not any(isinstance(layer, _TAKING_RAW) for layer in layers):
        return frozenset()
    reaching: list[tf.Tensor] = []
    transformed: set[tf.Operation] = set()
    found: set[str] = set()

    def watch(layer: keras.Layer, call: Callable[..., Any], *args: Any, **options: Any) -> Any:
        if isinstance(layer, _TAKING_RAW):
            reaching.extend(_tensors((args, options)))
        outputs = call(*args, **options)
        if layer.weights and not any(all_layers(layer)):
            transformed.update(tensor.op for tensor in _tensors(outputs))
        return outputs

    def run(inputs: Nested) -> None:
        # A model that does not fit the data is reported later, once the data has adapted to it.
        with suppress(TypeError, ValueError, NotImplementedError):
            model(inputs, training=False)
        sources = _sources(reaching, transformed)
        given = flatten("inputs", inputs).items()
        found.update(key for key, x in given if tf.is_symbolic_tensor(x) and x.op in sources)

    with ExitStack() as stack:
        for layer in layers:
            stack.enter_context(overriding(layer, "call", partial(watch, layer)))
        tf.function(run, autograph=False).get_concrete_function(input_specs(spec))
    return frozenset(found)


def _tensors(structure: Any) -> list[tf.Tensor]:
    return list(filter(tf.is_symbolic_tensor, tf.nest.flatten(structure)))


def _sources(tensors: list[tf.Tensor], barriers: set[tf.Operation]) -> set[tf.Operation]:
    """The ops whose values flow into these tensors without passing a barrier."""
    seen, waiting = set(), [tensor.op for tensor in tensors]
    while waiting:
        op = waiting.pop()
        if op not in seen and op not in barriers and op.type not in _SHAPE_OPS:
            seen.add(op)
            waiting += [tensor.op for tensor in op.inputs]
    return seen

"""How large a model is, in the ways that a learner can make it smaller."""

import io
import math
from contextlib import ExitStack
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from runner.spec import Spec
from runner.trained.saving import write_keras
from runner.training.layers import overriding
from runner.training.variables import all_layers

NAMES = tuple(f"model/{name}" for name in ("parameters", "nonzero", "flops", "bytes"))

_TRANSPOSED = (
    keras.layers.Conv1DTranspose,
    keras.layers.Conv2DTranspose,
    keras.layers.Conv3DTranspose,
)


def measures(model: keras.Model, spec: Spec, file_size: int | None = None) -> dict[str, float]:
    """Without a `file_size`, the model is written to memory to find it."""
    if file_size is None:
        write_keras(model, file := io.BytesIO(), tightly=False)
        file_size = len(file.getvalue())
    nonzero = sum(np.count_nonzero(each) for each in model.get_weights())
    values = model.count_params(), nonzero, flops(model, spec), file_size
    return dict(zip(NAMES, map(float, values), strict=True))


def flops(model: keras.Model, spec: Spec) -> int:
    """For one example: a multiplication and an addition for each use of a weight in a kernel."""
    calls = _calls_in_graph(model) or _calls_when_traced(model, spec)
    return sum(layer_flops(layer, inputs, outputs) for layer, inputs, outputs in calls)


def layer_flops(layer: keras.Layer, inputs: Any, outputs: Any) -> int:
    is_recurrent = isinstance(layer, keras.layers.RNN)
    kernels = [each for each in layer.weights if each.name.endswith("kernel")]
    if not kernels or (any(all_layers(layer)) and not is_recurrent):
        return 0
    tensor = tf.nest.flatten(inputs if is_recurrent or isinstance(layer, _TRANSPOSED) else outputs)[
        0
    ]
    return 2 * math.prod(tensor.shape[1:-1]) * sum(math.prod(each.shape) for each in kernels)


def _calls_in_graph(model: keras.Model) -> list[tuple[keras.Layer, Any, Any]]:
    """Where the model's own graph tells all, which saves tracing it."""
    if not isinstance(model, keras.Function) or None in model.inputs[0].shape[1:]:
        return []
    if any(len(each._inbound_nodes) != 1 or any(all_layers(each)) for each in model.layers):
        return []
    return [(each, each.input, each.output) for each in model.layers if each.weights]


def _calls_when_traced(model: keras.Model, spec: Spec) -> list[tuple[keras.Layer, Any, Any]]:
    calls = []

    def note(layer: keras.Layer, call: Any, *arguments: Any, **options: Any) -> Any:
        outputs = call(*arguments, **options)
        calls.append((layer, arguments, outputs))
        return outputs

    with ExitStack() as stack:
        for layer in (each for each in all_layers(model) if not each.name.endswith("_cell")):
            stack.enter_context(overriding(layer, "call", partial(note, layer)))
        example = tf.TensorSpec([1, *spec.input_shape], spec.input_dtype)
        tf.function(
            lambda inputs: model(inputs, training=False), autograph=False
        ).get_concrete_function(example)
    return calls

"""Calling a TensorFlow graph with NumPy arrays, at the least cost for each call."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.framework.ops import EagerTensor

from runner.core.source import Array
from runner.nn.variables import forward


class Graph:
    """A function traced once, for named arrays of fixed shapes.

    `tf.function` examines its arguments at each call, which takes as long as several small steps.
    """

    def __init__(
        self, function: Callable[[dict[str, tf.Tensor]], Any], *, xla: bool = False
    ) -> None:
        self._function, self._xla = function, xla
        self._names: Sequence[str] = ()
        self.traced: Any = None

    def trace(self, arrays: dict[str, Array]) -> Any:
        if self.traced is None:
            self._names = names = list(arrays)
            function = tf.function(
                lambda *tensors: self._function(dict(zip(names, tensors, strict=True))),
                jit_compile=self._xla,
                autograph=False,
            )
            specs = [tf.TensorSpec(values.shape, values.dtype) for values in arrays.values()]
            self.traced = function.get_concrete_function(*specs)
        return self.traced

    def __call__(self, arrays: dict[str, Array]) -> Any:
        if tf.config.functions_run_eagerly():
            return self._function({name: tf.constant(values) for name, values in arrays.items()})
        traced = self.trace(arrays)
        # `tf.constant` would first copy each array, in case it is changed later.
        tensors = [EagerTensor(arrays[name], "") for name in self._names]
        # The public call would check every argument against the signature again.
        return traced._call_flat(tensors, traced.captured_inputs)


class Graphs:
    """A graph for each set of shapes that a function is called with."""

    def __init__(self, function: Callable[[dict[str, tf.Tensor]], Any]) -> None:
        self._function = function
        self._by_shapes: dict[tuple[Any, ...], Graph] = {}

    def __call__(self, arrays: dict[str, Array]) -> Any:
        shapes = tuple((name, values.shape) for name, values in arrays.items())
        if shapes not in self._by_shapes:
            self._by_shapes[shapes] = Graph(self._function)
        return self._by_shapes[shapes](arrays)


def network_of(model: keras.Model, weights: Sequence[Any]) -> Callable[[Array], Array]:
    """The model as a function of arrays, with these variables as its weights."""
    graphs = Graphs(lambda batch: forward(model, weights, batch["inputs"]))
    return lambda inputs: np.asarray(graphs({"inputs": inputs}))

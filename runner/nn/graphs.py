"""Calling a TensorFlow graph with NumPy arrays, at the least cost for each call."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from runner.core.source import Array
from runner.nn.tensorflow_internals import call_traced
from runner.nn.variables import forward


class Graph:
    """A function traced once, for named arrays of fixed shapes.

    `tf.function` examines its arguments at each call, which takes as long as several small steps.
    With `fast_paths=False`, only TensorFlow's public API is used.
    """

    def __init__(
        self,
        function: Callable[[dict[str, tf.Tensor]], Any],
        *,
        xla: bool = False,
        fast_paths: bool = True,
    ) -> None:
        self._function, self._xla, self._fast_paths = function, xla, fast_paths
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
        return call_traced(traced, [arrays[name] for name in self._names], fast=self._fast_paths)


class Graphs:
    """A graph for each set of shapes that a function is called with."""

    def __init__(
        self, function: Callable[[dict[str, tf.Tensor]], Any], *, fast_paths: bool = True
    ) -> None:
        self._function, self._fast_paths = function, fast_paths
        self._by_shapes: dict[tuple[Any, ...], Graph] = {}

    def __call__(self, arrays: dict[str, Array]) -> Any:
        shapes = tuple((name, values.shape) for name, values in arrays.items())
        if shapes not in self._by_shapes:
            self._by_shapes[shapes] = Graph(self._function, fast_paths=self._fast_paths)
        return self._by_shapes[shapes](arrays)


def network_of(
    model: keras.Model, weights: Sequence[Any], *, fast_paths: bool = True
) -> Callable[[Array], Array]:
    """The model as a function of arrays, with these variables as its weights."""
    graphs = Graphs(lambda batch: forward(model, weights, batch["inputs"]), fast_paths=fast_paths)
    return lambda inputs: np.asarray(graphs({"inputs": inputs}))

"""Calling a TensorFlow graph with NumPy arrays, at the least cost for each call."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from runner.core.batch import Nested, flatten, nest
from runner.core.source import Array
from runner.core.spec import Spec
from runner.nn.graph_cache import digest_of, find_function
from runner.nn.tensorflow_internals import call_flat, can_call_flat, detach
from runner.nn.variables import forward

Shapes = Mapping[str, Sequence[int | None]]
"""The shapes of named arrays, with None for a size that varies."""


class Graph:
    """A function traced once, for named arrays of fixed shapes.

    `tf.function` examines its arguments at each call, which takes as long as several small steps.
    It is compiled only if this process has not run the same graph before. With `fast_paths=False`,
    only TensorFlow's public API is used.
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

    def trace(self, arrays: dict[str, Array], shapes: Shapes | None = None) -> Any:
        """`shapes` has those of the arrays whose sizes will vary."""
        if self.traced is None:
            self._names = names = list(arrays)
            function = tf.function(
                lambda *tensors: self._function(dict(zip(names, tensors, strict=True))),
                jit_compile=self._xla,
                autograph=False,
            )
            specs = [
                tf.TensorSpec((shapes or {}).get(name, values.shape), values.dtype)
                for name, values in arrays.items()
            ]
            self.traced = function.get_concrete_function(*specs)
        return self.traced

    def __call__(self, arrays: dict[str, Array]) -> Any:
        if tf.config.functions_run_eagerly():
            return self._function({name: tf.constant(values) for name, values in arrays.items()})
        traced, values = self.trace(arrays), [arrays[name] for name in self._names]
        if not (self._fast_paths and can_call_flat()):
            return traced(*map(tf.constant, values))
        return call_flat(self._compiled, traced, values)

    @cached_property
    def _compiled(self) -> Any:
        digest = digest_of(self.traced)
        return find_function(self.traced, digest) if digest else detach(self.traced)


class Graphs:
    """A graph for each set of shapes that a function is called with.

    One graph serves all the sizes of an axis that is None in `free`.
    """

    def __init__(
        self,
        function: Callable[[dict[str, tf.Tensor]], Any],
        *,
        fast_paths: bool = True,
        free: Shapes | None = None,
    ) -> None:
        self._function, self._fast_paths, self._free = function, fast_paths, free or {}
        self._by_shapes: dict[tuple[Any, ...], Graph] = {}

    def __call__(self, arrays: dict[str, Array]) -> Any:
        shapes = {name: self._shape(name, values) for name, values in arrays.items()}
        if (key := tuple(shapes.items())) not in self._by_shapes:
            self._by_shapes[key] = Graph(self._function, fast_paths=self._fast_paths)
        graph = self._by_shapes[key]
        if not tf.config.functions_run_eagerly():
            graph.trace(arrays, shapes)
        return graph(arrays)

    def _shape(self, name: str, values: Array) -> tuple[int | None, ...]:
        if None not in (free := self._free.get(name, ())):
            return tuple(values.shape)
        axes = {axis for axis, size in enumerate(free) if size is None}
        return tuple(None if axis in axes else size for axis, size in enumerate(values.shape))


def batch_shapes(spec: Spec, rows: int | None) -> Shapes:
    """The shapes of a batch's arrays, as far as the spec tells them."""
    fields = spec.input_fields | dict(spec.fields)
    known = {key: (rows, *field.shape) for key, field in fields.items()}
    return dict.fromkeys(("index", "targets", "weights"), (rows,)) | known


def input_specs(spec: Spec, rows: int | None = None) -> Nested:
    """What a model is called with, to trace it."""
    specs = {
        key: tf.TensorSpec((rows, *field.shape), field.dtype)
        for key, field in spec.input_fields.items()
    }
    return nest(specs, "inputs")


def network_of(
    model: keras.Model,
    weights: Sequence[Any],
    *,
    fast_paths: bool = True,
    free: Shapes | None = None,
) -> Callable[[Nested], Nested]:
    """The model as a function of arrays, with these variables as its weights."""
    graphs = Graphs(
        lambda batch: forward(model, weights, nest(batch, "inputs")),
        fast_paths=fast_paths,
        free=free,
    )
    return lambda inputs: tf.nest.map_structure(np.asarray, graphs(flatten("inputs", inputs)))

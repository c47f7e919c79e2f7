"""Calling a TensorFlow graph with NumPy arrays, at the least cost for each call."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from runner.core.batch import Nested, flatten, nest
from runner.core.source import Array
from runner.core.spec import Spec
from runner.nn.graph_cache import Compiled, Outline, digest_of, recall, share
from runner.nn.tensorflow_internals import can_detach
from runner.nn.variables import forward
from runner.utils.global_draws import undoing_draws

Function = Callable[[dict[str, tf.Tensor]], Any]
Shapes = Mapping[str, Sequence[int | None]]
"""The shapes of named arrays, with None for a size that varies."""


class Graph:
    """A function of named arrays. It is traced at most once, when that is first needed.

    `tf.function` examines its arguments at each call, which takes as long as several small steps.
    With `fast_paths=False`, only TensorFlow's public API is used, and nothing is shared.
    """

    def __init__(
        self,
        function: Function,
        *,
        xla: bool = False,
        fast_paths: bool = True,
        one_thread_per_op: bool = False,
        outliner: "Outliner | None" = None,
        on_trace: Callable[[Any], None] = lambda _: None,
    ) -> None:
        self._function, self._xla, self._outliner = function, xla, outliner
        self._is_shared, self._on_trace = fast_paths and can_detach(), on_trace
        self._one_thread_per_op = one_thread_per_op
        self._specs: dict[str, tf.TensorSpec] = {}

    def expect(self, arrays: dict[str, Array], shapes: Shapes | None = None) -> Self:
        """`shapes` has those of the arrays whose sizes will vary."""
        self._specs = self._specs or {
            name: tf.TensorSpec((shapes or {}).get(name, values.shape), values.dtype)
            for name, values in arrays.items()
        }
        return self

    def trace(self, function: Function) -> Any:
        """The concrete function of this or any other function of the same arrays."""
        names = list(self._specs)
        wrapped = tf.function(
            lambda *tensors: function(dict(zip(names, tensors, strict=True))),
            jit_compile=self._xla,
            autograph=False,
        )
        with undoing_draws():  # How often a run traces depends on what its process ran before.
            traced = wrapped.get_concrete_function(*self._specs.values())
        self._on_trace(traced)
        return traced

    @cached_property
    def traced(self) -> Any:
        return self.trace(self._function)

    @cached_property
    def outline(self) -> Outline | None:
        found = self._outliner(self) if self._outliner and self._is_shared else None
        return found and found._replace(key=repr((found.key, self._xla, self._specs)))

    @property
    def key(self) -> str | None:
        """Graphs that have the same one compute the same. None if it cannot be shared."""
        return self.outline.key if self.outline else self._digest

    @cached_property
    def _digest(self) -> str | None:
        return digest_of(self.traced) if self._is_shared else None

    @cached_property
    def recalled(self) -> Compiled | None:
        return recall(self.outline) if self.outline else None

    @cached_property
    def _compiled(self) -> Compiled:
        return self.recalled or share(
            self.traced, self._digest, self.outline, one_thread_per_op=self._one_thread_per_op
        )

    def __call__(self, arrays: dict[str, Array]) -> Any:
        if tf.config.functions_run_eagerly():
            return self._function({name: tf.constant(values) for name, values in arrays.items()})
        self.expect(arrays)
        values = [arrays[name] for name in self._specs]
        if not self._is_shared:
            return self.traced(*map(tf.constant, values))
        function, captures, pack = self._compiled
        return pack(function(values, captures))


Outliner = Callable[[Graph], Outline | None]


class Graphs:
    """A graph for each set of shapes that a function is called with.

    One graph serves all the sizes of an axis that is None in `free`.
    """

    def __init__(
        self,
        function: Function,
        *,
        fast_paths: bool = True,
        free: Shapes | None = None,
        outliner: Outliner | None = None,
    ) -> None:
        self._make = partial(Graph, function, fast_paths=fast_paths, outliner=outliner)
        self._free = free or {}
        self._by_shapes: dict[tuple[Any, ...], Graph] = {}

    def __call__(self, arrays: dict[str, Array]) -> Any:
        shapes = {name: self._shape(name, values) for name, values in arrays.items()}
        if (key := tuple(shapes.items())) not in self._by_shapes:
            self._by_shapes[key] = self._make().expect(arrays, shapes)
        return self._by_shapes[key](arrays)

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

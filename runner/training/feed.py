"""Getting the batches and the numbers of N steps into one execution of the graph.

Batches of one shape arrive stacked, and are padded to a fixed count because XLA would compile again
for each new one. If an epoch's last batch is short, their number of rows is left open, so that it
needs no trace of its own. Batches whose shapes vary arrive as lists. Each key then travels as a
flat buffer and a table of shapes, so that one trace serves them all.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from runner.core.source import Array, Batch
from runner.core.spec import Field
from runner.core.task import Tensors
from runner.errors import ConfigError, DataError
from runner.nn.graph_cache import Outline
from runner.nn.graphs import Function, Graph
from runner.training.interface import Batches, StepInputs
from runner.utils.buffers import pad_rows

Shape = tuple[int | None, ...]

_NUMBERS, _KEY, _COUNT = "step/numbers", "step/key", "step/count"
_OFFSETS = "step/places/"
_MOST_BUFFER_BYTES = 16 << 20


class BatchLayout(NamedTuple):
    """What a graph is traced for."""

    shapes: dict[str, Shape]
    """The shape of each key in one batch, with None for a size that varies."""
    is_stacked: bool


@dataclass(frozen=True)
class Steps:
    """The steps of one call, as the graph sees them."""

    _tensors: Tensors
    _layout: BatchLayout

    @property
    def count(self) -> tf.Tensor:
        return self._tensors[_COUNT]

    @property
    def capacity(self) -> int:
        """The most that `count` can be. It is known when the graph is traced."""
        return int(self._tensors[_KEY].shape[0])

    def at(self, index: tf.Tensor) -> tuple[Tensors, StepInputs]:
        batch = {name: self._unpack(name, index) for name in self._layout.shapes}
        numbers, key = (tf.gather(self._tensors[name], index) for name in (_NUMBERS, _KEY))
        return batch, StepInputs._make([*tf.unstack(numbers), key])

    def _unpack(self, name: str, index: tf.Tensor) -> tf.Tensor:
        if self._layout.is_stacked:
            return tf.gather(self._tensors[name], index)
        start, end, *sizes = tf.unstack(tf.gather(self._tensors[_OFFSETS + name], index))
        shape = self._layout.shapes[name]
        sizes = [size if known is None else known for size, known in zip(sizes, shape, strict=True)]
        return tf.reshape(self._tensors[name][start:end], sizes)


class Feed:
    """Calls a function of `Steps` as a graph, after checking that the batches are those it fits."""

    def __init__(
        self,
        function: Callable[[Steps], Any],
        *,
        steps_per_call: int,
        xla: bool = False,
        fast_paths: bool = True,
        one_thread_per_op: bool = False,
        eager: bool = False,
        rows: int | None = None,
        outliner: Callable[[Callable[[Callable[[Steps], Any]], Any]], Outline | None] | None = None,
        on_trace: Callable[[Any], None] = lambda _: None,
    ) -> None:
        """`rows` is the batch size, if the model can be traced for no other.

        `outliner` is given a way to trace another function of `Steps`. `on_trace` sees each trace
        of the first graph.
        """
        self._function, self._steps_per_call, self._rows = function, steps_per_call, rows
        self._xla, self._fast_paths, self._is_eager = xla, fast_paths, eager
        self._one_thread_per_op = one_thread_per_op
        self._outliner, self._on_trace = outliner, on_trace
        self._declared: dict[str, Shape] = {}
        self._first: dict[str, tuple[np.dtype[Any], tuple[int, ...]]] = {}
        self._varying: dict[str, Shape] = {}
        self._do_rows_vary = False
        self._padded: dict[str, Array] = {}
        self._graphs: dict[tuple[Any, ...], Graph] = {}

    def expect(self, fields: Mapping[str, Field], *, do_rows_vary: bool = False) -> None:
        """Learn which sizes of an example vary, so that the first trace fits every batch."""
        self._declared = {name: tuple(field.shape) for name, field in fields.items()}
        self._do_rows_vary = do_rows_vary
        self._first, self._varying, self._padded = {}, {}, {}

    @property
    def first_graph(self) -> Graph:
        return next(iter(self._graphs.values()))

    def capacity(self, batch: Batch) -> int:
        """The most steps in one call, for batches like this one."""
        return self._capacity(sum(values.nbytes for values in batch.values()))

    def _capacity(self, size: int) -> int:
        return max(1, min(self._steps_per_call, _MOST_BUFFER_BYTES // max(1, size)))

    def trace(self, batches: Batches, step_inputs: StepInputs, *, may_outline: bool = False) -> Any:
        """Build the graph, so that a model which cannot train says so before a run begins.

        Returns its concrete function, or None if the step is eager or an outline stands for it.
        A step that is to run may not stay an outline: a hook could change the model in between.
        """
        layout = self.layout(batches)
        arrays = self._pack(layout, batches, step_inputs)
        if self._is_eager:
            return None
        graph = self._get_graph(layout, arrays)
        return None if (graph.outline if may_outline else graph.recalled) else graph.traced

    def compile(self, batches: Batches, step_inputs: StepInputs) -> None:
        """Call the graph for no steps, which has XLA compile it and changes no variable."""
        layout = self.layout(batches)
        arrays = self._pack(layout, batches, step_inputs) | {_COUNT: np.array(0, np.int32)}
        self._get_graph(layout, arrays)(arrays)

    def __call__(self, batches: Batches, step_inputs: StepInputs) -> Any:
        layout = self.layout(batches)
        arrays = self._pack(layout, batches, step_inputs)
        if self._is_eager or tf.config.functions_run_eagerly():
            tensors = {name: tf.constant(values) for name, values in arrays.items()}
            return self._function(Steps(tensors, layout))
        return self._get_graph(layout, arrays)(arrays)

    def layout(self, batches: Batches) -> BatchLayout:
        """A layout that fits these batches. A size is None from when it is first seen to vary."""
        self._first = first = self._first or {
            name: (values[0].dtype, values[0].shape) for name, values in batches.items()
        }
        if batches.keys() != first.keys():
            raise DataError(
                f"The first batch had {', '.join(first)}, and a later one has "
                f"{', '.join(batches)}. Give every batch the same parts."
            )
        shapes = {name: self._stacked_shape(shape) for name, (_, shape) in first.items()}
        if all(
            isinstance(values, np.ndarray)
            and values.dtype == first[name][0]
            and self._stacked_shape(values.shape[1:]) == shapes[name]
            for name, values in batches.items()
        ):
            return BatchLayout(shapes, is_stacked=True)
        self._varying = {name: self._merge_shapes(name, batches[name]) for name in first}
        return BatchLayout(self._varying, is_stacked=False)

    def _stacked_shape(self, shape: Shape) -> Shape:
        return (None, *shape[1:]) if self._do_rows_vary else shape

    def _merge_shapes(self, name: str, arrays: Any) -> Shape:
        dtype, first = self._first[name]
        declared = self._declared.get(name)
        if declared is None or len(declared) + 1 != len(first):
            declared = first[1:]
        shape = self._varying.get(name, (self._rows, *declared))
        for other_dtype, other in {(values.dtype, values.shape) for values in arrays}:
            if other_dtype != dtype or len(other) != len(first):
                raise DataError(
                    f"{name} was {dtype} of shape {first} in the first batch, and is {other_dtype} "
                    f"of shape {other} in a later one. Sizes may vary, but give every batch the "
                    "same dtype and number of axes."
                )
            shape = tuple(a if a == b else None for a, b in zip(shape, other, strict=True))
        return shape

    def _pack(self, layout: BatchLayout, batches: Batches, inputs: StepInputs) -> dict[str, Array]:
        if layout.is_stacked:
            sizes = (dtype.itemsize * math.prod(shape) for dtype, shape in self._first.values())
            rows = self._capacity(sum(sizes))
            arrays = {name: self._pad(name, batches[name], rows) for name in layout.shapes}
        else:
            rows, arrays = self._steps_per_call, {}
            for name in layout.shapes:
                arrays[name] = np.concatenate(batches[name], axis=None)
                arrays[_OFFSETS + name] = pad_rows(_offsets(batches[name]), rows)
        return arrays | {
            _NUMBERS: pad_rows(np.stack(inputs[:-1], axis=1), rows),
            _KEY: pad_rows(inputs.key, rows),
            _COUNT: np.array(len(inputs.lr), np.int32),
        }

    def _pad(self, name: str, values: Array, rows: int) -> Array:
        """No step reads the padding, so an earlier call's will do, and is not written again."""
        if len(values) == rows:
            return values
        padded = self._padded.get(name)
        if padded is None or padded.shape != (rows, *values.shape[1:]):
            padded = self._padded[name] = pad_rows(values, rows)
        padded[: len(values)] = values
        return padded

    def _get_graph(self, layout: BatchLayout, arrays: dict[str, Array]) -> Graph:
        key = (layout.is_stacked, len(arrays[_KEY]), *layout.shapes.values())
        if key not in self._graphs:
            if self._xla and not layout.is_stacked:
                raise ConfigError(
                    "XLA needs batches of one shape, and these vary. Set backend.xla=false."
                )

            def on_steps(function: Callable[[Steps], Any]) -> Function:
                return lambda tensors: function(Steps(tensors, layout))

            def outline(graph: Graph) -> Outline | None:
                outliner = self._outliner
                return outliner(lambda other: graph.trace(on_steps(other))) if outliner else None

            graph = Graph(
                on_steps(self._function),
                xla=self._xla,
                fast_paths=self._fast_paths,
                one_thread_per_op=self._one_thread_per_op,
                outliner=outline,
                on_trace=(lambda _: None) if self._graphs else self._on_trace,
            )
            shapes = {
                name: (len(arrays[name]), *shape) if layout.is_stacked else (None,)
                for name, shape in layout.shapes.items()
            }
            self._graphs[key] = graph.expect(arrays, shapes)
        return self._graphs[key]


def _offsets(arrays: Any) -> Array:
    """A row for each array: where it starts and ends in the flat buffer, and then its shape."""
    rows, end = [], 0
    for values in arrays:
        rows.append((end, end + values.size, *values.shape))
        end += values.size
    return np.array(rows, np.int32)

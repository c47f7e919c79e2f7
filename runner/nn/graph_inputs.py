"""Making a Python number that Keras would freeze into a graph, such as a dropout rate, its input.

While a graph is traced, a `Scalar` stands where the number was. Arithmetic on it is done in double
precision and rounded where it meets a tensor, as Python's would be, so the results are the same.
"""

import math
import numbers
import operator
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from contextlib import contextmanager
from functools import partial, partialmethod
from typing import Any, NamedTuple, TypeGuard

import tensorflow as tf

from runner.nn.keras_internals import trusting_label_smoothing


def is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, float | int) and not isinstance(value, bool)


def map_weights(function: Callable[[Any], Any], weights: Any) -> Any:
    """Map over loss weights. Unlike `keras.tree`, this keeps the order of a dictionary."""
    if isinstance(weights, dict):
        return {name: map_weights(function, each) for name, each in weights.items()}
    if isinstance(weights, list | tuple):
        mapped = [map_weights(function, each) for each in weights]
        return mapped if isinstance(weights, list) else tuple(mapped)
    return function(weights)


class HyperparameterRef(NamedTuple):
    """Where a number is held. One graph serves every value above 0 and below `limit`."""

    holder: MutableMapping[str, Any]
    key: str
    limit: float = math.inf

    @property
    def value(self) -> Any:
        return self.holder.get(self.key)

    @property
    def is_tunable(self) -> bool:
        return self.in_range(self.value)

    def in_range(self, value: object) -> bool:
        return is_number(value) and 0 < value < self.limit


class Scalar:
    """It has no `float` and compares only with the ends of its range, so it cannot be frozen."""

    dtype = float  # To Keras, this means that it takes the type of whatever it meets.

    def __init__(self, compute: Callable[[], tf.Tensor], low: float, high: float) -> None:
        self._compute, self._low, self._high = compute, low, high
        self._tensors: dict[tuple[tf.Graph, tf.DType], tf.Tensor] = {}
        self._derived: dict[tuple[object, ...], Scalar] = {}

    def tensor(self, dtype: tf.DType = tf.float64) -> tf.Tensor:
        """It is computed in the outermost graph, and so once for all the steps of a loop."""
        if tf.executing_eagerly():
            return tf.cast(self._compute(), dtype)
        graph = tf.compat.v1.get_default_graph()
        while graph.outer_graph.building_function:
            graph = graph.outer_graph
        if (graph, dtype) not in self._tensors:
            with graph.as_default():
                exact = self._compute() if dtype == tf.float64 else self.tensor()
                self._tensors[graph, dtype] = tf.cast(exact, dtype)
        return self._tensors[graph, dtype]

    def _apply(self, function: Callable[..., Any], other: Any, *, swap: bool = False) -> Any:
        if not isinstance(other, Scalar | float | int):
            return NotImplemented
        operands = (other, self) if swap else (self, other)

        def compute() -> tf.Tensor:
            return function(*(tf.convert_to_tensor(each, tf.float64) for each in operands))

        key = (function, swap, id(other) if isinstance(other, Scalar) else float(other).hex())
        return self._derived.setdefault(key, Scalar(compute, -math.inf, math.inf))

    def _compare(self, function: Callable[[float, float], bool], other: float) -> bool:
        if self._low < other < self._high:
            raise TypeError(
                f"an input of the graph was compared with {other}. Set backend.fast_paths=false."
            )
        return function(math.inf if other <= self._low else -math.inf, other)

    def __truediv__(self, other: Any) -> Any:
        """TensorFlow would multiply an input by a constant's reciprocal, which rounds otherwise."""
        if not tf.is_tensor(other) or (known := tf.get_static_value(other)) is None or known.shape:
            return self._apply(operator.truediv, other)
        rounded = Scalar(lambda: tf.cast(self.tensor(other.dtype), tf.float64), -math.inf, math.inf)
        return (rounded / float(known)).tensor(other.dtype)

    def __bool__(self) -> bool:
        return self._compare(operator.ne, 0)

    __add__ = __radd__ = partialmethod(_apply, operator.add)
    __mul__ = __rmul__ = partialmethod(_apply, operator.mul)
    __sub__ = partialmethod(_apply, operator.sub)
    __rsub__ = partialmethod(_apply, operator.sub, swap=True)
    __rtruediv__ = partialmethod(_apply, operator.truediv, swap=True)
    __eq__ = partialmethod(_compare, operator.eq)
    __lt__ = partialmethod(_compare, operator.lt)
    __le__ = partialmethod(_compare, operator.le)
    __gt__ = partialmethod(_compare, operator.gt)
    __ge__ = partialmethod(_compare, operator.ge)
    __hash__ = object.__hash__


def _as_tensor(scalar: Scalar, dtype: tf.DType | None = None, **_: object) -> tf.Tensor:
    if dtype and not dtype.is_floating:
        raise TypeError(f"A fraction cannot be {dtype.name}.")
    return scalar.tensor(dtype or tf.float32)


numbers.Real.register(Scalar)  # For a tensor, dropout would divide where it otherwise multiplies.
tf.register_tensor_conversion_function(Scalar, _as_tensor)


class GraphInputs:
    def __init__(self, places: Sequence[HyperparameterRef] = ()) -> None:
        self.places = places
        values = [float(place.value) for place in places]
        self._values = tf.Variable(values, dtype=tf.float64, trainable=False) if places else None

    @property
    def variables(self) -> list[tf.Variable]:
        return [] if self._values is None else [self._values]

    def assign(self, values: Sequence[float]) -> None:
        """Give each place another value, both in Python and in the graphs that were traced."""
        for place, value in zip(self.places, values, strict=True):
            place.holder[place.key] = value
        if self._values is not None:
            self._values.assign(list(map(float, values)))

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Whatever is traced in here follows `assign`."""
        values = [place.value for place in self.places]
        for index, place in enumerate(self.places):
            read = partial(tf.gather, self._values, index)
            place.holder[place.key] = Scalar(read, 0, place.limit)
        try:
            with trusting_label_smoothing(Scalar):
                yield
        finally:
            for place, value in zip(self.places, values, strict=True):
                place.holder[place.key] = value

"""Telling whether two models and their optimizers would be traced to the same graph.

A config leaves out whatever was changed after a layer was made, so this reads every attribute of
every object instead. Anything that it does not know, such as a user's class or function, means that
there is no telling.
"""

import hashlib
import math
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum
from functools import partial
from types import EllipsisType, FunctionType, MethodType, ModuleType, NoneType
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers, losses, optimizers

from runner.nn.graph_inputs import HyperparameterRef, is_number, map_weights
from runner.nn.keras_internals import (
    compile_arguments,
    holders_of_numbers,
    shaping_attributes,
    spared_from_decay,
    start_names,
)
from runner.nn.optimizers import has_plain_rate

_PLAIN = (NoneType, EllipsisType, bool, int, float, str, bytes, slice, range)
_TRUSTED = ("keras", "runner")

_BELOW_ONE: dict[type | tuple[type, ...], tuple[str, ...]] = {
    (layers.Dropout, layers.SpatialDropout1D.__base__): ("rate",),
    (layers.SimpleRNNCell, layers.GRUCell, layers.LSTMCell): ("dropout", "recurrent_dropout"),
    (layers.Attention, layers.GroupQueryAttention): ("dropout",),
    layers.MultiHeadAttention: ("_dropout",),
    (losses.CategoricalCrossentropy, losses.BinaryCrossentropy): ("label_smoothing",),
    optimizers.Adam: ("beta_1", "beta_2"),
    (optimizers.SGD, optimizers.RMSprop, optimizers.Adadelta): ("momentum", "rho"),
}


@dataclass(frozen=True)
class Structure:
    digest: str
    """It leaves out the weights and what the lists below hold. It holds only in this process."""
    places: list[HyperparameterRef]
    """The numbers that can be inputs of the graph. Equal structures list them in the same order."""
    initializers: list[HyperparameterRef]
    """The initializers and seeds. They decide only the values that variables start from."""


class _UnknownError(Exception):
    pass


def structure_of(model: keras.Model, optimizer: keras.Optimizer) -> Structure | None:
    """Call before they are traced. None unless they are made only of Keras's classes and ours."""
    if not has_plain_rate(optimizer):
        return None
    walk = _Walk([*model.variables, optimizer.learning_rate])
    compiled = compile_arguments(model) | {"optimizer": None}
    weights = compiled.get("loss_weights")  # The task holds their values.
    compiled["loss_weights"] = map_weights(lambda x: float if is_number(x) else x, weights)
    spared = spared_from_decay(optimizer, model.variables)
    try:
        described = [walk.describe([model, optimizer, compiled, spared]), *walk.objects()]
    except (_UnknownError, UnicodeError, RecursionError):
        return None
    return Structure(
        hashlib.sha256(repr(described).encode()).hexdigest(), walk.places, walk.initializers
    )


class _Walk:
    def __init__(self, assigned: list[keras.Variable]) -> None:
        """`assigned` are the variables whose values each run sets for itself."""
        self.places: list[HyperparameterRef] = []
        self.initializers: list[HyperparameterRef] = []
        self._assigned = set(map(id, assigned))
        self._found: list[Any] = []
        self._numbers: dict[int, int] = {}
        """By each object's id. Sharing a layer is not the same as having two equal ones."""
        self._left_out: set[tuple[int, str]] = set()

    def objects(self) -> Iterator[Any]:
        for found in self._found:  # It grows on the way, so a deep model needs no deep recursion.
            self.places += (places := [each for each in _places_in(found) if each.is_tunable])
            initializers = [HyperparameterRef(vars(found), name) for name in start_names(found)]
            self.initializers += initializers
            self._left_out |= {(id(place.holder), place.key) for place in (*places, *initializers)}
            yield id(type(found)), self._items(shaping_attributes(found), vars(found))
            if isinstance(found, keras.Variable) and id(found) not in self._assigned:
                yield _contents(found.numpy())

    def describe(self, value: Any) -> Any:
        if type(value) in _PLAIN or isinstance(value, Enum | tf.DType | tf.TensorShape):
            return repr(value)
        if isinstance(value, re.Pattern):
            return value.pattern, value.flags
        if isinstance(value, list | tuple):
            return type(value).__name__, *map(self.describe, value)
        if isinstance(value, dict):
            return self._items(value, value)
        if isinstance(value, set | frozenset):
            return sorted(repr(self.describe(each)) for each in value)
        if isinstance(value, np.ndarray | np.generic | tf.Tensor):
            return _contents(value)
        if isinstance(value, MethodType):
            return self.describe([value.__func__, value.__self__])
        if isinstance(value, partial):
            return self.describe([value.func, value.args, value.keywords])
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, ModuleType) and _is_in(value.__name__, *_TRUSTED):
            return value.__name__
        if isinstance(value, type) and _is_in(value.__module__, *_TRUSTED, "builtins", "numpy"):
            return id(value)
        if not (_is_in(type(value).__module__, *_TRUSTED) and hasattr(value, "__dict__")):
            raise _UnknownError
        if id(value) not in self._numbers:
            self._numbers[id(value)] = len(self._found)
            self._found.append(value)
        return "object", self._numbers[id(value)]

    def _items(self, items: Mapping[Any, Any], holder: object) -> list[Any]:
        return [
            (self.describe(key), (id(holder), key) in self._left_out or self.describe(value))
            for key, value in items.items()
        ]

    def _function(self, function: FunctionType) -> Any:
        module = str(function.__module__)
        is_global = getattr(sys.modules.get(module), function.__name__, None) is function
        if is_global and _is_in(module, *_TRUSTED, "tensorflow"):
            return id(function)
        # A wrapper copies the `__module__` of what it wraps.
        if not _is_in(function.__globals__.get("__name__", ""), *_TRUSTED):
            raise _UnknownError
        closure = [cell.cell_contents for cell in function.__closure__ or ()]
        defaults = function.__defaults__, function.__kwdefaults__
        return id(function.__code__), self.describe([closure, defaults])


def _is_in(module: str, *packages: str) -> bool:
    return module.partition(".")[0] in packages


def _contents(tensor: Any) -> tuple[Any, ...]:
    if tf.is_symbolic_tensor(tensor):
        raise _UnknownError
    array = np.asarray(tensor)
    if array.dtype.hasobject and not isinstance(tensor, tf.Tensor):  # A tensor's objects are text.
        raise _UnknownError
    content = repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()
    digest = hashlib.sha256(content).hexdigest()
    return type(tensor).__name__, array.dtype.name, array.shape, digest


def _places_in(owner: object) -> Iterator[HyperparameterRef]:
    """A subclass might do with a number what a `Scalar` cannot, unless it is Keras's own."""
    if not _is_in(type(owner).__module__, "keras"):
        return
    for kinds, names in _BELOW_ONE.items():
        if isinstance(owner, kinds):
            yield from (
                HyperparameterRef(at, name, 1) for at in holders_of_numbers(owner) for name in names
            )
    if isinstance(owner, keras.Optimizer) and not isinstance(owner, optimizers.Muon):
        yield HyperparameterRef(vars(owner), "weight_decay", math.inf)

"""Carrying a Keras callback's attributes through a checkpoint, which Keras has no protocol for."""

import hashlib
import inspect
import io
import os
import pickle
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from runner.core.state import State, Stateful
from runner.nn.variables import values_of

# What `set_model`, `set_params` and `on_train_begin` make again at each start.
_SET_AT_EACH_START = {"_model", "params"}
_OF_A_CSV_LOGGER = {"append", "append_header", "writer", "csv_file"}
_OF_A_PROFILER = {"_is_tracing", "_profiler_started", "_batch_trace_context"}
_HOLD_NO_STATE = (io.IOBase, tf.data.Dataset, tf.summary.SummaryWriter, keras.Optimizer)
_HOLD_VARIABLES = (keras.Variable, tf.Variable, keras.Metric, keras.Layer)
CONTAINERS = (list, dict, set, deque)
_COLLECTIONS = {"list": list, "tuple": tuple, "set": set}


class CallbackState:
    """The attributes that have changed since the callback was made.

    Those that have not, such as its validation data, would only fill the checkpoint.
    """

    def __init__(self, callback: keras.callbacks.Callback, model: keras.Model) -> None:
        self._callback, self._model = callback, model
        self._initial = {name: (value, _digest(value)) for name, value in self._attributes()}
        self._digests_at_begin: dict[str, object] = {}

    def get(self) -> State:
        """`lost` names what has changed and cannot be stored."""
        callback = self._callback
        if isinstance(callback, Stateful):
            return {"own": callback.get_state(), "lost": []}
        state: State = {"changed": {}, "unchanged": [], "variables": {}, "lost": []}
        state["replaced"] = [
            name
            for name, (first, _) in self._initial.items()
            if vars(callback).get(name) is not first
        ]
        for name, value in self._attributes():
            if isinstance(value, _HOLD_VARIABLES):
                state["variables"][name] = values_of(self._variables(value))
            elif isinstance(value, Iterator):  # Nothing shows how far it has come.
                state["lost"].append(f"{name} (an iterator)")
            elif name in self._initial and _digest(value) == self._initial[name][1]:
                state["unchanged"].append(name)
            else:
                try:
                    state["changed"][name] = pack(value)
                except TypeError:
                    is_stock = type(callback).__module__.startswith("keras.")
                    if not is_stock and _digest(value) != self._digests_at_begin.get(name):
                        state["lost"].append(f"{name} (a {type(value).__name__})")
        if isinstance(callback, keras.callbacks.CSVLogger) and Path(callback.filename).is_file():
            state["file_size"] = Path(callback.filename).stat().st_size
        return state

    def prepare(self, state: State) -> None:
        """Call before `on_train_begin`, in which a `CSVLogger` would empty its file."""
        if "file_size" in state and (file := Path(self._callback.filename)).is_file():
            os.truncate(file, min(state["file_size"], file.stat().st_size))
            self._callback.append = True

    def set(self, state: State) -> None:
        """Call after `on_train_begin`, where most callbacks reset. A new run's state is empty."""
        callback = self._callback
        self._digests_at_begin = {name: _digest(value) for name, value in self._attributes()}
        if "own" in state:
            callback.set_state(state["own"])
        if "changed" not in state:
            return
        # A checkpoint may come from a server, which must not choose where Keras's callbacks write.
        is_stock, changed = type(callback).__module__.startswith("keras."), state["changed"].items()
        fixed = {
            name for name, old in self._attributes() if is_stock and isinstance(old, str | Path)
        }
        first = {name: value for name, (value, _) in self._initial.items()}
        values = {name: first[name] for name in state["unchanged"] if name in first}
        values |= {name: unpack(value) for name, value in changed if name not in fixed}
        for name, value in values.items():
            is_in_place = name not in state.get("replaced", ()) and _fits(value, first.get(name))
            # The caller may hold it too.
            vars(callback)[name] = refill(first[name], value) if is_in_place else value
        for name, stored in state["variables"].items():
            variables = self._variables(getattr(callback, name, None))
            for variable, value in zip(variables, stored, strict=False):
                variable.assign(value)

    def _attributes(self) -> Iterator[tuple[str, Any]]:
        callback, skipped = self._callback, set(_SET_AT_EACH_START)
        if isinstance(callback, keras.callbacks.CSVLogger):
            skipped |= _OF_A_CSV_LOGGER
        if isinstance(callback, keras.callbacks.TensorBoard):  # A trace ends with its process.
            skipped |= _OF_A_PROFILER
        if hasattr(callback, "monitor_op"):  # Keras flips its sign whenever it chooses the op.
            skipped |= {"monitor_op", "min_delta"}
        for name, value in vars(callback).items():
            is_code = inspect.isroutine(value) or inspect.isclass(value)
            if not (name in skipped or is_code or isinstance(value, _HOLD_NO_STATE)):
                yield name, value

    def _variables(self, value: Any) -> list[Any]:
        """Those that the model's own state does not hold already."""
        is_one = isinstance(value, keras.Variable | tf.Variable)
        in_the_model = set(map(id, self._model.variables))
        variables = [value] if is_one else getattr(value, "variables", [])
        return [variable for variable in variables if id(variable) not in in_the_model]


def _fits(value: Any, old: Any) -> bool:
    if isinstance(value, np.ndarray) and isinstance(old, np.ndarray):
        return (value.shape, value.dtype, True) == (old.shape, old.dtype, old.flags.writeable)
    return isinstance(value, CONTAINERS) and type(value) is type(old)


def refill(container: Any, items: Any) -> Any:
    if container is items:
        return container
    if isinstance(container, np.ndarray):
        container[...] = items
    else:
        container.clear()
        (container.update if isinstance(container, dict | set) else container.extend)(items)
    return container


def _digest(value: object) -> object:
    """Changes when the value does. The pickle is only hashed."""
    if isinstance(value, _HOLD_VARIABLES):
        return None
    try:
        return hashlib.sha256(pickle.dumps(value)).digest()
    except Exception:  # An object's own methods run, and may raise anything.
        return id(value)


def pack(value: Any, pack_item: Callable[[Any], Any] | None = None) -> Any:
    """As plain state that keeps its types, since a callback may compute differently with others."""
    each = pack_item or pack
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, np.generic | np.ndarray | tf.Tensor):
        if (array := np.array(value)).dtype.hasobject or array.dtype.kind == "V":
            raise TypeError
        if isinstance(value, tf.Tensor):
            return ["tensor", array]
        return ["array" if isinstance(value, np.ndarray) else "number", array]
    if type(value) is dict or (type(value) is defaultdict and value.default_factory is list):
        return [type(value).__name__, [each(item) for item in value.items()]]
    if type(value) is deque:
        return ["deque", [each(item) for item in value], value.maxlen]
    if type(value) in _COLLECTIONS.values():
        return [type(value).__name__, [each(item) for item in value]]
    if isinstance(value, np.random.Generator) and type(value.bit_generator) is np.random.PCG64:
        return ["generator", value.bit_generator.state]
    raise TypeError


def unpack(value: Any, unpack_item: Callable[[Any], Any] | None = None) -> Any:
    each = unpack_item or unpack
    match value:
        case ["array", array]:
            return array
        case ["number", array]:
            return array[()]
        case ["tensor", array]:
            return tf.constant(array)
        case ["dict", items]:
            return dict(map(each, items))
        case ["defaultdict", items]:
            return defaultdict(list, map(each, items))
        case ["deque", items, longest]:
            return deque(map(each, items), longest)
        case ["generator", state]:
            generator = np.random.default_rng()
            generator.bit_generator.state = state
            return generator
        case [kind, items]:
            return _COLLECTIONS[kind](map(each, items))
    return value

"""Finding the values that callbacks can reach around themselves, and telling if they change."""

import dis
import hashlib
import inspect
import io
import operator
import pickle
import random
import threading
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from types import CellType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from runner.keras_fit.callback_state import CONTAINERS, refill
from runner.nn.keras_internals import all_layers
from runner.nn.variables import values_of
from runner.usercode.bytecode import nested_code
from runner.usercode.user_code import is_user_module

UNSET = object()
"""The value of a name that has none."""

_PLAIN = {type(None), bool, int, float, complex, str, bytes}
_GLOBAL_OPS = ("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL")
_HOLD_VARIABLES = (keras.Layer, keras.Metric, keras.Optimizer, tf.Module)
_VARIABLES = (keras.Variable, tf.Variable)
_NEVER_CHANGE = (np.generic, tf.Tensor, tf.data.Dataset, tf.summary.SummaryWriter)
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_SET_BY_FIT = {"stop_training", "history", "optimizer", "loss", "train_function"}
_MOST_ITEMS_FOLLOWED = 10_000
_MOST_BYTES_ALWAYS_READ = 2**20


@dataclass
class Slot:
    """A name, or the contents of one object."""

    read: Callable[[], Any]
    write: Callable[[Any], object] | None
    """None if a change can only be noticed."""
    digest: Callable[[Any], object] | None = None
    """Without one, `read` gives a list, which is compared item by item."""
    is_costly: bool = False
    label: str = ""
    """The name in the source. It goes into checkpoints, so it has no key of a dictionary."""
    first: Any = field(init=False)
    layout: str | None = field(init=False)

    def __post_init__(self) -> None:
        value = self.read()
        self.first = self.digest(value) if self.digest else value
        self.layout = layout_of(value) if self.digest and self.write else None

    def has_changed(self) -> bool:
        now = self.read()
        if self.digest:
            return bool(self.digest(now) != self.first)
        return len(now) != len(self.first) or not all(map(operator.is_, now, self.first))


def layout_of(value: Any) -> str:
    """The shapes of its arrays. Only a value with the same ones can be written in its place."""
    arrays = value if isinstance(value, list) else [value]
    return str([getattr(array, "shape", None) for array in arrays])


class OuterValues:
    """Follows the user's code from the callbacks, through helper functions, objects and modules.

    A path says how a slot or an object was reached, and is the same in each start of a run.
    """

    def __init__(self, callbacks: dict[str, keras.callbacks.Callback], model: keras.Model) -> None:
        self.slots: dict[str, Slot] = {}
        self.objects: dict[str, Any] = {"model": model, "": UNSET, **callbacks}
        self.objects["optimizer"] = getattr(model, "optimizer", None)
        self._model, self._seen = model, set[object](map(id, self.objects.values()))
        self._pending = deque[tuple[str, str, Any]]()
        self._named: set[str] = set()
        self._assigned: set[str] = set()
        self._large: list[tuple[str, Any, set[str]]] = [("model", model, self._named)]
        """Objects of which only the attributes that the code mentions are followed."""
        for key, callback in callbacks.items():
            self._follow_code(key, [type(callback), *vars(callback).values()])
        while self._pending:
            while self._pending:
                self._visit(*self._pending.popleft())
            for path, owner, names in self._large:
                for name in sorted(names - _SET_BY_FIT):
                    self._add_attribute(f"{path}/attribute", owner, name)

    def _follow_code(self, path: str, values: Iterable[Any]) -> None:
        """A callback's attributes have a state of their own, but the code in them reaches out."""
        for at, value in enumerate(values):
            if type(value) in (list, tuple, dict):
                items = value.values() if isinstance(value, dict) else value
                few = items if len(value) <= _MOST_ITEMS_FOLLOWED else ()
                code = (item if _is_code(item) else type(item) for item in few)
                self._follow_code(f"{path}/{at}", code)
            else:
                found = value if _is_code(value) else type(value)
                self._pending.append((f"{path}/{at}", "state", found))

    def _add(self, path: str, label: str, slot: Slot) -> None:
        slot.label, self.slots[path] = label, slot

    def _add_name(self, path: str, label: str, owner: object, slot: Slot) -> None:
        if (id(owner), label) not in self._seen:
            self._seen.add((id(owner), label))
            self._add(f"{path}.{label}=", label, slot)
            self._pending.append((f"{path}.{label}", label, slot.first[0]))

    def _add_attribute(self, path: str, owner: Any, name: str) -> None:
        if isinstance(owner, ModuleType):
            self._add_name(path, name, vars(owner), _entry(vars(owner), name))
        elif inspect.isfunction(method := inspect.getattr_static(type(owner), name, None)):
            if id(method) not in self._seen:
                self._pending.append((f"{path}.{name}", name, method))
        else:
            self._add_name(path, name, owner, _attribute(owner, name))

    def _visit(self, path: str, label: str, value: Any) -> None:
        if type(value) in _PLAIN or id(value) in self._seen:
            return
        self._seen.add(id(value))
        self.objects[path] = value
        if isinstance(value, ModuleType):
            if is_user_module(value.__name__):
                self._large.append((path, value, self._named))
        elif isinstance(value, type):
            self._visit_class(path, value)
        elif _is_code(value):
            self._visit_function(path, label, value)
        elif isinstance(value, (*CONTAINERS, tuple)):
            self._visit_container(path, label, value)
        elif isinstance(value, _HOLD_VARIABLES + _VARIABLES):
            self._add(path, label, self._variables(value))
            if isinstance(value, keras.Layer) and value not in all_layers(self._model):
                self._add(f"{path}/trainable", label, _trainable_flags(value))
            self._large.append((path, value, self._named))
            self._pending.append((f"{path}/optimizer", label, vars(value).get("optimizer")))
        elif isinstance(value, keras.utils.PyDataset):  # A resume repeats what its epochs did.
            self._large.append((path, value, self._named))
        elif hasattr(value, "__dict__") and _is_record(value):
            self._add(path, label, _contents(vars(value)))
            self._pending.append((f"{path}/class", label, type(value)))
            self._pending.extend((f"{path}.{name}", label, x) for name, x in vars(value).items())
        elif slot := _slot_of(value):
            self._add(path, label, slot)

    def _visit_class(self, path: str, kind: type) -> None:
        if is_user_module(kind.__module__):
            for name in vars(kind):
                if not name.startswith(("__", "_abc_")) or inspect.isfunction(vars(kind)[name]):
                    self._add_name(path, name, kind, _attribute(kind, name))
            self._large.append((path, kind, self._assigned))
            self._pending.append((f"{path}/bases", "state", kind.__bases__))

    def _visit_function(self, path: str, label: str, function: Any) -> None:
        inner = ("__wrapped__", "__func__", "fget", "fset", "func", "args", "keywords")
        parts = {name: getattr(function, name, None) for name in inner}
        owner = getattr(function, "__self__", None)
        if isinstance(owner, CONTAINERS) or is_user_module(type(owner).__module__):
            parts["self"] = owner
        if type(function) is FunctionType and is_user_module(
            function.__globals__.get("__name__", "")
        ):
            parts |= {"defaults": function.__defaults__, "options": function.__kwdefaults__}
            self._large.append((path, function, self._assigned))
            self._read_code(path, function)
        self._pending.extend((f"{path}/{name}", label, part) for name, part in parts.items())

    def _read_code(self, path: str, function: FunctionType) -> None:
        around, code = function.__globals__, function.__code__
        for inner in nested_code(code):
            self._named.update(inner.co_names)
            for step in dis.get_instructions(inner):
                if step.opname in _GLOBAL_OPS:
                    self._add_name(path, step.argval, around, _entry(around, step.argval))
                elif step.opname == "STORE_ATTR":
                    self._assigned.add(step.argval)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._add_name(path, name, cell, _attribute(cell, "cell_contents", _read_cell))

    def _visit_container(self, path: str, label: str, container: Any) -> None:
        if not isinstance(container, tuple):
            self._add(path, label, _contents(container))
        items = list(container.values() if isinstance(container, dict) else container)
        if isinstance(container, set) or set(map(type, items)) <= _PLAIN:
            return
        if len(items) > _MOST_ITEMS_FOLLOWED:
            self._add(f"{path}/items", label, Slot(lambda: items, None, _digest, is_costly=True))
        else:
            self._pending.extend((f"{path}/{at}", label, item) for at, item in enumerate(items))

    def _variables(self, owner: Any) -> Slot:
        """Those that the trained model's own state does not hold already."""

        def find() -> list[Any]:
            held = set(map(id, [*self._model.variables, *self._model.metrics_variables]))
            found = [owner] if isinstance(owner, _VARIABLES) else owner.variables
            return [variable for variable in found if id(variable) not in held]

        def write(values: list[Any]) -> None:
            for variable, value in zip(find(), values, strict=True):
                variable.assign(value)

        return Slot(lambda: values_of(find()), write, _digest)


def _is_code(value: object) -> bool:
    kinds = (type, partial, property, tf.types.experimental.PolymorphicFunction)
    is_wrapper = callable(value) and inspect.getattr_static(value, "__wrapped__", None) is not None
    return isinstance(value, kinds) or inspect.isroutine(value) or is_wrapper


def _is_record(value: object) -> bool:
    """Whether its attributes are all that there is to it."""
    module = type(value).__module__
    is_known = isinstance(value, SimpleNamespace | keras.callbacks.Callback) or module == "argparse"
    return is_known or is_user_module(module)


def _entry(names: dict[str, Any], name: str) -> Slot:
    def write(values: list[Any]) -> None:
        names[name] = values[0]
        if values[0] is UNSET:
            del names[name]

    return Slot(lambda: [names.get(name, UNSET)], write)


def _attribute(
    owner: Any,
    name: str,
    read: Callable[[Any, str], Any] = lambda x, name: vars(x).get(name, UNSET),
) -> Slot:
    def write(values: list[Any]) -> None:
        setattr(owner, name, values[0])
        if values[0] is UNSET:
            delattr(owner, name)

    return Slot(lambda: [read(owner, name)], write)


def _trainable_flags(layer: keras.Layer) -> Slot:
    parts = [layer, *all_layers(layer)]

    def write(flags: list[bool]) -> None:
        for part, flag in zip(parts, flags, strict=True):
            part.trainable = flag

    return Slot(lambda: [part.trainable for part in parts], write)


def _read_cell(cell: CellType, _: str) -> Any:
    with suppress(ValueError):
        return cell.cell_contents
    return UNSET


def _contents(container: Any) -> Slot:
    if not isinstance(container, dict):
        return Slot(lambda: list(container), partial(refill, container))

    def write(items: list[Any]) -> None:
        half = len(items) // 2
        refill(container, dict(zip(items[:half], items[half:], strict=True)))

    return Slot(lambda: [*container, *container.values()], write)


def _slot_of(value: Any) -> Slot | None:
    is_file = isinstance(value, io.IOBase) and not isinstance(value, io.StringIO | io.BytesIO)
    if is_file or isinstance(value, _NEVER_CHANGE):
        return None
    if type(value) in (np.ndarray, np.memmap) and not value.dtype.hasobject:
        if isinstance(value, np.memmap) and not value.flags.writeable:
            return None
        is_costly = value.nbytes > _MOST_BYTES_ALWAYS_READ
        return Slot(lambda: value, partial(np.copyto, value), _checksum, is_costly)
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return Slot(lambda: bits.state, partial(setattr, bits, "state"), _digest)
    if isinstance(value, np.random.RandomState):
        return Slot(value.get_state, value.set_state, _digest)
    if type(value) is random.Random:
        return Slot(value.getstate, value.setstate, _digest)
    return Slot(lambda: value, None, _digest, is_costly=True)


def _checksum(array: Any) -> int:
    """Copies nothing large, however the array is laid out."""
    flags = ("external_loop", "buffered", "zerosize_ok")
    total = 0
    for chunk in np.nditer(array, flags, buffersize=2**18):  # type: ignore[arg-type]
        total = zlib.crc32(np.ascontiguousarray(chunk).view(np.uint8).data, total)
    return total


class _Hashing(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """What cannot be pickled, or only at great cost, counts by its identity."""
        is_file = isinstance(value, io.IOBase) and not isinstance(value, io.StringIO | io.BytesIO)
        if is_file or isinstance(value, (FunctionType, ModuleType, keras.Layer, *_LOCKS)):
            return int, (id(value),)
        return NotImplemented


def _digest(value: object) -> object:
    """Changes when the value does. The pickle is only hashed."""
    digest = hashlib.sha256()
    try:
        _Hashing(SimpleNamespace(write=digest.update), protocol=5).dump(value)
    except Exception:  # An object's own methods run, and may raise anything.
        if isinstance(value, Iterator):  # Nothing shows how far it has come.
            return object()
        return list(map(id, getattr(value, "__dict__", {}).values()))
    return digest.digest()

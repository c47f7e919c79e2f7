"""Digests of an object's code and of the values that it reads, which show when either changes."""

import functools
import hashlib
import inspect
import json
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from runner.usercode.bytecode import describe_code, functions_in, global_names, nested_code
from runner.usercode.user_code import is_user_module
from runner.utils.digests import digest_of
from runner.utils.redaction import redact_values

_DEEPEST_VALUE = 12
_MOST_NAMED_STRINGS = 1000  # Any more are data, and screening them would be slow.
_PLAIN = (type(None), bool, int, float, complex, bytes, range)
# Keras numbers its layers' names, and a model that is built twice is still the same model.
_NUMBERING = re.compile(r'_\d+(?=")|"shared_object_id": \d+')


def import_path(value: Any) -> str | None:
    """The dotted name by which another process can import a function or a class, if any."""
    module, name = getattr(value, "__module__", None), getattr(value, "__qualname__", None)
    if not (isinstance(module, str) and isinstance(name, str)):
        return None
    owner = sys.modules.get(module)
    is_importable = module != "__main__" and getattr(owner, "__spec__", None)
    return f"{module}.{name}" if is_importable and getattr(owner, name, None) is value else None


class Fingerprint:
    """An object and all that it uses. What can be imported counts only by its name."""

    def __init__(self, value: Any) -> None:
        self.definitions: dict[str, Any] = {}
        """The functions and classes that cannot be imported, by name."""
        self.functions: list[FunctionType] = []
        """Those functions, and the methods of those classes."""
        self.modules: set[str] = set()
        self.strings: list[str] = []
        """Those that a variable, an attribute or a key holds. Some may name files."""
        self._seen: dict[int, tuple[Any, str]] = {}
        # One digest for all the values, so that none can be guessed alone.
        self.values = _digest(self._describe(value))

    @property
    def code(self) -> dict[str, str]:
        """A digest for each top-level function or class."""
        texts: dict[str, list[str]] = {}
        for code in (function.__code__ for function in self.functions):
            texts.setdefault(code.co_qualname.partition(".")[0], []).append(describe_code(code))
        return {name: _digest(repr(sorted(parts))) for name, parts in texts.items()}

    def _describe(self, value: Any, depth: int = 0) -> str:
        if type(value) in _PLAIN or type(value) is str:
            return repr(value)
        if depth > _DEEPEST_VALUE:
            return "…"
        if id(value) not in self._seen:
            self._seen[id(value)] = value, "itself"
            self._seen[id(value)] = value, _digest(repr(self._parts(value, depth + 1)))
        return self._seen[id(value)][1]

    def _describe_named(self, items: dict[Any, Any], depth: int) -> list[tuple[str, str]]:
        described = []
        for name, item in list(items.items()):
            shown = item
            if type(item) is str and len(self.strings) < _MOST_NAMED_STRINGS:
                self.strings.append(item)
                shown = redact_values(item, str(name))  # A renewed token is no change.
            described.append((self._describe(name, depth), self._describe(shown, depth)))
        return described

    def _parts(self, value: Any, depth: int) -> Any:
        if isinstance(value, ModuleType):
            getattr(value, "__file__", None)  # A lazy module changes its name as it loads.
            self.modules.add(value.__name__)
            return value.__name__
        if path := import_path(value):
            self.modules.add(value.__module__)
            return path
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, dict):
            return self._describe_named(value, depth)
        if isinstance(value, list | tuple):
            return [self._describe(item, depth) for item in value]
        if isinstance(value, set | frozenset):
            return sorted(self._describe(item, depth) for item in value)
        is_pandas = type(value).__module__.startswith("pandas") and hasattr(value, "to_numpy")
        if is_pandas and value.ndim == 2:  # As one array, a table's numbers would be objects.
            return [(name, _digest_array(column)) for name, column in value.items()]
        is_tensor = type(value).__name__ == "EagerTensor"
        if is_pandas or is_tensor or isinstance(value, np.ndarray | np.generic):
            return _digest_array(value)
        if (keras := sys.modules.get("keras")) and isinstance(value, keras.Layer):
            parts = list(_parts_of_model(value))
            own = {self._describe(code) for code in map(_users_code_in, parts) if code is not None}
            loaded = [digest for part in parts for digest in _loaded_weights(part, keras)]
            return _keras_config(value, keras), sorted(own), sorted(loaded)
        return self._describe(type(value)), self._describe_named(_state_of(value), depth)

    def _function(self, function: FunctionType) -> Any:
        code, uses = function.__code__, {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # It has not been assigned yet.
                uses[name] = cell.cell_contents
        if not is_user_module(function.__globals__.get("__name__", "__main__")):
            # A library's wrapper. What else it holds is its own working state.
            kept = [item for item in uses.values() if callable(item) or type(item) in _PLAIN]
            return code.co_qualname, self._describe(kept)
        self.functions.append(function)
        if function.__name__.isidentifier() and function.__name__ == function.__qualname__:
            self.definitions[function.__name__] = function
        scope = function.__globals__
        uses |= {
            name: scope[name]
            for name in global_names(code)
            if name in scope and not name.startswith("__")
        }
        attributes = sorted({name for inner in nested_code(code) for name in inner.co_names})
        for name, module in list(uses.items()):  # A script may have set `settings.WIDTH`.
            if type(module) is ModuleType and is_user_module(module.__name__):
                held = vars(module)
                uses |= {f"{name}.{key}": held[key] for key in attributes if key in held}
        positional = reversed(code.co_varnames[: code.co_argcount])
        defaults = dict(zip(positional, reversed(function.__defaults__ or ()), strict=False))
        groups = uses, defaults, function.__kwdefaults__ or {}, _public(vars(function))
        return code.co_qualname, [self._describe_named(group, 0) for group in groups]

    def _class(self, kind: type) -> Any:
        if not is_user_module(kind.__module__):
            return kind.__qualname__
        self.definitions[kind.__name__] = kind
        attributes = {
            name: item
            for name, item in vars(kind).items()
            if not (name.startswith("__") or isinstance(item, property | classmethod))
        }
        members = [*kind.__bases__, *functions_in(kind)]
        return kind.__qualname__, self._describe(members), self._describe_named(attributes, 0)


def _state_of(value: Any) -> dict[str, Any]:
    """What an object was made with, as far as its attributes tell."""
    kind = type(value)
    if isinstance(value, MethodType):
        return {"function": value.__func__, "self": value.__self__}
    if isinstance(value, functools.partial):
        return {"": (value.func, value.args)} | value.keywords
    if isinstance(value, Enum):
        return {"value": value.value}
    if callable(value) and inspect.getattr_static(value, "__wrapped__", None):
        return {"wrapped": value.__wrapped__}
    if not hasattr(value, "__dict__"):  # Such as a path or a date.
        with suppress(Exception):  # Each library refuses in its own way.
            _, *state = value.__reduce_ex__(4)
            return {"": [list(part) if isinstance(part, Iterator) else part for part in state]}
        return {}
    if kind.__module__.startswith("keras.") and hasattr(value, "get_config"):
        with suppress(NotImplementedError):
            return {key: item for key, item in value.get_config().items() if key != "name"}
    attributes = vars(value)
    taken = list(inspect.signature(kind.__init__).parameters.values())[1:]
    named = {one.name for one in taken if one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL)}
    arguments = {name: item for name, item in attributes.items() if name in named}
    if not (is_user_module(kind.__module__) or kind.__module__ in ("types", "argparse")):
        return arguments
    is_stateful = any(hasattr(kind, method) for method in ("get_state", "set_model", "__getitem__"))
    return arguments if is_stateful and named == arguments.keys() else dict(attributes)


def _public(attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: item for name, item in attributes.items() if not name.startswith("_")}


def _digest_array(value: Any) -> str:
    array = np.asarray(value)
    return digest_of(array.astype(object) if array.dtype.hasobject else array)


def _keras_config(layer: Any, keras: ModuleType) -> str:
    """Its structure and how it is compiled, without its weights."""
    try:
        config = keras.saving.serialize_keras_object(layer)
    except (NotImplementedError, TypeError, ValueError):
        return "unknown"
    text = json.dumps(_without_build(config), default=lambda item: type(item).__name__)
    return _NUMBERING.sub("", text)


def _without_build(config: Any) -> Any:
    """A Keras config without what a call adds, or a lambda's bytecode, which names its file."""
    if isinstance(config, dict):
        if config.get("class_name") == "__lambda__":
            return "lambda"
        return {key: _without_build(item) for key, item in config.items() if key != "build_config"}
    return list(map(_without_build, config)) if isinstance(config, list | tuple) else config


def _parts_of_model(layer: Any) -> Iterator[Any]:
    """Everything that a model holds, such as its layers and its loss."""
    waiting, seen = [layer], set()
    for value in waiting:
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, dict):
            waiting += value.values()
        elif isinstance(value, list | tuple):
            waiting += value
        else:
            if _derives_from_keras(value):
                waiting += getattr(value, "__dict__", {}).values()
            yield value


def _derives_from_keras(value: Any) -> bool:
    return any(base.__module__.startswith("keras.") for base in type(value).__mro__)


def _users_code_in(part: Any) -> Any:
    """The user's function, class or other callable, if a part of a model is one."""
    if isinstance(part, FunctionType):
        return part if is_user_module(part.__globals__.get("__name__", "__main__")) else None
    if _derives_from_keras(part):
        return type(part) if is_user_module(type(part).__module__) else None
    return part if callable(part) and not isinstance(part, MethodType | type) else None


def _loaded_weights(layer: Any, keras: ModuleType) -> Iterator[str]:
    """A digest of each of a stock layer's weights that was loaded or trained.

    Fresh ones differ with each build, and so must not count. Keras's initializers draw the same
    values whenever they are called, which tells the two apart.
    """
    if not (isinstance(layer, keras.Layer) and type(layer).__module__.startswith("keras.")):
        return
    for weight in vars(layer).values():
        if not (isinstance(weight, keras.Variable) and "float" in weight.dtype):
            continue
        if isinstance(layer, keras.layers.EinsumDense) and weight.name == "kernel":
            continue  # It is drawn by an adjusted copy of its initializer.
        initializer: Any = getattr(layer, f"{weight.name}_initializer", None)
        is_stock = type(initializer).__module__.startswith("keras.")
        if is_stock and isinstance(getattr(initializer, "seed", 0), int):
            values = weight.numpy()
            if not np.array_equal(values, initializer(weight.shape, dtype=weight.dtype)):
                yield digest_of(values)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]

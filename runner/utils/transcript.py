"""Writing live objects down as the source of a module, with all that they use.

The text serves twice. It differs whenever the code or a value that it reads does, which tells a
resume that it is not exact. And it can be imported later. What source cannot hold, such as an
array, is described in a comment, and whatever depends on it is commented out.
"""

import ast
import functools
import hashlib
import importlib.util
import inspect
import json
import math
import re
import sys
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from pathlib import PurePath
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from runner.utils.live_source import definition_of
from runner.utils.redaction import redact_values

_LONGEST_LITERAL = 100_000
_DEEPEST_VALUE = 8
_BRACKETS: dict[type, str] = {list: "[{}]", tuple: "({})"}
# Keras numbers its layers' names, and a model that is built twice is still the same model.
_NUMBERING = re.compile(r'_\d+(?=")|"shared_object_id": \d+')

Expression = tuple[str, bool]
"""Some text, and whether it is source that gives the value. Otherwise it only describes it."""


def import_path(value: Any) -> str | None:
    """The dotted name by which another process can import a function or a class, if any."""
    module, name = getattr(value, "__module__", None), getattr(value, "__qualname__", None)
    if not (isinstance(module, str) and isinstance(name, str)):
        return None
    owner = sys.modules.get(module)
    is_importable = module != "__main__" and getattr(owner, "__spec__", None)
    return f"{module}.{name}" if is_importable and getattr(owner, name, None) is value else None


class Transcript:
    def __init__(self) -> None:
        self.definitions: dict[str, Any] = {}
        """The functions and classes that were written out, by name."""
        self.files: set[str] = set()
        """The scripts and cells that they are from."""
        self._imports: set[str] = set()
        self._blocks: list[str] = []
        self._bound: dict[str, tuple[Any, bool]] = {}

    @property
    def text(self) -> str:
        imports = "\n".join(["from __future__ import annotations", "", *sorted(self._imports)])
        return "\n\n".join([imports, *self._blocks]) + "\n"

    def bind(self, name: str, value: Any) -> bool:
        """Make `name` mean `value` in the module, and say whether source could do that."""
        if name in self._bound:
            earlier, is_source = self._bound[name]
            if earlier is value:
                return is_source
            self.bind(f"{name}_", value)  # Two scopes use the name, and a module has only one.
            return False
        self._bound[name] = value, True  # For a function that calls itself.
        is_source = self._write(name, value)
        self._bound[name] = value, is_source
        return is_source

    def bind_returning(self, name: str, value: Any) -> bool:
        """Make `name` a function that returns `value`."""
        text, is_source = self._expression(value)
        return self._add(f"def {name}():\n    return {_shortened(text)}", is_source and _fits(text))

    def _write(self, name: str, value: Any) -> bool:
        if isinstance(value, ModuleType):
            getattr(value, "__file__", None)  # A lazy module changes its name as it loads.
            alias = "" if value.__name__ == name else f" as {name}"
            self._imports.add(f"import {value.__name__}{alias}")
            return True
        if path := import_path(value):
            module, _, own = path.rpartition(".")
            self._imports.add(f"from {module} import {own}{'' if own == name else f' as {name}'}")
            return True
        if (defined := _defined(value)) and defined.__name__ in (name, "<lambda>"):
            return self._define(name, value, defined)
        is_plain = isinstance(value, str | dict | list | tuple)
        if is_plain and _holds_secret(value, name):
            return self._add(f"{name} holds a secret.", False)
        text, is_source = self._expression(value)
        return self._add(f"{name} = {_shortened(text)}", is_source and _fits(text))

    def _define(self, name: str, value: Any, defined: FunctionType | type) -> bool:
        definition = definition_of(defined)
        node = definition.node
        self.definitions[name] = value
        self.files |= definition.files
        bound = [self.bind(*used) for used in definition.uses.items()]
        if node:
            self._imports.update(_submodules(node, definition.uses))
        lines = [f"{name} = {definition.text}" if isinstance(node, ast.Lambda) else definition.text]
        for attribute, assigned in _set_later(value, node):
            text, is_source = self._expression(assigned)
            lines.append(f"{name}.{attribute} = {_shortened(text)}")
            bound.append(is_source and _fits(text))
        is_whole = value is defined or bool(getattr(node, "decorator_list", None))
        return self._add("\n".join(lines), definition.is_complete and is_whole and all(bound))

    def _add(self, block: str, is_source: bool) -> bool:
        self._blocks.append(block if is_source else textwrap.indent(block, "# "))
        return is_source

    def _expression(self, value: Any, depth: int = 0) -> Expression:
        if isinstance(value, np.generic) and value.dtype.kind in "biuf":
            self._imports.add("import numpy")
            return f"numpy.{value.dtype}({str(value)!r})" if value else "0", True
        if type(value) is float and not math.isfinite(value):
            return f"float('{value}')", True
        if type(value) in (type(None), bool, int, float, str, bytes, range):
            return repr(value), True
        if isinstance(value, PurePath):
            self._imports.add("import pathlib")
            return f"pathlib.Path({str(value)!r})", True
        if path := import_path(value):
            self._imports.add(f"import {path.rpartition('.')[0]}")
            return path, True
        if defined := _defined(value):
            name = defined.__name__ if defined.__name__.isidentifier() else "anonymous"
            while defined.__name__ != name and self._bound.get(name, (value,))[0] is not value:
                name += "_"
            return name, self.bind(name, value)
        if depth > _DEEPEST_VALUE:
            return "…", False
        return self._composite(value, depth + 1)

    def _composite(self, value: Any, depth: int) -> Expression:
        kind = type(value)
        if kind is functools.partial:
            self._imports.add("import functools")
            text, is_source = self._expression([value.func, *value.args], depth)
            keywords, are_source = self._expression(value.keywords, depth)
            return f"functools.partial(*{text}, **{keywords})", is_source and are_source
        if isinstance(value, dict):
            pairs, is_source = self._expression(list(value.items()), depth - 1)
            return f"dict({pairs})", is_source and kind is dict
        if isinstance(value, list | tuple | set | frozenset):
            items = [self._expression(item, depth) for item in value]
            ordered = items if isinstance(value, list | tuple) else sorted(items)
            text = "".join(f"{text}, " for text, _ in ordered).removesuffix(" ")
            text = _BRACKETS.get(kind, f"{kind.__name__}([{{}}])").format(text)
            return text, kind.__module__ == "builtins" and all(is_source for _, is_source in items)
        return f"<{self._description(value, depth)}>", False

    def _description(self, value: Any, depth: int) -> str:
        kind = type(value)
        library = kind.__module__.partition(".")[0]
        if isinstance(value, MethodType):
            return f"{value.__name__} of {self._expression(value.__self__, depth)[0]}"
        is_table = library == "pandas" and hasattr(value, "to_numpy")
        if is_table or isinstance(value, np.ndarray) or kind.__name__ == "EagerTensor":
            array = np.asarray(value)
            content = repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()
            return f"{kind.__name__} {array.shape} {array.dtype}, digest {_digest(content)}"
        name = kind.__name__ if import_path(kind) else self._expression(kind)[0]
        if (keras := sys.modules.get("keras")) and isinstance(value, keras.Layer):
            return f"{name}, digest {self._layer_digest(value, keras)}"
        if import_path(kind):
            self._imports.add(f"import {kind.__module__}")  # So that its code is kept as well.
        return f"{name} {self._expression(dict(_settings_of(value)), depth)[0]}"

    def _layer_digest(self, layer: Any, keras: ModuleType) -> str:
        """Of its structure and how it is compiled, but not its weights, which training changes."""
        try:
            config = keras.saving.serialize_keras_object(layer)
        except (NotImplementedError, TypeError, ValueError):
            return "unknown"
        for module, name in dict.fromkeys(_named_in(config)):
            for found in (getattr(sys.modules.get(place), name, None) for place in module):
                if _defined(found) or (found and not str(module[0]).startswith("keras")):
                    self._expression(found)
        return _digest(_NUMBERING.sub("", json.dumps(_fixed(config), default=str)).encode())


def _defined(value: Any) -> FunctionType | type | None:
    """The function or class behind a value, if only this process knows it."""
    if not callable(value) or import_path(value) or isinstance(value, MethodType):
        return None
    inner = value if isinstance(value, type) else inspect.unwrap(value)
    is_builtin = getattr(inner, "__module__", None) == "builtins"
    return inner if isinstance(inner, FunctionType | type) and not is_builtin else None


def _set_later(value: Any, node: ast.AST | None) -> Iterator[tuple[str, Any]]:
    """What the source may not show: attributes, and defaults that were computed."""
    if isinstance(value, type):
        for key, item in vars(value).items():
            if type(item) in (bool, int, float, str, list, tuple, dict) and not key.startswith("_"):
                yield key, item
    if not isinstance(value, FunctionType):
        return
    yield from ((key, item) for key, item in vars(value).items() if not key.startswith("_"))
    arguments = getattr(node, "args", None)
    written = [*arguments.defaults, *arguments.kw_defaults] if arguments else [node]
    if not arguments or not all(isinstance(item, ast.Constant | None) for item in written):
        for attribute in ("__defaults__", "__kwdefaults__"):
            if defaults := getattr(value, attribute):
                yield attribute, defaults


def _submodules(node: ast.AST, uses: dict[str, Any]) -> Iterator[str]:
    """`sklearn.datasets.load_iris` needs more than `import sklearn`."""
    for part in ast.walk(node):
        if isinstance(part, ast.Attribute) and isinstance(part.value, ast.Name):
            package = uses.get(name := part.value.id)
            if isinstance(package, ModuleType) and package.__name__ == name:
                with suppress(ImportError, ValueError):
                    if importlib.util.find_spec(f"{name}.{part.attr}"):
                        yield f"import {name}.{part.attr}"


def _settings_of(value: Any) -> Iterator[tuple[str, Any]]:
    """An object's public attributes. Of one that a run changes, only those that it is made with."""
    kind = type(value)
    is_stateful = any(hasattr(kind, method) for method in ("get_state", "set_model", "__getitem__"))
    is_library = import_path(kind) and kind.__module__ not in ("types", "argparse")
    made_with = inspect.signature(kind.__init__).parameters
    for name, item in getattr(value, "__dict__", {}).items():
        if name in made_with or not (is_stateful or is_library or name.startswith("_")):
            yield name, redact_values(item, name) if isinstance(item, str) else item


def _named_in(config: Any) -> Iterator[tuple[tuple[str, str], str]]:
    """The classes and functions in a Keras config, each with the modules that it may be in."""
    if isinstance(config, dict) and "class_name" in config:
        name = config["config"] if config["class_name"] == "function" else config["class_name"]
        yield (config.get("module") or "__main__", "__main__"), str(name).rpartition(">")[2]
    if isinstance(config, dict | list | tuple):
        for item in config.values() if isinstance(config, dict) else config:
            yield from _named_in(item)


def _fixed(config: Any) -> Any:
    """A Keras config without what training changes."""
    if isinstance(config, dict):
        return {key: _fixed(item) for key, item in config.items() if key != "build_config"}
    return list(map(_fixed, config)) if isinstance(config, list | tuple) else config


def _holds_secret(value: Any, name: str) -> bool:
    if isinstance(value, dict):
        return any(_holds_secret(item, f"{name}.{key}") for key, item in value.items())
    if isinstance(value, list | tuple):
        return any(_holds_secret(item, name) for item in value)
    return isinstance(value, str) and redact_values(value, name) != value


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _fits(text: str) -> bool:
    return len(text) <= _LONGEST_LITERAL


def _shortened(text: str) -> str:
    return text if _fits(text) else f"<{text[:40]}…, digest {_digest(text.encode())}>"

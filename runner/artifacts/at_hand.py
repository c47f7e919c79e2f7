"""Making a stored model again from the functions and classes that this process has.

A script's stored source is never run, so only the caller can supply what a script defined.
"""

import ast
import importlib
import inspect
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import keras

from runner.artifacts import networks
from runner.artifacts.keras_files import ARGUMENTS, noted_code
from runner.config.settings import Settings
from runner.errors import WeightsError
from runner.store.folder import Folder
from runner.usercode import from_python, user_files
from runner.usercode.fingerprint import Fingerprint
from runner.usercode.script_files import ScriptFile
from runner.usercode.user_code import is_user_module
from runner.utils.importing import optional

_MODULE = "given_to_load"


def was_passed(settings: Settings) -> bool:
    return settings.model.target.startswith(f"{from_python.MODULE}.")


def _stored_digests(code: Path | None) -> dict[str, Any]:
    with suppress(OSError, KeyError):
        if code:
            return dict(
                json.loads((code / from_python.FOLDER / ".digests.json").read_text())["model"]
            )
    return {"code": {}}


def find_function(settings: Settings, code: Path, passed: list[Any]) -> Any:
    """The function that a run was passed, if it is here with the same code and values."""
    if not was_passed(settings) or from_python.is_live():
        return None
    named = getattr(sys.modules["__main__"], settings.model.target.partition(".")[2], None)
    for function in (named, *passed):
        if callable(function) and not isinstance(function, keras.Layer):
            found = Fingerprint(function)
            if {"code": found.code, "values": found.values} == _stored_digests(code):
                return function
    return None


@contextmanager
def naming(given: Any, settings: Settings) -> Iterator[Settings]:
    """The settings, with this function or model, if any, as the model's `_target_`."""
    if given is None:
        yield settings
        return
    sys.modules[_MODULE] = module = ModuleType(_MODULE)
    vars(module)["model"] = (lambda **_: given) if isinstance(given, keras.Layer) else given
    model = settings.model.model_copy(update={"target": f"{_MODULE}.model"})
    try:
        yield settings.model_copy(update={"model": model})
    finally:
        del sys.modules[_MODULE]


def make_from_config(file: Path, run: Folder | None, *, trust: bool) -> keras.Model:
    """The architecture in a Keras file, without its weights. A `run` lends its copy of modules."""
    code = run.code if run else None
    if (config := networks.read_config(file))["class_name"] == "OnlyWeights":
        raise WeightsError("Keras could not store its architecture.")
    known: dict[str, Any] = {}
    passed, noted, changed = _stored_digests(code)["code"], noted_code(file), set()
    for item in networks.foreign_objects(config):
        if item["class_name"] in ("Lambda", "__lambda__"):
            if not trust:
                raise WeightsError("It has a Lambda layer, whose stored code needs trust=True.")
            continue
        is_function = item["class_name"] == "function"
        key = item["config"] if is_function else item.get("registered_name") or item["class_name"]
        name = key.rpartition(">")[2] if is_function else item["class_name"]
        found = keras.saving.get_registered_object(key) or _find(name, item.get("module"), run)
        if found is None:
            raise WeightsError(f"This process has not defined or imported {name}.")
        here = Fingerprint(found)
        # A class that a function defines goes by that function, of which it is only a part.
        whole = {one: passed[one] for one in passed.keys() & here.definitions.keys()}
        now, stored = here.code, noted.get(name, whole)
        changed |= {one for one in now.keys() & stored.keys() if now[one] != stored[one]}
        known.setdefault(key, found)
        if isinstance(found, type) and issubclass(found, keras.Layer):
            if _lacks_arguments(found, item["config"]):
                raise WeightsError(f"Keras could not store the arguments of {name}.")
            if ARGUMENTS in item["config"]:
                known[key] = SimpleNamespace(from_config=partial(_make, found))
    if changed:
        raise WeightsError(
            f"The code of {', '.join(sorted(changed))} has changed since the model was trained, so "
            "its weights may mean something else there. Restore that code, or load its run with "
            "model= to use it as it is now."
        )
    # A model without `call` was built without a shape, which Keras saves but cannot load.
    if lacks_shape := config.get("build_config") == {"input_shape": None}:
        del config["build_config"]
    try:
        with keras.saving.custom_object_scope(known):
            model = keras.saving.deserialize_keras_object(config, known, safe_mode=not trust)
        if lacks_shape and not model.built:
            model.build(None)
    except Exception as error:  # The user's own code runs in there.
        raise WeightsError(f"Keras cannot load it: {networks.in_one_line(error)}.") from error
    return model


def _lacks_arguments(kind: type[keras.Layer], config: dict[str, Any]) -> bool:
    """Made without them, the layer would take its defaults, and compute something else."""
    taken = list(inspect.signature(kind.__init__).parameters.values())[1:]
    names = {one.name for one in taken if one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL)}
    is_empty = not any(value is not None for key, value in config.items() if key != "name")
    has_own = kind.__init__ is not keras.Layer.__init__ and bool(names - {"name", *config})
    return is_empty and has_own


def _make(kind: type[keras.Layer], config: dict[str, Any]) -> keras.Layer:
    if ARGUMENTS not in config:
        return kind.from_config(config)
    arguments = keras.saving.deserialize_keras_object(config[ARGUMENTS])
    layer = kind(**arguments)
    for name, value in arguments.items():
        if keras.tree.flatten(getattr(layer, name)) != keras.tree.flatten(value):
            raise ValueError(f"{kind.__name__} changes its argument {name}, and has no get_config")
    return layer


def _find(name: str, module: str | None, run: Folder | None) -> Any:
    """A class or a function by its name. Only KerasHub and stored modules are imported."""
    if (module or "").startswith("keras_hub."):
        optional("keras_hub", "hub")
    for place in (module, "__main__"):
        found = vars(sys.modules[place]).get(name) if place in sys.modules else None
        if callable(found):
            return found
    for stored, file in _find_stored_modules(run) if run and module != "__main__" else ():
        defined = (
            node.name
            for node in user_files.parse(file).body
            if isinstance(node, ast.ClassDef | ast.FunctionDef)
        )
        if module in (None, stored) and name in defined:
            return getattr(importlib.import_module(stored), name, None)
    kinds = [keras.Layer]  # Such as one that a function defines. The newest comes last.
    for kind in kinds:
        kinds += kind.__subclasses__()
    named = [kind for kind in kinds if kind.__name__ == name]
    return max(reversed(named), key=lambda kind: is_user_module(kind.__module__), default=None)


def _find_stored_modules(run: Folder) -> Iterator[tuple[str, Path]]:
    """No script is among them, since importing one would run it."""
    script = ScriptFile.named_in(run.config().tree)
    for file in sorted(run.code.rglob("*.py")):
        name = file.relative_to(run.code)
        if name.parts[0] != from_python.FOLDER and not (script and str(name) == script.stored_name):
            yield ".".join(name.with_suffix("").parts).removesuffix(".__init__"), file

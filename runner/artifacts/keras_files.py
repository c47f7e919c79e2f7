"""Writing a `.keras` file that holds what prediction and a warm start need, and nothing else."""

import inspect
import io
import json
import re
import sys
import tempfile
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

import keras

from runner.artifacts import adapted, networks
from runner.artifacts.signature import can_be_called
from runner.nn.internals import overriding
from runner.nn.keras_internals import all_layers, remembering_what_to_save
from runner.store.folder import MODEL
from runner.usercode.fingerprint import Fingerprint

_PARTS = "parts/"
# The digests are of bytecode, so those of another Python say nothing.
_CODE = f"code.{sys.implementation.cache_tag}.json"
# In place of a config that Keras could not load. To any reader, this is a class that needs code.
_NO_ARCHITECTURE = json.dumps({"module": None, "class_name": "OnlyWeights", "config": {}}).encode()
ARGUMENTS = "arguments_from_attributes"
"""The only key in the config of a layer whose arguments Keras could not write down."""


def write_keras(
    model: keras.Model, output: Path | IO[bytes], *, tightly: bool, only_weights: bool = False
) -> None:
    """Write a compressed `.keras` file. `tightly` uses bzip2, which suits repeated values."""
    method, level = (zipfile.ZIP_BZIP2, 9) if tightly else (zipfile.ZIP_DEFLATED, 1)
    with (
        tempfile.TemporaryDirectory() as scratch,
        _for_prediction(model),
        remembering_what_to_save(),
        zipfile.ZipFile(output, "w") as packed,
    ):
        for name, content in _members(model, Path(scratch), only_weights):
            packed.writestr(zipfile.ZipInfo(name), content, method, level)


def note_code(model: keras.Model, file: Path) -> None:
    """Add digests of the user's classes, by which a later process can tell if its own differ."""
    layers = (model, *all_layers(model))
    parts: list[Any] = [
        *map(type, layers),
        *(getattr(layer, "activation", None) for layer in layers),
    ]
    named = {part.__name__: part for part in parts if hasattr(part, "__name__")}
    code = {name: Fingerprint(part).code for name, part in named.items()}
    if code := {name: digests for name, digests in code.items() if digests}:
        with zipfile.ZipFile(file, "a") as packed:
            packed.writestr(zipfile.ZipInfo(_CODE), json.dumps(code, sort_keys=True))


def noted_code(file: Path) -> dict[str, dict[str, str]]:
    """For each class or function, by its name, the digests of its code and of what it uses."""
    with zipfile.ZipFile(file) as packed:
        return dict(json.loads(packed.read(_CODE))) if _CODE in packed.namelist() else {}


def _members(model: keras.Model, scratch: Path, only_weights: bool) -> Iterator[tuple[str, bytes]]:
    if only_weights:
        # Unlike `save_weights`, this also takes a model that was never called.
        with overriding(model, "get_config", lambda _: {}):
            keras.saving.save_model(model, scratch / MODEL)
    else:
        keras.saving.save_model(model, scratch / MODEL)
    for name, content in _normalize_members(scratch / MODEL):
        yield name, _NO_ARCHITECTURE if only_weights and name == "config.json" else content
    if state := adapted.state_of(model):
        yield adapted.NAME, json.dumps(state).encode()
    if can_be_called(model):
        return
    for name, part in vars(model).items():
        if isinstance(part, keras.Model) and part.built:
            keras.saving.save_model(part, scratch / MODEL)
            if not networks.needs_code(scratch / MODEL):
                yield f"{_PARTS}{name}.keras", _zip_members(_normalize_members(scratch / MODEL))


def _normalize_members(file: Path) -> Iterator[tuple[str, bytes]]:
    """The date and the addresses of shared objects would make equal models differ in size."""
    normalizers: dict[str, Callable[[bytes], bytes]] = {
        "metadata.json": _remove_date,
        "config.json": _renumber_shared_objects,
    }
    with zipfile.ZipFile(file) as source:
        for name in source.namelist():
            yield name, normalizers.get(name, bytes)(source.read(name))


def _zip_members(members: Iterator[tuple[str, bytes]]) -> bytes:
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as packed:
        for name, content in members:
            packed.writestr(zipfile.ZipInfo(name), content)
    return stream.getvalue()


def load_parts(file: Path) -> keras.Model | None:
    """For a model without `call`: a stand-in that has its sub-models of Keras's own layers."""
    holder = keras.Model()
    with zipfile.ZipFile(file) as archive, tempfile.TemporaryDirectory() as scratch:
        for member in archive.namelist():
            if found := re.fullmatch(rf"{_PARTS}([A-Za-z]\w*)\.keras", member):
                part = Path(scratch, MODEL)
                part.write_bytes(archive.read(member))
                setattr(holder, found[1], networks.load_keras(part))
    return holder if holder.layers else None


@contextmanager
def _for_prediction(model: keras.Model) -> Iterator[None]:
    """Hide the optimizers, and the compiled loss, whose code loading would otherwise need."""
    with ExitStack() as stack, warnings.catch_warnings(action="ignore"):
        for layer in (model, *all_layers(model)):
            if isinstance(layer, keras.Model):
                stack.enter_context(overriding(layer, "get_compile_config", lambda _: {}))
                for optimizer in _optimizers_on(layer):
                    stack.enter_context(
                        overriding(optimizer, "save_own_variables", lambda *_: None)
                    )
            if isinstance(vars(layer).get("get_config"), partial):  # See `make_savable`.
                stack.enter_context(overriding(layer, "get_config", partial(_infer_config, layer)))
            elif not _is_keras(layer):
                stack.enter_context(overriding(layer, "get_config", _accepted_by(type(layer))))
        yield


def _infer_config(layer: keras.Layer, _: object) -> dict[str, Any]:
    """Each argument from the attribute of its name. An array may be data, so it is never stored."""
    with suppress(AttributeError, NotImplementedError, TypeError):
        taken = inspect.signature(layer.__init__).parameters.values()
        names = [one.name for one in taken if one.kind is not one.VAR_KEYWORD]
        arguments = {name: getattr(layer, name) for name in names}
        if not any(hasattr(value, "__array__") for value in keras.tree.flatten(arguments)):
            return {ARGUMENTS: keras.saving.serialize_keras_object(arguments)}
    return {ARGUMENTS: None}


def is_loadable_with_classes(file: Path) -> bool:
    """Whether Keras itself can load the file, given the user's classes."""
    items = networks.foreign_objects(networks.read_config(file))
    return not any(
        item["class_name"] == "OnlyWeights" or ARGUMENTS in item["config"] for item in items
    )


def _is_keras(layer: keras.Layer) -> bool:
    return type(layer).__module__.startswith("keras.")


def _optimizers_on(owner: object) -> Iterator[keras.Optimizer]:
    for value in vars(owner).values():
        items = value.values() if isinstance(value, dict) else value
        for item in items if isinstance(value, dict | list | tuple) else [value]:
            if isinstance(item, keras.Optimizer):
                yield item
                yield from _optimizers_on(item)


def _accepted_by(kind: type[keras.Layer]) -> Callable[..., dict[str, Any]]:
    """Keras adds `trainable` and `dtype` to a config even if the class takes no such arguments."""
    taken = inspect.signature(kind.__init__).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in taken.values())
    unwanted = () if takes_all else {"name", "trainable", "dtype"} - taken.keys()
    return lambda get_config: {k: v for k, v in get_config().items() if k not in unwanted}


def _remove_date(metadata: bytes) -> bytes:
    return re.sub(rb'(?<="date_saved": ")[^"]*', b"", metadata)


def _renumber_shared_objects(config: bytes) -> bytes:
    numbers: dict[bytes, int] = {}
    return re.sub(
        rb'(?<="shared_object_id": )\d+',
        lambda found: b"%d" % numbers.setdefault(found[0], len(numbers) + 1),
        config,
    )

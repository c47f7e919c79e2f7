"""The module `from_python`, which holds what a script or a notebook passes in, during its call.

Workers get the objects pickled. A run stores the caller's source as it was written, to be read and
never imported, and digests that tell whether a later call passes the same. It stores no value.
"""

import importlib
import io
import json
import linecache
import pickle
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple, TypedDict

import cloudpickle

from runner.errors import ConfigError
from runner.usercode import user_files
from runner.usercode.framework_internals import seeded_by_an_import
from runner.utils.files import replacing

MODULE = "from_python"
HAS_SEED = "_has_global_seed"
FOLDER = "from-python"
_DIGESTS = f"{FOLDER}/.digests.json"
_IGNORE_EXTERNAL_STATE = 1

_hooks_as_given: list[tuple[object, dict[str, Any]]] = []


class SourceFile(NamedTuple):
    text: bytes
    file: Path | None
    """None for a notebook's cells."""


class Digests(TypedDict):
    code: dict[str, str]
    """By the name of each function or class."""
    values: str


@dataclass(frozen=True)
class ObjectsRecord:
    """What a run keeps of a call's objects."""

    sources: dict[str, SourceFile]
    digests: dict[str, Digests]
    """By each object's key, such as `model`."""
    modules: set[str]
    """The modules that they use."""
    paths: set[str]
    """Strings that may name the files that they read."""
    cells: dict[str, Any]
    """The entries of `linecache` for their cells."""

    def write(self, code: Path, *, overwrite: bool) -> None:
        if (code / _DIGESTS).exists() and not overwrite:
            return
        (code / FOLDER).mkdir(parents=True, exist_ok=True)
        for name, source in self.sources.items():
            with replacing(code / FOLDER / name) as scratch:
                if source.file:  # For its permissions. Its text may have been edited since.
                    user_files.copy(source.file, scratch)
                else:
                    scratch.touch(0o600)
                scratch.write_bytes(source.text)
        with replacing(code / _DIGESTS) as scratch:
            scratch.write_text(json.dumps(self.digests, sort_keys=True))
        (code / f"{MODULE}.py").unlink(missing_ok=True)  # It would stand in for the objects.

    def changes_since(self, code: Path) -> Iterator[str]:
        """A phrase for each object that differs from the one of a stored run."""
        if not (code / _DIGESTS).is_file():
            yield "perhaps what was passed from Python (the run has no digests to compare it with)"
            return
        stored: dict[str, Digests] = json.loads((code / _DIGESTS).read_text())
        for key, now in self.digests.items():
            if (before := stored.get(key, now)) != now:
                names = {name for name, _ in before["code"].items() ^ now["code"].items()}
                what = f"the code of {', '.join(sorted(names))}" if names else "a value in it"
                yield f"the {key.replace('hooks.', 'hook ')} passed from Python ({what})"


def is_source(name: str) -> bool:
    """Whether a stored file is the caller's source, which may change while its objects do not."""
    return name.startswith(f"{FOLDER}/") and name != _DIGESTS


@contextmanager
def install_objects(
    objects: dict[str, Any], given: dict[str, Any], record: ObjectsRecord
) -> Iterator[None]:
    """`objects` are what a `_target_` can name, and `given` the call's arguments, by their keys."""
    _install(objects, given, record)
    try:
        yield
    finally:
        sys.modules.pop(MODULE, None)


def _install(objects: dict[str, Any], given: dict[str, Any], origin: ObjectsRecord | bytes) -> None:
    """`origin` is the record in the caller's process, and the pickle in a worker's."""
    sys.modules[MODULE] = module = ModuleType(MODULE)
    vars(module).update(objects, __passed__=(objects, origin, given))


def has_global_seed() -> bool:
    """Whether the calling script, or a module at its top level, has seeded TensorFlow."""
    return seeded_by_an_import.is_set() or getattr(sys.modules.get(MODULE), HAS_SEED, False)


def is_live() -> bool:
    return hasattr(sys.modules.get(MODULE), "__passed__")


def current_record() -> ObjectsRecord | None:
    origin = sys.modules[MODULE].__passed__[1] if is_live() else None
    return origin if isinstance(origin, ObjectsRecord) else None


def pack_objects() -> bytes:
    """The objects of the current call for a worker, or nothing if there are none."""
    if not is_live():
        return b""
    objects, origin, given = sys.modules[MODULE].__passed__
    if isinstance(origin, bytes):
        return origin
    keras = sys.modules.get("keras")
    known = keras.saving.get_custom_objects() if keras else {}
    ours = set(map(id, objects.values()))
    registered = {name: value for name, value in known.items() if id(value) in ours}
    stream = io.BytesIO()
    try:
        # AutoGraph reads a function's source, and a cell's is in no file.
        _Pickler(stream).dump((objects, given, origin.cells, registered))
    except Exception as error:  # Each library refuses in its own way.
        raise ConfigError(
            f"What was passed cannot be sent to the workers: {error}. Pass functions that make any "
            "such dataset, generator or open file themselves."
        ) from error
    return stream.getvalue()


class _Pickler(cloudpickle.CloudPickler):  # type: ignore[misc]
    """Also pickles TensorFlow's datasets, functions and lazy modules."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, ModuleType) and type(value) is not ModuleType:  # Such as `tf.keras`.
            return importlib.import_module, (value.__name__,)
        if tf := sys.modules.get("tensorflow"):
            if isinstance(value, tf.data.Dataset):
                return _rebuild_dataset, (_serialize_dataset(value), value.element_spec)
            if isinstance(value, tf.types.experimental.PolymorphicFunction):
                options = {
                    "input_signature": value.input_signature,
                    "jit_compile": getattr(value, "_jit_compile", None),
                    "autograph": getattr(value, "_autograph", True),
                }
                return _rebuild_function, (value.python_function, options)
        return super().reducer_override(value)


def _serialize_dataset(dataset: Any) -> bytes:
    tf = sys.modules["tensorflow"]
    variant = tf.data.experimental.to_variant(dataset)
    graph: bytes = tf.raw_ops.DatasetToGraphV2(
        input_dataset=variant, external_state_policy=_IGNORE_EXTERNAL_STATE
    ).numpy()
    if not graph or b"PyFunc" in graph:
        raise ValueError("a tf.data.Dataset runs Python functions, or holds more than 2 GB")
    if _is_split_by_shared_draws(tf.compat.v1.GraphDef.FromString(graph)):
        raise ValueError(
            "a tf.data.Dataset is split after a cached shuffle or a fixed one without a seed, and "
            "a worker's copies would mix up the splits"
        )
    return graph


def _is_split_by_shared_draws(graph: Any) -> bool:
    """Datasets share such draws through a resource or an object, which no graph holds."""
    nodes, has_drawn, is_shared = {node.name: node for node in graph.node}, False, False
    for node in graph.node:  # Each comes after those that it reads.
        if node.op.startswith(("Shuffle", "RandomDataset")):
            seeds = node.input[2:4] if node.op.startswith("Shuffle") else node.input[:2]
            has_seed = any(any(nodes[name].attr["value"].tensor.int64_val) for name in seeds)
            is_fresh = any(node.attr[name].b for name in node.attr if name.endswith("_iteration"))
            has_drawn, is_shared = True, is_shared or not (has_seed or is_fresh)
        elif node.op.startswith("Cache"):
            is_shared |= has_drawn
        elif is_shared and node.op.startswith(("Take", "Skip", "Filter", "Shard")):
            return True
    return False


def _rebuild_dataset(graph: bytes, element_spec: Any) -> Any:
    tf = sys.modules["tensorflow"]
    variant = tf.raw_ops.DatasetFromGraph(graph_def=graph)
    return tf.data.experimental.from_variant(variant, element_spec)


def _rebuild_function(function: Any, options: dict[str, Any]) -> Any:
    return sys.modules["tensorflow"].function(function, **options)


def receive(content: bytes) -> None:
    """Call in a worker before each job. Hooks get back the attributes that they were given with."""
    if content and not is_live():
        _install({}, {}, content)
    for hook, attributes in _hooks_as_given:
        vars(hook).clear()
        vars(hook).update(attributes)


def unpack() -> None:
    """Rebuild what a worker has received. That may run ops, so its devices must be chosen first."""
    objects, content, _ = sys.modules[MODULE].__passed__ if is_live() else ({}, None, {})
    if objects or not isinstance(content, bytes):
        return
    try:
        objects, given, cells, registered = pickle.loads(content)
    except Exception as error:
        raise ConfigError(
            f"A worker cannot rebuild what was passed: {error}. Pass functions that make it."
        ) from error
    linecache.cache.update(cells)
    for name, value in registered.items():
        package, _, own_name = name.rpartition(">")
        sys.modules["keras"].saving.register_keras_serializable(package, own_name)(value)
    vars(sys.modules["__main__"]).update(objects)  # Where a saved model says that they are.
    hooks = (value for key, value in given.items() if key.startswith("hooks."))
    _hooks_as_given.extend(
        (one, dict(vars(one))) for one in hooks if isinstance(getattr(one, "__dict__", None), dict)
    )
    # A worker is replaced once its modules hold something else. Arrays and datasets are only read.
    tf = sys.modules["tensorflow"]
    may_change = [
        part
        for part in _leaves(given)
        if not (hasattr(part, "__array__") or isinstance(part, tf.data.Dataset))
    ]
    _install(objects | {"_may_change": may_change}, given, content)


def _leaves(value: Any) -> Iterator[Any]:
    if type(value) in (dict, tuple, list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _leaves(part)
    else:
        yield value


def not_stored(key: str) -> ConfigError:
    return ConfigError(
        f"The {key.replace('hooks.', 'hook ')} of this run was passed from Python, so only that "
        "script or notebook can make it. To continue the run, repeat that call with the run's id. "
        "To train anew, repeat it with another id."
    )

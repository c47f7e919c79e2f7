"""Loading a stored network of any format as a function of arrays, without running its code."""

import json
import re
import sys
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from runner.artifacts import packages
from runner.core.batch import Nested, flatten, nest, row_count
from runner.errors import ConfigError, WeightsError
from runner.nn.keras_internals import all_layers
from runner.serving.endpoints import nested_outputs
from runner.serving.signature import TEXT_OPS, Json, Signature, endpoint_names
from runner.utils.importing import optional

# Of the ops that have effects, these touch nothing but the model's own variables and tables.
_HARMLESS = (
    *("VarHandleOp", "VarIsInitializedOp", "ReadVariableOp", "Assign", "Resource", "Assert"),
    *("DisableCopyOnRead", "StatefulPartitionedCall", "While", "If", "Case", "TensorList"),
    *("HashTable", "LookupTable", "Random", "TruncatedNormal", "CudnnRNN", "CheckNumerics"),
    *("MutableHashTable", "MutableDenseHashTable", "Sentencepiece"),
)
_READ_FILES = ("ReadFile", "MatchingFiles", "ImmutableConst", "PyFunc", "EagerPyFunc")


def needs_code(file: Path) -> bool:
    """Whether a Keras file names anything but Keras's own classes and functions."""
    with packages.reading(file):
        return not is_stock(read_config(file))


def read_config(file: Path) -> Any:
    with packages.reading(file), zipfile.ZipFile(file) as archive:
        return json.loads(archive.read("config.json"))


def foreign_objects(config: Any) -> list[dict[str, Any]]:
    return list(filter(_is_foreign, _objects_in(config)))


def is_stock(config: Any) -> bool:
    """Whether something that Keras serialized names only Keras's own classes and functions."""
    return not foreign_objects(config)


def _objects_in(config: Any) -> Iterator[dict[str, Any]]:
    if isinstance(config, dict) and "class_name" in config:
        yield config
    if isinstance(config, dict | list):
        for item in config.values() if isinstance(config, dict) else config:
            yield from _objects_in(item)


def _is_foreign(config: dict[str, Any]) -> bool:
    if config["class_name"] in ("Lambda", "__lambda__", "TFSMLayer", "TorchModuleWrapper"):
        return True
    module = config.get("module", "keras")  # Keras writes null for a class that it does not know.
    return module is None or module.partition(".")[0] != "keras"


def load_keras(file: Path) -> keras.Model:
    if needs_code(file):
        raise WeightsError(
            f"{file} has layers whose code is not Keras's, and loading runs no code. Use its run, "
            "or an export as archive or saved_model."
        )
    with packages.reading(file):
        return keras.models.load_model(file, compile=False, safe_mode=True)


def load_with_classes_of(model: keras.Model, file: Path) -> keras.Model:
    """Load a file just written from `model`. Its code is already running, so it is trusted."""
    known = {type(layer).__name__: type(layer) for layer in (model, *all_layers(model))}
    for config in foreign_objects(read_config(file)):  # Activations, initializers and the like.
        name = config["config"] if config["class_name"] == "function" else config["class_name"]
        if found := getattr(sys.modules.get(config.get("module") or ""), name, None):
            known.setdefault(name, found)
    try:
        with warnings.catch_warnings(action="ignore"):
            return keras.models.load_model(file, known, compile=False, safe_mode=False)
    except Exception as error:  # The user's own code runs in there.
        raise ConfigError(
            f"Keras cannot load this model again: {in_one_line(error)}. Use --format archive or "
            "--format saved_model."
        ) from error


def in_one_line(error: BaseException) -> str:
    """Keras's account of a failure. Each layer around it repeats it, with its whole config."""
    text = re.sub(r"\x1b\[\d+m", "", str(error)).rpartition("Exception encountered:")[2]
    text = re.split("Full object|Arguments received", text)[0]
    return " ".join(text.split())[:300].rstrip(".") or type(error).__name__


def load_saved_model(folder: Path, signature: Signature) -> Callable[[Nested], Nested]:
    """Load a SavedModel as a function of tensors, unless its graph could touch files."""
    if TEXT_OPS in signature.settings:
        optional(TEXT_OPS, "hub")
    with packages.reading(folder):
        try:
            stored = SavedModel.FromString((folder / "saved_model.pb").read_bytes())
        except Exception as error:
            raise ValueError(error) from error
        if risky := sorted(set(_risky_ops(stored))):
            raise WeightsError(f"{folder} is refused: it would run {', '.join(risky)}.")
        try:
            loaded = tf.saved_model.load(str(folder))
        except tf.errors.OpError as error:
            raise ValueError(error.message) from error
    # The closure keeps its variables alive.
    return lambda inputs: nested_outputs(loaded.serve(inputs), signature)


def _risky_ops(stored: SavedModel) -> Iterator[str]:
    for graph in (meta_graph.graph_def for meta_graph in stored.meta_graphs):
        functions = {
            function.signature.name: function.node_def for function in graph.library.function
        }
        # Saving and restoring its variables is the loader's business, and no other function's.
        savers = {name for name in functions if name.startswith("__inference__traced_")}
        for name, nodes in functions.items():
            for node in nodes:
                allowed = ("SaveV2", "MergeV2", "RestoreV2") if name in savers else ()
                is_call = node.op in functions and node.op not in savers
                if is_call or node.op.startswith((*_HARMLESS, *allowed)):
                    if savers & {attribute.func.name for attribute in node.attr.values()}:
                        yield "its own saver"
                elif _may_have_effects(node.op) or node.op.startswith(_READ_FILES):
                    yield node.op


@cache
def _may_have_effects(op: str) -> bool:
    try:
        return bool(tf.Graph().op_def_for_type(op).is_stateful)
    except (RuntimeError, tf.errors.NotFoundError):  # An op that TensorFlow does not know.
        return True


class LiteRt:
    """A LiteRT file as a function from nested arrays to nested arrays."""

    def __init__(self, file: Path, signature: Signature) -> None:
        litert = optional("ai_edge_litert.interpreter", "litert")
        with packages.reading(file):
            self._runner = litert.Interpreter(str(file)).get_signature_runner()
        taken, given = self._runner.get_input_details(), self._runner.get_output_details()
        self._inputs = _names_in_file(signature.input_fields, taken)
        self._outputs = _names_in_file(signature.output_fields, given)
        # A recurrent model converts only at one size.
        shapes = [detail["shape_signature"] for detail in taken.values()]
        self._takes_one_row = any(shape[0] == 1 for shape in shapes)
        is_padded = self._takes_one_row and signature.encoding.get("any_length")
        self._length = shapes[0][1] if is_padded else None

    def __call__(self, inputs: Nested) -> Nested:
        if self._length is None:
            return self._run(inputs)
        # No output depends on what comes later.
        padded = np.zeros((len(inputs), self._length, *inputs.shape[2:]), inputs.dtype)
        padded[:, : inputs.shape[1]] = inputs
        return self._run(padded)[:, : inputs.shape[1]]

    def _run(self, inputs: Nested) -> Nested:
        batch = flatten("inputs", inputs)
        count = row_count(batch)
        rows = 1 if self._takes_one_row else count
        parts = [
            self._runner(**{name: batch[key][i : i + rows] for key, name in self._inputs.items()})
            for i in range(0, count, rows)
        ]
        outputs = {
            key: np.concatenate([part[name] for part in parts])
            for key, name in self._outputs.items()
        }
        return nest(outputs, "outputs")


def _names_in_file(fields: dict[str, Json], stored: Iterable[str]) -> dict[str, str]:
    """By each field's key. A single array has whatever name TensorFlow gave it."""
    return dict(zip(fields, stored, strict=True)) if len(fields) == 1 else endpoint_names(fields)

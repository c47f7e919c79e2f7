"""Labelled examples in files, for a model whose own data came from the user's code."""

import io
from collections.abc import Mapping
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from runner.core.batch import name_of, select
from runner.core.source import Context, Source
from runner.core.spec import GIVEN
from runner.datasets.labelled import Labelled, from_arrays
from runner.datasets.planned import Options
from runner.datasets.users import Returned, as_source
from runner.errors import DataError
from runner.serving.cells import find_name
from runner.serving.examples import in_order, takes_pixels
from runner.serving.fields import read_columns, read_examples
from runner.serving.inputs import Request
from runner.serving.signature import Json, Signature
from runner.utils.terminal import warn


def has_columns(file: Path, signature: Signature) -> bool:
    """Whether the file is one of named columns, and not of images or of the arrays `x` and `y`."""
    if "key" in signature.encoding or signature.encoding["kind"] not in ("arrays", "fields"):
        return False
    keys = {*signature.input_fields, *select(signature.spec.get("fields", {}), "targets")}
    is_plain = file.suffix in (".npz", ".npy") and keys <= {"inputs", "targets"}
    return file.is_file() and not is_plain


def read_labelled(file: Path, signature: Signature, context: Context) -> Source:
    """The inputs as `predict` takes them, and the targets as the model's loss did in training."""
    inputs, targets = signature.input_fields, _target_fields(signature)
    request = Request(warn, stated=context.table_format)
    columns = read_columns(file, inputs | targets, request)
    names = signature.encoding.get("names") or [field["name"] for field in inputs.values()]
    if "targets" in targets:
        targets["targets"]["name"] = _find_target(columns, names, file)
    labels = read_examples(columns, targets, request)
    taken = {find_name(field["name"], columns) for field in targets.values()}
    columns = {name: column for name, column in columns.items() if name not in taken}
    is_matrix = signature.encoding["kind"] == "arrays" and len(columns) > 1
    if is_matrix and not (find_name("inputs", columns) or find_name("x", columns)):
        columns = {"inputs": in_order(columns, signature.encoding.get("names", [*columns]), warn)}
    examples = read_examples(columns, inputs, request) | labels
    try:
        arrays = {key: np.asarray(values) for key, values in examples.items()}
    except ValueError as error:
        raise DataError(f"The examples in {file} differ in length. Pad them.") from error
    return from_arrays({"train": Labelled(arrays)}, context, {}, Options())


def has_class_folders(folder: Path, signature: Signature) -> bool:
    """Whether it holds images for a compiled model, which knows its classes only by number."""
    is_given = signature.encoding["kind"] == "arrays" and signature.spec.get("target") == GIVEN
    return is_given and folder.is_dir() and not any(folder.glob("*.npy"))


def read_class_folders(folder: Path, signature: Signature, context: Context) -> Source:
    """Classes are numbered in the order of their folders' names, as Keras does."""
    shape, target = signature.input_shape, _target_fields(signature).get("targets")
    if not (takes_pixels(signature) and target and signature.decoding["kind"] == "class"):
        raise DataError(
            "This model is not known to classify pixels from 0 to 255. Give an .npz file with the "
            "arrays x and y, prepared as its training data was."
        )
    count = max(2, signature.outputs["shape"][-1])
    try:
        with redirect_stdout(io.StringIO()):
            images = keras.utils.image_dataset_from_directory(
                folder,
                label_mode="categorical" if target["shape"] == [count] else "int",
                color_mode="rgb" if shape[2] == 3 else "grayscale",
                image_size=shape[:2],
                batch_size=context.batch_size,
                shuffle=False,
            )
        if len(images.class_names) != count:
            raise ValueError(f"it has {len(images.class_names)} folders, for {count} classes")
    except ValueError as error:
        raise DataError(f"{folder} needs a folder of images for each class: {error}") from error
    as_trained = images.map(
        lambda x, y: (x, tf.reshape(tf.cast(y, target["dtype"]), [-1, *target["shape"]]))
    )
    return as_source(Returned({"train": as_trained}), context, {})


def _target_fields(signature: Signature) -> dict[str, Json]:
    """Each of several goes by its key, or by the name of the output in its place."""
    outputs, found = signature.output_fields, {}
    for key, (shape, dtype) in select(signature.spec.get("fields", {}), "targets").items():
        output = outputs.get(key.replace("targets", "outputs", 1), {"name": name_of(key)})
        found[key] = {"name": output["name"], "shape": shape, "dtype": dtype}
    return found


def _find_target(columns: Mapping[str, Any], inputs: list[str], file: Path) -> str:
    taken = {find_name(name, columns) for name in inputs}
    others = [name for name in columns if name not in taken]
    if name := find_name("y", columns) or (others[0] if len(others) == 1 else None):
        return name
    raise DataError(
        f"Which column of {file} is the target? Name it y. The file has: {', '.join(columns)}."
    )

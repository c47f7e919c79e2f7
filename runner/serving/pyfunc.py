"""What MLflow loads for a logged model. It needs neither trialrun nor the user's code."""

import base64
import json
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from runner.core.batch import Nested
from runner.errors import DataError
from runner.serving.endpoints import named_outputs, nested_outputs
from runner.serving.examples import Array
from runner.serving.predicting import Network, predict
from runner.serving.signature import NAME, Json, Signature


@dataclass(frozen=True)
class _Served:
    network: Network
    signature: Signature

    def predict(self, data: Any, params: Any = None) -> Any:
        encoding, kind = self.signature.encoding, self.signature.encoding["kind"]
        if kind in ("tensors", "go", "bytes"):
            outputs = self.network(np.asarray(data, self.signature.inputs["dtype"]))
            return named_outputs(outputs, self.signature)
        if kind == "fields":  # Text is never a path, or a client could read the server's files.
            given = _without_scalars(data)
            raw = [given] if isinstance(given, str | bytes) else given
        elif kind in ("table", "series") or (kind == "arrays" and _is_by_name(data, encoding)):
            raw = _frame(data)
        else:
            raw = _files_or_numbers(data, encoding)
        frames = predict(self.network, self.signature, raw, (), warnings.warn)
        return pd.concat(frames, ignore_index=True)


def _without_scalars(data: Any) -> Any:
    """MLflow's server turns each single value of a request into an array."""
    if isinstance(data, dict):
        return {name: _without_scalars(value) for name, value in data.items()}
    if isinstance(data, list) and data and isinstance(data[0], dict):
        return list(map(_without_scalars, data))
    if isinstance(data, np.ndarray) and not data.ndim:
        return data.item()
    return data


def _is_by_name(data: Any, encoding: Json) -> bool:
    first = data[0] if isinstance(data, list) and data else data
    return "names" in encoding and isinstance(first, dict | pd.DataFrame)


def _frame(data: Any) -> pd.DataFrame:
    """MLflow's server passes on rows, columns or a single row, with each value as an array."""
    if isinstance(data, pd.DataFrame):
        return data
    is_one_row = isinstance(data, dict) and not any(map(np.ndim, data.values()))
    frame = pd.DataFrame([data] if is_one_row else data)
    return frame.map(lambda cell: cell.item() if isinstance(cell, np.ndarray) else cell)


def _files_or_numbers(data: Any, encoding: Json) -> list[bytes] | Array:
    """Text is an image in base64 and never a path, or a client could read the server's files."""
    # As objects, since NumPy's own type for bytes drops the zeros that a file ends in.
    cells = np.asarray(data, object if isinstance(data, list | bytes) else None)
    if cells.size and isinstance(cells.flat[0], str | bytes):
        return [_content(each) for each in cells.flat]
    numbers = np.array(cells.tolist()) if cells.dtype == object else cells
    # JSON has only one kind of integer.
    is_8_bit = encoding["kind"] == "images" and "ranges" not in encoding
    is_pixels = is_8_bit and numbers.dtype.kind == "i" and not (numbers >> 8).any()
    return numbers.astype(np.uint8) if is_pixels else numbers


def _content(cell: str | bytes) -> bytes:
    try:
        return base64.b64decode(cell) if isinstance(cell, str) else cell
    except ValueError:
        raise DataError("Give an image as its file's bytes, or as those in base64.") from None


def _load_pyfunc(path: str) -> _Served:
    import keras
    import tensorflow as tf

    folder = Path(path)
    signature = Signature(**json.loads((folder / NAME).read_bytes()))
    graph: Callable[[Nested], Nested]
    if (folder / "saved_model").is_dir():
        saved = tf.saved_model.load(str(folder / "saved_model"))
        graph = lambda tensors: nested_outputs(saved.serve(tensors), signature)  # noqa: E731
    else:
        model = keras.models.load_model(folder / "model.keras", compile=False)
        graph = partial(model, training=False)
        if "fields" in signature.inputs:
            graph = tf.function(graph, autograph=False, reduce_retracing=True)

    def network(arrays: Nested) -> Nested:
        return tf.nest.map_structure(np.asarray, graph(tf.nest.map_structure(tf.constant, arrays)))

    return _Served(network, signature)

"""What MLflow loads for a logged model. It needs neither trialrun nor the user's code."""

import base64
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ..errors import DataError
from .examples import Array
from .predicting import Network, predict
from .signature import NAME, Json, Signature


@dataclass(frozen=True)
class _Served:
    network: Network
    signature: Signature

    def predict(self, data: Any, params: Any = None) -> Any:
        kind = self.signature.encoding["kind"]
        if kind in ("tensors", "go", "bytes"):
            return self.network(np.asarray(data, self.signature.inputs["dtype"]))
        raw = _frame(data) if kind == "table" else _files_or_numbers(data, self.signature.encoding)
        frames = predict(self.network, self.signature, raw, (), warnings.warn)
        return pd.concat(frames, ignore_index=True)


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
    signature = Signature.from_json((folder / NAME).read_bytes(), folder)
    if (folder / "saved_model").is_dir():
        saved = tf.saved_model.load(str(folder / "saved_model"))
        return _Served(lambda values: np.asarray(saved.serve(values)), signature)
    model = keras.models.load_model(folder / "model.keras", compile=False)
    return _Served(lambda values: np.asarray(model(values, training=False)), signature)

"""What MLflow loads for a logged model. It needs neither trialrun nor the user's code."""

import base64
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from .predicting import Network, predict
from .signature import NAME, Signature


@dataclass(frozen=True)
class _Served:
    network: Network
    signature: Signature

    def predict(self, data: Any, params: Any = None) -> Any:
        kind = self.signature.encoding["kind"]
        if kind in ("tensors", "go", "bytes"):
            return self.network(np.asarray(data, self.signature.inputs["dtype"]))
        if kind == "table":
            data = pd.DataFrame(data)
        else:
            # Text is an image in base64 and never a path, or a client could read our files.
            cells = np.asarray(data, object if kind == "images" and _is_files(data) else None)
            data = list(map(_content, cells.ravel())) if cells.dtype == object else cells
            if kind == "images" and isinstance(data, np.ndarray) and data.dtype.kind == "i":
                data = data.astype(np.uint8)  # JSON has only one kind of integer.
        frames = predict(self.network, self.signature, data, (), warnings.warn)
        return pd.concat(frames, ignore_index=True)


def _is_files(data: Any) -> bool:
    first = data.iloc[0, 0] if isinstance(data, pd.DataFrame) else data[0]
    return isinstance(first, str | bytes)


def _content(cell: str | bytes) -> bytes:
    return base64.b64decode(cell) if isinstance(cell, str) else cell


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

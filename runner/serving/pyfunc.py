"""What MLflow loads for a logged model. It needs neither trialrun nor the user's code."""

import importlib
import json
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from runner.core.batch import Nested, flatten, nest
from runner.serving.endpoints import named_outputs, nested_outputs, widen_floats
from runner.serving.inputs import Network, Request
from runner.serving.predicting import encoder_of
from runner.serving.signature import NAME, TEXT_OPS, Signature


@dataclass(frozen=True)
class _Served:
    network: Network
    signature: Signature

    def predict(self, data: Any, params: Any = None) -> Any:
        encoder = encoder_of(self.signature)
        if encoder.serves_tensors:
            outputs = self.network(np.asarray(data, self.signature.inputs["dtype"]))
            return named_outputs(outputs, self.signature)
        frames = encoder.predict(self.network, encoder.parse_request(data), Request(warnings.warn))
        return pd.concat(frames, ignore_index=True)


def _load_pyfunc(path: str) -> _Served:
    import keras
    import tensorflow as tf

    folder = Path(path)
    signature = Signature(**json.loads((folder / NAME).read_bytes()))
    graph: Callable[[Nested], Nested]
    if (folder / "saved_model").is_dir():
        if TEXT_OPS in signature.settings:
            importlib.import_module(TEXT_OPS)
        saved = tf.saved_model.load(str(folder / "saved_model"))
        graph = lambda tensors: nested_outputs(saved.serve(tensors), signature)  # noqa: E731
    else:
        model = keras.models.load_model(folder / "model.keras", compile=False)
        graph = tf.function(partial(model, training=False), autograph=False, reduce_retracing=True)

    def network(arrays: Nested) -> Nested:
        tensors = {key: tf.constant(array) for key, array in flatten("inputs", arrays).items()}
        return tf.nest.map_structure(np.asarray, widen_floats(graph(nest(tensors, "inputs"))))

    return _Served(network, signature)

"""A network's outputs as predictions, by its signature's decoding."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from . import go, next_byte
from .signature import Json, Signature

Array = NDArray[Any]


def probabilities(outputs: Array, decoding: Json) -> Array:
    """Probabilities along the last axis. A single output stands for the second of two classes."""
    is_independent = decoding["kind"] == "labels" or outputs.shape[-1] == 1
    if decoding.get("from_logits", True):
        if is_independent:
            outputs = np.exp(-np.logaddexp(0, -outputs))
        else:
            outputs = np.exp(outputs - outputs.max(-1, keepdims=True))
    if decoding["kind"] == "labels":
        return outputs
    if is_independent:
        return np.concatenate([1 - outputs, outputs], -1)
    return np.asarray(outputs / outputs.sum(-1, keepdims=True))


def values(outputs: Array, decoding: Json) -> Array:
    """A regression's outputs in the targets' own units."""
    return np.asarray(outputs * np.float32(decoding["scale"]) + np.float32(decoding["mean"]))


def predictions(outputs: Array, signature: Signature) -> pd.DataFrame:
    """A row for each example. Its first column is `prediction`."""
    decoding, names = signature.decoding, np.array(signature.classes, object)
    match decoding["kind"]:
        case "class":
            probs = probabilities(outputs, decoding)
            return _frame(names[probs.argmax(-1)], "prob", names, probs)
        case "labels":
            probs = probabilities(outputs, decoding)
            return _frame(["|".join(names[row > 0.5]) for row in probs], "prob", names, probs)
        case "value" if outputs.shape[-1] == 1:
            return pd.DataFrame({"prediction": values(outputs, decoding)[:, 0]})
        case "value":
            headings = [f"prediction_{name}" for name in decoding["names"]]
            return pd.DataFrame(values(outputs, decoding), columns=headings)
        case "actions":
            return _frame(outputs.argmax(-1), "q", names, outputs)
        case "characters":
            probs = probabilities(outputs, decoding)
            texts = list(map("".join, names[probs.argmax(-1)]))
            return pd.DataFrame({"prediction": texts, "prob": probs.max(-1).prod(-1)})
        case "bytes":
            return next_byte.next_bytes(probabilities(outputs[:, -1], decoding))
        case "pixels":
            return pd.DataFrame({"prediction": list(probabilities(outputs, decoding).argmax(-1))})
        case "go":
            probs = probabilities(outputs[:, :-1], decoding)
            return go.next_moves(probs, outputs[:, -1], signature)
    return pd.DataFrame(outputs.reshape(len(outputs), -1)).add_prefix("output_")


def _frame(first: Any, prefix: str, names: Array, numbers: Array) -> pd.DataFrame:
    frame = pd.DataFrame(numbers, columns=[f"{prefix}_{name}" for name in names])
    frame.insert(0, "prediction", first)
    return frame

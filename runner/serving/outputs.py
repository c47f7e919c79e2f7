"""A network's outputs as predictions, by its signature's decoding."""

import re
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from runner.core.batch import Nested, flatten
from runner.serving.signature import Json, Signature
from runner.workloads.bytes import predicting as next_byte
from runner.workloads.go import predicting as go

Array = NDArray[Any]

LARGEST_LOG = 88.0  # A little more overflows float32.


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


def decisions(probs: Array, decoding: Json) -> Array:
    """Whether each class is predicted, in the shape of `probs`.

    A class with a threshold is predicted above it. Otherwise the likeliest of the rest is.
    """
    if decoding["kind"] == "labels":
        return np.asarray(probs > np.array(decoding.get("threshold", 0.5)))
    classes = np.arange(probs.shape[-1])
    if "threshold" in decoding:
        is_above = probs > np.array(decoding["threshold"])
        probs = np.where(classes == decoding["threshold_class"], np.where(is_above, 2, -1), probs)
    return np.asarray(probs.argmax(-1)[..., None] == classes)


def values(outputs: Array, decoding: Json) -> Array:
    """A regression's outputs in the targets' own units."""
    scale, mean = np.float32(decoding.get("scale", 1)), np.float32(decoding.get("mean", 0))
    found = outputs * scale + mean
    if "log_shift" in decoding:
        found = np.exp(np.minimum(found, LARGEST_LOG)) - np.float32(decoding["log_shift"])
    if "non_negative" in decoding:
        found = np.where(decoding["non_negative"], np.maximum(found, 0), found)
    return np.asarray(found)


def predictions(outputs: Nested, signature: Signature) -> pd.DataFrame:
    """A row for each example. With several outputs, each column begins with its output's name."""
    arrays, fields = flatten("outputs", outputs), signature.output_fields
    if "outputs" in arrays:
        return _of_one(arrays["outputs"], fields["outputs"], signature.decoding, signature)
    frames = []
    for key, field in fields.items():
        decoding = signature.decoding.get("fields", {}).get(key, {"kind": "outputs"})
        frame = _of_one(arrays[key], field, decoding, signature)
        # price for prediction, price_0 for output_0, and price_prob_cheap for prob_cheap.
        endings = [re.sub("^_(prediction|output)", "", f"_{column}") for column in frame.columns]
        endings = endings if len(endings) > 1 else [""]
        frames.append(frame.set_axis([field["name"] + ending for ending in endings], axis=1))
    return pd.concat(frames, axis=1)


def _of_one(outputs: Array, field: Json, decoding: Json, signature: Signature) -> pd.DataFrame:
    outputs = outputs[:, None] if outputs.ndim == 1 else outputs
    if outputs.dtype == object:
        outputs = np.vectorize(partial(bytes.decode, errors="replace"), [object])(outputs)
    kind, names = decoding["kind"], np.array(signature.classes, object)
    is_one_of_several = decoding is not signature.decoding
    if kind in ("class", "labels"):
        return _of_classes(probabilities(outputs, decoding), decoding, names)
    is_large = outputs.ndim > 2 and (is_one_of_several or kind == "value")
    if kind in ("value", "outputs") and (is_large or None in field["shape"]):
        found = values(outputs, decoding) if kind == "value" else outputs
        return pd.DataFrame({"prediction": found.tolist()})
    match kind:
        case "value" if outputs.shape[-1] == 1:
            return pd.DataFrame({"prediction": values(outputs, decoding)[:, 0]})
        case "value":
            targets = decoding.get("names") or range(outputs.shape[-1])
            headings = [f"prediction_{name}" for name in targets]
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


def _of_classes(probs: Array, decoding: Json, names: Array) -> pd.DataFrame:
    numbers = np.arange(probs.shape[-1]).astype(str).astype(object)
    names = names if len(names) == len(numbers) else numbers
    if probs.ndim == 2 and decoding["kind"] == "class":
        return _frame(names[decisions(probs, decoding).argmax(-1)], "prob", names, probs)
    if probs.ndim == 2:
        labels = ["|".join(names[row]) for row in decisions(probs, decoding)]
        return _frame(labels, "prob", names, probs)
    if decoding["kind"] == "labels":
        return pd.DataFrame({"prediction": probs.tolist()})
    # A class for each token or pixel.
    best = probs.argmax(-1) if (names == numbers).all() else names[probs.argmax(-1)]
    return pd.DataFrame({"prediction": best.tolist(), "prob": probs.max(-1).tolist()})


def _frame(first: Any, prefix: str, names: Array, numbers: Array) -> pd.DataFrame:
    frame = pd.DataFrame(numbers, columns=[f"{prefix}_{name}" for name in names])
    frame.insert(0, "prediction", first)
    return frame

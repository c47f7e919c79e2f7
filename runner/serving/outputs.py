"""A network's outputs as predictions, by its signature's decoding.

`xp` is NumPy, or another library's operations under NumPy's names.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, cast

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from runner.core.batch import Nested, flatten
from runner.core.workload import find_declared, resolve
from runner.serving.signature import Json, Signature

Array = NDArray[Any]

LARGEST_LOG = 88.0  # A little more overflows float32.


def probabilities(outputs: Array, decoding: Json, xp: Any = np) -> Array:
    """Probabilities along the last axis. A single output stands for the second of two classes."""
    is_independent = decoding["kind"] == "labels" or outputs.shape[-1] == 1
    if decoding.get("from_logits", True):
        if is_independent:
            outputs = xp.exp(-xp.logaddexp(0, -outputs))
        else:
            outputs = xp.exp(outputs - xp.max(outputs, -1, keepdims=True))
    if decoding["kind"] == "labels":
        return outputs
    if is_independent:
        return cast(Array, xp.concatenate([1 - outputs, outputs], -1))
    return cast(Array, outputs / xp.sum(outputs, -1, keepdims=True))


def decisions(probs: Array, decoding: Json, xp: Any = np) -> Any:
    """Whether each class is predicted, in the shape of `probs`.

    A class with a threshold is predicted above it. Otherwise the likeliest of the rest is.
    """
    if decoding["kind"] == "labels":
        return probs > xp.asarray(decoding.get("threshold", 0.5))
    classes = np.arange(probs.shape[-1])
    if "threshold" in decoding:
        is_above = probs > xp.asarray(decoding["threshold"])
        probs = xp.where(
            classes == decoding["threshold_class"], xp.where(is_above, 2.0, -1.0), probs
        )
    return xp.argmax(probs, -1)[..., None] == classes


def values(outputs: Array, decoding: Json, xp: Any = np) -> Any:
    """A regression's outputs in the targets' own units."""
    scale, mean = np.float32(decoding.get("scale", 1)), np.float32(decoding.get("mean", 0))
    found = outputs * scale + mean
    if decoding.get("sigmoid"):  # Logits of shares between 0 and 1.
        found = probabilities(found, {"kind": "labels"}, xp)
    if "log_shift" in decoding:
        found = xp.exp(xp.minimum(found, LARGEST_LOG)) - np.float32(decoding["log_shift"])
    if "non_negative" in decoding:
        found = xp.where(decoding["non_negative"], xp.maximum(found, 0), found)
    return found


class Decoder:
    """Turns a network's outputs into predictions, as a signature's `decoding` describes."""

    averaged_as: str | None = None
    """The core's kind of decoding whose mean suits a workload's kind, if it has a mean."""

    def __init__(self, signature: Signature) -> None:
        self.signature = signature

    def decode(self, outputs: Nested, sizes: Sequence[tuple[int, int]]) -> pd.DataFrame:
        """A row for each example. `sizes` are those of its `Inputs`."""
        return _decode(outputs, self.signature)

    def pair_numbers(self, batch: Mapping[str, Array]) -> tuple[Array, Array] | None:
        """A batch's `targets` and `outputs` in their own units, if they are numbers to compare."""
        targets, outputs, decoding = batch["targets"], batch["outputs"], self.signature.decoding
        is_row = outputs.ndim <= 2 and targets.size == outputs.size
        if decoding["kind"] not in ("value", "outputs") or not is_row:
            return None
        y_pred = values(outputs.reshape(len(outputs), -1), decoding).astype(float)
        return targets.reshape(y_pred.shape), y_pred


def decoder_of(signature: Signature) -> Decoder:
    make: type[Decoder] = Decoder
    if signature.decoder:
        make = resolve(signature.decoder, find_declared("decoders").values())
    return make(signature)


def _decode(outputs: Nested, signature: Signature) -> pd.DataFrame:
    """With several outputs, each column begins with its output's name."""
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
    if kind == "value" and outputs.shape[-1] == 1:
        return pd.DataFrame({"prediction": values(outputs, decoding)[:, 0]})
    if kind == "value":
        targets = decoding.get("names") or range(outputs.shape[-1])
        headings = [f"prediction_{name}" for name in targets]
        return pd.DataFrame(values(outputs, decoding), columns=headings)
    if kind == "pixels":
        return pd.DataFrame({"prediction": list(probabilities(outputs, decoding).argmax(-1))})
    return pd.DataFrame(outputs.reshape(len(outputs), -1)).add_prefix("output_")


def _of_classes(probs: Array, decoding: Json, names: Array) -> pd.DataFrame:
    numbers = np.arange(probs.shape[-1]).astype(str).astype(object)
    names = names if len(names) == len(numbers) else numbers
    if probs.ndim == 2 and decoding["kind"] == "class":
        return with_prediction(names[decisions(probs, decoding).argmax(-1)], "prob", names, probs)
    if probs.ndim == 2:
        labels = ["|".join(names[row]) for row in decisions(probs, decoding)]
        return with_prediction(labels, "prob", names, probs)
    if decoding["kind"] == "labels":
        return pd.DataFrame({"prediction": probs.tolist()})
    # A class for each token or pixel.
    best = probs.argmax(-1) if (names == numbers).all() else names[probs.argmax(-1)]
    return pd.DataFrame({"prediction": best.tolist(), "prob": probs.max(-1).tolist()})


def with_prediction(first: Any, prefix: str, names: Iterable[str], numbers: Array) -> pd.DataFrame:
    """The prediction, and then a column of numbers for each name."""
    frame = pd.DataFrame(numbers, columns=[f"{prefix}_{name}" for name in names])
    frame.insert(0, "prediction", first)
    return frame

"""Several trained models as one Keras model, whose prediction is the weighted mean of theirs.

What is averaged is probabilities, or values in the targets' own units. The mean is then put in the
form of the first model's outputs, so that it is scored, decoded and exported as that model is.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import keras
import numpy as np
from keras import ops

from runner.artifacts.signature import first_spec_of, input_specs, spec_of, stored_spec
from runner.core.batch import Nested, flatten, nest, select
from runner.errors import ConfigError
from runner.keras_fit.compile_arguments import batch_fields
from runner.nn.keras_internals import all_layers
from runner.serving.outputs import LARGEST_LOG, decoder_of
from runner.serving.signature import Json, Signature

_OF_CLASSES = ("class", "pixels")
_KINDS = (*_OF_CLASSES, "labels", "value", "outputs")
_TINY = 1e-30


@dataclass(frozen=True)
class Part:
    name: str
    model: keras.Model
    signature: Signature
    weight: float


def require_averageable(signature: Signature) -> None:
    if signature.settings.get("own_step"):
        raise ConfigError("Models with their own train_step cannot be averaged.")
    if "preprocessing" in signature.settings:
        raise ConfigError("Models that preprocess their own input cannot be averaged.")
    for key, field in signature.output_fields.items():
        if (kind := _decoding(signature, key)["kind"]) not in _KINDS:
            raise ConfigError(
                f"Models of {kind} cannot be averaged. An ensemble predicts classes, labels or "
                "numbers."
            )
        if field["dtype"] != "float32":
            raise ConfigError(f"The output {field['name']} is {field['dtype']}, which has no mean.")


def meaning_of(signature: Signature) -> object:
    """Equal for models whose predictions can be averaged."""
    meanings = {}
    for key, field in signature.output_fields.items():
        kind, shape = _decoding(signature, key)["kind"], list(field["shape"])
        meanings[key] = kind, [*shape[:-1], max(2, shape[-1])] if kind in _OF_CLASSES else shape
    return signature.classes, meanings


def view_of(signature: Signature) -> str:
    """Equal for models that get the same inputs from the same raw example."""
    return json.dumps([signature.encoding, signature.inputs], sort_keys=True)


def decode_for_averaging(outputs: Nested, signature: Signature) -> dict[str, Any]:
    """Each output by its key, in the form that is averaged. For arrays or Keras tensors."""
    return _each(_decode_output, flatten("outputs", outputs), signature)


def as_outputs(means: dict[str, Any], signature: Signature) -> Nested:
    """What a model of this signature would have to give, to be decoded as these."""
    return nest(_each(_as_output, means, signature), "outputs")


def _each(change: Callable[..., Any], arrays: dict[str, Any], signature: Signature) -> Json:
    return {
        key: change(arrays[key], _decoding(signature, key), field["shape"])
        for key, field in signature.output_fields.items()
    }


def _decoding(signature: Signature, key: str) -> Json:
    decoding = signature.decoding
    if kind := decoder_of(signature).averaged_as:
        return decoding | {"kind": kind}
    decoding = decoding["fields"][key] if decoding["kind"] == "fields" else decoding
    # Other outputs that end in a sigmoid must still do so, since a loss may be chosen by that.
    is_squashed = decoding["kind"] == "outputs" and decoding.get("from_logits") is False
    return decoding | {"kind": "labels"} if is_squashed else decoding


def _is_independent(decoding: Json, shape: Sequence[int]) -> bool:
    return decoding["kind"] == "labels" or (decoding["kind"] in _OF_CLASSES and shape[-1] == 1)


def _decode_output(x: Any, decoding: Json, shape: Sequence[int]) -> Any:
    from_logits = decoding.get("from_logits", True)
    if _is_independent(decoding, shape):
        # Both probabilities, since one that is near 1 does not tell how near.
        both = [ops.sigmoid(-x), ops.sigmoid(x)] if from_logits else [1 - x, x]
        return ops.stack(both, -1) if decoding["kind"] == "labels" else ops.concatenate(both, -1)
    if decoding["kind"] in _OF_CLASSES:
        return ops.softmax(x) if from_logits else x / ops.sum(x, -1, keepdims=True)
    if decoding["kind"] != "value":
        return x
    x = x * _array(decoding["scale"]) + _array(decoding["mean"])
    if "log_shift" in decoding:
        x = ops.exp(ops.minimum(x, LARGEST_LOG)) - _array(decoding["log_shift"])
    if "non_negative" in decoding:
        x += ops.relu(-x) * _array(decoding["non_negative"])
    return x


def _as_output(mean: Any, decoding: Json, shape: Sequence[int]) -> Any:
    from_logits = decoding.get("from_logits", True)
    if _is_independent(decoding, shape):
        no, yes = ops.split(ops.log(mean + _TINY), 2, -1)
        logits = ops.squeeze(yes - no, -1) if decoding["kind"] == "labels" else yes - no
        return logits if from_logits else ops.sigmoid(logits)
    if decoding["kind"] in _OF_CLASSES:
        logits = ops.log(mean + _TINY)
        return logits if from_logits else ops.softmax(logits)
    if decoding["kind"] != "value":
        return mean
    if "log_shift" in decoding:
        mean = ops.log(ops.maximum(mean + _array(decoding["log_shift"]), _TINY))
    return (mean - _array(decoding["mean"])) / _array(decoding["scale"])


def _array(numbers: Sequence[float]) -> Any:
    return np.array(numbers, np.float32)


def joint_signature(signatures: Sequence[Signature]) -> Signature:
    """The first one's. If they encode their inputs differently, it has an input for each way."""
    first, views = signatures[0], _views(signatures)
    if len(views) == 1:
        return first
    inputs, spec = {}, spec_of(first)
    fields = {
        key: one for key, one in batch_fields(spec).items() if not select({key: one}, "inputs")
    }
    for index, view in enumerate(views.values()):
        for key, field in view.input_fields.items():
            place = key.replace("inputs", f"inputs/{index}", 1)
            inputs[place] = field | {"name": f"{field['name']}_{index}"}
            fields[place] = spec_of(view).input_fields[key]
    joint = replace(
        first,
        inputs={"fields": inputs},
        encoding=first.encoding | {"views": list(map(vars, views.values()))},
        spec=stored_spec(replace(spec, fields=fields)),
        settings=first.settings | {"first_spec": stored_spec(first_spec_of(first))},
    )
    return Signature(**json.loads(joint.to_json()))


def _views(signatures: Sequence[Signature]) -> dict[str, Signature]:
    views: dict[str, Signature] = {}
    for signature in signatures:
        views.setdefault(view_of(signature), signature)
    return views


def build_average(parts: Sequence[Part], signature: Signature) -> keras.Model:
    """It takes the parts' models over. `signature` is their joint one."""
    specs = flatten("inputs", input_specs(signature))
    declared = {
        key: keras.Input(spec.shape[1:], dtype=spec.dtype.name, name=spec.name)
        for key, spec in specs.items()
    }
    inputs, views = nest(declared, "inputs"), list(_views([part.signature for part in parts]))
    terms: dict[str, list[Any]] = {key: [] for key in signature.output_fields}
    for part in parts:
        part.model.name = part.name
        drop_penalties(part.model)
        own = (
            inputs[views.index(view_of(part.signature))] if signature.member_signatures else inputs
        )
        for key, tensor in decode_for_averaging(part.model(own), part.signature).items():
            terms[key].append(tensor * part.weight)
    means = {key: sum(tensors[1:], tensors[0]) for key, tensors in terms.items()}
    outputs = flatten("outputs", as_outputs(means, signature))
    # A compiled loss may go by the names of the output layers.
    names = getattr(parts[0].model, "output_names", None) or ()
    if len(set(names)) == len(outputs) and not isinstance(nest(outputs, "outputs"), dict):
        pairs = zip(outputs.items(), names, strict=True)
        outputs = {key: keras.layers.Identity(name=name)(tensor) for (key, tensor), name in pairs}
    return keras.Model(inputs, nest(outputs, "outputs"), name="ensemble")


def drop_penalties(model: keras.Model) -> None:
    """Or a compiled loss would count those of every part in full."""
    for weight in model.weights:
        weight.regularizer = None
    for layer in all_layers(model):
        for name in [name for name in vars(layer) if name.endswith("_regularizer")]:
            setattr(layer, name, None)

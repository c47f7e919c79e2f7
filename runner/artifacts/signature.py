"""Making the signature that is stored with a model, and reading shapes back from it."""

import json
import sys
from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

import keras
import tensorflow as tf

from runner.artifacts.networks import is_stock
from runner.config.config import Config
from runner.core.batch import Nested, flatten, name_of, nest
from runner.core.source import Source, source_extras
from runner.core.spec import Field, Spec
from runner.core.task import Task, task_extras
from runner.factory.preprocessed import raw_data_of
from runner.nn.keras_internals import compile_arguments, overrides
from runner.nn.preprocessing import WithPreprocessing
from runner.nn.rnn_state import state_rows
from runner.serving.signature import TEXT_OPS, Json, Signature, endpoint_names
from runner.utils.redaction import redact_values

_FOR_SCORING = ("choices", "data", "task", "objective")
_COMPILED_FOR_SCORING = ("loss", "loss_weights", "metrics", "weighted_metrics")
_LITERT_LENGTH = 1024  # For a model of any length.


def signature_of(
    config: Config, source: Source, task: Task | None, model: keras.Model | None = None
) -> Signature:
    spec, tree = source.spec, config.in_effect
    encoding = source_extras(source).encoding or {"kind": "tensors"}
    called = model
    if raw := raw_data_of(source):
        spec, encoding, called = raw.spec, raw.encoding, model and WithPreprocessing(model)
    decoding = task_extras(task).decoding if task else {"kind": "outputs"}
    settings = {key: tree[key] for key in _FOR_SCORING} | {
        "batch_size": tree["train"]["batch_size"],
        "data_digest": config.settings.pinned.data_digest or source.digest,
        "data_pins": source_extras(source).pins,
    }
    has_named_inputs = encoding["kind"] == "fields" or bool(spec.table)
    if has_named_inputs:
        inputs = _input_fields(spec, called)
    else:
        inputs = {
            "inputs": {"name": "inputs", "dtype": spec.input_dtype, "shape": spec.input_shape}
        }
        if encoding["kind"] == "arrays":
            inputs = _with_free_sizes(inputs, spec, called)
    if task and task.output_shape and not has_named_inputs and not decoding.get("compiled"):
        outputs: Json = {"dtype": "float32", "shape": task.output_shape}
    else:
        outputs = _trace_outputs(called, inputs)
    settings = redact_values(settings)
    if raw:
        settings["preprocessing"] = {"keeps_targets": raw.keeps_targets}
    takes_text = any(field["dtype"] == "string" for field in inputs.values())
    if takes_text and (text_ops := sys.modules.get(TEXT_OPS)):
        settings[TEXT_OPS] = text_ops.__version__
    if model and overrides(model, "train_step"):
        settings["own_step"] = True
    elif model and decoding.get("compiled") and tree["choices"].get("learner") == "plain":
        settings["compiled"] = _read_compile_config(model)
    if (first := source_extras(source).first_spec) and first != spec:
        settings["first_spec"] = stored_spec(first)
    signature = Signature(
        inputs=_describe_arrays(inputs) | ({} if has_named_inputs else {"shape": spec.input_shape}),
        outputs=outputs,
        classes=list(spec.classes or map(str, range(spec.outputs))),
        encoding=encoding,
        decoding=decoding,
        spec=stored_spec(spec),
        settings=settings,
    )
    return Signature(**json.loads(signature.to_json()))  # As it will be once it is read back.


def as_signed(model: keras.Model, signature: Signature) -> keras.Model:
    """The model as one that is called with the signature's inputs."""
    return WithPreprocessing(model) if "preprocessing" in signature.settings else model


def stored_spec(spec: Spec) -> Json:
    return {name: value for name, value in vars(spec).items() if value != {}}


def foreign_signature(model: keras.Model) -> Signature:
    """For a functional model from elsewhere, whose inputs are named, text or of free length."""
    given = _declared_inputs(model)
    arrays = {key: Field(tuple(tensor.shape[1:]), tensor.dtype) for key, tensor in given.items()}
    inputs = _input_fields(Spec(input_shape=(), outputs=0, fields=arrays), model)
    return Signature(
        inputs=_describe_arrays(inputs),
        outputs=_trace_outputs(model, inputs),
        classes=[],
        encoding={"kind": "fields"},
        decoding={"kind": "outputs"},
        settings={"is_foreign": True},
    )


def _describe_arrays(arrays: dict[str, Json]) -> Json:
    first = next(iter(arrays.values()), {})
    single = {key: first[key] for key in ("dtype", "shape")} if len(arrays) == 1 else {}
    return single | {"fields": arrays}


def _declared_inputs(model: keras.Model | None) -> dict[str, Any]:
    """The model's `keras.Input`s by key. A subclassed model has none."""
    if isinstance(model, keras.Sequential):
        return {"inputs": model.inputs[0]} if getattr(model, "inputs", None) else {}
    return flatten("inputs", model.input) if isinstance(model, keras.Function) else {}


def _input_fields(spec: Spec, model: keras.Model | None) -> dict[str, Json]:
    """The data's, with the names and the free lengths that the model declares."""
    declared = _declared_inputs(model)
    by_name = {tensor.name: tensor for tensor in declared.values()}
    found = {}
    for key, (shape, dtype) in spec.input_fields.items():
        name = name_of(key)
        if (tensor := declared.get(key, by_name.get(name))) is not None:
            sizes = tensor.shape[1:]
            if len(sizes) == len(shape):
                shape = tuple(
                    None if declared_size is None else size
                    for size, declared_size in zip(shape, sizes, strict=True)
                )
            is_named = not tensor.name.startswith(("input_layer", "keras_tensor"))
            name = tensor.name if is_named and _is_by_position(key) else name
        found[key] = {"name": name, "dtype": dtype, "shape": shape}
    return found


def _with_free_sizes(inputs: Json, spec: Spec, model: keras.Model | None) -> Json:
    """Unless a layer needs to know the sizes when it is traced."""
    shape = _input_fields(spec, model)["inputs"]["shape"]
    free = {"inputs": inputs["inputs"] | {"shape": shape}}
    return free if None in shape and _trace_outputs(model, free)["fields"] else inputs


def with_sizes_as_trained(signature: Signature) -> Signature:
    if signature.encoding["kind"] != "arrays" or "shape" not in signature.inputs:
        return signature
    return replace(signature, inputs={key: signature.inputs[key] for key in ("dtype", "shape")})


def _is_by_position(key: str) -> bool:
    return "/" not in key or key.partition("/")[2].isdecimal()


def can_be_called(model: keras.Model) -> bool:
    return type(model).call is not keras.Model.call


def _trace_outputs(model: keras.Model | None, inputs: dict[str, Json]) -> Json:
    if model is None or not can_be_called(model):
        return _describe_arrays({})
    specs = _tensor_specs(inputs, state_rows(model))
    function = tf.function(lambda given: model(given, training=False), autograph=False)
    try:
        outputs = flatten("outputs", function.get_concrete_function(specs).structured_outputs)
    except Exception:  # A model's own step may call it with other things than the data's inputs.
        return _describe_arrays({})
    if not all(isinstance(tensor, tf.Tensor) and tensor.shape.rank for tensor in outputs.values()):
        return _describe_arrays({})
    layers = getattr(model, "output_names", None) or ()
    names = dict(zip(outputs, layers, strict=True)) if len(set(layers)) == len(outputs) else {}
    arrays = {
        key: {
            "name": names.get(key, f"output_{name_of(key)}")
            if _is_by_position(key)
            else name_of(key),
            "dtype": "float32" if tensor.dtype.is_floating else tensor.dtype.name,
            "shape": tensor.shape.as_list()[1:],
        }
        for key, tensor in outputs.items()
    }
    return _describe_arrays(arrays)


def _read_compile_config(model: keras.Model) -> Json | None:
    """The loss and the metrics, if they are Keras's own, so that scoring needs no code."""
    if any(overrides(model, method) for method in ("compute_loss", "compute_metrics", "test_step")):
        return None
    if not model.compiled:
        return {}
    try:
        given = compile_arguments(model)
        config = {key: given[key] for key in _COMPILED_FOR_SCORING}
        wanted = json.loads(json.dumps(keras.saving.serialize_keras_object(config)))
    except (NotImplementedError, TypeError, KeyError):
        return None
    return dict(wanted) if is_stock(wanted) else None


def spec_of(signature: Signature) -> Spec:
    first = next(iter(signature.input_fields.values()))
    implied = {
        "input_shape": first["shape"],
        "input_dtype": first["dtype"],
        "outputs": len(signature.classes),
        "classes": signature.classes,
    }
    return _spec(signature.spec or implied)


def first_spec_of(signature: Signature) -> Spec:
    """What the model's function was given, before the data was fitted to the model."""
    stored = signature.settings.get("first_spec")
    return _spec(stored) if stored else spec_of(signature)


def _spec(stored: Json) -> Spec:
    known = {field.name for field in fields(Spec)} & stored.keys()
    values: dict[str, Any] = {
        name: tuple(stored[name]) if isinstance(stored[name], list) else stored[name]
        for name in known
    }
    arrays = values.pop("fields", {}).items()
    return Spec(
        **values, fields={key: Field(tuple(shape), dtype) for key, (shape, dtype) in arrays}
    )


def accepted_shape(signature: Signature) -> list[int | None]:
    """The shape of one example of the first input, with None where the model takes any length."""
    fields, encoding = with_sizes_as_trained(signature).input_fields, signature.encoding
    shape = next(iter(fields.values()))["shape"]
    return [None, *shape[1:]] if encoding.get("any_length") else [*shape]


def input_specs(signature: Signature, rows: int | None = None, length: int | None = None) -> Nested:
    """What the network takes. `length` fixes that of an input that may have any length."""
    arrays = signature.input_fields
    if signature.encoding.get("any_length"):
        arrays["inputs"] = arrays["inputs"] | {"shape": [length, *signature.input_shape[1:]]}
    return _tensor_specs(arrays, signature.encoding.get("state_rows", rows))


def one_example_specs(signature: Signature) -> Nested:
    """For LiteRT, which converts a recurrent model only at fixed sizes."""
    return input_specs(with_sizes_as_trained(signature), 1, _LITERT_LENGTH)


def _tensor_specs(arrays: Mapping[str, Json], rows: int | None) -> Nested:
    specs = {
        key: tf.TensorSpec([rows, *arrays[key]["shape"]], arrays[key]["dtype"], name)
        for key, name in endpoint_names(dict(arrays)).items()
    }
    return nest(specs, "inputs")

"""Checks that several networks make of their data and settings."""

import keras

from runner.core.spec import Spec, TargetKind
from runner.errors import ConfigError, did_you_mean


def require_numbers(spec: Spec, model: str) -> None:
    fields = spec.input_fields
    if "inputs" not in fields or spec.input_dtype == "string" or None in fields["inputs"].shape:
        found = ", ".join(f"{key} ({dtype} {shape})" for key, (shape, dtype) in fields.items())
        raise ConfigError(
            f"model={model} takes one array of numbers with a fixed shape, but the data has "
            f"{found}. Give a model of your own, with model=custom."
        )


def require_images(spec: Spec, model: str) -> None:
    require_numbers(spec, model)
    if len(spec.input_shape) != 3:
        raise ConfigError(
            f"model={model} needs images (height, width, channels), but each example has the "
            f"shape {spec.input_shape}. Try model=mlp."
        )


def require_activation(name: str) -> None:
    try:
        keras.activations.get(name)
    except ValueError:
        known = set(dir(keras.activations)) - {"get", "serialize", "deserialize"}
        hint = did_you_mean(name, (option for option in known if not option.startswith("_")))
        raise ConfigError(f"model.activation={name} is not a Keras activation. {hint}") from None


def require_target(spec: Spec, model: str, kind: TargetKind, data: str) -> None:
    """`data` is the option that gives targets of that kind."""
    if spec.target != kind:
        raise ConfigError(f"model={model} does not fit this data's targets. It is for data={data}.")

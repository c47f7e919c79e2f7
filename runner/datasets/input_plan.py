"""What is done to a user's inputs on their way to the model, and how the header says so."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from runner.config.settings import Switch
from runner.core.batch import is_composite, select
from runner.core.composite import Form
from runner.core.source import Array, Batch, Context, ModelNeeds
from runner.core.spec import Field, Spec
from runner.datasets.forms import describe
from runner.errors import ConfigError, DataError
from runner.serving.signature import Json

WHITE = 255.0


class _Input(NamedTuple):
    found: Field
    fed: Field
    mean: Any = 0.0
    scale: Any = 1.0

    @property
    def is_scaled(self) -> bool:
        return (self.mean, self.scale) != (0, 1)

    def __call__(self, array: Array) -> Array:
        if len(self.fed.shape) > len(self.found.shape):
            array = array[..., None]
        if self.is_scaled:
            mean, scale = np.asarray(self.mean, np.float32), np.asarray(self.scale, np.float32)
            array = (array.astype(np.float32) - mean) / scale
        return array if self.fed.dtype == "string" else array.astype(self.fed.dtype, copy=False)

    def changes(self) -> list[str]:
        said = []
        if self.is_scaled:
            said.append("divided by 255" if self.scale == WHITE else "standardized")
        elif self.found.dtype != self.fed.dtype and not self.found.dtype.startswith("float"):
            said.append(f"cast to {self.fed.dtype} but not scaled")
        elif self.found.dtype == "uint8":
            said.append("not scaled")
        if self.fed.shape != self.found.shape:
            said.append(f"given a last axis, for the shape {self.fed.shape}")
        return said


@dataclass(frozen=True)
class InputPlan:
    inputs: Mapping[str, _Input]

    @classmethod
    def of(
        cls, found: Mapping[str, Field], context: Context, scale: Switch, needs: ModelNeeds
    ) -> "InputPlan":
        found = select(found, "inputs")
        if context.spec:
            return cls._as_trained(found, context.spec, context.encoding)
        if scale is True and not any(field.dtype == "uint8" for field in found.values()):
            raise ConfigError(
                "data.scale=true divides uint8 inputs by 255, and this data has none. Leave it out."
            )
        inputs = {key: _plan_input(key, field, scale, needs) for key, field in found.items()}
        if needs.is_compiled and any(field.dtype == "float64" for field in needs.inputs):
            inputs |= {
                key: plan._replace(fed=Field(plan.fed.shape, "float64"))
                for key, plan in inputs.items()
                if plan.found.dtype == "float64"
            }
        return cls(inputs)

    @classmethod
    def _as_trained(cls, found: Mapping[str, Field], spec: Spec, encoding: Json) -> "InputPlan":
        trained = spec.input_fields
        if found.keys() != trained.keys():
            wanted, given = (", ".join(map(describe, keys)) for keys in (trained, found))
            raise DataError(f"The model takes the {wanted}, and this data has the {given}.")
        inputs = {}
        for key, field in found.items():
            if (field.dtype == "string") != (trained[key].dtype == "string"):
                raise DataError(
                    f"The model's {describe(key)} are {trained[key].dtype}, not {field.dtype}."
                )
            lacks_axis = trained[key].shape == (*field.shape, 1)
            fits = len(field.shape) == len(trained[key].shape) and all(
                size in (None, other)
                for size, other in zip(trained[key].shape, field.shape, strict=True)
            )
            fed = trained[key] if lacks_axis or fits else Field(field.shape, trained[key].dtype)
            if encoding.get("kind") in ("arrays", "fields"):
                scaling = encoding.get("fields", {"inputs": encoding}).get(key, {})
            else:
                is_divided = _are_pixels(Field(fed.shape, field.dtype)) and "scale" not in encoding
                scaling = {"scale": WHITE} if is_divided else {}
            inputs[key] = _Input(field, fed, scaling.get("mean", 0.0), scaling.get("scale", 1.0))
        return cls(inputs)

    def standardized(self, mean: Array, scale: Array) -> "InputPlan":
        single = self.inputs["inputs"]
        fed = Field(single.fed.shape, "float32")
        return InputPlan({"inputs": _Input(single.found, fed, mean.tolist(), scale.tolist())})

    def __call__(self, arrays: Mapping[str, Array]) -> Batch:
        return {key: convert(arrays[key]) for key, convert in self.inputs.items()}

    def applied_to(self, spec: Spec, others: Mapping[str, Field]) -> Spec:
        """`others` are the fields of the targets and the weights."""
        fields = {key: each.fed for key, each in self.inputs.items()}
        shape: Any
        first, (shape, dtype) = next(iter(fields.items()))
        if is_composite(first):
            _, dtype, shape = Form.in_key(first)
        return replace(spec, input_shape=shape, input_dtype=dtype, fields=fields | dict(others))

    @property
    def encoding(self) -> Json:
        single = self.inputs.get("inputs")
        if single and single.fed.dtype in ("float32", "uint8") and None not in single.fed.shape:
            scaling = {"mean": single.mean, "scale": single.scale}
            return {"kind": "arrays", "dtype": single.found.dtype, **scaling}
        scaled = {key: each for key, each in self.inputs.items() if each.is_scaled}
        fields = {key: {"mean": each.mean, "scale": each.scale} for key, each in scaled.items()}
        return {"kind": "fields", "fields": fields}

    @property
    def notes(self) -> list[str]:
        said = [
            f"{describe(key).removeprefix('inputs').lstrip()} {each.found.dtype}, ".lstrip()
            + " and ".join(each.changes())
            for key, each in self.inputs.items()
            if each.changes()
        ]
        return [f"inputs: {'; '.join(said)}"] if said else []


def _plan_input(key: str, found: Field, scale: Switch, needs: ModelNeeds) -> _Input:
    if found.dtype == "string":
        return _Input(found, found)
    is_single, is_raw = key == "inputs", needs.is_compiled or key in needs.raw_inputs
    declared = needs.inputs[0] if is_single and len(needs.inputs) == 1 else None
    # A single number gets an axis, and a grey image one for its channel.
    lacks_axis = not found.shape or (len(found.shape) == 2 and found.dtype == "uint8")
    if is_raw:
        lacks_axis &= declared is not None and len(declared.shape) > len(found.shape)
    shape = (*found.shape, 1) if is_single and lacks_axis else found.shape
    if scale == "auto":
        scale = not is_raw and _are_pixels(Field(shape, found.dtype))
    if scale and found.dtype == "uint8":
        return _Input(found, Field(shape, "float32"), scale=WHITE)
    dtype = np.dtype(found.dtype)
    # float32 holds every smaller integer exactly, and any layer can take it.
    is_kept = dtype.itemsize >= 4 or not is_single
    is_kept |= is_raw and not (declared and declared.dtype.startswith("float"))
    is_kept &= dtype.kind != "f"
    return _Input(found, Field(shape, found.dtype if is_kept else "float32"))


def _are_pixels(field: Field) -> bool:
    return field.dtype == "uint8" and len(field.shape) == 3


def needs_as_pins(needs: ModelNeeds) -> dict[str, Any]:
    """What lets the data be opened in the same way without the model."""
    if not (needs.is_compiled or needs.raw_inputs):
        return {}
    inputs = [[list(shape), dtype] for shape, dtype in needs.inputs]
    pins = {"is_compiled": needs.is_compiled, "raw_inputs": sorted(needs.raw_inputs)}
    return {"model": pins | {"inputs": inputs}}


def pinned_needs(context: Context) -> ModelNeeds | None:
    if not (pins := context.pinned.get("model")):
        return None
    inputs = tuple(Field(tuple(shape), dtype) for shape, dtype in pins["inputs"])
    return ModelNeeds(pins["is_compiled"], frozenset(pins["raw_inputs"]), inputs)

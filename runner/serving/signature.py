"""`signature.json`: all that must travel with a network for it to be used on raw input."""

import json
import re
from dataclasses import dataclass, field
from typing import Any, Self

from runner.core.workload import find_declared

NAME = "signature.json"
FORMAT = 4
TEXT_OPS = "tensorflow_text"
"""A library that adds ops to TensorFlow. If the model may use any, `settings` has its version."""

Json = dict[str, Any]


@dataclass(kw_only=True)
class Signature:
    format: int = FORMAT
    inputs: Json
    outputs: Json
    """Each has `fields`: every array's `name`, `dtype` and `shape`, by its key in a batch.

    A size that varies is null. If there is one array, its `dtype` and `shape` also stand beside
    `fields`, and are enough to make the signature from. That shape is the training data's, where
    the model leaves a size free that the data did not.
    """
    classes: list[str]
    encoding: Json = field(default_factory=lambda: {"kind": "tensors"})
    """How raw input becomes the network's inputs."""
    decoding: Json = field(default_factory=lambda: {"kind": "class"})
    """What the network's outputs mean."""
    encoder: str | None = None
    decoder: str | None = None
    """The classes of a workload that apply those two. None for the core's own."""
    spec: Json = field(default_factory=dict)
    settings: Json = field(default_factory=dict)
    """The sections of the run's config that scoring needs."""

    def __post_init__(self) -> None:
        self.inputs = _with_fields(self.inputs, "inputs")
        self.outputs = _with_fields(self.outputs, "outputs")
        self.encoder = self.encoder or find_declared("encoders").get(self.encoding["kind"])
        self.decoder = self.decoder or find_declared("decoders").get(self.decoding["kind"])

    @property
    def input_shape(self) -> tuple[int, ...]:
        return tuple(self.inputs["shape"])

    @property
    def input_fields(self) -> dict[str, Json]:
        return dict(self.inputs["fields"])

    @property
    def output_fields(self) -> dict[str, Json]:
        """Empty for a model that cannot be called, such as a GAN."""
        return dict(self.outputs["fields"])

    @property
    def gives_one_array(self) -> bool:
        """Whether the output is one array of real numbers, of a fixed shape."""
        only = self.output_fields.get("outputs")
        return only is not None and only["dtype"] == "float32" and None not in only["shape"]

    @property
    def member_signatures(self) -> list[Self]:
        """If an ensemble's members encode their inputs in different ways, a signature for each.

        The network then takes a tuple, of the same examples in each of those ways.
        """
        return [type(self)(**view) for view in self.encoding.get("views", [])]

    def to_json(self) -> str:
        return json.dumps(vars(self), indent=1)


def _with_fields(arrays: Json, key: str) -> Json:
    return arrays if "fields" in arrays else arrays | {"fields": {key: arrays | {"name": key}}}


def endpoint_names(arrays: dict[str, Json]) -> dict[str, str]:
    """What a SavedModel calls each field, by its key. TensorFlow allows few characters."""
    names = [re.sub(r"\W+", "_", one["name"], flags=re.ASCII).strip("_") for one in arrays.values()]
    return {
        key: name if name[:1].isalpha() and names.count(name) == 1 else f"array_{index}"
        for index, (key, name) in enumerate(zip(arrays, names, strict=True))
    }

"""`signature.json`: all that must travel with a network for it to be used on raw input."""

import json
from dataclasses import dataclass, field, fields
from typing import Any, Self

from ..errors import ConfigError, DataError

NAME = "signature.json"
FORMAT = 1

Json = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Signature:
    format: int = FORMAT
    inputs: Json
    outputs: Json
    """Each has the `dtype` and the `shape` of one example."""
    classes: list[str]
    encoding: Json = field(default_factory=lambda: {"kind": "tensors"})
    """How raw input becomes the network's inputs."""
    decoding: Json = field(default_factory=lambda: {"kind": "class"})
    """What the network's outputs mean."""
    spec: Json = field(default_factory=dict)
    settings: Json = field(default_factory=dict)
    """The sections of the run's config that scoring needs."""

    @property
    def input_shape(self) -> tuple[int, ...]:
        return tuple(self.inputs["shape"])

    def to_json(self) -> str:
        return json.dumps(vars(self), indent=1)

    @classmethod
    def from_json(cls, text: str | bytes, origin: object) -> Self:
        try:
            stored = json.loads(text)
            if stored.get("format", FORMAT) > FORMAT:
                raise ConfigError(f"{origin} was written by a newer trialrun. Upgrade trialrun.")
            known = {each.name for each in fields(cls)}
            return cls(**{name: value for name, value in stored.items() if name in known})
        except (ValueError, TypeError, AttributeError) as error:
            raise DataError(f"The {NAME} of {origin} is damaged: {error}. Restore it.") from error

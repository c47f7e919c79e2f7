"""All that a model or a task may know about the data."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Spec:
    """The shape of one example and the kind of its target."""

    input_shape: tuple[int, ...]
    outputs: int
    """How many numbers the model gives for one example."""
    target: Literal["class"] = "class"
    classes: tuple[str, ...] = ()
    input_dtype: str = "float32"

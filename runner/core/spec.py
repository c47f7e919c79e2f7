"""All that a model or a task may know about the data."""

from dataclasses import dataclass
from typing import Literal

TargetKind = Literal["class", "value", "labels", "characters", "pixels", "bytes", "go", "actions"]


@dataclass(frozen=True, kw_only=True)
class Spec:
    """The shape of one example and the kind of its target."""

    input_shape: tuple[int, ...]
    outputs: int
    """How many numbers the model gives for one example, or for each place in `target_shape`."""
    target: TargetKind = "class"
    classes: tuple[str, ...] = ()
    """The name of each output."""
    input_dtype: str = "float32"
    target_shape: tuple[int, ...] = ()
    """The places that each have a target: characters, pixels or bytes."""
    frequencies: tuple[float, ...] = ()
    """Of the classes, in the training split."""
    target_mean: tuple[float, ...] = ()
    target_scale: tuple[float, ...] = ()
    """Of the values, in the training split."""

    @property
    def output_shape(self) -> tuple[int, ...]:
        return (*self.target_shape, self.outputs)

"""All that a model or a task may know about the data."""

from dataclasses import dataclass

TargetKind = str
"""What a target is, such as `class` or `value`. A source and a task must agree on it."""


@dataclass(frozen=True, kw_only=True)
class Spec:
    """The shape of one example and the kind of its target."""

    input_shape: tuple[int, ...]
    outputs: int
    """How many numbers the model gives for one example, or for each position in `target_shape`."""
    target: TargetKind = "class"
    classes: tuple[str, ...] = ()
    """The name of each output."""
    input_dtype: str = "float32"
    target_shape: tuple[int, ...] = ()
    """The shape of the positions that each have a target, such as the pixels of a mask."""
    frequencies: tuple[float, ...] = ()
    """Each class's share of the training split."""
    target_mean: tuple[float, ...] = ()
    target_scale: tuple[float, ...] = ()
    """The mean and the scale of each numeric target in the training split."""

    @property
    def output_shape(self) -> tuple[int, ...]:
        return (*self.target_shape, self.outputs)

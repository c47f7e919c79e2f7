"""All that a model or a task may know about the data."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from runner.core.batch import select

TargetKind = str
"""What a target is, such as `class` or `value`. A source and a task must agree on it."""
GIVEN = "given"
"""The kind of targets that are left as they are, whatever their shape, or are absent."""


class Field(NamedTuple):
    """One array of one example."""

    shape: tuple[int | None, ...]
    """A size that varies is None."""
    dtype: str
    """As Keras names it, such as `float32` or `string`."""


@dataclass(frozen=True, kw_only=True)
class Spec:
    """The shape of one example and the kind of its target."""

    input_shape: tuple[int, ...]
    """With several inputs, that of the first. A size that varies is None."""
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
    target_min: tuple[float, ...] = ()
    log_shift: tuple[float, ...] = ()
    log_mean: tuple[float, ...] = ()
    log_scale: tuple[float, ...] = ()
    """The same of log(target + `log_shift`), if no target in the training split is negative."""
    table: Mapping[str, int] = field(default_factory=dict, hash=False)
    """For a model that embeds a table's columns: how many `codes`, `terms` and training `rows`."""
    fields: Mapping[str, Field] = field(default_factory=dict, hash=False)
    """Each array of a batch, by its key. It may be empty if there is one input and one target."""

    @property
    def input_fields(self) -> dict[str, Field]:
        single = {"inputs": Field(self.input_shape, self.input_dtype)}
        return select(self.fields, "inputs") or single

    @property
    def output_shape(self) -> tuple[int, ...]:
        return (*self.target_shape, self.outputs)

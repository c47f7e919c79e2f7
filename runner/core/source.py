"""What the runner asks of a data set, what it tells one, and what one may offer besides."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, TypeVar, runtime_checkable

from numpy.typing import NDArray

from runner.core import RULES
from runner.core.spec import Spec, TargetKind

Split = Literal["train", "val", "test"]
SPLITS: tuple[Split, ...] = ("train", "val", "test")
Array = NDArray[Any]
Batch = dict[str, Array]
"""`inputs`, `targets`, perhaps `weights`, and `index`: each example's row in the data set."""
Augment = Callable[[dict[str, Any], Any], dict[str, Any]]
"""Changes a training batch of tensors in the graph, by a seed for TensorFlow's stateless ops."""
Network = Callable[[Array], Array]
"""A model as a function from a batch of inputs to its outputs."""

Part = TypeVar("Part")


class Stream(Protocol):
    def take(self, count: int) -> Batch:
        """The next `count` full batches, stacked along a new first axis."""


@runtime_checkable
class Source(Protocol):
    spec: Spec
    digest: str
    """Changes whenever the examples do."""

    def size(self, split: Split) -> int: ...

    def stream(self, *, step: int, batch_size: int, seed: int) -> Stream:
        """Training batches from `step` on. Which examples a step gets depends only on the seed."""

    def batches(self, split: Split, batch_size: int) -> Iterator[Batch]:
        """Every example of a split once, in a fixed order. The last batch may be short."""


class SourceExtras:
    """The optional parts of a source, with harmless defaults. Subclass it to override some."""

    encoding: dict[str, Any] | None = None
    """How raw input becomes `inputs`, as `serving.inputs` reads it."""
    augment: Augment | None = None
    notes: Sequence[str] = ()
    """Lines for the run's header."""
    warnings: Sequence[str] = ()
    sizes_note: str | None = None
    """Replaces the header's counts of examples, if `size` counts something else."""
    objective_warnings: Mapping[str, str] = {}
    """A warning for each metric that would mislead as the run's objective."""
    pins: dict[str, Any] | None = None
    """What the source decided when the run began. A resume passes it back as `Context.pinned`."""
    act_every: int | None = None
    """The number of steps between calls of `act`."""

    def follow(self, trained: Network, evaluated: Network) -> None:
        """Receive the model, with its training weights and with its evaluated weights."""

    def act(self, step: int) -> dict[str, float]:
        """Gather new examples with the model, and return any metrics."""
        return {}


def source_extras(source: Source) -> SourceExtras:
    return source if isinstance(source, SourceExtras) else SourceExtras()


def steps_per_epoch(examples: int, batch_size: int) -> int:
    """An epoch shows every example, so its last batch is topped up from its first."""
    return -(-examples // batch_size)


@dataclass(frozen=True)
class Context:
    wanted: TargetKind | None = None
    """The kind of target that the chosen task needs. None leaves it to the data."""
    seed: int = 0
    batch_size: int = 1
    pinned: Mapping[str, Any] = field(default_factory=dict)
    """The source's own `pins`, if the run has begun."""
    spec: Spec | None = None
    encoding: dict[str, Any] = field(default_factory=dict)
    """It and `spec` come from a trained model, when the data is opened only to score that model."""
    rules: int = RULES

    def parts(self, parts: Mapping[Split, Part]) -> dict[Split, Part]:
        return {"test": parts["train"]} if self.spec else dict(parts)

"""What the runner asks of a data set, what it tells one, and what one may offer besides."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, TypeVar, runtime_checkable

from numpy.typing import NDArray

from runner.core.spec import Spec, TargetKind

Split = Literal["train", "val", "test"]
SPLITS: tuple[Split, ...] = ("train", "val", "test")
Array = NDArray[Any]
Batch = dict[str, Array]
"""`inputs`, `targets`, perhaps `weights`, and `index`: each example's place in the data set."""
Augment = Callable[[dict[str, Any], Any], dict[str, Any]]
"""Changes a training batch of tensors in the graph, by a seed for TensorFlow's stateless ops."""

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
    """What a source may have beyond the protocol, with the meaning of not having it."""

    encoding: dict[str, Any] | None = None
    """How raw input becomes `inputs`, as `serving.inputs` reads it."""
    augment: Augment | None = None
    notes: Sequence[str] = ()
    warnings: Sequence[str] = ()
    """Both are for the run's header."""
    pins: dict[str, Any] | None = None
    """What the source settled on when the run began. A resume offers it back as `pinned`."""


def source_extras(source: Source) -> SourceExtras:
    return source if isinstance(source, SourceExtras) else SourceExtras()


@runtime_checkable
class Interactive(Protocol):
    """A source whose examples come from what the model does."""

    act_every: int

    def follow(
        self, trained: Callable[[Array], Array], evaluated: Callable[[Array], Array]
    ) -> None:
        """Take the model that acts, as it is being trained and as it is scored."""

    def act(self, step: int) -> dict[str, float]:
        """Gather new examples, and return any metrics."""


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
    """With `spec`, a trained model's. The data is then only to score it, and nothing is learned."""

    def parts(self, parts: Mapping[Split, Part]) -> dict[Split, Part]:
        return {"test": parts["train"]} if self.spec else dict(parts)

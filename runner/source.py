"""What the runner asks of a data set."""

from collections.abc import Iterator
from typing import Any, Literal, Protocol

from numpy.typing import NDArray

from runner.spec import Spec

Split = Literal["train", "val", "test"]
Array = NDArray[Any]
Batch = dict[str, Array]
"""`inputs`, `targets`, and `index`, which is each example's place in the data set."""


class Stream(Protocol):
    def take(self, count: int) -> Batch:
        """The next `count` full batches, stacked along a new first axis."""


class Source(Protocol):
    spec: Spec
    digest: str
    """Changes whenever the examples do."""

    def size(self, split: Split) -> int: ...

    def stream(self, *, step: int, batch_size: int, seed: int) -> Stream:
        """Training batches from `step` on. Which examples a step gets depends only on the seed."""

    def batches(self, split: Split, batch_size: int) -> Iterator[Batch]:
        """Every example of a split once, in a fixed order. The last batch may be short."""


def steps_per_epoch(examples: int, batch_size: int) -> int:
    """An epoch shows every example, so its last batch is topped up from its first."""
    return -(-examples // batch_size)

"""What a source may be told of the run that it serves."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from runner.core.source import Split
from runner.core.spec import Spec, TargetKind

Part = TypeVar("Part")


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

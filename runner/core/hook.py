"""What a hook is, and what it is told."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from runner.core.status import Stop

if TYPE_CHECKING:
    import keras


@dataclass
class Report:
    """The state of a run at one step."""

    step: int
    """How many updates have been made."""
    model: "keras.Model"
    metrics: dict[str, float] = field(default_factory=dict)
    """What earlier hooks measured at this step. What a hook adds is recorded."""
    stop: Stop | None = None
    folder: Path = field(default_factory=Path)
    """For a hook's own files, which become the run's artifacts."""
    first_step: int = 0
    """How many of those updates a script's earlier calls of `fit` made."""

    @property
    def stage_step(self) -> int:
        """The step from which epochs, intervals and schedules are counted."""
        return self.step - self.first_step

    @property
    def is_last(self) -> bool:
        """Training is complete at this step. A pause or an interruption does not make it so."""
        return self.stop is not None and self.stop.status.is_success


class Hook(Protocol):
    """A function will do. One that must remember is a class with `get_state` and `set_state`."""

    def __call__(self, report: Report, /) -> Stop | None: ...

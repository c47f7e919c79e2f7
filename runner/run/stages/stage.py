"""What a script's run asks of a stage, and what it tells one."""

from dataclasses import dataclass
from typing import Protocol

from runner.core.state import State
from runner.core.status import Stop
from runner.store.checkpoints import Checkpoint
from runner.store.folder import Folder
from runner.store.journal import Journal
from runner.store.result import Best, Result


@dataclass(frozen=True)
class StageStart:
    """Where a call of `fit` stands in its run, and what an earlier start left of it."""

    folder: Folder
    journal: Journal
    number: int
    first_step: int
    checkpoint: Checkpoint | None = None
    ending: State | None = None

    @property
    def pinned(self) -> State:
        """What the engine decided when it began the stage, if it has."""
        state = self.checkpoint.state if self.checkpoint else self.ending or {}
        return dict(state.get("stage", {}).get("pinned", {}))


class Stage(Protocol):
    """Training on our engine, under Keras's `fit`, or in the script's own loop."""

    has_checkpoints: bool

    @property
    def step(self) -> int: ...

    @property
    def best(self) -> Best:
        """Its objective so far."""

    def adopt_weights(self) -> None:
        """The script has ended. Take the model as it is now, and have `best` describe that."""

    def finish(self, stop: Stop, best: Best) -> Result:
        """End the run, with this stage's model."""

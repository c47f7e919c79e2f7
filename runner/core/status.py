"""How a run or a sweep stands, and why it ended."""

from dataclasses import dataclass
from enum import StrEnum

from runner.errors import ReasonCode


class Status(StrEnum):
    RUNNING = "running"
    FINISHED = "finished"
    STOPPED_EARLY = "stopped_early"
    PAUSED = "paused"
    PRUNED = "pruned"
    INTERRUPTED = "interrupted"
    DIVERGED = "diverged"
    FAILED = "failed"

    @property
    def is_success(self) -> bool:
        """Training went as far as it should, so its score can be compared with others."""
        return self in (Status.FINISHED, Status.STOPPED_EARLY)

    @property
    def is_final(self) -> bool:
        """Resuming with the same settings would train no further."""
        return self.is_success or self in (Status.PRUNED, Status.DIVERGED)


@dataclass(frozen=True)
class Stop:
    """What a hook returns to end the run."""

    reason: str
    status: Status = Status.STOPPED_EARLY
    exit_code: int = 0
    reason_code: ReasonCode | None = None


EXIT_FAILED = 1
EXIT_DIVERGED = 5
EXIT_RUN_AGAIN = 75

"""What the parent asks of a worker, and what comes back."""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from runner.config.tree import Tree
from runner.core.status import Status, Stop
from runner.errors import ReasonCode

AT_A_RUNG = Stop("it waits to be promoted", Status.PAUSED, reason_code=ReasonCode.NOT_PROMOTED)
NEVER_PROMOTED = Stop(
    "it was behind the other trials, and was never promoted",
    Status.PRUNED,
    reason_code=ReasonCode.NOT_PROMOTED,
)

# In the trial's folder, since that is all that a job on a cluster shares with its parent.
_WARNINGS = "warnings.jsonl"
_CANCELLED = "cancel.request"


def record_warning(folder: Path, message: str) -> None:
    with suppress(OSError):
        (folder / _WARNINGS).touch(0o600)  # They can quote the data.
        with (folder / _WARNINGS).open("a") as file:
            file.write(json.dumps(message) + "\n")


def read_warnings(folder: Path) -> list[str]:
    messages = []
    with suppress(OSError):
        for line in (folder / _WARNINGS).read_bytes().splitlines():
            with suppress(ValueError):  # It is still being written, or was cut short.
                messages.append(str(json.loads(line)))
    return messages


@dataclass(frozen=True)
class Train:
    """Run a trial's folder to its end, from wherever it stands."""

    folder: Path
    waits_for_verdicts: bool = False
    """After each evaluation, wait until the parent has had the chance to prune."""

    @property
    def is_cancelled(self) -> bool:
        """Whether its process is to be ended, by whichever pool has it."""
        return (self.folder / _CANCELLED).exists()

    def cancel(self) -> None:
        (self.folder / _CANCELLED).touch()

    def reinstate(self) -> None:
        (self.folder / _CANCELLED).unlink(missing_ok=True)


@dataclass(frozen=True)
class Check:
    """Build a config, and write nothing. The worker keeps what it has built."""

    tree: Tree
    code: Path | None
    is_new: bool
    """A sweep that is resumed may no longer need its `train.init_from`."""
    sharing: int = 1
    """As for its trial, so that the engine that is built here is the one that the trial needs."""
    reads_validation: bool = False
    """Whether to tell which examples it validates on, which takes a pass over them."""


@dataclass(frozen=True)
class Evaluated:
    """A trial is waiting for its verdict."""


@dataclass(frozen=True)
class Done:
    is_reusable: bool = False
    data_digest: str | None = None
    data_pins: Tree | None = None
    used: Tree | None = None
    """What the user's code supplied to the config that was checked."""
    warnings: tuple[str, ...] = ()
    bytes: int = 0
    """The memory that a worker should need to train the config that was checked."""
    structure: str | None = None
    """A digest of what the checked model is made of, if that is known."""
    validation: dict[str, str] = field(default_factory=dict)
    """What its validation scores would measure, as `describe_validation` gives it."""
    examples: int = 0
    """Those for training and validation."""
    input_values: int = 0
    """The size of one example's inputs."""
    weights: int = 0
    problems: tuple[str, ...] = ()
    is_disk_full: bool = False
    exit_code: int = 0
    imported: tuple[str, ...] = ()
    """The modules that a script's trial had to import, which the next should find ready."""


@dataclass(frozen=True)
class Declined:
    """The job needs a new process. It has not been touched."""


@dataclass(frozen=True)
class Died:
    """The worker ended without an answer."""

    reason: str
    signal: int | None = None


SECONDS_TO_ANSWER = 5
"""How long a job has, once it is told to stop or the deadline has passed."""

Job = Train | Check
Answer = Evaluated | Done | Died

"""How a run or a sweep stands."""

from typing import Any

from pydantic import BaseModel, ConfigDict

from runner.config.objective import Objective
from runner.record.formats import FORMAT
from runner.status import Status


class Best(BaseModel):
    """The step of the best weights, and the objective there."""

    model_config = ConfigDict(frozen=True)
    step: int | None = None
    value: float | None = None


class Result(BaseModel):
    """The contents of `result.json`."""

    model_config = ConfigDict(frozen=True, extra="allow")

    format: int = FORMAT
    id: str
    name: str
    status: Status = Status.RUNNING
    reason: str = ""
    exit_code: int = 0
    step: int = 0
    steps: int | None = None
    """The run's full length."""
    overrides: list[str]
    objective: Objective
    metrics: dict[str, float | None] = {}
    """The last value of each. One that is not finite is None."""
    best: Best = Best()
    weights_sha256: str | None = None
    exact: bool = True
    """False once a resume could not promise the bits of an unbroken run."""
    created: float
    updated: float


class Winner(BaseModel):
    """The best config of a sweep, and the trial that scored best with it."""

    model_config = ConfigDict(frozen=True)
    trial: int
    settings: dict[str, Any]


class SweepState(Result):
    """The contents of `sweep.json`. Its steps are trials, and its best is a mean over seeds."""

    counts: dict[Status, int] = {}
    winner: Winner | None = None

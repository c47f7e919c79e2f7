"""How a run or a sweep stands."""

import time
from collections.abc import Sequence
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, ConfigDict

from runner.config.objective import Objective
from runner.config.settings import Settings
from runner.core.status import Status
from runner.errors import ReasonCode
from runner.store.formats import FORMAT
from runner.utils.redaction import redact, redact_overrides


class Best(BaseModel):
    """The step of the best weights, and the objective there."""

    model_config = ConfigDict(frozen=True)
    step: int | None = None
    value: float | None = None


class BaselineVerdict(BaseModel):
    """What the `baseline/…` metrics are the scores of, and where the model is no better."""

    model_config = ConfigDict(frozen=True)
    name: str
    unbeaten: list[str]
    """The splits on which the model does not beat it by more than chance."""


class Result(BaseModel):
    """The contents of `result.json`."""

    model_config = ConfigDict(frozen=True, extra="allow")

    format: int = FORMAT
    id: str
    name: str
    status: Status = Status.RUNNING
    reason: Annotated[str, AfterValidator(lambda text: redact(text))] = ""
    reason_code: ReasonCode | None = None
    exit_code: int = 0
    step: int = 0
    steps: int | None = None
    """The run's full length."""
    overrides: Annotated[list[str], AfterValidator(redact_overrides)]
    objective: Objective
    metrics: dict[str, float | None] = {}
    """The last value of each metric. One that is not finite is None."""
    best: Best = Best()
    baseline: BaselineVerdict | None = None
    split_noise: list[float] = []
    """Of a trial that confirms a search: what `run.split_noise` measured for its best weights."""
    weights_sha256: str | None = None
    exact: bool = True
    """False once a resume could not promise results identical to an unbroken run's."""
    created: float
    updated: float
    idle: float = 0.0
    """The seconds between those two in which it was stopped, or waited to start."""

    @classmethod
    def new(cls, settings: Settings, id: str, overrides: Sequence[str]) -> Self:
        now = time.time()
        objective = settings.objective.first
        return cls(
            id=id,
            name=settings.name,
            overrides=list(overrides),
            objective=objective,
            created=now,
            updated=now,
        )


class Winner(BaseModel):
    """The best config of a sweep, and the trial that scored best with it."""

    model_config = ConfigDict(frozen=True)
    trial: int
    settings: dict[str, Any]


class Gain(BaseModel):
    """How much better a search's best other config is than the user's own, in the objective."""

    model_config = ConfigDict(frozen=True)
    is_real: bool | None = None
    """Whether luck cannot explain it. None without confirmation."""
    value: float | None = None
    low: float | None = None
    high: float | None = None
    """These two bound its 95% interval."""
    seeds: int = 0
    """The fresh seeds that measured it. With none, `value` is the search's own, and optimistic."""
    has_split_noise: bool = False
    """Whether the interval allows for the noise of the validation split."""
    baseline: float | None = None
    """What the user's config scored."""
    trial: int | None = None
    """The first trial of the other config."""


class SweepState(Result):
    """The contents of `sweep.json`. Its steps are trials, and its best is a mean over seeds."""

    counts: dict[Status, int] = {}
    winner: Winner | None = None
    gain: Gain = Gain()

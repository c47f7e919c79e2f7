"""The type and range of every setting. Defaults and meanings are in `conf/`."""

import math
import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from runner.config.objective import Objective
from runner.core.constraints import Count, CountOrZero, Fraction, NonNegative, Positive, Seed
from runner.errors import ConfigError

RESERVED_NAMES = ("last", "artifacts", "mlflow.db")
REFERENCES = {"train.init_from": "pinned.init_from", "distill.teacher": "pinned.teacher"}
"""The settings that name other weights, each with where its meaning is fixed."""

_LONGEST_NAME_BYTES = 200
_TRACKING_SCHEMES = ("http", "https", "sqlite", "postgresql", "mysql", "mssql", "databricks")


def _folder_name(text: str) -> str:
    if text in RESERVED_NAMES:
        raise ValueError("that word is reserved, so choose another")
    is_plain = text.isprintable() and not set(text) & set("/\\@") and text == text.strip()
    if not is_plain or text[:1] in ".-" or len(text.encode()) > _LONGEST_NAME_BYTES:
        raise ValueError(
            f"it names a folder, so use 1 to {_LONGEST_NAME_BYTES} characters, without / \\ or @, "
            "and start with a letter or a digit"
        )
    return text


def _tracking_uri(uri: str) -> str:
    scheme = re.split("[:+]", uri)[0]
    if scheme not in _TRACKING_SCHEMES or (scheme == "sqlite" and not uri.startswith("sqlite:///")):
        raise ValueError(
            "it should be a server (http://HOST:PORT) or a database (sqlite:///FILE, "
            "postgresql://…)"
        )
    return uri


def _registered_name(name: str) -> str:
    if not name.strip() or set(name) & set("/:") or name in (".", ".."):
        raise ValueError("MLflow takes a name that is not empty and has neither / nor :")
    return name


def _in_order(span: tuple[int, int]) -> tuple[int, int]:
    if span[0] > span[1]:
        raise ValueError("give the first step and then the last")
    return span


def _by_name(given: object) -> object:
    return (
        {str(index): each for index, each in enumerate(given)} if isinstance(given, list) else given
    )


Switch = Literal["auto", True, False]
DebugMode = Literal["eager", "numerics", "quick", "overfit"]
FolderName = Annotated[str, AfterValidator(_folder_name)]
_OneOrMore = BeforeValidator(lambda given: [given] if isinstance(given, str) else given)


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


class Target(Section):
    """A function or class by its import path. Keys that are not declared are its arguments."""

    model_config = ConfigDict(extra="allow")
    target: str = Field(alias="_target_")

    @property
    def arguments(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


class OptimizerSettings(Target):
    lr: Positive
    # Keras takes nonsense for these, and then trains to NaN or not at all.
    beta_1: Fraction | None = None
    beta_2: Fraction | None = None
    rho: Fraction | None = None
    momentum: Fraction | None = None
    epsilon: NonNegative | None = None
    initial_accumulator_value: NonNegative | None = None
    weight_decay: NonNegative | None = None
    clipnorm: Positive | None = None
    clipvalue: Positive | None = None
    global_clipnorm: Positive | None = None
    amsgrad: bool | None = None
    centered: bool | None = None
    nesterov: bool | None = None

    @property
    def arguments(self) -> dict[str, Any]:
        return self.model_dump(exclude_unset=True, exclude={"target", "lr"})


class DecaySettings(Target):
    warmup_steps: CountOrZero | None = None
    warmup_epochs: NonNegative | None = None


class BackendSettings(Target):
    precision: Literal["float32", "mixed_bfloat16", "mixed_float16"]
    xla: Switch
    threads: Count | None
    deterministic: Switch
    fast_paths: bool = True


class TrainSettings(Section):
    steps: Count | None
    epochs: Positive | None
    stop_at: Count | None
    max_minutes: Positive | None
    batch_size: Count
    micro_batches: Count
    l2: NonNegative
    clip_norm: Positive | None
    ema: Fraction | None
    trainable: Annotated[list[str], _OneOrMore] | None
    init_from: str | None
    log_every: Count
    eval_every: Count | None
    patience: Count | None
    export_to: str | None
    export_format: Literal["keras", "saved_model", "litert", "litert_int8", "archive"] | None

    def length(self, steps_per_epoch: int) -> int:
        return self.steps or math.ceil(round((self.epochs or 1) * steps_per_epoch, 6))


class DistillSettings(Section):
    teacher: str | None
    weight: NonNegative
    temperature: Positive


class CheckpointSettings(Section):
    every: Count | None
    every_minutes: Positive | None
    keep: Count
    keep_every_hours: Positive | None


class ObjectiveSettings(Section):
    metric: Annotated[list[str], _OneOrMore, Field(min_length=1)]
    mode: Annotated[list[Literal["auto", "min", "max"]], _OneOrMore]

    @property
    def all(self) -> list[Objective]:
        modes = self.mode * len(self.metric) if len(self.mode) == 1 else self.mode
        if len(modes) != len(self.metric):
            raise ConfigError("Give one objective.mode, or one for each objective.metric.")
        return list(map(Objective.of, self.metric, modes))

    @property
    def first(self) -> Objective:
        return self.all[0]


class SweepSettings(Section):
    method: Literal["grid", "random", "tpe"]
    space: dict[str, Any]
    workers: Count | None
    max_minutes: Positive | None
    trial_minutes: Positive | None
    max_failures: Count | None
    prune: Literal["asha", "median"] | None
    prune_after: Count
    keep_top: Count | None
    dry_run: bool
    # Each of these belongs to some methods only.
    zip: list[str] | list[list[str]] = Field(default_factory=list)
    trials: Count | None = None
    random_trials: CountOrZero = 0
    seed: Seed = 0

    @property
    def is_open_ended(self) -> bool:
        """A search whose whole budget is its time."""
        return self.method != "grid" and self.trials is None


class DiagnosticsSettings(Section):
    every: Count | None
    update_ratios: Switch
    gradient_norms: Switch
    histograms: Switch
    loss_averages: Switch
    throughput: Switch
    pictures: Switch
    tensorboard: bool
    profile: Annotated[tuple[Count, Count], AfterValidator(_in_order)] | None

    @classmethod
    def all_off(cls) -> Self:
        return cls.model_validate(
            dict.fromkeys(cls.model_fields, False) | {"every": None, "profile": None}
        )

    def settled(self, *, in_sweep: bool) -> Self:
        """With every `auto` turned into true or false."""
        autos = {name: not in_sweep for name, value in self if value == "auto"}
        if "histograms" in autos:
            autos["histograms"] = self.tensorboard
        return self.model_copy(update=autos)


class DebugSettings(Section):
    mode: DebugMode
    steps: Count | None = None


class HookSettings(Target):
    every: Count | None = None


class TrackingSettings(Section):
    uri: Annotated[str, AfterValidator(_tracking_uri)] | None
    mode: Literal["live", "offline"]
    tags: dict[str, Any]
    registered: Annotated[str, AfterValidator(_registered_name)] | None = Field(alias="register")


class Pinned(Section):
    """What was worked out when the run began, and must hold for it to repeat or resume exactly."""

    data_digest: str | None = None
    steps_per_epoch: int | None = None
    schedule_steps: int | None = None
    processor: str | None = None
    devices: str | None = None
    replicas: int | None = None
    precision: str | None = None
    libraries: str | None = None
    threads: int | None = None
    lanes: int | None = None
    deterministic: bool | None = None
    xla: bool | None = None
    environment: str | None = None
    data: dict[str, Any] | None = None
    """The source's own."""
    plan: dict[str, Any] | None = None
    """The learner's."""
    init_from: str | None = None
    teacher: str | None = None
    teacher_digest: str | None = None

    def stored(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True)


class Settings(Section):
    name: FolderName
    id: FolderName | None
    seed: Seed
    home: str
    train: TrainSettings
    checkpoint: CheckpointSettings
    objective: ObjectiveSettings
    tracking: TrackingSettings
    data: Target
    model: Target
    task: Target
    learner: Target
    distill: DistillSettings
    optimizer: OptimizerSettings
    decay: DecaySettings
    backend: BackendSettings
    diagnostics: DiagnosticsSettings
    hooks: Annotated[dict[str, HookSettings], BeforeValidator(_by_name)]
    debug: DebugSettings | None = None
    sweep: SweepSettings | None = None
    choices: dict[str, str | None]
    pinned: Pinned = Field(default_factory=Pinned)

    def debugs(self, *modes: DebugMode) -> bool:
        return self.debug is not None and self.debug.mode in modes

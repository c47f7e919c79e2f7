"""The type, range and marks of every setting. Defaults and meanings are in `conf/`.

To add a setting, declare its field here and give it a line in the YAML. `marks.py` lists the marks.
"""

import math
import re
from functools import cache
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from runner.config import arguments
from runner.config.marks import (
    Arguments,
    CheckedWith,
    Decides,
    Mark,
    NamesWeights,
    OtherUnit,
    declared_marks,
)
from runner.config.objective import Objective
from runner.core.constraints import Count, CountOrZero, Fraction, NonNegative, Positive, Seed
from runner.errors import ConfigError

RESERVED_NAMES = ("last", "artifacts", "mlflow.db")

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


def tracking_uri(uri: str) -> str:
    scheme = re.split("[:+]", uri)[0]
    if scheme not in _TRACKING_SCHEMES or (scheme == "sqlite" and not uri.startswith("sqlite:///")):
        raise ValueError(
            "it should be a server (http://HOST:PORT) or a database (sqlite:///FILE, "
            "postgresql://…)"
        )
    return uri


def _registered_name(name: str) -> str:
    if (
        not 0 < len(name.strip()) <= len(name) <= 256
        or set(name) & set("/:")
        or name in (".", "..")
    ):
        raise ValueError("MLflow takes a name of 1 to 256 characters that has neither / nor :")
    return name


def _in_order(span: tuple[int, int]) -> tuple[int, int]:
    if span[0] > span[1]:
        raise ValueError("give the first step and then the last")
    return span


def _auto_epochs(steps_per_epoch: int) -> int:
    """Four times the data gets twice the steps."""
    return min(max(round(400 / math.sqrt(steps_per_epoch)), 4), 100)


def _by_name(given: object) -> object:
    return (
        {str(index): hook for index, hook in enumerate(given)} if isinstance(given, list) else given
    )


Switch = Literal["auto", True, False]
DebugMode = Literal["eager", "numerics", "quick", "overfit"]
FolderName = Annotated[str, AfterValidator(_folder_name)]
_OneOrMore = BeforeValidator(lambda given: [given] if isinstance(given, str) else given)

_T = TypeVar("_T")
RunLength = Annotated[
    _T,
    Mark.RESUMABLE,
    Mark.OUTSIDE_GRAPH,
    CheckedWith("schedule"),
    Decides("schedule_steps"),
    Decides("xla"),
    Decides("batch_shards"),
]
StepPart = Annotated[_T, Decides("batch_shards"), Decides("xla")]
"""A section that decides what the training step computes, and so how it is best run."""


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


class Target(Section):
    """A function or class by its import path. Keys that are not declared are its arguments."""

    model_config = ConfigDict(extra="allow")
    target: str = Field(alias="_target_")

    @property
    def arguments(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


class ModelSettings(Target):
    embeds_columns: Annotated[bool, Decides("data_digest"), Decides("schedule_steps")] = False


class OptimizerSettings(Target):
    lr: Annotated[Positive, Mark.GRAPH_INPUT, Mark.CHECKED_WITHOUT_BUILD]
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
    warmup_steps: Annotated[CountOrZero | None, OtherUnit("warmup_epochs")] = None
    warmup_epochs: NonNegative | None = None


class BackendSettings(Target):
    precision: Literal["float32", "mixed_bfloat16", "mixed_float16"]
    xla: Switch
    threads: Count | None
    deterministic: Switch
    fast_paths: bool = True
    batch_shards: Switch = "auto"


class TrainSettings(Section):
    steps: Annotated[RunLength[Count | None], OtherUnit("epochs")]
    epochs: RunLength[Positive | Literal["auto"] | None]
    stop_at: Annotated[Count | None, Mark.RESUMABLE, Mark.OUTSIDE_GRAPH]
    max_minutes: Annotated[Positive | None, Mark.RESUMABLE, Mark.OUTSIDE_GRAPH]
    batch_size: Annotated[
        Count,
        Mark.YIELDS_TO_USERS_CODE,
        Mark.AFFECTS_EVERY_CHECK,
        Decides("schedule_steps"),
        Decides("batch_shards"),
    ]
    micro_batches: Annotated[Count, Decides("batch_shards")]
    l2: Annotated[NonNegative, Mark.OPTIONAL_GRAPH_INPUT, Mark.CHECKED_WITHOUT_BUILD]
    clip_norm: Annotated[Positive | None, Mark.OPTIONAL_GRAPH_INPUT, Mark.CHECKED_WITHOUT_BUILD]
    ema: Annotated[Fraction | None, Mark.OPTIONAL_GRAPH_INPUT, Mark.CHECKED_WITHOUT_BUILD]
    trainable: Annotated[list[str], _OneOrMore] | None
    init_from: Annotated[
        str | None, Mark.TEXT_OR_LIST, Mark.OUTSIDE_GRAPH, NamesWeights("init_from")
    ]
    log_every: Annotated[Count, Mark.RESUMABLE, Mark.OUTSIDE_GRAPH]
    eval_every: Annotated[Count | None, Mark.OUTSIDE_GRAPH]
    patience: Annotated[Count | None, Mark.OUTSIDE_GRAPH, CheckedWith("schedule")]
    export_to: Annotated[str | None, Mark.TEXT, Mark.PATH, Mark.RESUMABLE]
    export_format: Annotated[
        Literal["keras", "saved_model", "litert", "litert_int8", "archive"] | None, Mark.RESUMABLE
    ]

    def length(self, steps_per_epoch: int) -> int:
        epochs = _auto_epochs(steps_per_epoch) if self.epochs == "auto" else self.epochs
        return self.steps or math.ceil(round((epochs or 1) * steps_per_epoch, 6))


class DistillSettings(Section):
    teacher: Annotated[str | None, Mark.TEXT_OR_LIST, NamesWeights("teacher")]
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
    space: Annotated[dict[str, Any], Mark.OPEN_MAPPING, Mark.RESUMABLE]
    when: Annotated[dict[str, Any], Mark.OPEN_MAPPING]
    earlier: Annotated[str | None, Mark.TEXT] = Field(alias="from")
    around: Annotated[list[str], _OneOrMore]
    budget: Annotated[Positive | None, Mark.RESUMABLE]
    confirm: Annotated[CountOrZero | Literal["auto"] | None, Mark.RESUMABLE]
    workers: Annotated[Count | None, Mark.RESUMABLE]
    max_minutes: Annotated[Positive | None, Mark.RESUMABLE]
    trial_minutes: Annotated[Positive | None, Mark.RESUMABLE]
    max_failures: Annotated[Count | None, Mark.RESUMABLE]
    prune: Literal["asha", "median"] | None
    prune_after: Count
    keep_top: Annotated[Count | None, Mark.RESUMABLE]
    dry_run: Annotated[bool, Mark.RESUMABLE]
    # Only some methods have these.
    zip: Annotated[list[str] | list[list[str]], Mark.RESUMABLE] = Field(default_factory=list)
    trials: Annotated[Count | None, Mark.RESUMABLE] = None
    random_trials: CountOrZero = 0
    seed: Seed = 0

    @property
    def is_open_ended(self) -> bool:
        """A search that only its budget or its deadline ends."""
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

    def resolve_auto(self, *, in_sweep: bool) -> Self:
        """A copy with every `auto` turned into true or false."""
        autos = {name: not in_sweep for name, value in self if value == "auto"}
        if "histograms" in autos:
            autos["histograms"] = self.tensorboard
        return self.model_copy(update=autos)


class DebugSettings(Section):
    mode: DebugMode
    steps: Count | None = None


class HookSettings(Target):
    every: Count | None = None


def _inner_path(pattern: str) -> str:
    parts = PurePosixPath(pattern).parts
    is_malformed = any("**" in part and part != "**" for part in parts)
    if not parts or is_malformed or any(part.startswith(("/", ".", "~")) for part in parts):
        raise ValueError("must be a path inside the working folder or the run's, and not hidden")
    return pattern


class TrackingSettings(Section):
    uri: Annotated[Annotated[str, AfterValidator(tracking_uri)] | None, Mark.TEXT]
    mode: Literal["live", "offline"]
    tags: Annotated[dict[str, Any], Mark.OPEN_MAPPING, Mark.TEXT]
    files: list[Annotated[str, AfterValidator(_inner_path)]]
    registered: Annotated[Annotated[str, AfterValidator(_registered_name)] | None, Mark.TEXT] = (
        Field(alias="register")
    )


class ScriptSettings(Section):
    """A script that is the whole run. Keys that are not declared are its own settings."""

    model_config = ConfigDict(extra="allow")
    file: Annotated[str, Mark.TEXT] = Field(alias="_file_")
    """It is relative to `folder`, if it is inside that."""
    folder: Annotated[str, Mark.TEXT, Mark.PATH, Mark.RESUMABLE] = Field(alias="_folder_")
    args: list[str] = Field(alias="_args_")
    groups: dict[str, str | None] = Field(alias="_groups_", default_factory=dict)
    """The option of each group of its own Hydra config."""

    @property
    def values(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


# A config may come from a server, so its pins can reach no other setting.
_Migrated = Literal["data.scale", "data.split_by", "task", "pinned.given"]


class Pinned(Section):
    """What was worked out when the run began, and must hold for it to repeat or resume exactly."""

    given: list[str] = Field(default_factory=list)
    """The groups and keys that were set on purpose, of those that the user's code may supply."""
    used: dict[str, Any] = Field(default_factory=dict)
    """What the user's code supplied, such as a compiled optimizer's settings, by dotted name."""
    data_digest: str | None = None
    steps_per_epoch: int | None = None
    schedule_steps: int | None = None
    processor: str | None = None
    devices: str | None = None
    replicas: int | None = None
    precision: str | None = None
    libraries: str | None = None
    threads: int | None = None
    batch_shards: int | None = None
    deterministic: bool | None = None
    xla: bool | None = None
    environment: str | None = None
    data: dict[str, Any] | None = None
    """What the data source has pinned."""
    plan: dict[str, Any] | None = None
    """What the learner has pinned."""
    script: dict[str, Any] | None = None
    """The types of a script's settings, and the files of its Hydra config."""
    init_from: str | None = None
    teacher: str | None = None
    teacher_digest: str | None = None
    members: int | None = None
    """How many trials an ensemble averages. Its other settings are those of the first."""
    earlier_defaults: dict[_Migrated, Any] | None = None
    """Set by `store.migrate`: the settings that say what an earlier release's defaults meant."""
    corrected: str | None = None
    """Set by `store.migrate`: why today's code cannot continue the run exactly."""

    def to_stored(self) -> dict[str, Any]:
        empty = {name for name in ("given", "used") if not getattr(self, name)}
        return self.model_dump(exclude_none=True, exclude=empty)


class Settings(Section):
    name: Annotated[FolderName, Mark.TEXT, Mark.OUTSIDE_GRAPH, Mark.SWEEP_WIDE]
    id: Annotated[FolderName | None, Mark.TEXT, Mark.OUTSIDE_GRAPH, Mark.SWEEP_WIDE]
    seed: Annotated[Seed, Mark.GRAPH_INPUT, Mark.CHECKED_WITHOUT_BUILD, Decides("plan")]
    home: Annotated[str, Mark.TEXT, Mark.PATH, Mark.RESUMABLE, Mark.OUTSIDE_GRAPH, Mark.SWEEP_WIDE]
    train: Annotated[TrainSettings, Decides("plan")]
    checkpoint: Annotated[CheckpointSettings, Mark.RESUMABLE, Mark.OUTSIDE_GRAPH]
    objective: Annotated[ObjectiveSettings, Mark.OUTSIDE_GRAPH, Mark.SWEEP_WIDE]
    tracking: Annotated[TrackingSettings, Mark.RESUMABLE, Mark.OUTSIDE_GRAPH, Mark.SWEEP_WIDE]
    data: Annotated[
        Target,
        Arguments(arguments.DataArguments),
        Mark.AFFECTS_EVERY_CHECK,
        Decides("data"),
        Decides("data_digest"),
        Decides("plan"),
        Decides("schedule_steps"),
    ]
    model: Annotated[StepPart[ModelSettings], Arguments(arguments.ModelArguments), Decides("plan")]
    task: Annotated[StepPart[Target], Arguments(arguments.TaskArguments), Mark.YIELDS_TO_USERS_CODE]
    learner: Annotated[StepPart[Target], Arguments(arguments.LearnerArguments), Decides("plan")]
    distill: StepPart[DistillSettings]
    optimizer: Annotated[OptimizerSettings, Mark.YIELDS_TO_USERS_CODE, CheckedWith("optimizer")]
    decay: Annotated[
        DecaySettings,
        Arguments(arguments.DecayArguments),
        Mark.GRAPH_INPUT,
        Mark.YIELDS_TO_USERS_CODE,
        CheckedWith("schedule"),
    ]
    backend: Annotated[
        StepPart[BackendSettings],
        Arguments(arguments.BackendArguments),
        Mark.RESUMABLE,
        Decides("threads"),
    ]
    diagnostics: Annotated[DiagnosticsSettings, Mark.RESUMABLE, Mark.OUTSIDE_GRAPH]
    hooks: Annotated[
        dict[str, HookSettings],
        BeforeValidator(_by_name),
        Mark.OPEN_MAPPING,
        Mark.OUTSIDE_GRAPH,
        CheckedWith("hooks"),
    ]
    script: ScriptSettings | None = None
    debug: DebugSettings | None = None
    sweep: Annotated[SweepSettings | None, Mark.SWEEP_WIDE] = None
    choices: Annotated[dict[str, str | None], Mark.CHECKED_WITHOUT_BUILD]
    pinned: Annotated[Pinned, Mark.RESUMABLE, Mark.OUTSIDE_GRAPH, Mark.CHECKED_WITHOUT_BUILD] = (
        Field(default_factory=Pinned)
    )

    def debugs(self, *modes: DebugMode) -> bool:
        return self.debug is not None and self.debug.mode in modes


_MARKS = tuple(declared_marks(Settings))
_GROUPS = {
    name
    for name, field in Settings.model_fields.items()
    if isinstance(field.annotation, type) and issubclass(field.annotation, Target)
}


@cache
def keys_with(*marks: object) -> tuple[str, ...]:
    """The keys that have any of these marks. A `Mark` on a group also covers its choice."""
    found = [(key, mark) for key, mark in _MARKS if mark in marks]
    choices = [f"choices.{key}" for key, mark in found if key in _GROUPS and isinstance(mark, Mark)]
    return (*(key for key, _ in found), *choices)


def marks_of_type(kind: type[_T]) -> list[tuple[str, _T]]:
    """Each mark of a kind that holds a value, with the key of its setting."""
    return [(key, mark) for key, mark in _MARKS if isinstance(mark, kind)]


REFERENCES = {key: f"pinned.{mark.pin}" for key, mark in marks_of_type(NamesWeights)}
"""The settings that name other weights, each with the key of its pin."""

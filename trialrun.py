"""A configuration-driven experiment runner for TensorFlow. This module is all that is public."""

from runner.api import RunResult, SweepResult, load, run, sweep
from runner.artifacts.model import Model
from runner.core.hook import Hook, Report
from runner.core.source import ModelNeeds, Source, SourceExtras
from runner.core.spec import Field, Spec
from runner.core.status import Status, Stop
from runner.core.task import Prediction, Task, TaskExtras
from runner.errors import ConfigError, DataError, TrialrunError, WeightsError
from runner.store.result import Best

__all__ = [
    "Best",
    "ConfigError",
    "DataError",
    "Field",
    "Hook",
    "Model",
    "ModelNeeds",
    "Prediction",
    "Report",
    "RunResult",
    "Source",
    "SourceExtras",
    "Spec",
    "Status",
    "Stop",
    "SweepResult",
    "Task",
    "TaskExtras",
    "TrialrunError",
    "WeightsError",
    "load",
    "run",
    "sweep",
]

"""A configuration-driven experiment runner for TensorFlow. This module is all that is public."""

from runner.api import RunResult, SweepResult, run, sweep
from runner.errors import ConfigError, DataError, TrialrunError, WeightsError
from runner.hook import Hook, Report
from runner.model import Model, load
from runner.record.result import Best
from runner.source import Source
from runner.spec import Spec
from runner.status import Status, Stop
from runner.tasks.task import Prediction, Task

__all__ = [
    "Best",
    "ConfigError",
    "DataError",
    "Hook",
    "Model",
    "Prediction",
    "Report",
    "RunResult",
    "Source",
    "Spec",
    "Status",
    "Stop",
    "SweepResult",
    "Task",
    "TrialrunError",
    "WeightsError",
    "load",
    "run",
    "sweep",
]

"""A configuration-driven experiment runner for TensorFlow. This module is all that is public."""

from runner.api import Model, RunResult, SweepResult, load, run, sweep
from runner.core.hook import Hook, Report
from runner.core.source import Source
from runner.core.spec import Spec
from runner.core.status import Status, Stop
from runner.core.task import Prediction, Task
from runner.errors import ConfigError, DataError, TrialrunError, WeightsError
from runner.store.result import Best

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

"""A configuration-driven experiment runner for TensorFlow. This module is all that is public."""

from runner.api import RunResult, SweepResult, run, sweep
from runner.errors import ConfigError, DataError, TrialrunError, WeightsError
from runner.hook import Hook, Report
from runner.record.result import Best
from runner.spec import Spec
from runner.status import Status, Stop

__all__ = [
    "Best",
    "ConfigError",
    "DataError",
    "Hook",
    "Report",
    "RunResult",
    "Spec",
    "Status",
    "Stop",
    "SweepResult",
    "TrialrunError",
    "WeightsError",
    "run",
    "sweep",
]

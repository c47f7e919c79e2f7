"""Q-learning: playing a Gymnasium environment, and learning from a replay memory."""

from pathlib import Path
from typing import Any

from runner.core.workload import Workload
from runner.errors import ConfigError

WORKLOAD = Workload(
    tasks={"actions": "runner.workloads.q_learning.task.QLearning"},
    decoders={"actions": "runner.workloads.q_learning.predicting.ActionDecoder"},
    objectives={"gym": "val/return"},  # The loss is lowest before anything is learned.
    other_data={"gym": "runner.workloads.q_learning.refuse_other_data"},
)


def refuse_other_data(trained: dict[str, Any], path: Path) -> dict[str, Any]:
    raise ConfigError("A Q-learner is scored on episodes of its environment. Leave out --data.")

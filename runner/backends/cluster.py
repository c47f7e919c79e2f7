"""This process's rank among a run's workers, as its environment tells. It needs no TensorFlow."""

import json
import os
import re
from dataclasses import dataclass

from runner.errors import ConfigError

_JOBS = ("chief", "worker")
_SLURM_TASK_COUNTS = re.compile(r"(\d+)(?:\(x(\d+)\))?")  # As in 4(x2),3.


@dataclass(frozen=True)
class Membership:
    rank: int
    size: int
    uses_slurm: bool = False


def membership() -> Membership:
    if text := os.environ.get("TF_CONFIG"):
        return _from_tf_config(text)
    if tasks := os.environ.get("SLURM_STEP_NUM_TASKS"):
        return Membership(int(os.environ["SLURM_PROCID"]), int(tasks), uses_slurm=True)
    raise ConfigError(
        "backend=multi_worker found neither $TF_CONFIG nor a Slurm step. Set $TF_CONFIG on each "
        "worker, start them with srun, or try it here with backend.local_workers=2."
    )


def place_on_node() -> tuple[int, int]:
    """This Slurm task's index among those that see the same GPUs, and how many those are."""
    variable = os.environ.get
    counts = [
        int(tasks)
        for tasks, nodes in _SLURM_TASK_COUNTS.findall(variable("SLURM_STEP_TASKS_PER_NODE", ""))
        for _ in range(int(nodes or 1))
    ]
    node = int(variable("SLURM_NODEID", 0))
    if node >= len(counts) or _slurm_binds_gpus():
        return 0, 1
    return int(variable("SLURM_LOCALID", variable("SLURM_PROCID", 0))) % counts[node], counts[node]


def _slurm_binds_gpus() -> bool:
    """Whether Slurm itself shows each task only its own GPUs."""
    variable = os.environ.get
    if (
        binding := variable("SLURM_GPU_BIND")
        or variable("SLURM_TRES_BIND", "").partition("gpu:")[2]
    ):
        return "none" not in binding
    return "SLURM_GPUS_PER_TASK" in os.environ or "gpu" in variable("SLURM_TRES_PER_TASK", "")


def _from_tf_config(text: str) -> Membership:
    try:
        config = json.loads(text)
        members = [
            (job, index) for job in _JOBS for index, _ in enumerate(config["cluster"].get(job, []))
        ]
        return Membership(
            members.index((config["task"]["type"], int(config["task"]["index"]))), len(members)
        )
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ConfigError(
            "$TF_CONFIG does not name this process as a chief or a worker of its cluster. It "
            f"should look like {tf_config(['HOST:PORT', 'HOST:PORT'], 0)}"
        ) from error


def tf_config(addresses: list[str], rank: int) -> str:
    return json.dumps({"cluster": {"worker": addresses}, "task": {"type": "worker", "index": rank}})

"""This process's rank among a run's workers, as its environment tells. It needs no TensorFlow."""

import json
import os
from dataclasses import dataclass

from runner.errors import ConfigError

_JOBS = ("chief", "worker")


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

"""Dividing this machine's cores, memory and GPUs among a sweep's workers."""

import os
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass

from runner.config.settings import Settings
from runner.utils.machine import available_cores, memory_limit
from runner.utils.terminal import format_count, warn
from runner.workers.pool import Pool

_NVIDIA_SMI_SECONDS = 20
# The sweep's own process, its MLflow mirror, and the libraries that all workers share.
_BYTES_BESIDE_THE_WORKERS = 1 << 30


@dataclass(frozen=True)
class Shares:
    workers: int
    threads: int
    gpus: Sequence[str]
    """The GPUs to hand out, one for each worker."""
    room: int | None = None
    """How many workers fit in memory, if that is fewer than were wanted."""

    @property
    def description(self) -> str:
        text = f"{self.workers}, with {format_count(self.threads, 'thread')} each"
        text += f", on {format_count(len(self.gpus[: self.workers]), 'GPU')}" if self.gpus else ""
        return text + (f" (memory has room for about {self.room})" if self.room else "")


def share_machine(
    settings: Settings, asked: int | None, trials: int | None, gpus: Sequence[str], bytes_each: int
) -> Shares:
    """`bytes_each` is the memory that a worker is expected to need, or 0 if that is not known."""
    if gpus and _picks_its_own_gpus(settings):
        gpus, asked = [], asked or 1
    cores, threads = available_cores(), settings.backend.threads
    wanted = asked or len(gpus) or max(1, cores // (threads or 1))
    wanted = min(wanted, trials or wanted)
    spare = memory_limit() - _BYTES_BESIDE_THE_WORKERS
    room = max(1, spare // bytes_each) if bytes_each else wanted
    workers = wanted if asked else min(wanted, room)
    threads = threads or max(1, cores // workers)
    return Shares(workers, threads, gpus, room if room < wanted else None)


def _picks_its_own_gpus(settings: Settings) -> bool:
    uses_several = settings.choices.get("backend") in ("mirrored", "multi_worker")
    return uses_several or bool(settings.backend.arguments.get("device"))


def listed_gpus(settings: Settings) -> list[str]:
    """As $CUDA_VISIBLE_DEVICES would name them. This needs no TensorFlow."""
    if settings.choices.get("backend") == "cpu":
        return []
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [gpu for gpu in listed.split(",") if gpu and gpu != "-1"]
    try:
        query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
        done = subprocess.run(
            query, capture_output=True, text=True, check=True, timeout=_NVIDIA_SMI_SECONDS
        )
    except (OSError, subprocess.SubprocessError):
        return []
    return done.stdout.split()


def usable_gpus(listed: Sequence[str], pool: Pool) -> list[str]:
    """Those that TensorFlow sees too. It misses them all if it lacks CUDA's libraries."""
    if not listed or (count := pool.count_gpus(listed)) >= len(listed):
        return list(listed)
    usable = [gpu for gpu in listed if count and pool.count_gpus([gpu])]
    warn(
        f"this machine lists {format_count(len(listed), 'GPU')}, but TensorFlow can use "
        f"{len(usable) or 'none, so the trials run on the CPU'}. Check the driver, and install "
        "CUDA's libraries with trialrun's extra: pip install '.[gpu]'"
    )
    return usable

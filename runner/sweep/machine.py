"""Sharing this machine out among a sweep's workers."""

import os
import subprocess
from dataclasses import dataclass

from runner.config.settings import Settings
from runner.utils.environment import available_cores

_NVIDIA_SMI_SECONDS = 20


@dataclass(frozen=True)
class Shares:
    workers: int
    threads: int
    gpus: list[str]
    """To be dealt out, one for each worker."""


def share_machine(settings: Settings, asked: int | None, trials: int | None) -> Shares:
    gpus = [] if settings.choices.get("backend") == "cpu" else _visible_gpus()
    if gpus and _picks_its_own_gpus(settings):
        gpus, asked = [], asked or 1
    cores = available_cores()
    workers = asked or len(gpus) or max(1, cores // (settings.backend.threads or 1))
    workers = min(workers, trials or workers)
    return Shares(workers, max(1, cores // workers), gpus)


def _picks_its_own_gpus(settings: Settings) -> bool:
    uses_several = settings.choices.get("backend") in ("mirrored", "multi_worker")
    return uses_several or bool(settings.backend.arguments.get("device"))


def _visible_gpus() -> list[str]:
    """Without TensorFlow, which the parent never imports."""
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

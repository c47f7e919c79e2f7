"""What one of Hydra's launchers runs for a trial, wherever it puts it.

The trial gets a worker of its own there, just as it would locally, so a crash or a hang is recorded
in the same way. Where the launcher keeps its processes, as Ray does, that worker stays warm.
"""

import os
import signal
from functools import cache
from pathlib import Path

from omegaconf import DictConfig

from runner.core.status import EXIT_FAILED, Status, Stop
from runner.run.jobs import Died, Train
from runner.store.folder import Folder
from runner.store.provenance import processor
from runner.sweep.pool import Pool
from runner.sweep.reuse import engine_key
from runner.utils.environment import available_cores, prepare_environment

FOLDER_KEY = "trial_folder"


def job(config: DictConfig) -> None:
    """Safe to run twice, as a requeued job or a resumed sweep may."""
    folder = Folder(Path(config[FOLDER_KEY]))
    sweep, is_wanted = folder.sweep, folder.result().status in (Status.RUNNING, Status.INTERRUPTED)
    if sweep is None or not is_wanted or folder.is_held or folder.is_requested("pause"):
        return
    prepare_environment()
    _pin_threads(folder)
    pool = _pool()
    pool.submit(
        Train(folder.path), engine_key(folder.config()), sweep.config().value("sweep.trial_minutes")
    )
    answer = pool.answer()
    # SIGTERM is how a scheduler takes a job away, which is no fault of the trial's.
    if isinstance(answer, Died) and answer.signal != signal.SIGTERM and not folder.is_held:
        folder.end(Stop(answer.reason, Status.FAILED, EXIT_FAILED))


@cache
def _pool() -> Pool:
    return Pool(1, gpus=[], modules=[])


def _pin_threads(folder: Folder) -> None:
    """Ray and Joblib give a job its share of a machine through this variable."""
    share, config = os.environ.get("OMP_NUM_THREADS", ""), folder.config()
    if config.tree.get("pinned", {}).get("threads") is None:
        threads = int(share) if share.isdigit() else available_cores()
        folder.write_config(
            config.updated({"pinned.threads": threads, "pinned.processor": processor()})
        )

"""Sending trials through one of Hydra's launchers: Ray, Submitit, Joblib or the basic one.

Such a launcher takes a batch and blocks until all of it is done, and one lost job loses it the
whole batch's results. So it runs in a thread, and what became of a trial is read from its folder.
"""

import hashlib
import os
import queue
import signal
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from hydra import version
from hydra.core.plugins import Plugins
from hydra.core.utils import JobStatus
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf, open_dict

from runner.config.compose import HYDRA_VERSION, Composer
from runner.config.hydra_internals import Callbacks
from runner.config.overrides import Override
from runner.core.status import EXIT_FAILED, Status, Stop
from runner.errors import ConfigError
from runner.store.folder import Folder
from runner.store.provenance import processor
from runner.usercode import from_python
from runner.utils.environment import our_root, prepare_environment
from runner.utils.files import PARTIAL, replacing
from runner.utils.machine import available_cores
from runner.utils.redaction import redact_values
from runner.utils.terminal import log, say
from runner.workers.jobs import Answer, Died, Done, Evaluated, Job, Train
from runner.workers.launchers import CacheAffinity, LauncherChoice
from runner.workers.pool import Pool

_MOST_STALLED_ATTEMPTS = 3
_SECONDS_TO_RETURN = 30
_POLLS_FOR_A_CANCELLED_JOB = 8

FOLDER_KEY = "trial_folder"
_PASSED_KEY = "passed_file"

_pools: dict[bytes, Pool] = {}
"""A job's process keeps one worker for its next job, by the digest of the objects that it has."""


@dataclass
class _Sent:
    job: Train
    is_waiting: bool = True
    """Whether it waits for the next batch."""
    has_started: bool = False
    checkpoints: Sequence[int] = ()
    """The steps of its checkpoints when it was last sent."""
    stalled_attempts: int = 0
    cancelled_polls: int = 0

    @property
    def folder(self) -> Folder:
        return Folder(self.job.folder)


class HydraLauncher:
    def __init__(self, choice: LauncherChoice, sweep: Path, size: int) -> None:
        if redact_values(choice.settings) != choice.settings:
            raise ConfigError(
                "The launcher's settings hold a secret, which would be written to its scripts. "
                "Let the jobs inherit it from the environment."
            )
        self._size, self._scratch = size, sweep / "launcher"
        # Jobs share only the sweep's folder. By this name, a resume clears what a kill has left.
        self._passed_file = self._scratch / f"{PARTIAL}passed"
        self._passed = from_python.pack_objects()
        self._sent: list[_Sent] = []
        self._batches: queue.Queue[list[list[str]]] = queue.Queue()
        self._idle = threading.Event()
        self._idle.set()
        self._last_error = "its job was lost"
        self._any_has_started = False
        """Whether a job of the latest batch has started. If not, the launcher is at fault."""
        self._is_stopping = False
        # A job is unpickled in a process that knows nothing of a checkout.
        paths = [*os.environ.get("PYTHONPATH", "").split(os.pathsep), str(our_root())]
        os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(filter(None, paths)))

        version.setbase(HYDRA_VERSION)  # The launcher reads it for as long as it runs.
        composer = Composer()
        where = [str(Override("hydra.sweep.dir", str(self._scratch))), "hydra.sweep.subdir=."]
        config = composer.loader.load_configuration(composer.config_name, where, RunMode.MULTIRUN)
        with open_dict(config):
            config.hydra.launcher = OmegaConf.create(choice.settings)
        try:
            self._launcher = Plugins.instance().instantiate_launcher(
                hydra_context=HydraContext(composer.loader, Callbacks()),
                task_function=job,
                config=config,
            )
        except Exception as error:
            raise ConfigError(f"hydra/launcher={choice.name} cannot be used: {error}") from error

    def __enter__(self) -> Self:
        # One thread for all the batches: Ray's processes die with the thread that started them.
        threading.Thread(target=self._launch_batches, daemon=True).start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._passed_file.unlink(missing_ok=True)
        if not self._is_stopping and self._idle.wait(_SECONDS_TO_RETURN):
            for pickle in self._scratch.rglob("*.pkl"):  # Submitit's messages to its jobs.
                pickle.unlink(missing_ok=True)

    @property
    def has_room(self) -> bool:
        # Filling up only between batches lets a search draw with the last one's results in hand.
        is_between = self._idle.is_set() or all(sent.is_waiting for sent in self._sent)
        return is_between and len(self._sent) < self._size

    def affinity(self, key: str) -> CacheAffinity:
        """Only Hydra's launcher knows where a job will land."""
        return CacheAffinity.NONE

    def submit(self, job: Job, key: str, minutes: float | None) -> None:
        """The job reads `minutes` from the folders."""
        assert isinstance(job, Train)
        sent = _Sent(job)
        sent.is_waiting = not sent.folder.is_held  # Or else an earlier parent's job is adopted.
        self._sent.append(sent)

    def answers(self, timeout: float) -> Sequence[tuple[Job, Answer]]:
        waiting = [sent for sent in self._sent if sent.is_waiting]
        waiting = [sent for sent in waiting if not sent.folder.is_requested("pause")]
        if waiting and self._idle.is_set():
            self._launch(waiting)
        time.sleep(timeout)
        is_launching = not self._idle.is_set()  # Before the folders, or a job could end unseen.
        news = [(sent, self._poll(sent, is_launching)) for sent in self._sent]
        self._sent = [sent for sent, answer in news if not isinstance(answer, Done | Died)]
        return [(sent.job, answer) for sent, answer in news if answer]

    def release(self, job: Job) -> None:
        """A trial on another machine does not wait for its verdict."""

    def interrupt(self, number: int) -> None:
        self._is_stopping = True
        for sent in self._sent:
            sent.folder.request("pause")

    def _poll(self, sent: _Sent, is_launching: bool) -> Answer | None:
        folder = sent.folder
        if folder.is_held:
            sent.has_started = self._any_has_started = True
            sent.cancelled_polls += sent.job.is_cancelled
            if sent.cancelled_polls <= _POLLS_FOR_A_CANCELLED_JOB:  # Or its machine is stuck.
                return Evaluated()
        if folder.result().status not in (Status.RUNNING, Status.INTERRUPTED):
            self._any_has_started = True
            return Done()
        if folder.is_requested("pause"):
            self._is_stopping = True  # Its job may be queued, and is not worth waiting for.
            return Died("it did not answer")
        if is_launching or sent.is_waiting:
            return None
        # A launcher gives up at its first lost job, when the others may still be queued. Those
        # are sent again too, at no charge: of two jobs for one trial, the later does nothing.
        if sent.checkpoints != folder.checkpoints.steps():
            sent.stalled_attempts = 0
        elif sent.has_started or not self._any_has_started:
            sent.stalled_attempts += 1
        if sent.stalled_attempts >= _MOST_STALLED_ATTEMPTS:
            return Died(self._last_error)
        if sent.has_started:
            say(f"The job of {folder.ref} was lost. It will go on from its last checkpoint.")
        sent.is_waiting = True
        return None

    def _launch(self, batch: list[_Sent]) -> None:
        for sent in batch:
            sent.is_waiting = sent.has_started = False
            sent.checkpoints = sent.folder.checkpoints.steps()
        self._any_has_started = False
        self._idle.clear()
        shared = []
        if self._passed:
            self._write_passed()
            shared.append(str(Override(_PASSED_KEY, str(self._passed_file), "+")))
        folders = (str(sent.job.folder) for sent in batch)
        self._batches.put([[str(Override(FOLDER_KEY, folder, "+")), *shared] for folder in folders])

    def _write_passed(self) -> None:
        if not self._passed_file.exists():
            self._scratch.mkdir(exist_ok=True)
            with replacing(self._passed_file) as scratch:
                scratch.touch(0o600, exist_ok=False)
                scratch.write_bytes(self._passed)

    def _launch_batches(self) -> None:
        launched = 0
        while jobs := self._batches.get():
            try:
                for returned in self._launcher.launch(jobs, launched):
                    if returned.status is JobStatus.FAILED:
                        _ = returned.return_value  # Reading it raises the job's error.
            except Exception as error:
                log(f"The launcher reported: {error}")
                self._last_error = f"its job was lost: {' '.join(str(error).split())[:300]}"
            launched += len(jobs)
            self._idle.set()


def job(config: DictConfig) -> None:
    """Run one trial. A requeued job or a resumed sweep may do so twice, which is safe."""
    folder = Folder(Path(config[FOLDER_KEY]))
    sweep, is_wanted = folder.sweep, folder.result().status in (Status.RUNNING, Status.INTERRUPTED)
    if sweep is None or not is_wanted or folder.is_held or folder.is_requested("pause"):
        return
    try:
        passed = Path(config[_PASSED_KEY]).read_bytes() if _PASSED_KEY in config else b""
    except FileNotFoundError:  # Its call has ended. The next one sends the trial again.
        return
    prepare_environment()
    _pin_threads(folder)
    pool, minutes = _pool(passed), sweep.config().value("sweep.trial_minutes")
    pool.submit(train := Train(folder.path), "trial", minutes)
    answer = pool.answer()
    # SIGTERM is how a scheduler takes a job away, which is no fault of the trial's.
    is_ours = not (folder.is_held or train.is_cancelled)
    if isinstance(answer, Died) and answer.signal != signal.SIGTERM and is_ours:
        folder.end(Stop(answer.reason, Status.FAILED, EXIT_FAILED))


def _pool(passed: bytes) -> Pool:
    if (digest := hashlib.sha256(passed).digest()) not in _pools:
        while _pools:
            _pools.popitem()[1].close()
        _pools[digest] = Pool(1, gpus=[], modules=[], passed=passed)
    return _pools[digest]


def _pin_threads(folder: Folder) -> None:
    """Pin the job's share of the machine, which Ray and Joblib give in $OMP_NUM_THREADS."""
    share, config = os.environ.get("OMP_NUM_THREADS", ""), folder.config()
    if config.tree.get("pinned", {}).get("threads") is None:
        threads = int(share) if share.isdigit() else available_cores()
        pins = {"pinned.threads": threads, "pinned.processor": processor()}
        folder.write_config(config.with_values(pins))

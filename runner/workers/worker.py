"""A sweep's worker: it takes jobs from its parent, and keeps its data and graphs between them."""

import gc
import io
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

import keras

from runner.artifacts.networks import is_stock
from runner.config.config import Config
from runner.config.targets import as_config_error
from runner.core.signals import Signals
from runner.core.source import source_extras
from runner.core.state import Stateful
from runner.errors import TrialrunError
from runner.nn.variables import count_weights
from runner.run.build import UNTRAINABLE, Build, build, ready
from runner.run.cluster import in_one_process, is_multi_worker, local_workers
from runner.run.comparability import describe_validation
from runner.run.failures import recording_failure
from runner.run.header import say_header
from runner.run.memory import expected_bytes, translate_memory_errors
from runner.run.session import Session
from runner.run.stages.script import run_script
from runner.scripts.files import guarding
from runner.store import inputs, kept_code
from runner.store.folder import LOG, Folder
from runner.usercode import from_python, user_code
from runner.utils.files import is_disk_full
from runner.utils.terminal import capture_everything, forwarding_warnings
from runner.workers.cache import WorkerProcess
from runner.workers.jobs import Check, Declined, Done, Evaluated, Train, record_warning
from runner.workers.requests import Requests


def serve(parent: Connection, passed: bytes) -> None:
    """`passed` has the objects that the sweep was given from Python."""

    def await_verdict() -> None:
        parent.send(Evaluated())
        parent.recv()

    process = WorkerProcess()
    while True:
        job: Train | Check = parent.recv()
        if process.is_used and not _can_take(job, passed, process):
            parent.send(Declined())
            return
        if isinstance(job, Check):
            parent.send(_check(job, passed, process))
            continue
        try:
            on_evaluation = await_verdict if job.waits_for_verdicts else None
            done = _train(Folder(job.folder), passed, process, on_evaluation)
        except BaseException as error:
            problem = f"{type(error).__name__}: {error}"
            is_full = is_disk_full(error, for_all_files=True)
            parent.send(Done(problems=(problem,), is_disk_full=is_full))
            return
        parent.send(done)


def _can_take(job: Train | Check, passed: bytes, process: WorkerProcess) -> bool:
    """Any error is left for a new process to report."""
    with suppress(Exception):
        if isinstance(job, Check):
            with _with_code(job.code, passed):
                return process.suits(_as_checked(job))
        folder = Folder(job.folder)
        with _with_code(folder.code, passed):
            config = folder.config()
            return process.suits(config) and process.is_as_new_for(config)
    return False


def _train(
    folder: Folder, passed: bytes, process: WorkerProcess, on_evaluation: Callable[[], None] | None
) -> Done:
    with (
        Signals() as signals,
        folder.held(),
        capture_everything(folder.path / LOG),
        forwarding_warnings(partial(record_warning, folder.path)),
        recording_failure(folder),
        _with_code(folder.code, passed),
        inputs.noting_outputs(folder),
    ):
        config, requests = folder.config(), Requests(folder, on_evaluation)
        if config.settings.script:
            return _train_script(folder, config, signals, requests)
        return _train_model(folder, config, signals, requests, process)


def _train_script(folder: Folder, config: Config, signals: Signals, requests: Requests) -> Done:
    """A script can leave anything behind, so its process runs no other trial."""
    if signals.stop:
        folder.end(signals.stop)
        return Done()
    known = set(sys.modules)
    try:
        with guarding((folder.sweep or folder).path, inputs.paths(folder)):
            run_script(folder, config, requests)
    finally:
        _flush_open_files()
    return Done(imported=tuple(name for name in list(sys.modules) if name not in known))


def _flush_open_files() -> None:
    """Python would at its exit, but a worker is killed."""
    for value in gc.get_objects():
        if issubclass(type(value), io.TextIOWrapper | io.BufferedWriter | io.BufferedRandom):
            with suppress(OSError, ValueError):  # It is closed.
                value.flush()


def _train_model(
    folder: Folder, config: Config, signals: Signals, requests: Requests, process: WorkerProcess
) -> Done:
    place = folder.provenance().place
    with (
        local_workers(config, folder.code) as config,
        ready(
            config,
            is_at_start=not folder.checkpoints.has_one,
            cache=process.start_job(config),
            folder=folder.path,
            sharing=place.sharing if place else 1,
        ) as built,
    ):
        if config.awaits_users_code:
            folder.write_provenance(folder.provenance(), built.config)
        session = Session(folder, built)
        if kept_code.changed_packages(folder):
            session.inexact_because.append("the code has changed")
        say_header(built)
        # It may have been killed between its checkpoint at a rung and its status.
        session.run(signals, requests, stop=requests.at_a_rung(built.trainer.step))
    needs_own_process = is_multi_worker(config) or isinstance(built.trainer.source, Stateful)
    return Done(is_reusable=not (needs_own_process or process.should_restart))


@contextmanager
def _with_code(code: Path | None, passed: bytes) -> Iterator[None]:
    with user_code.importable(code):
        from_python.receive(passed)
        yield


def _as_checked(job: Check) -> Config:
    return in_one_process(Config(job.tree))


def _has_stock_step(built: Build) -> bool:
    """Stock layers that can be called can be trained, so one trace speaks for them all."""
    model, tree = built.start.model, built.config.tree
    if built.start.storage or user_code.is_named_in(tree | {"model": None, "data": None}):
        return False
    return is_stock(keras.saving.serialize_keras_object(model))


def _check(job: Check, passed: bytes, process: WorkerProcess) -> Done:
    config = _as_checked(job)
    warnings: list[str] = []  # A trial that reuses this data does not repeat them.
    try:
        with (
            forwarding_warnings(warnings.append),
            _with_code(job.code, passed),
            translate_memory_errors(config.settings, is_training=False),
        ):
            is_first = not process.is_used
            cache = process.start_job(config)
            # A step that is to be shared is only outlined, which takes half as long.
            built = build(config, is_at_start=job.is_new, cache=cache, sharing=2)
            if user_code.is_named_in(job.tree) and (is_first or not _has_stock_step(built)):
                with as_config_error(UNTRAINABLE):
                    built.trainer.trace(may_outline=True)
            validation = describe_validation(built, with_examples=job.reads_validation)
    except TrialrunError as error:
        return Done(is_reusable=True, problems=error.problems, exit_code=error.exit_code)
    engine, source = built.trainer.engine, built.trainer.source
    shapes = (field.shape for field in source.spec.input_fields.values())
    return Done(
        is_reusable=not process.should_restart,
        bytes=expected_bytes(built.backend, engine.model, engine.optimizers),
        validation=validation,
        examples=source.size("train") + source.size("val"),
        input_values=sum(math.prod(filter(None, shape)) for shape in shapes),
        weights=count_weights(engine.model),
        data_digest=built.config.settings.pinned.data_digest,
        data_pins=built.config.settings.pinned.data,
        used=built.config.settings.pinned.used,
        warnings=(*warnings, *source_extras(source).warnings),
    )

"""A sweep's worker: it takes jobs from its parent, and keeps its engine between them."""

import pkgutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path

from runner.config.config import Config
from runner.core.signals import Signals
from runner.core.source import source_extras
from runner.core.state import Stateful
from runner.errors import TrialrunError
from runner.run.build import Build, build, ready
from runner.run.cluster import in_one_process, is_multi_worker, local_workers
from runner.run.failures import recording_failure
from runner.run.header import say_header
from runner.run.jobs import Check, Done, Evaluated, Train
from runner.run.memory import expected_bytes, translate_memory_errors
from runner.run.requests import Requests
from runner.run.session import Session
from runner.store.folder import LOG, Folder
from runner.utils import from_python, user_code
from runner.utils.terminal import capture_everything


def serve(parent: Connection, passed: bytes) -> None:
    """`passed` has the objects that the sweep was given from Python."""

    def await_verdict() -> None:
        parent.send(Evaluated())
        parent.recv()

    warm = None
    while True:
        job: Train | Check = parent.recv()
        if isinstance(job, Check):
            parent.send(_check(job, passed))
            continue
        try:
            on_evaluation = await_verdict if job.waits_for_verdicts else None
            warm = _train(Folder(job.folder), passed, warm, on_evaluation)
        except BaseException as error:
            parent.send(Done(problems=(f"{type(error).__name__}: {error}",)))
            return
        parent.send(Done(is_reusable=_is_reusable(warm)))


def _train(
    folder: Folder, passed: bytes, warm: Build | None, on_evaluation: Callable[[], None] | None
) -> Build:
    place = folder.provenance().place
    with (
        Signals() as signals,
        folder.held(),
        capture_everything(folder.path / LOG),
        recording_failure(folder),
        _with_code(folder.code, passed),
        local_workers(folder.config(), folder.code) as config,
        ready(
            config,
            is_at_start=not folder.checkpoints.has_one,
            warm=warm,
            folder=folder.path,
            sharing=place.sharing if place else 1,
        ) as built,
    ):
        if config.awaits_users_code:
            folder.write_provenance(folder.provenance(), built.config)
        session = Session(folder, built)
        if folder.has_other_modules(config):
            session.inexact_because.append("the code has changed")
        say_header(built)
        requests = Requests(folder, config.settings.objective.first.metric, on_evaluation)
        # It may have been killed between its checkpoint at a rung and its status.
        session.run(signals, requests, stop=requests.at_a_rung(built.trainer.step))
    return built


@contextmanager
def _with_code(code: Path | None, passed: bytes) -> Iterator[None]:
    with user_code.importable(code):
        from_python.unpack(passed)
        yield


def _check(job: Check, passed: bytes) -> Done:
    config = in_one_process(Config(job.tree)).without_batch_shards()
    try:
        with (
            _with_code(job.code, passed),
            translate_memory_errors(config.settings, is_training=False),
        ):
            built = build(config, is_at_start=job.is_new)
            if user_code.is_named_in(job.tree):
                built.trace()
    except TrialrunError as error:
        return Done(is_reusable=True, problems=error.problems, exit_code=error.exit_code)
    engine = built.trainer.engine
    return Done(
        is_reusable=True,
        bytes=expected_bytes(built.backend, engine.model, engine.optimizers),
        data_digest=built.trainer.source.digest,
        data_pins=built.config.settings.pinned.data,
        warnings=tuple(source_extras(built.trainer.source).warnings),
    )


def _is_reusable(built: Build) -> bool:
    """A constant or a raw random op in a user's code would carry over to the next trial."""
    config, engine = built.config, built.trainer.engine
    if isinstance(built.trainer.source, Stateful) or not engine.can_start_again:
        return False
    with suppress(ImportError, AttributeError):
        return not is_multi_worker(config) and all(
            user_code.is_stock(target) or getattr(pkgutil.resolve_name(target), "reusable", False)
            for target in user_code.targets_in(config.tree)
        )
    return False

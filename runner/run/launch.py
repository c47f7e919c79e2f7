"""Starting, resuming and repeating a run in this process.

TensorFlow is imported late, after every check that can do without it.
"""

import os
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from importlib.machinery import PathFinder
from pathlib import Path
from typing import TYPE_CHECKING

from runner.artifacts.formats import export_if_asked, require_exportable
from runner.artifacts.packages import require_known_kind, signature_in
from runner.artifacts.references import with_references_pinned
from runner.config.config import Config
from runner.config.given import require_same_given, used_in
from runner.config.resuming import LENGTHS, changed_keys
from runner.config.tree import is_under
from runner.core.signals import Signals
from runner.core.source import Source
from runner.core.status import Status
from runner.errors import ConfigError, DataError, TrialrunError, describe_data
from runner.run import cluster
from runner.run.announcements import say_edited, say_ending
from runner.run.context import RunContext, open_context, path_of
from runner.run.early_data import check_data_early, open_early
from runner.run.staleness import keep_inputs, require_same_inputs, stale_error
from runner.run.takeover import Fetched, Takeover, adopt_pins, open_takeover
from runner.run.user_warnings import showing_user_warnings
from runner.store import inputs, kept_code, migrate
from runner.store.folder import MODEL, Folder, SweepFolder, folder_at
from runner.store.home import Home, fresh_id
from runner.store.naming import experiment_name
from runner.store.provenance import Parent, observe_provenance
from runner.store.result import Result
from runner.usercode import user_code
from runner.utils.importing import import_tensorflow
from runner.utils.terminal import capture_noise, say

if TYPE_CHECKING:
    from runner.run.build import Build

# New diagnostics reopen a finished run, which then only does its finishing again.
_REOPENED_BY = {Status.FINISHED: (*LENGTHS, "diagnostics"), Status.DIVERGED: ("backend",)}


def start(
    config: Config,
    overrides: Sequence[str],
    *,
    code: Path | None = None,
    print_id: bool = True,
    source: Parent | None = None,
    split_of: Folder | None = None,
) -> tuple[Folder | None, Result]:
    """Train a new run, or continue the one that its `id` names. `code` is an earlier run's.

    A new run holds out the examples that are stored in `split_of`, if there are any.
    With `debug=quick`, and for a worker that is not the chief, there is no folder.
    """
    settings = config.settings
    if settings.debug and settings.debugs("quick"):
        return None, _run_quickly(config, settings.debug.steps or 1, code)
    name = experiment_name(config, overrides)
    config = config.with_values({"name": name, "id": settings.id or fresh_id()})
    path = path_of(config.settings)
    if folder := folder_at(path):
        if isinstance(folder, SweepFolder):
            raise ConfigError(
                f"{folder.ref} is a sweep. Add -m to continue it, or choose another id."
            )
        stored = folder.config().tree
        require_same_given(stored, config.tree, used_in(stored))
        config = config.with_values({"pinned": stored.get("pinned", {})})
        _require_not_stale(folder, config, code)
        is_current = user_code.is_bypassed(folder.code)
        return folder, resume(folder, config, current_code=is_current, print_id=print_id)
    if cluster.is_non_chief(config):
        return None, _run_non_chief(config, code)
    Home(Path(settings.home).absolute()).require_writable(name)
    require_exportable(config)

    def create(config: Config, fetched: Fetched | None) -> AbstractContextManager[Folder]:
        def fill(draft: Folder) -> None:
            if fetched:
                fetched.move_into(draft)
            keep_inputs(draft, [config])

        return Folder.create(path, config, overrides, observe_provenance(source), fill)

    with (
        open_context(settings, print_id=print_id) as context,
        open_takeover(context.mirror, path, is_named=bool(settings.id)) as takeover,
        user_code.importable(code),
    ):
        if settings.script:
            config = with_references_pinned(config)
            fetched = takeover.fetch(config, [config]) if takeover else None
            config = adopt_pins(fetched.folder, config) if fetched else config
            with create(config, fetched) as folder:
                result = _run_script(context, folder, config)
        else:
            with (
                _build_first(config, code, takeover, split_of) as (built, fetched),
                Signals() as signals,
                create(built.config, fetched) as folder,
            ):
                result = _train(context, folder, built, signals)
    export_if_asked(folder, settings.train)
    return folder, result


def resume(
    folder: Folder, config: Config, *, current_code: bool = False, print_id: bool = True
) -> Result:
    """Continue a run under `config`, which may differ from its own in what a resume allows."""
    changes, code = changed_keys(folder.config(), config), None if current_code else folder.code
    if cluster.is_non_chief(config):
        result = folder.result()
        return result if _is_over(result, changes) else _run_non_chief(config, code)
    require_exportable(config)
    folder.repair_result()
    edited = [] if current_code else kept_code.find_edited(folder, [config])
    with (
        open_context(config.settings, print_id=print_id) as context,
        user_code.importable(code),
        folder.held(),
    ):
        result = folder.result()
        if _is_over(result, changes) and not _needs_model(folder, result):
            if current_code:
                require_same_inputs(folder, [config], [folder])
            folder.write_config(folder.config().with_values({"tracking": config.tree["tracking"]}))
            context.start_tracking(folder)
            say("There is nothing left to train.")
            say_ending(folder, result)
        elif config.settings.script:
            say_edited(edited)
            context.mirror.require_not_elsewhere(folder)
            with _undone_if_refused(folder):
                result = _run_script(context, folder, config, current_code=current_code)
        else:
            say_edited(edited)
            with _build(config, code, folder) as built, Signals() as signals:
                context.mirror.require_not_elsewhere(folder)
                result = _train(context, folder, built, signals, current_code=current_code)
    export_if_asked(folder, config.settings.train)
    return result


def _require_not_stale(folder: Folder, config: Config, code: Path | None) -> None:
    """Raise if the command would only repeat a result that came from other code or data."""
    changes = changed_keys(folder.config(), config)
    if cluster.is_non_chief(config):
        return
    folder.repair_result()
    result = folder.result()
    if not _is_over(result, [key for key in changes if not is_under(key, "diagnostics")]):
        return
    with capture_noise():
        if code is None:  # A rerun takes an earlier run's code, whatever is here now.
            require_same_inputs(folder, [config], [folder])
        # Otherwise it is built again, which compares the data.
        if _is_over(result, changes) and not _needs_model(folder, result):
            require_same_data(folder, config, code)


def require_same_data(folder: Folder, config: Config, code: Path | None) -> None:
    """Raise if a run's data has changed. `code` is an earlier run's, to use for the user's."""
    settings = config.settings
    if not settings.pinned.data_digest:
        return
    try:
        source = reopen_data(folder, config, code)
    except TrialrunError as error:
        raise stale_error(folder, f"its data can no longer be read as it was. {error}") from error
    if not migrate.is_same_data(settings.pinned.data_digest, source):
        origin = describe_data(settings.data.target, settings.data.arguments)
        raise stale_error(folder, f"the data from {origin} has changed")


def reopen_data(folder: Folder, config: Config, code: Path | None) -> Source:
    """A run's data as it is now, under the split that the run stored."""
    settings, split_codes = config.settings, folder.split_codes()
    if (source := open_early(settings, split_codes)) is not None:
        return source
    import_tensorflow()
    from runner.factory.parts import context_of, open_source

    with user_code.importable(code or _code_for_data(folder.code, config)):
        return open_source(settings.data, context_of(settings, settings.pinned.data, split_codes))


def _code_for_data(stored: Path, config: Config) -> Path | None:
    """The user's own data module comes first, since it may read any file that lies beside it."""
    module = config.settings.data.target.partition(".")[0]
    return None if PathFinder.find_spec(module, [os.getcwd(), *sys.path]) else stored


def _is_over(result: Result, changes: Sequence[str]) -> bool:
    reopened_by = _REOPENED_BY.get(result.status, ())
    return result.status.is_final and not any(is_under(key, *reopened_by) for key in changes)


def _needs_model(folder: Folder, result: Result) -> bool:
    """Whether finishing again would repair a stored model that is lost or damaged."""
    if not result.status.is_success:
        return False
    with suppress(DataError, OSError):
        require_known_kind(folder.path / MODEL)
        inside = signature_in(folder.path / MODEL)
        if not inside or inside == migrate.signature(folder.signature_text() or "", folder.path):
            return False
    return folder.checkpoints.has_one


def _run_quickly(config: Config, steps: int, code: Path | None) -> Result:
    short = {
        "train.steps": steps,
        "train.epochs": None,
        "train.eval_every": steps,
        "train.stop_at": None,
    }
    config = cluster.in_one_process(config.with_values(short | {"id": "quick"}))
    if config.settings.script:
        return _try_script(config, code)
    with (
        capture_noise(),
        showing_user_warnings(),
        user_code.importable(code),
        _build(config, code) as built,
    ):
        from runner.run.session import try_quickly

        return try_quickly(built)


def _try_script(config: Config, code: Path | None) -> Result:
    with (
        tempfile.TemporaryDirectory() as scratch,
        user_code.importable(code),
        Folder.create(Path(scratch, "quick"), config, [], observe_provenance()) as folder,
        capture_noise() as capture,
        capture.passing_prints(),
    ):
        user_code.snapshot([config.tree], folder.code)
        import_tensorflow()
        from runner.run.stages.script import run_script

        result = run_script(folder, config)
    say(f"{result.status.capitalize()}: {result.reason}. Nothing was recorded.", "bold")
    return result


def _run_non_chief(config: Config, code: Path | None) -> Result:
    with capture_noise():
        from runner.run.non_chief import run_non_chief

        stop = run_non_chief(config, code)
    return Result.new(config.settings, "", []).model_copy(update=vars(stop))


@contextmanager
def _build_first(
    config: Config, code: Path | None, takeover: Takeover | None, split_of: Folder | None
) -> Iterator[tuple["Build", Fetched | None]]:
    """The build of a new run, or of a lost machine's run that the server has."""
    with ExitStack() as stack:
        built = fetched = None
        if takeover:
            config.require_secrets()
            check_data_early(config.settings)
            import_tensorflow()  # Meanwhile, the server is asked.
            fetched = takeover.fetch(config, [config])
        if takeover and fetched:
            try:
                built = stack.enter_context(_build_fetched(fetched.folder, config, code))
            except TrialrunError as error:  # Only a build tells whether the data is the same.
                takeover.pass_over(fetched.run_id, error)
                fetched = None
        built = built or stack.enter_context(_build(with_references_pinned(config), code, split_of))
        yield built, fetched


@contextmanager
def _build_fetched(fetched: Folder, config: Config, code: Path | None) -> Iterator["Build"]:
    with suppress(TrialrunError):  # The weights that it began with may be lost, and not needed.
        config = with_references_pinned(config)
    config = adopt_pins(fetched, config)
    fetched.write_config(config)
    with _build(config, code, fetched) as built:
        before, now = config.settings.pinned, built.config.settings.pinned
        if before.teacher_digest != now.teacher_digest:
            raise ConfigError("its teacher differs")
        if before.environment != now.environment:
            raise ConfigError("a setting that comes from the environment differs")
        yield built


@contextmanager
def _build(config: Config, code: Path | None, folder: Folder | None = None) -> Iterator["Build"]:
    config.require_trainable()
    config.require_secrets()
    check_data_early(config.settings, folder.split_codes() if folder else None)
    with cluster.local_workers(config, code) as config:
        import_tensorflow()
        from runner.run.build import ready

        is_at_start = not (folder and folder.checkpoints.has_one)
        with ready(
            config, is_at_start=is_at_start, folder=folder.path if folder else None
        ) as built:
            yield built


def _train(
    context: RunContext,
    folder: Folder,
    built: "Build",
    signals: Signals,
    *,
    current_code: bool = False,
) -> Result:
    from runner.run.header import say_header
    from runner.run.session import Session

    started = time.monotonic()
    session = Session(folder, built)
    session.inexact_because += _take_up_code(folder, built.config, current_code=current_code)
    with context.recording(folder), inputs.noting_outputs(folder):
        say_header(built)
        result = session.run(signals)
    say_ending(folder, result, time.monotonic() - started)
    return result


def _run_script(
    context: RunContext, folder: Folder, config: Config, *, current_code: bool = False
) -> Result:
    with context.recording(folder), inputs.noting_outputs(folder):
        import_tensorflow()
        from runner.run.stages.script import run_script

        started = time.monotonic()
        inexact = _take_up_code(folder, config, current_code=current_code)
        with context.capture.passing_prints():
            result = run_script(folder, config, inexact_because=inexact)
    say_ending(folder, result, time.monotonic() - started)
    return result


@contextmanager
def _undone_if_refused(folder: Folder) -> Iterator[None]:
    """Only a script that runs can show that a resume is impossible. That must cost it nothing."""
    result, config = folder.result(), folder.config()
    try:
        yield
    except ConfigError:
        if folder.result().step <= result.step and result.status is not Status.RUNNING:
            folder.write_config(config)
            folder.update(**dict(result))
        raise


def _take_up_code(folder: Folder, config: Config, *, current_code: bool) -> list[str]:
    """Store the present code if that was asked for, and say why a resume is not exact, if so."""
    is_replaced = current_code and kept_code.replace(folder, [config])
    return ["the code has changed"] if is_replaced or kept_code.changed_packages(folder) else []

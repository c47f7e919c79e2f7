"""Starting, resuming and repeating a run in this process."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from runner import user_code
from runner.config.config import Config
from runner.config.resuming import LENGTHS, changed_keys
from runner.config.tree import is_under
from runner.errors import ConfigError
from runner.record.folder import LOG, Folder, SweepFolder, folder_at
from runner.record.home import Home, fresh_id
from runner.record.origin import observe_origin
from runner.record.result import Result
from runner.run.announcements import say_ending, say_header
from runner.run.failures import explaining_full_disk, recording_failure
from runner.signals import Signals
from runner.status import Status
from runner.terminal import Capture, capture_noise, say
from runner.tracking.follower import Follower, following

if TYPE_CHECKING:
    from runner.run.build import Build


def start(
    config: Config, overrides: Sequence[str], *, code: Path | None = None, print_id: bool = True
) -> Folder:
    """Train a new run, or continue the one that its `id` names. `code` is an earlier run's."""
    settings = config.settings
    home = Home(Path(settings.home).absolute())
    config = config.updated({"id": settings.id or fresh_id()})
    path = home.path / settings.name / config.tree["id"]
    if folder := folder_at(path):
        if isinstance(folder, SweepFolder):
            raise ConfigError(
                f"{folder.ref} is a sweep. Add -m to continue it, or choose another id."
            )
        resume(
            folder,
            config.updated({"pinned": folder.config().tree.get("pinned", {})}),
            print_id=print_id,
        )
        return folder
    home.require_writable(settings.name)
    config.require_secrets()
    with _surroundings(config, code) as (capture, follower):
        built = _build(config)
        with (
            explaining_full_disk("Free some space, or choose another home."),
            Signals() as signals,
            Folder.create(
                path,
                built.config,
                overrides,
                observe_origin(),
                lambda draft: draft.keep_source(config),
            ) as folder,
        ):
            _train(folder, built, signals, capture, follower, print_id=print_id)
    return folder


def resume(
    folder: Folder, config: Config, *, current_code: bool = False, print_id: bool = True
) -> None:
    """Continue a run under `config`, which may differ from its own in what a resume allows."""
    changes = changed_keys(folder.config(), config)
    code = None if current_code else folder.code
    with _surroundings(config, code) as (capture, follower), folder.held():
        result = folder.result()
        if _is_over(result, changes):
            if print_id:
                capture.announce(result.id)
            stored = folder.config()
            folder.write_config(stored.updated({"tracking": config.tree["tracking"]}))
            follower.follow(folder)
            say("There is nothing left to train.")
            say_ending(folder, result)
            return
        config.require_secrets()
        built = _build(config)
        with Signals() as signals:
            _train(folder, built, signals, capture, follower, print_id=print_id)


def _is_over(result: Result, changes: Sequence[str]) -> bool:
    reopened_by = {Status.FINISHED: LENGTHS, Status.DIVERGED: ("backend",)}.get(result.status, ())
    return result.status.is_final and not any(is_under(key, *reopened_by) for key in changes)


@contextmanager
def _surroundings(config: Config, code: Path | None) -> Iterator[tuple[Capture, Follower]]:
    with (
        capture_noise() as capture,
        user_code.importable(code),
        following(config.settings.tracking) as follower,
    ):
        yield capture, follower


def _build(config: Config) -> "Build":
    # Only now is TensorFlow imported: after every check that can do without it.
    from runner.run.build import build

    built = build(config)
    built.trace()
    return built


def _train(
    folder: Folder,
    built: "Build",
    signals: Signals,
    capture: Capture,
    follower: Follower,
    *,
    print_id: bool,
) -> None:
    from runner.run.session import Session

    started = time.monotonic()
    session = Session(folder, built)
    with recording_failure(folder):
        capture.move_to(folder.path / LOG)
        user_code.snapshot(built.config.tree, folder.code)  # What was imported, if that is newer.
        if print_id:
            capture.announce(built.config.tree["id"])
        say_header(built)
        follower.follow(folder)
        result = session.run(signals)
    say_ending(folder, result, time.monotonic() - started)

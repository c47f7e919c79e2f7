"""What a run and a sweep both hold while they work: the captured output and the MLflow mirror."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from runner.config.settings import Settings
from runner.run.failures import recording_failure
from runner.run.user_warnings import showing_user_warnings
from runner.store.folder import LOG, Folder
from runner.tracking.mirror_process import MirrorProcess, running_mirror
from runner.utils.terminal import Capture, capture_noise


@dataclass(frozen=True)
class RunContext:
    capture: Capture
    mirror: MirrorProcess
    print_id: bool

    def start_tracking(self, folder: Folder) -> None:
        """Print the id, and start copying the folder to MLflow."""
        if self.print_id:
            self.capture.announce(folder.result().id)
        self.mirror.follow(folder)

    @contextmanager
    def recording(self, folder: Folder) -> Iterator[None]:
        """Track the folder, and write the log and any failure into it."""
        with recording_failure(folder):
            self.capture.move_to(folder.path / LOG)
            self.start_tracking(folder)
            yield


@contextmanager
def open_context(settings: Settings, *, print_id: bool) -> Iterator[RunContext]:
    with (
        capture_noise(quiet=not settings.debugs("eager")) as capture,
        nullcontext() if settings.script else showing_user_warnings(),
        running_mirror(settings) as mirror,
    ):
        yield RunContext(capture, mirror, print_id)


def path_of(settings: Settings) -> Path:
    """The folder of a run or a sweep whose name and id are decided."""
    return Path(settings.home).absolute() / settings.name / str(settings.id)

"""What a run and a sweep both have around them: the captured output and the MLflow follower."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from runner.config.settings import Settings
from runner.run.failures import recording_failure
from runner.store.folder import LOG, Folder
from runner.tracking.follower import Follower, following
from runner.utils.terminal import Capture, capture_noise


@dataclass(frozen=True)
class Surroundings:
    capture: Capture
    follower: Follower
    print_id: bool

    def attach(self, folder: Folder, printed_id: str) -> None:
        """Print the id, and start copying the folder to MLflow."""
        if self.print_id:
            self.capture.announce(printed_id)
        self.follower.follow(folder)

    @contextmanager
    def recording(self, folder: Folder, printed_id: str) -> Iterator[None]:
        """Attach the folder, and write the log and any failure into it."""
        with recording_failure(folder):
            self.capture.move_to(folder.path / LOG)
            self.attach(folder, printed_id)
            yield


@contextmanager
def surroundings(
    settings: Settings, *, print_id: bool, quiet: bool = True
) -> Iterator[Surroundings]:
    with capture_noise(quiet=quiet) as capture, following(settings) as follower:
        yield Surroundings(capture, follower, print_id)

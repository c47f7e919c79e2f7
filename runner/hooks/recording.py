"""The hooks that write to the run folder."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path

from runner.config.settings import CheckpointSettings
from runner.core.hook import Hook, Report
from runner.core.state import State, Stateful
from runner.core.status import Status, Stop
from runner.hooks.selection import BestWeights
from runner.store.checkpoints import Checkpoint, Checkpoints, Note, thin
from runner.store.folder import Folder
from runner.store.journal import Journal
from runner.utils.files import write_text
from runner.utils.terminal import say

SECONDS_BETWEEN_RESULTS = 5


class Recorder:
    """Appends each report to the journal, and now and then brings `result.json` up to date."""

    def __init__(self, folder: Folder, journal: Journal, selection: BestWeights) -> None:
        self._folder, self._journal, self._selection = folder, journal, selection
        self._updated = time.monotonic()

    def __call__(self, report: Report) -> None:
        if report.metrics:
            self._journal.append(report.step, report.metrics)
        if time.monotonic() - self._updated >= SECONDS_BETWEEN_RESULTS:
            self._updated = time.monotonic()
            self._folder.update(**self.progress(report.step))

    @contextmanager
    def even_on_failure(self, step: Callable[[], int]) -> Iterator[None]:
        """A run that fails must still say how far it came."""
        try:
            yield
        except BaseException:
            with suppress(OSError):
                self._folder.update(**self.progress(step()))
            raise

    def progress(self, step: int) -> State:
        best = {"step": self._selection.step, "value": self._selection.value}
        return {"step": step, "metrics": self._journal.latest, "best": best}


class Checkpointer:
    """Saves checkpoints. It comes last, so that what it saves includes the other hooks' work."""

    def __init__(
        self,
        store: Checkpoints,
        settings: CheckpointSettings,
        state: Stateful,
        selection: BestWeights,
        journal: Journal,
        notes: list[Note],
    ) -> None:
        self._store, self._settings, self._notes = store, settings, notes
        self._state, self._selection, self._journal = state, selection, journal
        self._saved = time.monotonic()

    def __call__(self, report: Report) -> None:
        settings, minutes = self._settings, (time.monotonic() - self._saved) / 60
        at_interval = settings.every and report.stage_step % settings.every == 0
        on_timer = settings.every_minutes and minutes >= settings.every_minutes
        if not (report.stop or at_interval or on_timer):
            return
        self._saved = time.monotonic()
        hours = (self._notes[-1].hours if self._notes else 0) + minutes / 60
        earlier = [note for note in self._notes if note.step < report.step]
        notes = [*earlier, Note(report.step, hours, self._selection.step)]
        self._notes = thin(notes, settings.keep, settings.keep_every_hours)
        ending = asdict(report.stop) if report.stop and report.stop.status.is_final else None
        state = self._state.get_state() | {"ending": ending}
        self._journal.commit()
        self._store.save(Checkpoint(state, self._selection.weights, self._notes))


def read_final_stop(checkpoint: Checkpoint) -> Stop | None:
    """How the run ended at this checkpoint, if it did."""
    ending = checkpoint.state["ending"]
    return ending and Stop(ending["reason"], Status(ending["status"]), ending["exit_code"])


def write_samples(sample: Callable[[int], str], folder: Path) -> Hook:
    """A file for each step, so that a replay just overwrites."""

    def hook(report: Report) -> None:
        folder.mkdir(0o700, exist_ok=True)  # A sample may repeat the data.
        text = sample(report.step)
        write_text(folder / f"{report.step:08}.txt", text)
        say("\n  | ".join([f"A sample at step {report.step:,}:", *text.splitlines()]))

    return hook

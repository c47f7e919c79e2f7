"""A script's `stages/` folder: how each finished call of `fit` ended, and what it printed."""

import itertools
import json
from dataclasses import dataclass
from pathlib import Path

from runner.core.state import State
from runner.core.status import Status
from runner.store.archive import DamagedError, read_state, write_state
from runner.store.checkpoints import Checkpoint
from runner.store.folder import STAGES, Folder
from runner.utils.files import write_text
from runner.utils.terminal import warn

_VALIDATION = f"{STAGES}/validation.json"


@dataclass(frozen=True)
class Stages:
    """A stage's checkpoints are the run's. They, and its ending, have its record under `stage`."""

    folder: Folder

    def file(self, number: int, suffix: str = "npz") -> Path:
        return self.folder.path / STAGES / f"{number}.{suffix}"

    def ending(self, number: int) -> State | None:
        return read_state(self.file(number)) if self.file(number).exists() else None

    def write_ending(self, number: int, ending: State) -> None:
        self.file(number).parent.mkdir(exist_ok=True)
        write_state(self.file(number), ending)

    def write_validation(self, number: int, description: dict[str, str]) -> None:
        """What the scores of a trial's latest stage measure, for its sweep to compare."""
        self.file(number).parent.mkdir(exist_ok=True)
        write_text(self.folder.path / _VALIDATION, json.dumps([number, description]))

    def validation(self) -> tuple[int, dict[str, str]]:
        file = self.folder.path / _VALIDATION
        number, description = json.loads(file.read_text()) if file.exists() else (0, {})
        return number, description

    def recover(self) -> tuple[Checkpoint | None, int]:
        """The checkpoint to go on from, and the step that the run has reached for good.

        Whatever follows an ending that is lost or damaged is dropped, to be made again.
        """
        finished, step = self._count_finished()
        for file in (self.folder.path / STAGES).glob("*.npz"):
            if file.stem.isdecimal() and int(file.stem) > finished:
                file.unlink()
        checkpoints = self.folder.checkpoints
        while checkpoint := checkpoints.recover():
            number, stop = checkpoint.state["stage"]["number"], checkpoint.state["ending"]
            has_ended = bool(stop) and Status(stop["status"]).is_success
            if number + has_ended <= finished + 1:
                return checkpoint, max(step, checkpoint.note.step)
            checkpoints.file("step", checkpoint.note.step).unlink()
        return None, step

    def _count_finished(self) -> tuple[int, int]:
        """How many stages have a valid ending, and the step of the last."""
        step = 0
        for count in itertools.count():
            try:
                ending = self.ending(count + 1)
            except DamagedError as error:
                warn(f"{STAGES}/{error}. Going on from step {step}.")
                ending = None
            if ending is None:
                break
            step = ending["step"]
        return count, step

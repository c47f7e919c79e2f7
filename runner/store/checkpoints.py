"""A run's `checkpoints/` folder: writing, finding the newest valid one, and thinning them out."""

import itertools
import math
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from runner.core.source import Array
from runner.core.state import State
from runner.store.archive import DamagedError, read_checksums, read_state, write_state
from runner.utils.files import flush_to_disk
from runner.utils.terminal import warn


class Note(NamedTuple):
    """What thinning needs to know of a checkpoint. The newest holds the notes on them all."""

    step: int
    hours: float
    """The time spent training, over every start of the run."""
    best_step: int | None


@dataclass(frozen=True)
class Checkpoint:
    state: State
    best_weights: list[Array]
    notes: list[Note]

    @property
    def note(self) -> Note:
        return self.notes[-1]


@dataclass(frozen=True)
class Checkpoints:
    folder: Path

    def file(self, kind: str, step: int) -> Path:
        return self.folder / f"{kind}-{step:08}.npz"

    def steps(self, kind: str = "step") -> list[int]:
        stems = (file.stem.removeprefix(f"{kind}-") for file in self.folder.glob(f"{kind}-*.npz"))
        return sorted(int(stem) for stem in stems if stem.isdigit())

    def save(self, checkpoint: Checkpoint) -> None:
        """Write a checkpoint after the best weights it names, then delete what it does not name."""
        self.folder.mkdir(exist_ok=True)
        self._write_best(checkpoint)
        state = checkpoint.state | {"notes": checkpoint.notes}
        write_state(self.file("step", checkpoint.note.step), state)
        flush_to_disk(self.folder)
        self._delete_all_but(checkpoint.notes)
        self._delete_copies(checkpoint.notes)

    def load(self, step: int, *, with_best: bool = True) -> Checkpoint:
        state = read_state(self.file("step", step))
        notes = [Note(*note) for note in state.pop("notes")]
        best_step = notes[-1].best_step if with_best else None
        if best_step is None:
            return Checkpoint(state, [], notes)
        file = self.file("best", best_step)
        if best_step == step and step < self.steps()[-1] and not file.exists():
            return Checkpoint(state, eval_weights(state["trainer"]["engine"]), notes)
        return Checkpoint(state, read_state(file)["weights"], notes)

    def recover(self) -> Checkpoint | None:
        """The newest valid checkpoint. Whatever is newer is set aside, to be made again.

        If every one names damaged best weights, it is the newest without them.
        """
        damage: dict[str, None] = {}
        found = None
        for with_best, step in itertools.product((True, False), reversed(self.steps())):
            try:
                found = self.load(step, with_best=with_best)
                break
            except DamagedError as error:
                damage[str(error)] = None
        reached = found.note.step if found else 0
        if found and found.best_weights:
            self._write_best(found)
        if damage:
            warn(f"{'; '.join(damage)}. Going on from step {reached}.")
        for step in self.steps():
            if step > reached:
                self.file("step", step).replace(self.file("step", step).with_suffix(".damaged"))
        for best_step in self.steps("best"):
            if not (found and found.best_weights) or best_step > (found.note.best_step or 0):
                self.file("best", best_step).unlink()
        return found

    @property
    def has_one(self) -> bool:
        """Whether `recover` would find one. Nothing is changed."""
        return bool(self.variables())

    def variables(self) -> dict[str, Array]:
        """The model's weights by name, from the newest checkpoint that can be read."""
        for step in reversed(self.steps()):
            with suppress(DamagedError):
                engine = self.load(step, with_best=False).state["trainer"]["engine"]
                return dict(zip(engine["names"], engine["weights"], strict=True))
        return {}

    def newest_files(self) -> dict[str, Path]:
        """The newest checkpoint's file as `last`, and the `best` weights that it names."""
        for step in reversed(self.steps()):
            with suppress(DamagedError):
                best_step = _read_note(last := self.file("step", step)).best_step
                best = {} if best_step is None else {"best": self.file("best", best_step)}
                return {"last": last} | {name: file for name, file in best.items() if file.exists()}
        return {}

    def adopt(self, last: Path, best: Path | None) -> None:
        """Give `newest_files` that come from elsewhere their names in this folder."""
        step, _, best_step = _read_note(last)
        last.rename(self.file("step", step))
        if best and best_step is not None:
            best.rename(self.file("best", best_step))

    def keep_only(self, step: int, best_step: int | None) -> None:
        self._delete_all_but([Note(step, 0, best_step)])

    def _write_best(self, checkpoint: Checkpoint) -> None:
        """The newest checkpoint's best weights always have a file of their own."""
        best_step = checkpoint.note.best_step
        if best_step is not None and not self.file("best", best_step).exists():
            write_state(self.file("best", best_step), {"weights": checkpoint.best_weights})

    def _delete_copies(self, notes: list[Note]) -> None:
        """Delete earlier best weights that only one checkpoint names, if it holds the same."""
        for note, later in itertools.pairwise(notes):
            file = self.file("best", note.step)
            if note.best_step == note.step and later.best_step != note.step and file.exists():
                with suppress(DamagedError, KeyError):
                    engine = read_checksums(self.file("step", note.step))["trainer"]["engine"]
                    if eval_weights(engine) == read_checksums(file)["weights"]:
                        file.unlink()

    def _delete_all_but(self, notes: list[Note]) -> None:
        for step in set(self.steps("step")) - {note.step for note in notes}:
            self.file("step", step).unlink()
        for step in set(self.steps("best")) - {note.best_step for note in notes}:
            self.file("best", step).unlink()


def eval_weights(engine: State) -> list[Array]:
    """Of an engine's state, the weights that are scored and exported."""
    return list(engine.get("constrained") or engine["average"] or engine["weights"])


def _read_note(file: Path) -> Note:
    try:
        step, hours, best_step = read_checksums(file)["notes"][-1]
        return Note(int(step), hours, None if best_step is None else int(best_step))
    except (LookupError, TypeError, ValueError) as error:
        raise DamagedError(f"{file.name} is no checkpoint") from error


def thin(notes: list[Note], keep: int, keep_every_hours: float | None) -> list[Note]:
    """The newest `keep`, and before them one for each span of `keep_every_hours`."""
    spaced, previous = [], 0.0
    for note in notes[:-keep]:
        if note.hours - previous >= (keep_every_hours or math.inf):
            spaced.append(note)
            previous = note.hours
    return [*spaced, *notes[-keep:]]

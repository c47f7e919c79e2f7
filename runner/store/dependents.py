"""The unfinished runs and sweeps that need another run's weights in order to resume."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from runner.config.settings import REFERENCES
from runner.config.tree import select
from runner.errors import TrialrunError
from runner.store.folder import PLAN, Folder, SweepFolder
from runner.store.home import Home

_USED_IN = ".used-in"


def note_use(source: Folder, home: Home) -> None:
    """If a run of another home uses these weights, list that home in their folder."""
    top, path = source.sweep or source, home.path.resolve()
    with suppress(OSError):  # The folder may be a colleague's, or read-only.
        if path not in _homes_of(top):
            with (top.path / _USED_IN).open("a") as file:
                file.write(f"{path}\n")


def dependents(source: Folder, home: Home) -> Iterator[Folder]:
    """Those in `home`, in the source's own home, and in any other that is known to use it."""
    place = source.path.resolve()
    for path in sorted({home.path.resolve(), *_homes_of(source)}):
        for folder in Home(path).folders():
            with suppress(TrialrunError):  # A damaged run cannot be resumed anyway.
                needed = (Path(ref.rpartition("@")[0] or ref).resolve() for ref in _needs(folder))
                if folder != source and any(each.is_relative_to(place) for each in needed):
                    yield folder


def _homes_of(folder: Folder) -> list[Path]:
    file = folder.path / _USED_IN
    listed = file.read_text().splitlines() if file.exists() else []
    return [folder.path.parent.parent.resolve(), *map(Path, listed)]


def _needs(folder: Folder) -> list[str]:
    if folder.result().status.is_final:
        return []
    if isinstance(folder, SweepFolder):
        with folder.reading(PLAN) as text:
            return list(map(folder.after_a_move, json.loads(text).get("references", {}).values()))
    # A checkpoint takes the place of a warm start's weights, but not of a teacher.
    keys = ["distill.teacher"] if folder.checkpoints.has_one else list(REFERENCES)
    pins = (select(folder.config().tree, REFERENCES[key]) for key in keys)
    return [pin for pin in pins if isinstance(pin, str)]

"""Which MLflow run is a folder's. Its name, its tags and its experiment's name can all be edited.

So the folder has an empty file for the id of its run in each store. Only a folder without one is
searched for: it may be a copy, or its process may have died as the run was made.
"""

from collections.abc import Iterable
from pathlib import Path

from runner.store.folder import Folder
from runner.tracking.description import ID_TAG, SOURCE_NAME_TAG, UUID_TAG, milliseconds
from runner.tracking.runs import Record, Runs

_PREFIX = ".mlflow-run-"


def id_file(folder: Folder, run_id: str) -> Path:
    return folder.path / f"{_PREFIX}{run_id}"


def store_id(folder: Folder, run_id: str) -> None:
    if not (file := id_file(folder, run_id)).exists():  # A colleague's may not be touched.
        file.touch()


def find_by_id(runs: Runs, folder: Folder) -> Record | None:
    ids = (file.name.removeprefix(_PREFIX) for file in folder.path.glob(f"{_PREFIX}*"))
    return _choose(filter(None, map(runs.get, ids)))


def find_run(runs: Runs, folder: Folder, experiment: str | None = None) -> Record | None:
    """The folder's run, even a deleted one. A discarded one only if none has followed it."""
    stored = find_by_id(runs, folder)
    if stored and not stored.is_discarded:
        return stored
    result, uuid = folder.result(), folder.provenance().uuid

    def is_same(run: Record) -> bool:
        if UUID_TAG in run.tags:
            return run.tags[UUID_TAG] == uuid
        # It began in the same millisecond, which nobody can edit.
        is_ours = run.tags.get(SOURCE_NAME_TAG) == "trialrun" and run.is_active
        return is_ours and run.tags.get(ID_TAG, result.id) == result.id

    experiments = [experiment] if experiment else runs.experiments_once_named(result.name)
    found = runs.candidates(experiments, uuid, milliseconds(result.created))
    return _choose(filter(is_same, found)) or stored


def _choose(found: Iterable[Record]) -> Record | None:
    return min(found, key=lambda run: (run.is_discarded, run.is_deleted), default=None)

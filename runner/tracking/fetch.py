"""Bringing back a folder that is gone, from its MLflow run. Nothing in that is trusted."""

import json
import math
import shutil
import tempfile
import zlib
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Run
from mlflow.exceptions import MlflowException
from pydantic import TypeAdapter, ValidationError

from runner.config.settings import FolderName
from runner.config.stored import foreign_code
from runner.config.tree import from_yaml, is_under
from runner.errors import ConfigError, DataError
from runner.store import journal, migrate, outgoing, snapshots
from runner.store.archive import DamagedError
from runner.store.folder import (
    CONFIG,
    MEMBERS,
    MODEL,
    PLAN,
    RECORDS,
    SAVED_MODEL,
    SIGNATURE,
    TRIALS,
    Folder,
    SweepFolder,
    folder_at,
)
from runner.store.home import Home
from runner.tracking.address import Address
from runner.tracking.description import KEY_TAG, PARENT_TAG, UUID_TAG, folder_id, run_key, safe_key
from runner.tracking.heartbeat import require_not_alive
from runner.tracking.identity import store_id
from runner.tracking.mirror import Mirror
from runner.tracking.mlflow_internals import artifact_repository
from runner.tracking.runs import Record
from runner.tracking.transfer import RENAMED_TAG, Copy, Cursor
from runner.tracking.uploads import REPLACES_TAG, Uploaded, place_of_ending
from runner.usercode.user_files import WITHHELD
from runner.utils.files import PARTIAL
from runner.utils.redaction import redact_values
from runner.utils.terminal import readable_path, say

_EXPORT = "train.export_to"
_FETCHED = (*outgoing.FILES, *RECORDS, WITHHELD, MEMBERS, "code")


def fetch(mirror: Mirror, run: Run, home: Home, *, trust: bool) -> Folder:
    """Download a run's folder into a home. A trial comes back as part of its sweep."""
    tags, trial = run.data.tags, folder_id(run.data.tags).partition("/")[2]
    top = mirror.client.get_run(tags[PARENT_TAG]) if trial and PARENT_TAG in tags else run
    home.require_writable("")
    home.path.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=PARTIAL, dir=home.path) as scratch:
        draft = _download_all(mirror, top, Path(scratch, "top"))
        for number, child in _trials(mirror, top).items():
            _download_all(mirror, child, draft.path / TRIALS / str(number))
        if not trust:
            _require_only_our_code(draft, run.info.run_id)
        config = draft.config()
        place = home.path / _folder_name(config.tree["name"]) / _folder_name(config.tree["id"])
        if place.exists():
            raise ConfigError(f"{place} is another run than {run.info.run_id}. Use another --home.")
        # Its record stays where it was found, whatever address its config once had.
        uri = None if mirror.address == Address.from_home(home) else mirror.address.uri
        local = {"home": str(home.path), "tracking.uri": uri} | ({} if trust else {_EXPORT: None})
        _localise(draft, local)
        place.parent.mkdir(exist_ok=True)
        draft.path.rename(place)
    say(f"Fetched {readable_path(place)} from {mirror.address}.")
    return SweepFolder(place).trial(int(trial)) if trial.isdecimal() else type(draft)(place)


def find_unfinished(
    mirror: Mirror, path: Path, user: str, tell: Callable[[str], None]
) -> list[str]:
    """The ids of a user's unfinished runs that would have the folder `path`, the newest first."""
    client, login = mirror.client, mirror.address.login
    found, query = [], f"tags.`{KEY_TAG}` = '{run_key(path.name, user, login)}'"
    experiments = mirror.runs.experiments_once_named(name := path.parent.name)
    for run in map(Record.of, mirror.runs.search(experiments, query)):
        is_named_so = run.parameters.get("name", name) == name
        if not (run.is_active and is_named_so and run.tags.get("mlflow.user") in (user, login)):
            continue
        if "snapshot" in Uploaded.of(run).places:
            found.append(run.id)
        elif run.is_empty:
            require_not_alive(client, run.id, tell)
            mirror.leftovers[path.name] = run
    return found


def download_snapshot(client: MlflowClient, run_id: str, file: Path) -> None:
    run = Record.of(client.get_run(run_id))
    if place := Uploaded.of(run).places.get("snapshot"):
        _download(client, run.artifacts, place, file)


def take_over(mirror: Mirror, run_id: str, into: Path, tell: Callable[[str], None]) -> None:
    """Download what it takes to continue a run or a sweep, unless it is alive."""
    client = mirror.client
    require_not_alive(client, run_id, tell)
    if mirror.heartbeat:
        mirror.heartbeat.move_to(run_id)
    top = client.get_run(run_id)
    if not isinstance(folder := _restore(mirror, top, into), SweepFolder):
        return
    for number, child in _trials(mirror, top).items():
        if "snapshot" in Uploaded.of(record := Record.of(child)).places:
            _restore(mirror, child, folder.trial(number).path)
        else:
            mirror.leftovers[folder_id(record.tags)] = record


def _trials(mirror: Mirror, sweep: Run) -> dict[int, Run]:
    """A sweep's trials by number, and the deleted ones too, which would else be trained again."""
    query = f"tags.`{PARENT_TAG}` = '{sweep.info.run_id}'"
    trials = {}
    for run in reversed(list(mirror.runs.search([sweep.info.experiment_id], query))):
        owner, _, number = folder_id(run.data.tags).partition("/")
        is_trial = owner == folder_id(sweep.data.tags) and number.isdecimal()
        record = Record.of(run)
        is_whole = UUID_TAG in record.tags and Uploaded.of(record).stamps
        if is_trial and (record.is_active or (is_whole and not record.is_discarded)):
            trials[int(number)] = run
    return trials


def _folder_name(name: object) -> str:
    try:
        return TypeAdapter(FolderName).validate_python(name)
    except ValidationError as error:
        raise DataError(f"The run in MLflow is called {name!r}, which names no folder.") from error


def _download(client: MlflowClient, location: str, name: str, to: Path) -> Path:
    """Download a file or a folder. MLflow keeps whatever a server lists inside the scratch."""
    to.parent.mkdir(parents=True, exist_ok=True)
    repository = artifact_repository(location, client.tracking_uri)
    with tempfile.TemporaryDirectory(prefix=PARTIAL, dir=to.parent) as scratch:
        repository.download_artifacts(name, scratch)
        return Path(scratch, name).replace(to)


def _download_all(mirror: Mirror, run: Run, path: Path) -> Folder:
    client, record = mirror.client, Record.of(run)
    for entry in artifact_repository(record.artifacts, client.tracking_uri).list_artifacts():
        if entry.path in _FETCHED:
            _download(client, record.artifacts, entry.path, path / entry.path)
    folder = _restore(mirror, run, path)
    if location := mirror.models.location(record):
        with tempfile.TemporaryDirectory(prefix=PARTIAL, dir=path) as scratch:
            stored = _download(client, location, "data", Path(scratch, "data"))
            for name in (MODEL, SAVED_MODEL, SIGNATURE):
                if (stored / name).exists():
                    shutil.move(stored / name, path / name)
    return folder


def _restore(mirror: Mirror, run: Run, path: Path) -> Folder:
    """Write the snapshot, the checkpoint and the journal, which are known to be whole."""
    client, record = mirror.client, Record.of(run)
    if place := Uploaded.of(record).places.get("snapshot"):
        file = _download(client, record.artifacts, place, path / f"{PARTIAL}snapshot")
        snapshots.unpack(file, path, f"The snapshot of the MLflow run {record.id}")
        file.unlink()
    if (folder := folder_at(path)) is None:
        raise DataError(f"The MLflow run {record.id} has none of trialrun's artifacts.")
    store_id(folder, record.id)
    if "last" not in Uploaded.of(record).places and REPLACES_TAG in record.tags:
        with suppress(MlflowException):  # `mlflow gc` may have removed it.
            record = Record.of(client.get_run(record.tags[REPLACES_TAG]))
    files = {
        part: _download(client, record.artifacts, place, folder.checkpoints.folder / f"{part}.npz")
        for part, place in Uploaded.of(record).places.items()
        if part != "snapshot"
    }
    try:
        if "last" in files:
            folder.checkpoints.adopt(files["last"], files.get("best"))
    except DamagedError as error:
        raise DataError(f"The checkpoint of the MLflow run {record.id}: {error}.") from error
    for number in range(1, Uploaded.of(record).endings + 1):
        file = snapshots.ending_file(folder, number)
        _download(client, record.artifacts, place_of_ending(number), file)
    if not mirror.address.is_embedded:
        Copy.mark(folder, Cursor.of(Record.of(run)), _complete_journal(client, run, folder))
    return folder


def _complete_journal(client: MlflowClient, run: Run, folder: Folder) -> Cursor:
    """Add the metrics that MLflow got after the journal's file, so that no replay repeats them.

    Returns the run's cursor for the longer journal.
    """
    cursor, lines = Cursor.of(Record.of(run)), journal.whole_lines(folder.journal)
    if cursor.matches(lines):
        return cursor
    known = journal.curves(journal.parse(lines))
    names = {safe_key(name): name for key, name in run.data.tags.items() if RENAMED_TAG in key}
    later = defaultdict[tuple[int, int], dict[str, float]](dict)
    for key in run.data.metrics:
        curve = known.get(name := names.get(key, key), {})
        for point in client.get_metric_history(run.info.run_id, key):
            if point.step not in curve:
                later[point.step, point.timestamp][name] = point.value
            elif point.value != curve[point.step] and math.isfinite(curve[point.step]):
                return cursor  # The journal was cut back, so the next sync replaces the run.
    entries = (journal.Entry(step, at / 1000, later[step, at]) for step, at in sorted(later))
    lines += "".join(entry.line for entry in entries).encode()
    folder.journal.write_bytes(lines)
    return replace(cursor, begun=len(lines), checksum=zlib.crc32(lines), sent=0)


def _localise(folder: Folder, values: dict[str, Any]) -> None:
    """Replace the settings that say where on a machine to write."""
    folder.write_config(folder.config().with_values(values))
    if isinstance(folder, SweepFolder):
        for trial in map(folder.trial, folder.trial_numbers()):
            _localise(trial, values)
        with folder.reading(PLAN) as text:
            plan = json.loads(text)
            plan["axes"] = [axis for axis in plan["axes"] if not is_under(axis["key"], *values)]
            plan["fixed"] += [{f"++{key}": value} for key, value in values.items()]
        folder.write_checksummed(PLAN, json.dumps(redact_values(plan), indent=2))


def _require_only_our_code(folder: Folder, run_id: str) -> None:
    stored: list[Any] = [from_yaml(file.read_text("utf-8")) for file in folder.path.rglob(CONFIG)]
    stored += [json.loads(file.read_text("utf-8")) for file in folder.path.glob(PLAN)]
    foreign = foreign_code(migrate.with_moved_names(stored))
    if any(folder.path.rglob("code")):
        foreign.append("Python files of its own")
    if foreign:
        raise ConfigError(
            f"The MLflow run {run_id} would run code that is not trialrun's: {', '.join(foreign)}. "
            "If you trust whoever made it, add --trust."
        )

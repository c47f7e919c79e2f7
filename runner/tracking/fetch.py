"""Bringing back a folder that is gone, from the artifacts of its MLflow run."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Run
from pydantic import TypeAdapter

from runner.config.settings import FolderName
from runner.config.stored import foreign_code
from runner.config.tree import from_yaml
from runner.core.status import Status
from runner.errors import ConfigError, DataError
from runner.store.archive import DamagedError, read_state
from runner.store.checkpoints import Note
from runner.store.folder import (
    CONFIG,
    MODEL,
    PLAN,
    SAVED_MODEL,
    SIGNATURE,
    TRIALS,
    Folder,
    SweepFolder,
    folder_at,
)
from runner.store.home import Home
from runner.tracking.address import Address
from runner.tracking.description import PARENT_TAG
from runner.tracking.mirror import Mirror
from runner.tracking.mlflow_internals import artifact_repository
from runner.tracking.model import models_of
from runner.utils.files import PARTIAL
from runner.utils.terminal import readable_path, say, warn


def fetch(mirror: Mirror, run: Run, home: Home, *, trust: bool) -> Folder:
    """Download a run's folder into a home. A trial comes back as part of its sweep."""
    client = mirror.client
    top = client.get_run(run.data.tags[PARENT_TAG]) if PARENT_TAG in run.data.tags else run
    home.require_writable("")
    home.path.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=PARTIAL, dir=home.path) as scratch:
        draft = _download(client, top, Path(scratch, "top"))
        for number, child in _trials(client, top):
            _download(client, child, draft.path / TRIALS / str(number))
        if not trust:
            _require_only_our_code(draft, run.info.run_id)
        config, folder_name = draft.config(), TypeAdapter(FolderName).validate_python
        place = home.path / folder_name(config.tree["name"]) / folder_name(config.tree["id"])
        if place.exists():
            raise ConfigError(f"{place} is another run than {run.info.run_id}. Use another --home.")
        # Its record stays where it was found, whatever address its config once had.
        uri = None if mirror.address == Address.embedded(home) else mirror.address.uri
        draft.write_config(config.updated({"home": str(home.path), "tracking.uri": uri}))
        if draft.result().status is Status.INTERRUPTED and top.info.status == "RUNNING":
            warn("MLflow shows this run as running. If it is, stop it before you resume it here.")
        place.parent.mkdir(exist_ok=True)
        draft.path.rename(place)
    say(f"Fetched {readable_path(place)} from {mirror.address}.")
    trial = run.data.tags["trialrun.id"].partition("/")[2]
    return SweepFolder(place).trial(int(trial)) if trial else type(draft)(place)


def _trials(client: MlflowClient, parent: Run) -> Iterator[tuple[int, Run]]:
    query, token = f"tags.`{PARENT_TAG}` = '{parent.info.run_id}'", None
    while True:
        page = client.search_runs([parent.info.experiment_id], query, page_token=token)
        yield from ((int(run.data.tags["trialrun.id"].partition("/")[2]), run) for run in page)
        if not (token := page.token):
            return


def _download(client: MlflowClient, run: Run, path: Path) -> Folder:
    path.mkdir(parents=True)
    id = run.info.run_id
    client.download_artifacts(id, "", str(path))
    folder = folder_at(path)
    if folder is None:
        raise DataError(f"The MLflow run {id} has none of trialrun's artifacts.")
    last, best = (folder.checkpoints.folder / name for name in ("last.npz", "best.npz"))
    if last.exists():
        try:
            note = Note(*read_state(last)["notes"][-1])
        except DamagedError as error:
            raise DataError(f"The checkpoint of the MLflow run {id}: {error}.") from error
        last.rename(folder.checkpoints.file("step", note.step))
        if note.best_step is not None and best.exists():
            best.rename(folder.checkpoints.file("best", note.best_step))
    for model in models_of(client, run)[:1]:
        repository = artifact_repository(model.artifact_location, tracking_uri=client.tracking_uri)
        with tempfile.TemporaryDirectory() as scratch:
            stored = Path(repository.download_artifacts("data", scratch))
            for name in (MODEL, SAVED_MODEL, SIGNATURE):
                if (stored / name).exists():
                    shutil.move(stored / name, path / name)
    return folder


def _require_only_our_code(folder: Folder, run_id: str) -> None:
    stored: list[Any] = [from_yaml(file.read_text("utf-8")) for file in folder.path.rglob(CONFIG)]
    stored += [json.loads(file.read_text("utf-8")) for file in folder.path.glob(PLAN)]
    foreign = foreign_code(stored)
    if any(folder.path.rglob("code")):
        foreign.append("Python files of its own")
    if foreign:
        raise ConfigError(
            f"The MLflow run {run_id} would run code that is not trialrun's: {', '.join(foreign)}. "
            "If you trust whoever made it, add --trust."
        )

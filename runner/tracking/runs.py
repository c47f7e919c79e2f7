"""The few things that the mirror does to every MLflow run, through MLflow's client."""

import os
import posixpath
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.parse import urlparse
from urllib.request import url2pathname

from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, Metric, Param, Run, RunTag, ViewType
from mlflow.exceptions import MlflowException

from runner.tracking.description import DISCARDED_TAG, UUID_TAG
from runner.tracking.mlflow_internals import artifact_repository, seconds_to_upload
from runner.utils.files import link_or_copy

Files = Mapping[str, Path | bytes]
"""Artifacts by name. Each is a file to copy, or the content itself."""

_UPLOADS_AT_ONCE = 8
_SECONDS_WORTH_A_WARNING = 10


class UploadError(Exception):
    """An artifact store's failure, as opposed to the tracking store's. It has a `__cause__`."""

    def __init__(self, location: str, cause: Exception) -> None:
        super().__init__(str(cause))
        self.location = location


@contextmanager
def storing_in(location: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise UploadError(location, error) from error


@dataclass(frozen=True)
class Record:
    """An MLflow run, without its metrics."""

    id: str
    experiment: str
    artifacts: str
    status: str
    ended: int | None = None
    is_deleted: bool = False
    has_dataset: bool = False
    parameters: dict[str, str] = field(default_factory=dict)
    tags: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, run: Run) -> "Record":
        info = run.info
        return cls(
            info.run_id,
            info.experiment_id,
            info.artifact_uri,
            info.status,
            info.end_time,
            is_deleted=info.lifecycle_stage != "active",
            has_dataset=bool(run.inputs and run.inputs.dataset_inputs),
            parameters=run.data.params,
            tags=run.data.tags,
        )

    @property
    def is_discarded(self) -> bool:
        """Whether trialrun has replaced or deleted it. Not every login may delete."""
        return DISCARDED_TAG in self.tags

    @property
    def is_active(self) -> bool:
        return not (self.is_deleted or self.is_discarded)

    @property
    def is_empty(self) -> bool:
        return not (self.parameters or self.has_dataset)


class Runs:
    can_change_parameters = False

    def __init__(self, client: MlflowClient) -> None:
        self._client = client
        self.uploads_due = 0.0
        """When every upload so far will have ended or been given up, on the monotonic clock."""
        self.longest_delay = 0.0
        """The seconds that the slowest upload took, if that was much for its size."""

    @property
    def client(self) -> MlflowClient:
        """MLflow's client, for every other call. It sees what has been written so far."""
        return self._client

    def together(self) -> AbstractContextManager[object]:
        """Write only while this is entered. A store may then make several writes as one."""
        return nullcontext()

    def get(self, id: str) -> Record | None:
        try:
            return Record.of(self.client.get_run(id))
        except MlflowException as error:
            # A server with logins does not tell a run that is missing from one that is hidden.
            if error.get_http_status_code() in (HTTPStatus.NOT_FOUND, HTTPStatus.FORBIDDEN):
                return None
            raise

    def experiments_once_named(self, name: str) -> list[str]:
        """The experiment of this name, and all that have been edited, as by renaming them."""
        found = _all_pages(partial(self.client.search_experiments, ViewType.ALL))
        return [
            each.experiment_id
            for each in found
            if each.name == name or each.last_update_time != each.creation_time
        ]

    def search(self, experiments: Sequence[str], query: str) -> Iterator[Run]:
        """The newest first, and the deleted ones too."""
        search = partial(self.client.search_runs, list(experiments), query, ViewType.ALL)
        return _all_pages(search) if experiments else iter(())

    def candidates(self, experiments: Sequence[str], uuid: str, started: int) -> list[Record]:
        """The runs that have this uuid, and those that have this start."""
        queries = f"tags.`{UUID_TAG}` = '{uuid}'", f"attributes.start_time = {started}"
        return [Record.of(run) for query in queries for run in self.search(experiments, query)]

    def create(self, experiment: str, name: str, started: int, tags: dict[str, str]) -> Record:
        return Record.of(self.client.create_run(experiment, started, tags, name))

    def add_dataset(self, run: Record, name: str, digest: str, source: str) -> None:
        self.client.log_inputs(run.id, [DatasetInput(Dataset(name, digest, "local", source))])

    def add_values(self, run: Record, metrics: list[Metric], parameters: dict[str, str]) -> None:
        params = [Param(*pair) for pair in parameters.items()]
        self.client.log_batch(run.id, metrics, params, synchronous=True)

    def set_tags(self, run: Record, tags: dict[str, str]) -> None:
        run_tags = [RunTag(*pair) for pair in tags.items()]
        self.client.log_batch(run.id, tags=run_tags, synchronous=True)

    def set_status(self, run: Record, status: str, ended: int | None) -> None:
        if ended is None:
            self.client.update_run(run.id, status)
        else:
            self.client.set_terminated(run.id, status, ended)

    def upload(self, location: str, files: Files) -> None:
        if folder := local_folder(location):
            with storing_in(location):
                return put_files(files, folder, _store_locally)
        repository = artifact_repository(location, self.client.tracking_uri)

        def send(name: str) -> None:
            file = Path(staging, name)
            size, started = file.stat().st_size, time.monotonic()
            self.uploads_due = max(self.uploads_due, started + seconds_to_upload(size))
            with storing_in(location):
                repository.log_artifact(str(file), posixpath.dirname(name) or None)
            seconds = time.monotonic() - started
            if seconds > _SECONDS_WORTH_A_WARNING + seconds_to_upload(size) - seconds_to_upload(0):
                self.longest_delay = max(self.longest_delay, seconds)

        # The libraries of other stores, such as boto3, may not be set up by several threads.
        threads = _UPLOADS_AT_ONCE if location.startswith(("mlflow-artifacts:", "http")) else 1
        with tempfile.TemporaryDirectory() as staging, ThreadPoolExecutor(threads) as pool:
            put_files(files, Path(staging), os.symlink)
            list(pool.map(send, files))
        return None


def _all_pages(search: Callable[..., Any]) -> Iterator[Any]:
    yield from (page := search())
    while page.token:
        yield from (page := search(page_token=page.token))


def local_folder(location: str) -> Path | None:
    uri = urlparse(location)
    if uri.scheme == "file" and uri.netloc in ("", "localhost"):
        return Path(url2pathname(uri.path))
    return None if uri.scheme else Path(location)


def _store_locally(source: Path, file: Path) -> None:
    """Checkpoints and models are large, and only ever replaced whole, so they can be shared."""
    if file.suffix in (".npz", ".keras"):
        link_or_copy(source, file)
    else:
        file.unlink(missing_ok=True)  # The copy has its source's mode, which may be read-only.
        shutil.copy(source, file)


def put_files(files: Files, folder: Path, copy: Callable[[Path, Path], object]) -> None:
    for name, content in files.items():
        file = folder / name
        file.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, bytes):
            file.write_bytes(content)
        else:
            copy(content, file)

"""The few things that the mirror does to every MLflow run, through MLflow's client."""

import os
import tempfile
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, Metric, Param, Run, RunTag, ViewType

from runner.tracking.description import UUID_TAG

Files = Mapping[str, Path | str]
"""Artifacts by name. Each is a file to copy, or the text itself."""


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


class Runs:
    def __init__(self, client: MlflowClient) -> None:
        self._client = client

    @property
    def client(self) -> MlflowClient:
        """MLflow's client, for every other call. It sees what has been written so far."""
        return self._client

    def together(self) -> AbstractContextManager[object]:
        """Write only while this is entered. A store may then make several writes as one."""
        return nullcontext()

    def find(self, experiment: str, uuid: str) -> Record | None:
        query = f"tags.`{UUID_TAG}` = '{uuid}'"
        found = self.client.search_runs([experiment], query, ViewType.ALL, 1)
        return Record.of(found[0]) if found else None

    def create(self, experiment: str, name: str, started: int, tags: dict[str, str]) -> Record:
        return Record.of(self.client.create_run(experiment, started, tags, name))

    def add_dataset(self, run: Record, name: str, digest: str, source: str) -> None:
        self.client.log_inputs(run.id, [DatasetInput(Dataset(name, digest, "local", source))])

    def add_values(self, run: Record, metrics: list[Metric], parameters: dict[str, str]) -> None:
        """Sent again after a crash, a metric with its stored timestamp is still stored once."""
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

    def upload(self, run: Record, files: Files) -> None:
        with tempfile.TemporaryDirectory() as staging:
            put_files(files, Path(staging), os.symlink)
            self.client.log_artifacts(run.id, staging)


def put_files(files: Files, folder: Path, copy: Callable[[Path, Path], object]) -> None:
    for name, content in files.items():
        (file := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            file.write_text(content, "utf-8")
        else:
            copy(content, file)

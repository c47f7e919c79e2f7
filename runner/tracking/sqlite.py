"""Writing the rows that MLflow's client would, straight into an SQLite store.

Through the client a tiny trial costs over 100 ms, which is more than training it. This takes a
tenth of that. It is used only on tables that have exactly the columns known here.
"""

import math
import sqlite3
import sys
from collections.abc import Sequence
from pathlib import Path
from uuid import uuid4

from mlflow import MlflowClient
from mlflow.entities import Metric

from runner.tracking.description import NAME_TAG, UUID_TAG
from runner.tracking.mlflow_internals import join_uri
from runner.tracking.runs import Files, Record, Runs

BUSY_SECONDS = 20
_COLUMNS = {
    "runs": "run_uuid name source_type source_name entry_point_name user_id status start_time "
    "end_time source_version lifecycle_stage artifact_uri experiment_id deleted_time",
    "metrics": "key value timestamp run_uuid step is_nan",
    "latest_metrics": "key value timestamp step is_nan run_uuid",
    "params": "key value run_uuid",
    "tags": "key value run_uuid",
    "datasets": "dataset_uuid experiment_id name digest dataset_source_type dataset_source "
    "dataset_schema dataset_profile",
    "inputs": "input_uuid source_type source_id destination_type destination_id step",
}


def fastest_runs(client: MlflowClient, file: Path | None) -> Runs:
    """`file` is the client's store, if that is SQLite."""
    if file is not None:
        database = sqlite3.connect(file, timeout=BUSY_SECONDS, isolation_level="IMMEDIATE")
        if all(
            [row[1] for row in database.execute(f"PRAGMA table_info({table})")] == columns.split()
            for table, columns in _COLUMNS.items()
        ):
            return SqliteRuns(client, database)
        database.close()
    return Runs(client)


class SqliteRuns(Runs):
    can_change_parameters = True

    def __init__(self, client: MlflowClient, database: sqlite3.Connection) -> None:
        super().__init__(client)
        self._database, self._execute = database, database.execute
        self._execute("PRAGMA foreign_keys = ON")

    def __del__(self) -> None:
        self._database.close()

    @property
    def client(self) -> MlflowClient:
        self._database.commit()  # Or the client, with its own connection, would wait for ours.
        return super().client

    def together(self) -> sqlite3.Connection:
        return self._database  # A `with` block on a connection is one transaction.

    def get(self, id: str) -> Record | None:
        found = self._execute(
            "SELECT experiment_id, artifact_uri, status, end_time, lifecycle_stage FROM runs "
            "WHERE run_uuid = ?",
            [id],
        ).fetchall()
        if not found:
            return None
        experiment, artifacts, status, ended, stage = found[0]
        parameters, tags = (
            dict(self._execute(f"SELECT key, value FROM {table} WHERE run_uuid = ?", [id]))
            for table in ("params", "tags")
        )
        datasets = self._execute(
            "SELECT 1 FROM inputs WHERE destination_type = 'RUN' AND destination_id = ? "
            "AND source_type = 'DATASET'",
            [id],
        ).fetchall()
        is_deleted, experiment = stage != "active", str(experiment)
        return Record(
            id, experiment, artifacts, status, ended, is_deleted, bool(datasets), parameters, tags
        )

    def candidates(self, experiments: Sequence[str], uuid: str, started: int) -> list[Record]:
        """In every experiment, which here costs no more."""
        found = self._execute(
            "SELECT run_uuid FROM tags WHERE key = ? AND value = ? "
            "UNION ALL SELECT run_uuid FROM runs WHERE start_time = ?",
            [UUID_TAG, uuid, started],
        ).fetchall()
        return [run for (id,) in found if (run := self.get(id))]

    def create(self, experiment: str, name: str, started: int, tags: dict[str, str]) -> Record:
        query = "SELECT artifact_location FROM experiments WHERE experiment_id = ?"
        id, ((location,),) = uuid4().hex, self._execute(query, [experiment])
        artifacts, tags = join_uri(location, id, "artifacts"), tags | {NAME_TAG: name}
        self._execute(
            "INSERT INTO runs VALUES "
            "(?, ?, 'UNKNOWN', '', '', ?, 'RUNNING', ?, NULL, '', 'active', ?, ?, NULL)",
            [id, name, tags["mlflow.user"], started, artifacts, experiment],
        )
        self._put("tags", id, tags)
        return Record(id, experiment, artifacts, "RUNNING", tags=tags)

    def add_dataset(self, run: Record, name: str, digest: str, source: str) -> None:
        self._execute(
            "INSERT OR IGNORE INTO datasets VALUES (?, ?, ?, ?, 'local', ?, NULL, NULL)",
            [uuid4().hex, run.experiment, name, digest, source],
        )
        self._execute(
            "INSERT OR IGNORE INTO inputs SELECT ?, 'DATASET', dataset_uuid, 'RUN', ?, 0 "
            "FROM datasets WHERE experiment_id = ? AND name = ? AND digest = ?",
            [uuid4().hex, run.id, run.experiment, name, digest],
        )

    def add_values(self, run: Record, metrics: list[Metric], parameters: dict[str, str]) -> None:
        rows = [(m.step, m.timestamp, *_storable(m.value), m.key, run.id) for m in metrics]
        latest = {row[4]: row for row in sorted(rows)}
        into = "(step, timestamp, value, is_nan, key, run_uuid) VALUES (?, ?, ?, ?, ?, ?)"
        self._put("params", run.id, parameters)
        self._database.executemany(f"INSERT OR IGNORE INTO metrics {into}", rows)
        self._database.executemany(
            f"INSERT INTO latest_metrics {into} ON CONFLICT (key, run_uuid) DO UPDATE SET "
            "(step, timestamp, value, is_nan) = "
            "(excluded.step, excluded.timestamp, excluded.value, excluded.is_nan) "
            "WHERE (excluded.step, excluded.timestamp, excluded.value) "
            "> (step, timestamp, value)",
            latest.values(),
        )

    def set_tags(self, run: Record, tags: dict[str, str]) -> None:
        self._put("tags", run.id, tags)
        if name := tags.get(NAME_TAG):
            self._execute("UPDATE runs SET name = ? WHERE run_uuid = ?", [name, run.id])

    def set_status(self, run: Record, status: str, ended: int | None) -> None:
        self._execute(
            "UPDATE runs SET status = ?, end_time = coalesce(?, end_time) WHERE run_uuid = ?",
            [status, ended, run.id],
        )

    def upload(self, location: str, files: Files) -> None:
        self._database.commit()  # Other writers must not wait for a large file.
        super().upload(location, files)

    def _put(self, table: str, id: str, pairs: dict[str, str]) -> None:
        rows = [(key, value, id) for key, value in pairs.items()]
        self._database.executemany(f"INSERT OR REPLACE INTO {table} VALUES (?, ?, ?)", rows)


def _storable(value: float) -> tuple[float, bool]:
    """A number as MLflow stores it, and whether it is NaN."""
    if math.isfinite(value):
        return value, False
    return (0.0, True) if math.isnan(value) else (math.copysign(sys.float_info.max, value), False)

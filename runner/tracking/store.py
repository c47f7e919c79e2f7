"""Opening an MLflow store safely."""

import logging
import sqlite3
from contextlib import closing, suppress
from pathlib import Path
from urllib.parse import quote

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

from runner.errors import TrialrunError
from runner.files import PARTIAL
from runner.tracking.address import Address

_ARTIFACT_COLUMNS = {
    "experiments": "artifact_location",
    "runs": "artifact_uri",
    "logged_models": "artifact_location",
    "model_versions": "storage_location",
}
_OPENS_AS_MODEL_TRAINING = {"mlflow.experimentKind": "custom_model_development"}
_BUSY_SECONDS = 20


def connect(address: Address) -> MlflowClient:
    for chatty in ("mlflow", "alembic"):
        logging.getLogger(chatty).setLevel(logging.ERROR)
    if file := address.sqlite_file:
        file.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(file.with_name(f".{file.name}.lock")):
            if not file.exists():
                _create(file, address.artifacts)
            _follow_move(file, address.artifacts)
    return MlflowClient(address.uri)


def _create(file: Path, artifacts: str) -> None:
    # Creating the tables takes seconds. Cut short or raced, it leaves a file that never opens.
    draft = file.with_name(f"{PARTIAL}{file.name}")
    for leftover in file.parent.glob(f"{PARTIAL}{file.name}*"):
        leftover.unlink()
    SqlAlchemyStore(f"sqlite:///{quote(str(draft))}", artifacts).engine.dispose()
    # The store has turned the URI into a path, in which it would later decode a %.
    with closing(sqlite3.connect(draft)) as database, database:
        database.execute("UPDATE experiments SET artifact_location = ?", [f"{artifacts}/0"])
    draft.replace(file)


def _follow_move(file: Path, artifacts: str) -> None:
    """MLflow stores absolute paths to artifacts. After a move, point them at the new place."""
    with closing(sqlite3.connect(file, timeout=_BUSY_SECONDS)) as database, database:
        query = "SELECT artifact_location FROM experiments WHERE experiment_id = 0"
        (default,) = database.execute(query).fetchone() or [""]
        old = default.removesuffix("/0")
        is_ours = old.startswith("file:") and old.endswith("/artifacts")
        if is_ours and old != artifacts:
            for table, column in _ARTIFACT_COLUMNS.items():
                database.execute(
                    f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                    f"WHERE substr({column}, 1, length(:old)) = :old",
                    {"old": f"{old}/", "new": f"{artifacts}/"},
                )


def experiment_id(client: MlflowClient, address: Address, name: str) -> str:
    """The experiment of this name, made if need be."""
    experiment = client.get_experiment_by_name(name)
    if experiment is None:
        location = None if address.is_server else f"{address.artifacts}/{quote(name)}"
        try:
            return client.create_experiment(name, location, _OPENS_AS_MODEL_TRAINING)
        except MlflowException:  # Another run may have made it in the meantime.
            if (experiment := client.get_experiment_by_name(name)) is None:
                raise
    if experiment.lifecycle_stage != "active":
        raise TrialrunError(
            f"the experiment {name} was deleted there. Bring it back with: mlflow experiments "
            f"restore -x {experiment.experiment_id} (with MLFLOW_TRACKING_URI={address.uri})"
        )
    return str(experiment.experiment_id)


def delete_artifacts(client: MlflowClient, location: str) -> None:
    with suppress(NotImplementedError):  # Not every kind of artifact store can.
        get_artifact_repository(location, tracking_uri=client.tracking_uri).delete_artifacts()


def explain(error: Exception, address: Address) -> str:
    """Why a store could not be used, in one line."""
    text = " ".join(str(error).split())
    if "Connection refused" in text or "Connection aborted" in text:
        text = "it does not take connections"
    elif "timed out" in text:
        text = "it does not answer"
    elif isinstance(error, sqlite3.DatabaseError) and not isinstance(
        error, sqlite3.OperationalError
    ):
        text += ". Delete the file: sync builds it again from the folders"
    return f"MLflow at {address} could not be used: {text[:400].rstrip('.')}."

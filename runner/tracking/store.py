"""Opening an MLflow store safely."""

import logging
import re
import sqlite3
from contextlib import closing, suppress
from functools import cache
from pathlib import Path
from urllib.parse import quote

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException
from sqlalchemy import inspect

from runner.errors import TrialrunError
from runner.tracking import mlflow_internals
from runner.tracking.address import Address
from runner.tracking.ownership import KIND_TAG, OWNER_TAG, follow_move
from runner.utils.files import PARTIAL

SILENT = "it does not answer"

# Errors that do not mean that the file is damaged.
_NO_DAMAGE = re.compile("locked|full|No space|too large|read-?only|denied|unable to open|I/O", re.I)
# With this kind, the UI opens the experiment as one of model training.
_EXPERIMENT_TAGS = {KIND_TAG: "custom_model_development", OWNER_TAG: "true"}


def connect(address: Address) -> MlflowClient:
    mlflow_internals.probe()
    _quieten()
    if file := address.sqlite_file:
        file.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(file.with_name(f".{file.name}.lock")):
            if not (file.exists() and file.stat().st_size):
                _create(file, address.artifacts)
            if address.is_embedded:
                follow_move(file, address.artifacts)
        # They may be to a file that has since been deleted.
        mlflow_internals.close_connections(address.uri)
    if not (address.is_server or address.is_embedded):
        _check_database(address.uri)
    return MlflowClient(address.uri)


def _check_database(uri: str) -> None:
    """Fail where MLflow's client would wait, or would migrate a database that others use."""
    engine = mlflow_internals.create_engine(uri)
    try:
        # The client would go on trying a wrong password or a stopped database for 100 seconds.
        if inspect(engine).has_table("alembic_version"):
            mlflow_internals.verify_schema(engine)
    finally:
        engine.dispose()


@cache
def blank_database() -> sqlite3.Connection:
    """MLflow's tables, in memory. Making them takes a second, which a caller may spend early."""
    _quieten()
    blank = sqlite3.connect(":memory:")
    with mlflow_internals.engine_with_empty_tables().connect() as connection:
        made = connection.connection.driver_connection
        assert made
        made.backup(blank)
    return blank


def _quieten() -> None:
    for chatty in ("mlflow", "alembic"):
        logging.getLogger(chatty).setLevel(logging.ERROR)


def _create(file: Path, artifacts: str) -> None:
    # Made in place, and cut short or raced, it would be a file that never opens.
    draft = file.with_name(f"{PARTIAL}{file.name}")
    for pattern in (f"{draft.name}*", f"{file.name}-journal"):
        for leftover in file.parent.glob(pattern):
            leftover.unlink()
    with closing(sqlite3.connect(draft)) as database, database:
        blank_database().backup(database)
        database.execute("UPDATE experiments SET artifact_location = ?", [f"{artifacts}/0"])
        database.execute(
            "INSERT INTO experiment_tags (key, value, experiment_id) VALUES (?, 'true', 0)",
            [OWNER_TAG],
        )
    draft.replace(file)


def experiment_id(client: MlflowClient, address: Address, name: str) -> str:
    """The experiment of this name, made if need be."""
    experiment = client.get_experiment_by_name(name)
    if experiment is None:
        location = None if address.is_server else f"{address.artifacts}/{quote(name)}"
        try:
            return client.create_experiment(name, location, _EXPERIMENT_TAGS)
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
        mlflow_internals.artifact_repository(location, client.tracking_uri).delete_artifacts()


def _outage(error: Exception) -> str | None:
    """What is wrong with a server, if it would be the same for any request."""
    text = str(error)
    if "Connection refused" in text or "Connection aborted" in text:
        return "it does not take connections"
    if "timed out" in text:
        return SILENT
    status = re.search(r"(?:error code|too many) (5\d\d)", text)
    return status and f"it answers with error {status[1]}"


def explain(error: Exception, address: Address) -> str:
    """Why a store could not be used, in one line."""
    text = (_outage(error) or " ".join(str(error).split()))[:400].rstrip(".")
    may_be_damage = not (isinstance(error, TrialrunError | OSError) or _NO_DAMAGE.search(text))
    if address.is_embedded and may_be_damage:
        text += (
            ". If the file is damaged, rename it and keep it, since it may hold other runs too. "
            "Then sync builds a new one from this home's folders"
        )
    return f"MLflow at {address} could not be used: {text}."

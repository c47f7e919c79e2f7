"""Opening an MLflow store safely."""

import logging
import re
import sqlite3
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import cache
from http import HTTPStatus
from pathlib import Path
from urllib.parse import quote

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import Experiment
from mlflow.exceptions import MlflowException
from sqlalchemy import inspect

from runner.errors import DataError, TrialrunError, raise_all
from runner.tracking import mlflow_internals
from runner.tracking.address import Address
from runner.tracking.ownership import OWNER_TAG, follow_move
from runner.tracking.runs import UploadError
from runner.utils.files import PARTIAL
from runner.utils.redaction import redact

# What is left of the 200 characters of a run's `artifact_uri`, after `/RUN_ID/artifacts`.
_LONGEST_LOCATION = 157

# Errors that do not mean that the file is damaged.
_NO_DAMAGE = re.compile("locked|full|No space|too large|read-?only|denied|unable to open|I/O", re.I)
# With this kind, the UI opens the experiment as one of model training.
_EXPERIMENT_TAGS = {"mlflow.experimentKind": "custom_model_development", OWNER_TAG: "true"}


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


class DeletedExperimentError(TrialrunError):
    """The experiment of a run's name has been deleted in MLflow, and so takes no runs."""


def experiment_id(client: MlflowClient, address: Address, name: str) -> str:
    """The experiment of this name, made if need be."""
    experiment = client.get_experiment_by_name(name)
    if experiment is None:
        location = None if address.is_server else _location(address, name)
        try:
            return client.create_experiment(name, location, _EXPERIMENT_TAGS)
        except MlflowException:  # Another run may have made it in the meantime.
            if (experiment := client.get_experiment_by_name(name)) is None:
                raise
    return require_active(experiment, address)


def require_active(experiment: Experiment, address: Address) -> str:
    """Returns its id."""
    if experiment.lifecycle_stage != "active":
        raise DeletedExperimentError(
            f"the experiment {experiment.name} was deleted there. Bring it back with: mlflow "
            f"experiments restore -x {experiment.experiment_id} (with "
            f"MLFLOW_TRACKING_URI={redact(address.uri)})"
        )
    return str(experiment.experiment_id)


def _location(address: Address, name: str) -> str:
    location = f"{address.artifacts}/{quote(name)}"
    if address.sqlite_file or len(location) <= _LONGEST_LOCATION:
        return location
    return f"{address.artifacts}/{zlib.crc32(name.encode()):08x}"


def delete_artifacts(client: MlflowClient, location: str, path: str | None = None) -> None:
    with suppress(NotImplementedError):  # Not every kind of artifact store can.
        mlflow_internals.artifact_repository(location, client.tracking_uri).delete_artifacts(path)


@contextmanager
def where_allowed() -> Iterator[None]:
    """Go on if a server refuses. The right to edit lets nobody delete or restore anything."""
    try:
        yield
    except MlflowException as error:
        if error.get_http_status_code() != HTTPStatus.FORBIDDEN:
            raise
    except OSError as error:  # From the server's artifact store.
        if getattr(getattr(error, "response", None), "status_code", 0) != HTTPStatus.FORBIDDEN:
            raise


def attempt_all(steps: Iterable[Callable[[], object]]) -> None:
    """Take each step even if an earlier one fails, unless the server is away. Then raise."""
    errors: list[Exception] = []
    for step in steps:
        try:
            step()
        except Exception as error:
            if is_away(error):
                raise
            errors.append(error)
    for failure in errors:
        if not isinstance(failure, DataError):
            raise failure
    raise_all((problem for error in errors for problem in error.args), DataError)


def _describe_outage(error: Exception) -> str | None:
    """What is wrong with a server, if it would be the same for any request."""
    if is_silent(error):
        return "it does not answer"
    if is_away(error):
        return "it does not take connections"
    text = str(error)
    if re.search(r"error code 401|401 Client Error|UNAUTHENTICATED", text):
        return (
            "it asks for a valid login (error 401). Set $MLFLOW_TRACKING_USERNAME and "
            "$MLFLOW_TRACKING_PASSWORD"
        )
    if re.search(r"error code 403|403 Client Error|PERMISSION_DENIED", text):
        return (
            "this login lacks a permission (error 403). Ask for the right to edit the experiment, "
            "or choose another with name="
        )
    status = re.search(r"(?:error code|too many) (5\d\d)", text)
    return status and f"it answers with error {status[1]}"


def is_away(error: BaseException) -> bool:
    """Whether an error comes from a server that cannot be reached at all."""
    return any(isinstance(cause, ConnectionError | TimeoutError) for cause in _causes(error))


def is_silent(error: BaseException) -> bool:
    """Whether an error comes from waiting for a server in vain."""
    return any(isinstance(cause, TimeoutError) for cause in _causes(error))


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__


def _summarize(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError) and error.name in ("boto3", "botocore"):
        return "S3 needs boto3. Install it with trialrun's extra: pip install '.[s3]'"
    return (_describe_outage(error) or " ".join(str(error).split()))[:400].rstrip(".")


def explain(error: Exception, address: Address) -> str:
    """Why a store could not be used, in one line."""
    if isinstance(error, UploadError):
        cause = error.__cause__
        assert isinstance(cause, Exception)
        return (
            f"MLflow at {address} could not store the files in {redact(error.location)}: "
            f"{_summarize(cause)}."
        )
    text = _summarize(error)
    may_be_damage = not (isinstance(error, TrialrunError | OSError) or _NO_DAMAGE.search(text))
    if address.is_embedded and may_be_damage:
        text += (
            ". If the file is damaged, rename it and keep it, since it may hold other runs too. "
            "Then sync builds a new one from this home's folders"
        )
    return f"MLflow at {address} could not be used: {text}."

"""Every use of MLflow's private API, except for its tables, which `sqlite.py` probes and writes."""

import os
import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import Any
from unittest.mock import patch

import mlflow
from mlflow.environment_variables import MLFLOW_HTTP_REQUEST_TIMEOUT

from runner.errors import TrialrunError

_SECONDS_TO_ANSWER = 60
_SLOWEST_BYTES_PER_SECOND = 1e6
_SECONDS_TO_DOWNLOAD = 600
_LOCATIONS = {
    "over_http": "store.artifact.http_artifact_repo:",
    "http_request": "utils.rest_utils:http_request",
    "repository": "store.artifact.artifact_repository_registry:get_artifact_repository",
    "create_engine": "store.db.utils:create_sqlalchemy_engine",
    "verify_schema": "store.db.utils:_verify_schema",
    "sql_store": "store.tracking.sqlalchemy_store:SqlAlchemyStore",
    "open_engines": "store.tracking.sqlalchemy_store:SqlAlchemyStore._engine_map",
    "tracking": "tracking._tracking_service.utils:",
    "default_uri": "tracking._tracking_service.utils:_tracking_uri",
    "join_uri": "utils.uri:append_to_uri_path",
}


@cache
def probe() -> dict[str, Any]:
    """Find all the private parts at once, so that a missing one fails before any is used."""
    try:
        return {name: pkgutil.resolve_name(f"mlflow.{path}") for name, path in _LOCATIONS.items()}
    except (ImportError, AttributeError) as error:
        raise TrialrunError(
            f"trialrun does not work with MLflow {mlflow.__version__} ({error}). "
            "Install the version that it is tested with: pip install 'mlflow==3.18.*'"
        ) from error


@lru_cache(64)
def artifact_repository(location: str, tracking_uri: str | None) -> Any:
    probe()["over_http"].http_request = _patient_request
    return probe()["repository"](location, tracking_uri=tracking_uri)


def seconds_to_upload(size: int) -> float:
    """How long a server may be silent. It may answer only once it has passed the file on."""
    return _SECONDS_TO_ANSWER + size / _SLOWEST_BYTES_PER_SECOND


def _patient_request(credentials: Any, endpoint: str, method: str, **options: Any) -> Any:
    """MLflow has one timeout for all requests, and ours is too short for a file."""
    seconds: float = _SECONDS_TO_ANSWER if method == "DELETE" else _SECONDS_TO_DOWNLOAD
    if hasattr(file := options.get("data"), "fileno") and file:
        seconds = seconds_to_upload(os.fstat(file.fileno()).st_size)
    seconds = max(seconds, MLFLOW_HTTP_REQUEST_TIMEOUT.get())
    return probe()["http_request"](credentials, endpoint, method, **{"timeout": seconds} | options)


def create_engine(uri: str) -> Any:
    """An SQLAlchemy engine as MLflow's client makes it, but without its 100 seconds of retries."""
    return probe()["create_engine"](uri)


def verify_schema(engine: Any) -> None:
    """Raise if the database's tables are those of another version of MLflow."""
    probe()["verify_schema"](engine)


def engine_with_empty_tables() -> Any:
    """An SQLAlchemy engine on a new SQLite store in memory."""
    return probe()["sql_store"]("sqlite:///:memory:", "unset:").engine


def close_connections(uri: str) -> None:
    """Close the connections that MLflow keeps to a database for all its clients."""
    if engine := probe()["open_engines"].get(uri):
        engine.dispose()


@contextmanager
def as_default_store(uri: str) -> Iterator[None]:
    """A database's registry looks up `models:/ID` in the default store, and not in its client's."""
    with patch.object(probe()["tracking"], "_tracking_uri", uri):
        yield


def join_uri(uri: str, *parts: str) -> str:
    return str(probe()["join_uri"](uri, *parts))

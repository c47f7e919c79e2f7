"""Every use of MLflow's private API, except for its tables, which `sqlite.py` probes and writes."""

import pkgutil
from functools import cache
from typing import Any

import mlflow

from runner.errors import TrialrunError

_LOCATIONS = {
    "repository": "store.artifact.artifact_repository_registry:get_artifact_repository",
    "create_engine": "store.db.utils:create_sqlalchemy_engine",
    "verify_schema": "store.db.utils:_verify_schema",
    "sql_store": "store.tracking.sqlalchemy_store:SqlAlchemyStore",
    "open_engines": "store.tracking.sqlalchemy_store:SqlAlchemyStore._engine_map",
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


def artifact_repository(location: str, tracking_uri: str | None) -> Any:
    return probe()["repository"](location, tracking_uri=tracking_uri)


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


def join_uri(uri: str, *parts: str) -> str:
    return str(probe()["join_uri"](uri, *parts))

"""Which MLflow store has a folder's record."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

import psutil

from runner.config.config import ambient_tracking_uri
from runner.errors import ConfigError
from runner.store.folder import Folder
from runner.store.home import ARTIFACTS, DATABASE, Home
from runner.utils.redaction import MASK, redact

UI_FILE = ".ui"
"""In a home, the process id and the URL of the `ui` that is running."""
_SQLITE = "sqlite:///"


@dataclass(frozen=True)
class Address:
    uri: str
    home: Path

    @classmethod
    def from_home(cls, home: Home) -> "Address":
        # SQLAlchemy would cut the path at a ? and decode a %.
        return cls(_SQLITE + quote(str(home.path / DATABASE)), home.path)

    @classmethod
    def of(cls, folder: Folder, given: str | None = None) -> "Address":
        """`given` is the URI as typed for this start, with any credentials still in it."""
        uri = given or folder.config().value("tracking.uri") or ambient_tracking_uri()
        home = Home.of(folder)
        return cls.from_uri(uri, home.path) if uri else cls.from_home(home)

    @classmethod
    def from_uri(cls, uri: str, home: Path) -> "Address":
        """A URI that was stored has a mask in place of its credentials."""
        if MASK not in uri:
            return cls(uri, home)
        if redact(ambient := os.environ.get("MLFLOW_TRACKING_URI", "")) != uri:
            raise ConfigError(
                f"The credentials for {uri} are never stored. Put the whole URI in "
                "$MLFLOW_TRACKING_URI."
            )
        return cls(ambient, home)

    @property
    def is_server(self) -> bool:
        return self.uri.startswith(("http", "databricks"))

    @property
    def login(self) -> str | None:
        """The account on a server with basic auth. A name without a password may be a token."""
        parts = urlsplit(self.uri)
        return os.environ.get("MLFLOW_TRACKING_USERNAME") or (parts.password and parts.username)

    @property
    def sqlite_file(self) -> Path | None:
        path = self.uri.removeprefix(_SQLITE).partition("?")[0]
        return Path(unquote(path)) if self.uri.startswith(_SQLITE) else None

    @property
    def is_embedded(self) -> bool:
        """Whether this is the home's own store, however its path is spelled."""
        file = self.sqlite_file
        return file is not None and file.resolve() == self.home.resolve() / DATABASE

    @property
    def exists(self) -> bool:
        """Whether the store is there. Only an SQLite file can be known to be missing."""
        return self.sqlite_file is None or self.sqlite_file.exists()

    @property
    def artifacts(self) -> str:
        """Where artifacts go when there is no server to decide."""
        beside = self.sqlite_file.parent if self.sqlite_file else self.home
        return (beside / ARTIFACTS).absolute().as_uri()

    def __str__(self) -> str:
        return str(self.sqlite_file or redact(self.uri))


def find_ui(home: Path) -> str | None:
    with suppress(OSError, ValueError):
        pid, url = (home / UI_FILE).read_text("utf-8").split()
        return url if psutil.pid_exists(int(pid)) else None
    return None

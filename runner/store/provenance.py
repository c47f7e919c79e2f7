"""Where a run came from: the contents of `origin.json`, written once."""

import getpass
import importlib.metadata
import platform
import shlex
import socket
import subprocess
import sys
import uuid
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from runner.store.formats import FORMAT
from runner.utils.redaction import redact, redact_override

_LIBRARIES = ("trialrun", "tensorflow", "keras", "numpy", "hydra-core", "mlflow")
_CODE = (":/*.py", ":/*.toml", ":/*requirements*.txt")
_CONFIGS = (":/*.yaml", ":/*.yml")
_GIT_SECONDS = 20


class Place(BaseModel):
    """A trial's place in its sweep."""

    model_config = ConfigDict(frozen=True)
    point: dict[str, Any]
    """The swept settings that apply to it."""
    label: str
    sharing: int
    """About how many trials will share its compiled engine."""


class Provenance(BaseModel):
    model_config = ConfigDict(frozen=True, extra="allow")

    format: int = FORMAT
    uuid: str = Field(default_factory=lambda: uuid.uuid4().hex)
    """What the mirror finds its MLflow run by."""
    parameters: dict[str, Any] = {}
    """The settings as they first were. MLflow's parameters cannot change."""
    modules: dict[str, str] = {}
    """A digest of each of the user's modules that the config names."""
    command: str
    user: str
    host: str
    versions: dict[str, str]
    git_commit: str | None
    place: Place | None = None


def observe_provenance() -> Provenance:
    return Provenance(
        command=shlex.join(map(redact_override, sys.argv)),
        user=_user(),
        host=socket.gethostname(),
        versions=versions(),
        git_commit=_git("rev-parse", "HEAD").strip() or None,
    )


def uncommitted_diff() -> str:
    """The changes to tracked source files in the working folder's repository."""
    diff = ("diff", "--no-ext-diff", "--no-color", "HEAD", "--")
    return redact(_git(*diff, *_CODE), is_code=True) + redact(_git(*diff, *_CONFIGS))


@cache
def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for library in _LIBRARIES:
        with suppress(importlib.metadata.PackageNotFoundError):
            found[library] = importlib.metadata.version(library)
    return found


@cache
def processor() -> str:
    """The CPU's model, which decides the instructions that TensorFlow uses, and so rounding."""
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()


def _user() -> str:
    try:
        return getpass.getuser()
    except (OSError, KeyError):  # A container's user may have no name.
        return "unknown"


def _git(*arguments: str) -> str:
    try:
        done = subprocess.run(
            ["git", "--no-optional-locks", *arguments],
            capture_output=True,
            timeout=_GIT_SECONDS,
            check=True,
        )
    except (OSError, subprocess.SubprocessError):
        return ""
    return done.stdout.decode(errors="replace")

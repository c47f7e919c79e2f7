"""Where a run came from: the contents of `origin.json`, written once."""

import difflib
import getpass
import importlib.metadata
import platform
import shlex
import socket
import subprocess
import sys
import uuid
import zlib
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from runner.store.formats import FORMAT
from runner.usercode.caller import is_in_a_caller
from runner.utils.redaction import redact_command, screen

_LIBRARIES = ("trialrun", "tensorflow", "keras", "numpy", "hydra-core", "mlflow")
_OTHER_BUILDS = {
    "tensorflow": (
        *("tensorflow-cpu", "tensorflow-aarch64", "tensorflow-cpu-aws", "tensorflow-intel"),
        *("tensorflow-macos", "tensorflow-rocm", "tensorflow-tpu"),
    )
}
_ARM_MODEL = ("CPU implementer", "CPU part", "CPU variant", "Features")
_COMMAND_SECONDS = 20


class TrialPosition(BaseModel):
    """A trial's place in its sweep."""

    model_config = ConfigDict(frozen=True)
    point: dict[str, Any]
    """The swept settings that apply to it."""
    label: str
    sharing: int
    """About how many trials will share its compiled engine."""
    is_confirmation: bool = False
    """Whether it repeats a config under a fresh seed, after the search."""


class Parent(BaseModel):
    """The run or the sweep that an ensemble or a refit was made from."""

    model_config = ConfigDict(frozen=True)
    made_by: Literal["ensemble", "refit"]
    name: str
    id: str
    uuid: str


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
    place: TrialPosition | None = None
    source: Parent | None = None


def observe_provenance(source: Parent | None = None) -> Provenance:
    # A script's arguments are its own, and `-p` may be followed by a password.
    command = sys.argv[:1] if is_in_a_caller.get() else sys.argv
    return Provenance(
        source=source,
        command=shlex.join(redact_command(command)),
        user=current_user(),
        host=socket.gethostname(),
        versions=versions(),
        git_commit=_git("rev-parse", "HEAD").strip() or None,
    )


def uncommitted_diff(code: Path, options: Iterable[str]) -> str:
    """The changes in git to the files that a run uses, without their secrets.

    Those are the modules that are kept in `code`, the script, and the YAML of options such as
    `model/mine`.
    """
    root = Path(_git("rev-parse", "--show-toplevel").rstrip("\n"))
    changed = _git("diff", "--name-only", "--no-relative", "--no-renames", "-z", "HEAD", "--")
    kept = {f"/{file.relative_to(code)}": file for file in code.rglob("*.py")}
    presets = tuple(f"/{option}.yaml" for option in options)
    lines: list[str] = []
    for name in filter(None, changed.split("\0")):
        copies = [copy for ending, copy in kept.items() if f"/{name}".endswith(ending)]
        is_used = f"/{name}".endswith(presets) or root / name == Path(sys.argv[0]).resolve()
        if not ((is_used or copies) and (root / name).is_file()):
            continue
        now = (root / name).read_bytes()
        if is_used or any(copy.read_bytes() == now for copy in copies):
            # Each side is screened whole, since a hunk may begin in the middle of a secret.
            old = _screen_lines(_git("show", f"HEAD:{name}").encode(), name)
            new = _screen_lines(now, name)
            lines += difflib.unified_diff(old, new, f"a/{name}", f"b/{name}")
    return "".join(lines)


def _screen_lines(content: bytes, name: str) -> list[str]:
    return [f"{line}\n" for line in screen(content, name).decode(errors="replace").splitlines()]


@cache
def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for library in _LIBRARIES:
        for name in (library, *_OTHER_BUILDS.get(library, ())):
            with suppress(importlib.metadata.PackageNotFoundError):
                found[library] = importlib.metadata.version(name)
                break
    return found


@cache
def processor() -> str:
    """The CPU's model, which decides the instructions that TensorFlow uses, and so rounding."""
    with suppress(OSError):
        return processor_in(Path("/proc/cpuinfo").read_text()) or platform.machine()
    return _output("sysctl", "-n", "machdep.cpu.brand_string").strip() or platform.machine()


def processor_in(cpuinfo: str) -> str | None:
    """An ARM processor has no name there, or one that many share, so its numbers name it."""
    fields = defaultdict[str, set[str]](set)
    for line in cpuinfo.splitlines():
        key, _, value = line.partition(":")
        fields[key.strip()].add(value.strip())
    if "CPU part" not in fields:
        return min(fields["model name"], default=None)
    maker, part, variant, features = ("+".join(sorted(fields[key])) for key in _ARM_MODEL)
    return f"ARM {maker} {part} {variant} (features {zlib.crc32(features.encode()):08x})"


def current_user() -> str:
    try:
        return getpass.getuser()
    except (OSError, KeyError):  # A container's user may have no name.
        return "unknown"


def _git(*arguments: str) -> str:
    return _output("git", "--no-optional-locks", *arguments)


def _output(*command: str) -> str:
    try:
        done = subprocess.run(command, capture_output=True, timeout=_COMMAND_SECONDS, check=True)
    except (OSError, subprocess.SubprocessError):
        return ""
    return done.stdout.decode(errors="replace")

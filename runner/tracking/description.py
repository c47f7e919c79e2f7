"""What MLflow should say about a folder, in the names and limits that MLflow allows."""

import hashlib
import json
import os
import re
import shlex
import zlib
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path

from runner.config.config import Config
from runner.config.overrides import plain
from runner.config.tree import flatten
from runner.core.status import Status
from runner.store.inputs import Input
from runner.store.logged import Logged
from runner.store.provenance import Provenance
from runner.store.result import Result, SweepState
from runner.utils.redaction import masking_known, redact_command, redact_message, redact_values
from runner.utils.terminal import number

HIDDEN_TAG_PREFIX = "mlflow.trialrun."
"""What bookkeeping tags begin with. MLflow's UI hides those that begin with `mlflow.`."""
ID_TAG = "trialrun.id"
UUID_TAG = "trialrun.uuid"
STATUS_TAG = "trialrun.status"
CHANGED_TAG = "trialrun.changed."
BEST_TAG = "trialrun.best."
SOURCE_RUN_TAG = "trialrun.source_run_id"
SCORE_TAG = "trialrun.score"
PASSING_TAGS = (CHANGED_TAG, BEST_TAG, SCORE_TAG)
"""The beginnings of the tags that are deleted once they no longer hold."""
KEY_TAG = f"{HIDDEN_TAG_PREFIX}key"
DISCARDED_TAG = f"{HIDDEN_TAG_PREFIX}discarded"
GIVEN_TAG = f"{HIDDEN_TAG_PREFIX}given"
"""A checksum of each tag that has been sent once, and is now for people to edit."""
SOURCE_NAME_TAG = "mlflow.source.name"
PARENT_TAG = "mlflow.parentRunId"
NAME_TAG = "mlflow.runName"

NEAREST_STATUS = {
    Status.RUNNING: "RUNNING",
    Status.FINISHED: "FINISHED",
    Status.STOPPED_EARLY: "FINISHED",
    Status.PAUSED: "SCHEDULED",
    Status.PRUNED: "KILLED",
    Status.INTERRUPTED: "KILLED",
    Status.DIVERGED: "FAILED",
    Status.FAILED: "FAILED",
}
_LONGEST_KEY = 240
_LONGEST_VALUE = 5000
_LONGEST_NAME = 250


@lru_cache(4096)
def safe_key(key: str) -> str:
    """A key that MLflow accepts. One that had to change gets a checksum, so that none collide."""
    parts = re.sub(r"[^\w\-. :/]", "_", key).split("/")
    safe = "/".join(part if part.strip(".") else "_" for part in parts).lstrip(".")[:_LONGEST_KEY]
    return key if safe == key else f"{safe}_{zlib.crc32(key.encode()):08x}"


def run_name(name: str) -> str:
    """A name that is short enough for PostgreSQL. A checksum keeps a cut one distinct."""
    name = redact_message(name)
    checksum = f"...{zlib.crc32(name.encode(errors='backslashreplace')):08x}"
    return name if len(name) <= _LONGEST_NAME else name[: _LONGEST_NAME - len(checksum)] + checksum


def milliseconds(seconds: float) -> int:
    return round(1000 * seconds)


def folder_id(tags: Mapping[str, str]) -> str:
    """The id of the folder that a run records, such as `sweep/3`. Empty for anyone else's run."""
    return tags.get(f"{HIDDEN_TAG_PREFIX}id") or tags.get(ID_TAG, "")


def run_key(id: str, user: str, login: str | None) -> str:
    """What the same command finds its run by, on another machine."""
    return hashlib.sha256(json.dumps([id, user, login]).encode()).hexdigest()[:32]


def parameters(config: Config, provenance: Provenance, logged: Logged) -> dict[str, str]:
    """Ours, and the user's. MLflow cannot change one, so a second value of `lr` is `lr.2`."""
    theirs: dict[str, object] = {}
    for key, values in logged.parameters.items():
        name = f"logged.{key}" if key.partition(".")[0] in config.tree else key
        theirs |= {f"{name}.{i}" if i > 1 else name: one for i, one in enumerate(values, 1)}
    return _as_text(redact_values(theirs | provenance.parameters))


def changed_settings(config: Config, provenance: Provenance) -> dict[str, str]:
    """The present value of each setting that a resume has changed."""
    first, present = redact_values(provenance.parameters), redact_values(config.parameters())
    return _as_text(
        {key: value for key, value in present.items() if value != first.get(key, value)}
    )


def given_tags(config: Config, logged: Logged) -> dict[str, str]:
    """Those of `tracking.tags` and of the user's code."""
    theirs = {key: value for key, value in logged.tags.items() if not key.startswith("trialrun.")}
    found = _as_text(flatten(redact_values(theirs | config.tree["tracking"]["tags"])))
    return found | {key: run_name(found[key]) for key in found.keys() & {NAME_TAG}}


def find_unsent(given: dict[str, str], present: Mapping[str, str]) -> dict[str, str]:
    """The given tags that a run has never had, and the note that it has now had them all."""
    sums = {key: f"{zlib.crc32(ascii((key, given[key])).encode()):08x}" for key in given}
    unsent = {key: given[key] for key in given if sums[key] not in present.get(GIVEN_TAG, "")}
    return unsent and unsent | {GIVEN_TAG: " ".join(sums.values())[:_LONGEST_VALUE]}


def tags(config: Config, provenance: Provenance, result: Result) -> dict[str, str]:
    """The tags that are always kept true."""
    facts = {
        ID_TAG: result.id,
        f"{HIDDEN_TAG_PREFIX}id": result.id,
        UUID_TAG: provenance.uuid,
        STATUS_TAG: result.status,
        "trialrun.reason": result.reason,
        "trialrun.exact": result.exact,
        f"{HIDDEN_TAG_PREFIX}overrides": " ".join(result.overrides),
        f"{HIDDEN_TAG_PREFIX}command": shlex.join(redact_command(shlex.split(provenance.command))),
        f"{HIDDEN_TAG_PREFIX}host": provenance.host,
        f"{HIDDEN_TAG_PREFIX}weights_sha256": result.weights_sha256 or "",
        "mlflow.user": provenance.user,
        SOURCE_NAME_TAG: "trialrun",
        "mlflow.source.type": "LOCAL",
    }
    if source := provenance.source:
        facts |= {"trialrun.source": source.id, "trialrun.made_by": source.made_by}
    if result.best.value is not None:
        facts[SCORE_TAG] = f"{number(result.best.value)} {result.objective.metric}"
    if provenance.git_commit:
        facts["mlflow.source.git.commit"] = provenance.git_commit
    if isinstance(result, SweepState) and result.winner:
        best = redact_values(result.winner.settings) | {"trial": result.winner.trial}
        facts |= {f"{BEST_TAG}{key}": value for key, value in best.items()}
    pinned = {
        key: value
        for key, value in config.tree.get("pinned", {}).items()
        if key not in ("plan", "used")
    }
    known = flatten(pinned | {"version": provenance.versions}, HIDDEN_TAG_PREFIX)
    return _as_text(known | facts)


def _data_paths(config: Config) -> list[str]:
    path = config.tree["data"].get("path")
    return [each for each in (path if isinstance(path, list) else [path]) if isinstance(each, str)]


def dataset_name(config: Config) -> str:
    """The data's file or folder, or else its option."""
    if not (paths := _data_paths(config)):
        return str(config.tree["choices"]["data"])
    more = f" and {len(paths) - 1} more" if len(paths) > 1 else ""
    return run_name((Path(paths[0]).name or paths[0]) + more)


def digest_data_files(config: Config, began: float) -> str | None:
    """A digest that is the same however they are split. None if they have changed since."""
    paths = tuple(_data_paths(config))
    if paths and all(os.path.isfile(path) and os.path.getctime(path) <= began for path in paths):
        return _digest_files(paths, began)
    return None


@lru_cache(16)
def _digest_files(paths: tuple[str, ...], began: float) -> str:
    """`began` only keys the cache, which a sweep's trials share."""
    digests = [str(file.sha256 or file.stamp) for file in map(Input.of, paths)]
    return hashlib.sha256(" ".join(digests).encode()).hexdigest()


def _as_text(values: dict[str, object]) -> dict[str, str]:
    screen = masking_known()
    return {safe_key(key): screen(str(plain(one)))[:_LONGEST_VALUE] for key, one in values.items()}

"""Sending one MLflow run the values, tags and status that it lacks. `uploads.py` sends its files.

How far the copy has come is kept with the copy, as a tag, so a lost or new store starts afresh.
"""

import json
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from uuid import uuid4

from mlflow.entities import Metric

from runner.core.status import Status
from runner.errors import TrialrunError
from runner.store import journal, migrate, outgoing
from runner.store.folder import Folder
from runner.store.formats import FORMAT, require_known_format
from runner.store.logged import Logged
from runner.store.provenance import Provenance
from runner.store.result import Result
from runner.tracking import description
from runner.tracking.description import (
    CHANGED_TAG,
    HIDDEN_TAG_PREFIX,
    NEAREST_STATUS,
    PARENT_TAG,
    milliseconds,
    safe_key,
)
from runner.tracking.notes import NOTE_TAG, note
from runner.tracking.runs import Record, Runs
from runner.tracking.store import attempt_all
from runner.utils.redaction import redact_values

RENAMED_TAG = f"{HIDDEN_TAG_PREFIX}renamed."
"""Followed by a checksum. It holds the true name of a metric that MLflow knows by another."""
_CURSOR_TAG = f"{HIDDEN_TAG_PREFIX}sync"
_FETCHED = ".fetched"
_LONGEST_DIGEST = 32


@dataclass
class Cursor:
    begun: int = 0
    """Bytes of the journal that may have been sent."""
    checksum: int = 0
    """The checksum of those bytes. If it no longer matches, the journal was cut back."""
    sent: int = 0
    """Bytes of the journal that surely have been sent."""
    copy: str = ""
    """Which copy of the folder that journal is in: a fetched one, or else the original."""

    @classmethod
    def of(cls, run: Record) -> "Cursor":
        return cls(**json.loads(migrate.mlflow_tags(run.tags).get(_CURSOR_TAG, "{}")))

    def matches(self, lines: bytes) -> bool:
        return zlib.crc32(lines[: self.begun]) == self.checksum

    @property
    def tag(self) -> dict[str, str]:
        return {_CURSOR_TAG: json.dumps({key: value for key, value in vars(self).items() if value})}


@dataclass(frozen=True)
class Copy:
    """Which copy of a folder this is: the original, unless it has a token.

    A run on a server is recorded from only one copy at a time.
    """

    token: str = ""
    theirs: Cursor | None = None
    """The server's cursor when the copy was fetched."""
    ours: Cursor | None = None
    """The same place in the copy's journal, which has the same values in other bytes."""

    @classmethod
    def of(cls, folder: Folder) -> "Copy":
        if not (folder.path / _FETCHED).exists():
            return cls()
        with folder.reading(_FETCHED) as text:
            stored = json.loads(text)
            require_known_format(stored["format"], folder.path / _FETCHED)
            return cls(stored["token"], Cursor(**stored["theirs"]), Cursor(**stored["ours"]))

    @staticmethod
    def mark(folder: Folder, theirs: Cursor, ours: Cursor) -> None:
        stored = {
            "format": FORMAT,
            "token": uuid4().hex,
            "theirs": vars(theirs),
            "ours": vars(ours),
        }
        folder.write_checksummed(_FETCHED, json.dumps(stored, indent=2))

    def claim(self, cursor: Cursor) -> Cursor:
        """The server's cursor, once the run is recorded from this copy."""
        return replace(
            self.ours if self.ours and cursor == self.theirs else cursor, copy=self.token
        )


class Transfer:
    def __init__(
        self, runs: Runs, run: Record, folder: Folder, result: Result, provenance: Provenance
    ) -> None:
        self._runs, self._run, self._folder = runs, run, folder
        self._result, self._provenance = outgoing.result_of(result), provenance
        self._config, self._logged = folder.config(), Logged.read(folder)
        with suppress(TrialrunError):
            _ = self._config.settings  # Reading them makes their secrets known to the redactor.
        self._tags = dict(run.tags)
        self._given = description.given_tags(self._config, self._logged)
        self._changed = description.changed_settings(self._config, provenance)

    def send(self, lines: bytes, cursor: Cursor, links: dict[str, str]) -> None:
        """`lines` is the journal. Whatever the store refuses, the rest is still sent."""
        self._send_tags(migrate.mlflow_tags(self._run.tags))
        attempt_all(
            [
                self._send_note,
                self._send_dataset,
                partial(self._send_values, lines, cursor),
                partial(self._send_description, cursor, links),
                self._send_status,
            ]
        )

    def _send_note(self) -> None:
        """This goes first, so that a user has the least time to edit it after it was read."""
        if NOTE_TAG not in self._given:
            self._send_tags(note(self._runs, self._run, self._folder, self._config, self._result))

    def _send_dataset(self) -> None:
        tree = self._config.tree
        digest = tree.get("pinned", {}).get("data_digest")
        if digest and not self._run.has_dataset:
            name, data = description.dataset_name(self._config), redact_values(tree["data"])
            began = (self._folder.sweep or self._folder).result().created
            digest = description.digest_data_files(self._config, began) or digest
            source = json.dumps({"uri": str(data.get("path") or data["_target_"])})
            self._runs.add_dataset(self._run, name, digest[:_LONGEST_DIGEST], source)

    def _send_values(self, lines: bytes, cursor: Cursor) -> None:
        parameters = description.parameters(self._config, self._provenance, self._logged)
        missing = {key: parameters[key] for key in parameters.keys() - self._run.parameters.keys()}
        missing |= {key: self._changed[key] for key in missing.keys() & self._changed.keys()}
        if self._runs.can_change_parameters:
            missing |= dict((parameters | self._changed).items() - self._run.parameters.items())
        entries = list(journal.parse(lines[cursor.sent :]))
        metrics = list(as_metrics(entries))
        if cursor.sent < cursor.begun:  # Some may be there, and a file store would keep both.
            history = partial(self._runs.client.get_metric_history, self._run.id)
            keys = {metric.key for metric in metrics}
            known = {(key, point.step) for key in keys for point in history(key)}
            metrics = [metric for metric in metrics if (metric.key, metric.step) not in known]
        cursor.begun, cursor.checksum = len(lines), zlib.crc32(lines)
        if metrics:
            renamed = {
                f"{RENAMED_TAG}{zlib.crc32(name.encode()):08x}": name
                for name in {name for entry in entries for name in entry.metrics}
                if safe_key(name) != name
            }
            self._send_tags(cursor.tag | renamed)
        if metrics or missing:
            self._runs.add_values(self._run, metrics, missing)
        cursor.sent = len(lines)

    def _send_description(self, cursor: Cursor, links: dict[str, str]) -> None:
        tags = description.tags(self._config, self._provenance, self._result)
        tags |= {safe_key(f"{CHANGED_TAG}{key}"): value for key, value in self._changed.items()}
        # People may move a trial from under its sweep, as they may edit the other given tags.
        parent = {PARENT_TAG: links[PARENT_TAG]} if PARENT_TAG in links else {}
        given = description.find_unsent(self._given | parent, self._run.tags)
        self._send_tags(given | tags | dict(links.items() - parent.items()) | cursor.tag)
        known = migrate.mlflow_tags(self._run.tags)
        for key in self._run.tags.keys() - tags.keys():
            if key not in known or key.startswith(description.PASSING_TAGS):
                self._runs.client.delete_tag(self._run.id, key)

    def _send_tags(self, wanted: dict[str, str]) -> None:
        if missing := dict(wanted.items() - self._tags.items()):
            self._runs.set_tags(self._run, missing)
            self._tags |= wanted

    def _send_status(self) -> None:
        run, result = self._run, self._result
        status = NEAREST_STATUS[result.status]
        # MLflow shows the end only as a duration, in which a pause has no place.
        end = milliseconds(result.updated - result.idle)
        ended = None if result.status is Status.RUNNING else end
        if (status, ended or run.ended) != (run.status, run.ended):
            self._runs.set_status(run, status, ended)


def as_metrics(entries: Iterable[journal.Entry], model: str | None = None) -> Iterator[Metric]:
    for entry in entries:
        for name, value in entry.metrics.items():
            yield Metric(safe_key(name), value, milliseconds(entry.time), entry.step, model)

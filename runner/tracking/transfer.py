"""Sending one MLflow run whatever it lacks of its folder.

How far the copy has come is kept with the copy, as a tag, so a lost or new store starts afresh.
"""

import json
import zlib
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from mlflow.entities import Metric

from runner.core.status import Status
from runner.errors import TrialrunError
from runner.store import journal
from runner.store.folder import LOG, MODEL, Folder
from runner.store.provenance import Provenance
from runner.store.result import Result
from runner.tracking import description
from runner.tracking.description import BEST_TAG, CHANGED_TAG, NEAREST_STATUS, safe_key
from runner.tracking.model import delete_models, log_model, register_model
from runner.tracking.runs import Record, Runs
from runner.utils.redaction import redact_message

_CURSOR_TAG = "trialrun.sync"
_LONGEST_DIGEST = 32


@dataclass
class Cursor:
    begun: int = 0
    """Bytes of the journal that may have been sent."""
    checksum: int = 0
    """The checksum of those bytes. If it no longer matches, the journal was cut back."""
    sent: int = 0
    """Bytes of the journal that surely have been sent."""
    files: dict[str, int] = field(default_factory=dict)
    """A stamp for each group of artifacts."""

    @classmethod
    def of(cls, run: Record) -> "Cursor":
        return cls(**json.loads(run.tags.get(_CURSOR_TAG, "{}")))

    @property
    def tag(self) -> dict[str, str]:
        return {_CURSOR_TAG: json.dumps(vars(self))}


class Transfer:
    def __init__(
        self, runs: Runs, run: Record, folder: Folder, result: Result, provenance: Provenance
    ) -> None:
        self._runs, self._run = runs, run
        self._folder, self._result, self._provenance = folder, result, provenance
        self._config = folder.config()
        with suppress(TrialrunError):
            _ = self._config.settings  # Reading them makes their secrets known to the redactor.
        self._cursor, self._tags = Cursor.of(run), dict(run.tags)

    def send(self, lines: bytes, links: dict[str, str], *, weights: bool) -> None:
        """`lines` is the journal. Without `weights`, checkpoints and the model are left out."""
        self._send_dataset()
        self._send_values(lines)
        self._send_files(description.artifacts(self._folder, with_weights=weights))
        self._send_model(wanted=weights and self._result.status.is_final)
        tags = description.tags(self._config, self._provenance, self._result)
        for key in self._tags.keys() - tags:
            if key.startswith((CHANGED_TAG, BEST_TAG)):
                self._runs.client.delete_tag(self._run.id, key)
        self._send_tags(tags | links | self._cursor.tag)
        self._send_status()

    def _send_dataset(self) -> None:
        tree = self._config.tree
        digest = tree.get("pinned", {}).get("data_digest")
        if digest and not self._run.has_dataset:
            name, data = tree["choices"]["data"], tree["data"]
            source = json.dumps({"uri": str(data.get("path") or data["_target_"])})
            self._runs.add_dataset(self._run, name, digest[:_LONGEST_DIGEST], source)

    def _send_values(self, lines: bytes) -> None:
        cursor = self._cursor
        missing = description.parameters(self._provenance).items() - self._run.parameters.items()
        metrics = [
            Metric(safe_key(name), value, milliseconds(entry.time), entry.step)
            for entry in journal.parse(lines[cursor.sent :])
            for name, value in entry.metrics.items()
        ]
        cursor.begun, cursor.checksum = len(lines), zlib.crc32(lines)
        if metrics:
            self._send_tags(cursor.tag)
        if metrics or missing:
            self._runs.add_values(self._run, metrics, dict(missing))
        cursor.sent = len(lines)

    def _send_files(self, files: dict[str, Path]) -> None:
        # A tag has no room for a stamp on every file, so only the large ones have their own.
        groups = defaultdict[str, dict[str, Path]](dict)
        for name, file in files.items():
            groups[name if name.endswith(".npz") else name[: max(0, name.find("/"))]][name] = file
        stamps = {group: stamp(*members.values()) for group, members in groups.items()}
        sent: dict[str, Path | str] = {}
        for group, _ in stamps.items() - self._cursor.files.items():
            sent |= groups[group]
        if LOG in sent:
            sent[LOG] = redact_message(files[LOG].read_text("utf-8", "replace"))
        if sent:
            self._runs.upload(self._run, sent)
        self._cursor.files |= stamps

    def _send_model(self, *, wanted: bool) -> None:
        stamps, file, client = self._cursor.files, self._folder.path / MODEL, self._runs.client
        if not wanted and MODEL in stamps:
            del stamps[MODEL]
            delete_models(client, client.get_run(self._run.id))
        if wanted and file.exists() and stamp(file) != stamps.get(MODEL):
            stamps[MODEL], step = stamp(file), self._result.best.step or 0
            log_model(client, client.get_run(self._run.id), self._folder, step)
        name = self._config.tree["tracking"]["register"]
        if name and MODEL in stamps and self._result.status.is_success:
            key = f"registered as {name}"
            if stamps.get(key) != stamps[MODEL]:
                register_model(client, client.get_run(self._run.id), name)
                stamps[key] = stamps[MODEL]

    def _send_tags(self, wanted: dict[str, str]) -> None:
        if missing := dict(wanted.items() - self._tags.items()):
            self._runs.set_tags(self._run, missing)
            self._tags |= wanted

    def _send_status(self) -> None:
        run, result = self._run, self._result
        status = NEAREST_STATUS[result.status]
        ended = None if result.status is Status.RUNNING else milliseconds(result.updated)
        if (status, ended or run.ended) != (run.status, run.ended):
            self._runs.set_status(run, status, ended)


def milliseconds(seconds: float) -> int:
    return round(1000 * seconds)


def stamp(*files: Path) -> int:
    """A number that changes when any of the files is written."""
    facts = [(file.name, (stat := file.stat()).st_size, stat.st_mtime_ns) for file in sorted(files)]
    return zlib.crc32(repr(facts).encode())

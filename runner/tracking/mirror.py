"""Making MLflow equal to a run folder. It can be called at any time, any number of times.

How far the copy has come is kept with the copy, as a tag, so a lost or new store starts afresh.
"""

import json
import tempfile
import zlib
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock
from mlflow.entities import Dataset, DatasetInput, Metric, Param, Run, RunTag, ViewType

from runner.config.config import Config
from runner.record import journal
from runner.record.folder import MODEL, Folder
from runner.record.origin import Origin
from runner.record.result import Result
from runner.status import Status
from runner.tracking import description
from runner.tracking.address import Address
from runner.tracking.description import CHANGED_TAG, NEAREST_STATUS, UUID_TAG, safe_key
from runner.tracking.model import delete_models, log_model
from runner.tracking.store import connect, delete_artifacts, experiment_id

_CURSOR_TAG = "trialrun.sync"
_LONGEST_DIGEST = 32


@dataclass
class Cursor:
    begun: int = 0
    """Bytes of the journal that may have been sent."""
    checksum: int = 0
    """Of those bytes. If it no longer holds, the journal was cut back."""
    sent: int = 0
    """Bytes that surely were."""
    files: dict[str, int] = field(default_factory=dict)
    """A stamp for each group of artifacts."""

    @classmethod
    def of(cls, run: Run) -> "Cursor":
        return cls(**json.loads(run.data.tags.get(_CURSOR_TAG, "{}")))

    @property
    def tag(self) -> dict[str, str]:
        return {_CURSOR_TAG: json.dumps(vars(self))}


class Mirror:
    def __init__(self, address: Address) -> None:
        self.address = address
        self.client = connect(address)

    def sync(self, folder: Folder, *, revive: bool = True) -> Run:
        """Without `revive`, a run that someone deleted in MLflow stays deleted."""
        with FileLock(folder.path / ".mirror.lock"):
            # In this order: once a result says that the run has ended, its journal is complete.
            result, config, origin = folder.result(), folder.config(), folder.origin()
            lines = journal.whole_lines(folder.journal)
            run = self._find(result.name, origin.uuid)
            if run and run.info.lifecycle_stage != "active":
                if not revive:
                    return run
                self.client.restore_run(run.info.run_id)
            if run and zlib.crc32(lines[: Cursor.of(run).begun]) != Cursor.of(run).checksum:
                self._discard(run)  # MLflow cannot delete a metric.
                run = None
            run = run or self._create(result, origin)
            self._update(run, folder, lines, result, config, origin)
            return run

    def delete(self, folder: Folder) -> None:
        if run := self._find(folder.result().name, folder.origin().uuid):
            self._discard(run)

    def _find(self, experiment: str, uuid: str) -> Run | None:
        where = [experiment_id(self.client, self.address, experiment)]
        found = self.client.search_runs(where, f"tags.`{UUID_TAG}` = '{uuid}'", ViewType.ALL, 1)
        return found[0] if found else None

    def _create(self, result: Result, origin: Origin) -> Run:
        experiment = experiment_id(self.client, self.address, result.name)
        tags = {UUID_TAG: origin.uuid, "mlflow.user": origin.user}
        return self.client.create_run(experiment, _milliseconds(result.created), tags, result.id)

    def _discard(self, run: Run) -> None:
        run_id = run.info.run_id
        self.client.restore_run(run_id)
        delete_models(self.client, run)
        delete_artifacts(self.client, run.info.artifact_uri)
        self.client.delete_tag(run_id, UUID_TAG)
        self.client.delete_run(run_id)

    def _update(
        self, run: Run, folder: Folder, lines: bytes, result: Result, config: Config, origin: Origin
    ) -> None:
        run_id, cursor, has = run.info.run_id, Cursor.of(run), dict(run.data.tags)
        wanted = description.tags(config, origin, result)
        for stale in (key for key in has.keys() - wanted if key.startswith(CHANGED_TAG)):
            self.client.delete_tag(run_id, stale)
        if not (run.inputs and run.inputs.dataset_inputs):
            self._log_dataset(run_id, config)
        parameters = description.parameters(origin).items() - run.data.params.items()
        metrics = [
            Metric(safe_key(name), value, _milliseconds(entry.time), entry.step)
            for entry in journal.parse(lines[cursor.sent :])
            for name, value in entry.metrics.items()
        ]
        cursor.begun, cursor.checksum = len(lines), zlib.crc32(lines)
        if metrics:
            self._set_tags(run_id, cursor.tag, has)
        if metrics or parameters:
            # Sent again after a crash, a metric with its stored timestamp is still stored once.
            self.client.log_batch(
                run_id, metrics, [Param(*each) for each in parameters], synchronous=True
            )
        cursor.sent = len(lines)
        self._upload(run, folder, result, cursor.files)
        self._set_tags(run_id, wanted | cursor.tag, has)
        self._set_status(run, result)

    def _log_dataset(self, run_id: str, config: Config) -> None:
        if digest := config.tree.get("pinned", {}).get("data_digest"):
            source = json.dumps(
                {"uri": str(config.tree["data"].get("path") or config.tree["data"]["_target_"])}
            )
            dataset = Dataset(
                config.tree["choices"]["data"], digest[:_LONGEST_DIGEST], "local", source
            )
            self.client.log_inputs(run_id, [DatasetInput(dataset)])

    def _upload(self, run: Run, folder: Folder, result: Result, stamps: dict[str, int]) -> None:
        groups: dict[str, dict[str, Path]] = {}
        for name, file in description.artifacts(folder).items():
            group = (
                name
                if name.startswith("checkpoints/")
                else name.rpartition("/")[0].partition("/")[0]
            )
            groups.setdefault(group, {})[name] = file
        fresh = {group: _stamp(*files.values()) for group, files in groups.items()}
        if changed := [group for group in groups if fresh[group] != stamps.get(group)]:
            with tempfile.TemporaryDirectory() as staging:
                for name, file in (item for group in changed for item in groups[group].items()):
                    link = Path(staging, name)
                    link.parent.mkdir(parents=True, exist_ok=True)
                    link.symlink_to(file)
                self.client.log_artifacts(run.info.run_id, staging)
        if result.status.is_final and (model := folder.path / MODEL).exists():
            fresh[MODEL] = _stamp(model)
            if fresh[MODEL] != stamps.get(MODEL):
                log_model(self.client, run, folder, result.best.step or 0)
        stamps |= fresh

    def _set_tags(self, run_id: str, wanted: dict[str, str], has: dict[str, str]) -> None:
        if missing := [RunTag(*item) for item in wanted.items() - has.items()]:
            self.client.log_batch(run_id, tags=missing, synchronous=True)
            has |= wanted

    def _set_status(self, run: Run, result: Result) -> None:
        status, ended = NEAREST_STATUS[result.status], _milliseconds(result.updated)
        if result.status is not Status.RUNNING:
            if (status, ended) != (run.info.status, run.info.end_time):
                self.client.set_terminated(run.info.run_id, status, ended)
        elif status != run.info.status:
            self.client.update_run(run.info.run_id, status)


def _milliseconds(seconds: float) -> int:
    return round(1000 * seconds)


def _stamp(*files: Path) -> int:
    facts = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in sorted(files)]
    return zlib.crc32(repr(facts).encode())

"""Making MLflow equal to a folder. It can be called at any time, any number of times."""

import zlib
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock
from mlflow.entities import Run, ViewType

from runner.record import journal
from runner.record.folder import Folder, SweepFolder
from runner.status import Status
from runner.tracking.address import Address
from runner.tracking.description import PARENT_TAG, UUID_TAG
from runner.tracking.model import delete_models
from runner.tracking.store import connect, delete_artifacts, experiment_id
from runner.tracking.transfer import Cursor, Transfer, milliseconds, stamp


class Mirror:
    def __init__(self, address: Address, on_progress: Callable[[], None] = lambda: None) -> None:
        self.address, self._on_progress = address, on_progress
        self.client = connect(address)
        self._settled: dict[Path, tuple[object, ...]] = {}
        """What each trial was like when it was last synced, if it had ended by then."""

    def sync(self, folder: Folder, *, revive: bool = True) -> Run:
        """Without `revive`, a run that someone deleted in MLflow stays deleted."""
        sweep = folder.sweep or folder
        experiment = experiment_id(self.client, self.address, sweep.result().name)
        if not isinstance(sweep, SweepFolder):
            return self._sync_one(folder, experiment, revive=revive)
        state = sweep.state()
        parent = self._sync_one(sweep, experiment, revive=revive)
        if not revive and parent.info.lifecycle_stage != "active":
            return parent
        winner = state.winner.trial if state.winner and state.status is not Status.RUNNING else None
        for number in sweep.trial_numbers():
            trial, parent_id = sweep.trial(number), parent.info.run_id
            look = (stamp(trial.path / trial.result_name), number == winner, parent_id)
            if self._settled.get(trial.path) != look:
                has_ended = trial.result().status is not Status.RUNNING
                self._sync_one(
                    trial, experiment, parent_id, revive=revive, weights=number == winner
                )
                if has_ended:
                    self._settled[trial.path] = look
                self._on_progress()
        return parent

    def delete(self, folder: Folder) -> None:
        """Delete a folder's record, and those of its trials."""
        experiment = self.client.get_experiment_by_name(folder.result().name)
        if experiment is None or experiment.lifecycle_stage != "active":
            return
        trials = (
            map(folder.trial, folder.trial_numbers()) if isinstance(folder, SweepFolder) else ()
        )
        for each in (*trials, folder):
            if run := self._find(experiment.experiment_id, each.origin().uuid):
                self._discard(run)

    def _sync_one(
        self,
        folder: Folder,
        experiment: str,
        parent: str | None = None,
        *,
        revive: bool,
        weights: bool = True,
    ) -> Run:
        with FileLock(folder.path / ".mirror.lock"):
            # In this order: once a result says that the run has ended, its journal is complete.
            result, origin = folder.result(), folder.origin()
            lines = journal.whole_lines(folder.journal)
            run = self._find(experiment, origin.uuid)
            if run and run.info.lifecycle_stage != "active":
                if not revive:
                    return run
                self.client.restore_run(run.info.run_id)
            if run and zlib.crc32(lines[: Cursor.of(run).begun]) != Cursor.of(run).checksum:
                self._discard(run)  # The journal was cut back, and MLflow cannot delete a metric.
                run = None
            links = {UUID_TAG: origin.uuid} | ({PARENT_TAG: parent} if parent else {})
            if run is None:
                name = origin.place.label if origin.place else result.id
                tags = links | {"mlflow.user": origin.user}
                run = self.client.create_run(experiment, milliseconds(result.created), tags, name)
            Transfer(self.client, run, folder, result, origin).send(lines, links, weights=weights)
            return run

    def _find(self, experiment: str, uuid: str) -> Run | None:
        found = self.client.search_runs(
            [experiment], f"tags.`{UUID_TAG}` = '{uuid}'", ViewType.ALL, 1
        )
        return found[0] if found else None

    def _discard(self, run: Run) -> None:
        self.client.restore_run(run.info.run_id)
        delete_models(self.client, run)
        delete_artifacts(self.client, run.info.artifact_uri)
        self.client.delete_tag(run.info.run_id, UUID_TAG)
        self.client.delete_run(run.info.run_id)

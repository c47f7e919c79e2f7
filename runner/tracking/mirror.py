"""Making MLflow equal to a folder. It can be called at any time, any number of times."""

import fcntl
import os
import zlib
from collections.abc import Callable

from mlflow import MlflowClient

from runner.core.status import Status
from runner.errors import DataError, raise_all
from runner.store import journal
from runner.store.folder import TRIALS, Folder, SweepFolder
from runner.tracking.address import Address
from runner.tracking.description import PARENT_TAG, UUID_TAG
from runner.tracking.model import delete_models
from runner.tracking.runs import Record
from runner.tracking.sqlite import fastest_runs
from runner.tracking.store import connect, delete_artifacts, experiment_id
from runner.tracking.transfer import Cursor, Transfer, milliseconds
from runner.utils.terminal import warn


class Mirror:
    def __init__(self, address: Address, on_progress: Callable[[], None] = lambda: None) -> None:
        self.address, self._on_progress = address, on_progress
        self._runs = fastest_runs(connect(address), address.sqlite_file)
        self._settled: dict[str, tuple[object, ...]] = {}
        """What each trial's result was like when it was last synced, if it had ended by then."""

    @property
    def client(self) -> MlflowClient:
        return self._runs.client

    def sync(self, folder: Folder, *, revive: bool = True) -> Record:
        """Without `revive`, a run that someone deleted in MLflow stays deleted."""
        top = folder.sweep or folder
        experiment = experiment_id(self.client, self.address, top.result().name)
        if not isinstance(top, SweepFolder):
            return self._sync_one(folder, experiment, revive=revive)
        state = top.state()
        parent = self._sync_one(top, experiment, revive=revive)
        if revive or not parent.is_deleted:
            has_winner = state.status is not Status.RUNNING and state.winner
            self._sync_trials(top, parent, has_winner.trial if has_winner else None, revive=revive)
        return parent

    def _sync_trials(
        self, sweep: SweepFolder, parent: Record, winner: int | None, *, revive: bool
    ) -> None:
        damage: list[str] = []
        for number in sweep.trial_numbers():
            # Each pass looks at every trial, so the look is one call on a plain string.
            file = f"{sweep.path}/{TRIALS}/{number}/{Folder.result_name}"
            try:
                stat = os.stat(file)
                look = (stat.st_size, stat.st_mtime_ns, number == winner, parent.id)
            except FileNotFoundError:
                look = None
            if look and self._settled.get(file) == look:
                continue
            trial = sweep.trial(number)
            try:
                has_ended = trial.result().status is not Status.RUNNING
                self._sync_one(
                    trial, parent.experiment, parent.id, revive=revive, weights=number == winner
                )
            except DataError as error:  # It must not keep the other trials out of MLflow.
                damage += error.problems
                continue
            if look and has_ended:
                self._settled[file] = look
            self._on_progress()
        raise_all(damage, DataError)

    def delete(self, folder: Folder) -> None:
        """Delete a folder's record, and those of its trials."""
        experiment = self.client.get_experiment_by_name(folder.result().name)
        if experiment is None or experiment.lifecycle_stage != "active":
            return

        def discard(each: Folder) -> None:
            if run := self._runs.find(experiment.experiment_id, each.origin().uuid):
                self._discard(run)

        if isinstance(folder, SweepFolder):
            for trial in map(folder.trial, folder.trial_numbers()):
                try:
                    discard(trial)
                except DataError:  # It must not keep the others' records.
                    warn(f"{trial.ref} is too damaged to find its record, which stays in MLflow.")
        discard(folder)

    def _sync_one(
        self,
        folder: Folder,
        experiment: str,
        parent: str | None = None,
        *,
        revive: bool,
        weights: bool = True,
    ) -> Record:
        with (folder.path / ".mirror.lock").open("ab") as lock, self._runs.together():
            fcntl.flock(lock, fcntl.LOCK_EX)
            # In this order: once a result says that the run has ended, its journal is complete.
            result, origin = folder.result(), folder.origin()
            lines = journal.whole_lines(folder.journal)
            run = self._runs.find(experiment, origin.uuid)
            if run and run.is_deleted:
                if not revive:
                    return run
                self.client.restore_run(run.id)
            if run and zlib.crc32(lines[: Cursor.of(run).begun]) != Cursor.of(run).checksum:
                self._discard(run)  # The journal was cut back, and MLflow cannot delete a metric.
                run = None
            links = {UUID_TAG: origin.uuid} | ({PARENT_TAG: parent} if parent else {})
            if run is None:
                name = origin.place.label if origin.place else result.id
                tags = links | {"mlflow.user": origin.user}
                run = self._runs.create(experiment, name, milliseconds(result.created), tags)
            Transfer(self._runs, run, folder, result, origin).send(lines, links, weights=weights)
            return run

    def _discard(self, run: Record) -> None:
        self.client.restore_run(run.id)
        delete_models(self.client, self.client.get_run(run.id))
        delete_artifacts(self.client, run.artifacts)
        self.client.delete_tag(run.id, UUID_TAG)
        self.client.delete_run(run.id)

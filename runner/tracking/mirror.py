"""Making MLflow equal to a folder. It can be called at any time, any number of times."""

import fcntl
import os
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from mlflow import MlflowClient

from runner.core.status import Status
from runner.errors import DataError, TrialrunError, raise_all
from runner.store import journal
from runner.store.folder import TRIALS, Folder, SweepFolder
from runner.tracking.address import Address
from runner.tracking.description import PARENT_TAG, UUID_TAG
from runner.tracking.model import delete_models
from runner.tracking.runs import Record
from runner.tracking.sqlite import fastest_runs
from runner.tracking.store import SILENT, connect, delete_artifacts, experiment_id, explain
from runner.tracking.transfer import Cursor, Transfer, milliseconds
from runner.utils.terminal import warn

# Runs that start together race to create what they share, such as a dataset, and the losers fail.
# A store that fails slowly is not asked again.
_ATTEMPTS = 3
_SECONDS_TO_RETRY = 8


class Mirror:
    def __init__(self, address: Address, on_progress: Callable[[], None] = lambda: None) -> None:
        self.address, self._on_progress = address, on_progress
        self._runs = fastest_runs(connect(address), address.sqlite_file)
        self._settled: dict[str, tuple[object, ...]] = {}
        """A stamp of each trial's result at its last sync, if the trial had ended by then."""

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
            winner = state.winner if state.status is not Status.RUNNING else None
            self._sync_trials(top, parent, winner.trial if winner else None, revive=revive)
        return parent

    def _sync_trials(
        self, sweep: SweepFolder, parent: Record, winner: int | None, *, revive: bool
    ) -> None:
        damage: list[str] = []
        for number in sweep.trial_numbers():
            # Each pass checks every trial, so the check is one call on a plain string.
            file = f"{sweep.path}/{TRIALS}/{number}/{Folder.result_name}"
            try:
                stat = os.stat(file)
                stamp = (stat.st_size, stat.st_mtime_ns, number == winner, parent.id)
            except FileNotFoundError:
                stamp = None
            if stamp and self._settled.get(file) == stamp:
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
            if stamp and has_ended:
                self._settled[file] = stamp
            self._on_progress()
        raise_all(damage, DataError)

    def delete(self, folder: Folder) -> None:
        """Delete a folder's record, and those of its trials."""
        experiment = self.client.get_experiment_by_name(folder.result().name)
        if experiment is None or experiment.lifecycle_stage != "active":
            return

        def discard(owner: Folder) -> None:
            if run := self._runs.find(experiment.experiment_id, owner.provenance().uuid):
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
            result, provenance = folder.result(), folder.provenance()
            lines = journal.whole_lines(folder.journal)
            run = self._runs.find(experiment, provenance.uuid)
            if run and run.is_deleted:
                if not revive:
                    return run
                self.client.restore_run(run.id)
            if run and zlib.crc32(lines[: Cursor.of(run).begun]) != Cursor.of(run).checksum:
                self._discard(run)  # The journal was cut back, and MLflow cannot delete a metric.
                run = None
            links = {UUID_TAG: provenance.uuid} | ({PARENT_TAG: parent} if parent else {})
            if run is None:
                name = provenance.place.label if provenance.place else result.id
                tags = links | {"mlflow.user": provenance.user}
                run = self._runs.create(experiment, name, milliseconds(result.created), tags)
            transfer = Transfer(self._runs, run, folder, result, provenance)
            transfer.send(lines, links, weights=weights)
            return run

    def _discard(self, run: Record) -> None:
        self.client.restore_run(run.id)
        delete_models(self.client, self.client.get_run(run.id))
        delete_artifacts(self.client, run.artifacts)
        self.client.delete_tag(run.id, UUID_TAG)
        self.client.delete_run(run.id)


class Mirrors:
    def __init__(self, on_progress: Callable[[], None] = lambda: None) -> None:
        self._on_progress = on_progress
        self._open: dict[Address, Mirror] = {}

    @contextmanager
    def at(self, address: Address) -> Iterator[Mirror]:
        """The mirror for a store. Whatever goes wrong with it comes out as a `TrialrunError`."""
        try:
            if address not in self._open:
                self._open[address] = Mirror(address, self._on_progress)
            yield self._open[address]
        except DataError:  # A folder's fault, not the store's.
            raise
        except Exception as error:
            self._open.pop(address, None)  # Its database may have been deleted.
            raise TrialrunError(explain(error, address)) from error

    def sync(self, folder: Folder, uri: str | None = None, *, revive: bool = True) -> str | None:
        """Sync a folder, with retries. Returns what went wrong, if anything did."""
        deadline, problem = time.monotonic() + _SECONDS_TO_RETRY, None
        for _ in range(_ATTEMPTS):
            try:
                with self.at(Address.of(folder, uri)) as mirror:
                    mirror.sync(folder, revive=revive)
                return None
            except TrialrunError as error:
                problem = str(error)
            if time.monotonic() > deadline:
                break
        return problem

    def sync_all(self, folders: Iterable[Folder], *, revive: bool) -> Iterator[str]:
        """A problem for each folder that has one. A silent server is waited for only once."""
        silent: dict[Address, str] = {}
        for folder in folders:
            try:
                address = Address.of(folder)
            except TrialrunError as error:
                yield str(error)
                continue
            if problem := silent.get(address) or self.sync(folder, revive=revive):
                if SILENT in problem:
                    silent[address] = problem
                yield problem

"""Making MLflow equal to a folder. It can be called at any time, any number of times.

`record` sends the values, tags and status, and `upload` the files. The first never depends on the
second, and on a server the two may run side by side.
"""

import itertools
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

from filelock import FileLock
from mlflow import MlflowClient

from runner.core.status import Status
from runner.errors import ConfigError, DataError, TrialrunError
from runner.store import journal
from runner.store.folder import TRIALS, Folder, SweepFolder
from runner.store.provenance import Parent, Provenance
from runner.store.result import Result
from runner.tracking.address import Address
from runner.tracking.description import (
    KEY_TAG,
    NAME_TAG,
    PARENT_TAG,
    SOURCE_RUN_TAG,
    UUID_TAG,
    run_key,
    run_name,
)
from runner.tracking.heartbeat import Heartbeat, require_not_alive
from runner.tracking.model import Models
from runner.tracking.notes import NOTE_TAG
from runner.tracking.runs import Record
from runner.tracking.sqlite import fastest_runs
from runner.tracking.store import (
    attempt_all,
    connect,
    delete_artifacts,
    experiment_id,
    explain,
    is_silent,
)
from runner.tracking.transfer import Copy, Cursor, Transfer, milliseconds
from runner.tracking.uploads import REPLACES_TAG, Uploaded, Uploads
from runner.tracking.views import arrange_trials, table_link
from runner.utils.terminal import say, warn

# Runs that start together race to create what they share, such as a dataset, and the losers fail.
# A store that fails slowly is not asked again.
_ATTEMPTS = 3
_SECONDS_TO_RETRY = 8
_SECONDS_FOR_A_SNAPSHOT = 10
# A finished trial that was quicker is trained again if its machine is lost and it wins.
_SECONDS_WORTH_ITS_WEIGHTS = 60

Stamp = tuple[object, ...]


class Mirror:
    def __init__(self, address: Address, on_progress: Callable[[], None] = lambda: None) -> None:
        self.address, self._on_progress = address, on_progress
        self._runs = fastest_runs(connect(address), address.sqlite_file)
        self.models = Models(self._runs)
        self.heartbeat: Heartbeat | None = None
        self.leftovers: dict[str, Record] = {}
        """Runs that a lost machine had only just created, by the id of their folder."""
        self._recorded: dict[str, Stamp] = {}
        self._uploaded: dict[str, Stamp] = {}
        """This and `_recorded` stamp each trial's result at its last pass, if it had ended."""
        self._with_weights: set[Folder] = set()
        self._is_over: dict[Folder, bool] = {}
        """Whether a folder's last whole record was of its final status."""
        self._snapshotting = threading.Thread()
        self._outdated: dict[str, None] = {}

    @property
    def client(self) -> MlflowClient:
        return self._runs.client

    @property
    def is_uploading(self) -> bool:
        """Whether the newest upload is still within the time that it is allowed."""
        return time.monotonic() < self._runs.uploads_due

    @property
    def warnings(self) -> list[str]:
        found = [
            f"MLflow at {self.address} records {ref} from another copy of its folder, so this one "
            "is not sent. To replace the record with it, name it in a sync or a resume."
            for ref in self._outdated
        ]
        if name := self.models.artifact:
            found.append(
                f"MLflow at {self.address} is older than version 3 and has no logged models, so "
                f"the model is the run's artifact {name}/."
            )
        if seconds := self._runs.longest_delay:
            found.append(
                f"MLflow at {self.address} is slow to store files: it took {seconds:.0f} s to "
                "answer an upload."
            )
        return found

    def sync(self, folder: Folder, *, revive: bool = True) -> Record:
        """Record and upload. Without `revive`, a deleted run or another copy's is left alone."""
        try:
            parent = self.record(folder, revive=revive)
        except DataError:  # A damaged trial must not keep the others' files out of MLflow.
            self.upload(folder)
            raise
        self.upload(folder)
        return parent

    def record(self, folder: Folder, *, revive: bool = True) -> Record:
        top = folder.sweep or folder
        result = top.result()
        experiment = experiment_id(self.client, self.address, result.name)
        parent, is_ours = self._record_one(top, experiment, revive=revive)
        if isinstance(top, SweepFolder) and is_ours:
            trials = (
                partial(self._record_trial, trial, parent, done, revive=revive)
                for trial, done in self._changed_trials(top, self._recorded, lambda _: parent.id)
            )
            arrange = partial(arrange_trials, self._runs, parent, top, self._on_progress)
            attempt_all(itertools.chain(trials, [arrange]))
        self._is_over[top] = result.status.is_final
        return parent

    def upload(self, folder: Folder) -> None:
        """Send the files of whatever `record` has recorded."""
        top = folder.sweep or folder
        result = top.result()
        experiment = experiment_id(self.client, self.address, result.name)
        is_over = result.status.is_final and self._is_over.get(top, False)
        with self._uploads(top, experiment) as uploads:
            if uploads is None:
                return
            uploads.send(weights=True, model=True, snapshot=self.address.is_server and not is_over)
            if isinstance(top, SweepFolder):
                self._upload_trials(top, experiment)
            if is_over:
                uploads.drop_snapshot()
            uploads.register()

    def table_of(self, sweep: SweepFolder) -> str:
        """The link to a sweep's trials, from the `#` on."""
        parent = self.record(sweep, revive=False)
        return table_link(parent.experiment, parent.id)

    def require_not_elsewhere(self, folder: Folder, on_watch: Callable[[str], None]) -> None:
        """Raise if another copy of the folder has taken over its run, and is alive."""
        if run := self.run_of_another_copy(folder):
            require_not_alive(self.client, run.id, on_watch)

    def run_of_another_copy(self, folder: Folder) -> Record | None:
        """The folder's run, if that is recorded from another copy of it."""
        experiment = self.client.get_experiment_by_name(folder.result().name)
        run = experiment and self._runs.find(experiment.experiment_id, folder.provenance().uuid)
        return run if run and Cursor.of(run).copy != Copy.of(folder).token else None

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

    def _changed_trials(
        self, sweep: SweepFolder, settled: dict[str, Stamp], state_of: Callable[[int], object]
    ) -> Iterator[tuple[Folder, Callable[[], None]]]:
        """The trials that may have changed, each with what to call once its end is sent."""
        for number in sweep.trial_numbers():
            # Each pass checks every trial, so the check is one call on a plain string.
            file = f"{sweep.path}/{TRIALS}/{number}/{Folder.result_name}"
            try:
                stat = os.stat(file)
                stamp: Stamp = (stat.st_size, stat.st_mtime_ns, state_of(number))
            except FileNotFoundError:
                stamp = (object(),)
            if settled.get(file) != stamp:
                yield sweep.trial(number), partial(settled.__setitem__, file, stamp)
                self._on_progress()

    def _record_trial(
        self, trial: Folder, parent: Record, settle: Callable[[], None], *, revive: bool
    ) -> None:
        has_ended = trial.result().status is not Status.RUNNING
        self._record_one(trial, parent.experiment, parent.id, revive=revive)
        if has_ended:
            settle()

    def _record_one(
        self, folder: Folder, experiment: str, parent: str | None = None, *, revive: bool
    ) -> tuple[Record, bool]:
        """The folder's run, and whether it is recorded from this folder."""
        with _lock(folder, "mirror"), self._runs.together():
            # In this order: once a result says that the run has ended, its journal is complete.
            result, provenance = folder.result(), folder.provenance()
            lines, copy = journal.whole_lines(folder.journal), Copy.of(folder)
            run = self._runs.find(experiment, provenance.uuid)
            if run and not self._claim(run, folder, copy, is_top=not parent, revive=revive):
                return run, False
            links = {UUID_TAG: provenance.uuid} | ({PARENT_TAG: parent} if parent else {})
            if provenance.source and not (run and SOURCE_RUN_TAG in run.tags):
                links |= self._link_to(provenance.source)
            if self.address.is_server and not parent and not (run and KEY_TAG in run.tags):
                links[KEY_TAG] = run_key(result.id, provenance.user, self.address.login)
            cursor = copy.claim(Cursor.of(run)) if run else Cursor(copy=copy.token)
            # If the journal was cut back, the run is replaced, since MLflow cannot delete a metric.
            is_new = run is None or not cursor.matches(lines)
            if is_new:
                cursor = Cursor(copy=copy.token)
                run = self._create(experiment, result, provenance, links | cursor.tag, run)
            assert run
            if self.heartbeat and not parent:
                self.heartbeat.move_to(run.id)
            has_just_ended = parent and run.status == "RUNNING" and result.status.is_final
            if self.address.is_server and (is_new or has_just_ended):
                self._snapshot_first(folder, experiment)
            Transfer(self._runs, run, folder, result, provenance).send(lines, cursor, links)
            return run, True

    def _link_to(self, source: Parent) -> dict[str, str]:
        """Empty until the source itself is in MLflow."""
        experiment = self.client.get_experiment_by_name(source.name)
        run = experiment and self._runs.find(experiment.experiment_id, source.uuid)
        return {SOURCE_RUN_TAG: run.id} if run else {}

    def _claim(
        self, run: Record, folder: Folder, copy: Copy, *, is_top: bool, revive: bool
    ) -> bool:
        """Whether a run is to be recorded from this folder."""
        is_from_another_copy = Cursor.of(run).copy != copy.token
        if (is_from_another_copy or run.is_deleted) and not revive:
            if is_top and is_from_another_copy:
                self._outdated[folder.ref] = None
            if is_top and self.heartbeat:
                self.heartbeat.move_to(None)
            return False
        if is_from_another_copy and is_top:
            require_not_alive(self.client, run.id, say)
        if run.is_deleted:
            self.client.restore_run(run.id)
        return True

    def _create(
        self,
        experiment: str,
        result: Result,
        provenance: Provenance,
        tags: dict[str, str],
        replaced: Record | None,
    ) -> Record:
        tags = tags | {"mlflow.user": provenance.user, "trialrun.id": result.id}
        name = run_name(provenance.place.label if provenance.place else result.id)
        leftover = self.leftovers.pop(result.id, None)
        if leftover and leftover.tags.get(PARENT_TAG) == tags.get(PARENT_TAG):
            if leftover.is_empty:
                self._runs.set_tags(leftover, tags | {NAME_TAG: name})
                return replace(leftover, tags=leftover.tags | tags)
            self._discard(leftover)
        if replaced:
            tags |= {key: replaced.tags[key] for key in replaced.tags.keys() & {KEY_TAG, NOTE_TAG}}
            # Until the new run has a checkpoint, a lost machine goes on from the old run's.
            keeps_files = self.address.is_server and "last" in Uploaded.of(replaced).is_spare
            earlier = replaced.id if keeps_files else replaced.tags.get(REPLACES_TAG)
            if earlier:
                tags[REPLACES_TAG] = earlier
            self._discard(replaced, keep_files=keeps_files)
        return self._runs.create(experiment, name, milliseconds(result.created), tags)

    def _snapshot_first(self, folder: Folder, experiment: str) -> None:
        """Send a snapshot before the values, so that they survive the machine, if it is quick."""

        def send() -> None:
            # Whatever goes wrong comes up again in `upload`.
            with suppress(Exception), self._uploads(folder, experiment) as uploads:
                if uploads:
                    uploads.send_snapshot()

        if not self._snapshotting.is_alive():
            self._snapshotting = threading.Thread(target=send, daemon=True)
            self._snapshotting.start()
            for _ in range(_SECONDS_FOR_A_SNAPSHOT):
                self._snapshotting.join(1)
                if not self._snapshotting.is_alive():
                    return
                self._on_progress()

    def _upload_trials(self, sweep: SweepFolder, experiment: str) -> None:
        state, is_remote = sweep.state(), self.address.is_server
        leader = state.winner.trial if state.winner else None
        winner = leader if state.status is not Status.RUNNING else None
        may_be_lost = is_remote and not state.status.is_final

        def upload_state(number: int) -> object:
            is_due = self._with_weights and sweep.trial(number) in self._with_weights
            return experiment, number == winner and state.status, bool(is_due) and not may_be_lost

        def upload(trial: Folder, settle: Callable[[], None]) -> None:
            result, is_winner = trial.result(), trial.path.name == str(winner)
            is_costly = result.updated - result.created >= _SECONDS_WORTH_ITS_WEIGHTS
            is_needed = may_be_lost and (is_costly or not result.status.is_final)
            weights = is_needed or trial.path.name == str(leader)
            with self._uploads(trial, experiment) as uploads:
                if uploads is None:
                    return
                uploads.send(weights=weights, model=is_winner, snapshot=is_remote)
                if state.status.is_success:  # Until then, the best trial is only the best so far.
                    uploads.register()
            if is_needed:
                self._with_weights.add(trial)
            elif may_be_lost:
                self._with_weights.discard(trial)
            if result.status is not Status.RUNNING:
                settle()

        # A trial that is damaged, or too large for the store, must not hold up the others.
        attempt_all(
            partial(upload, *due)
            for due in self._changed_trials(sweep, self._uploaded, upload_state)
        )

    @contextmanager
    def _uploads(self, folder: Folder, experiment: str) -> Iterator[Uploads | None]:
        """None if the folder has no run yet, or none that is recorded from it."""
        with _lock(folder, "upload"):
            run = self._runs.find(experiment, folder.provenance().uuid)
            if run is None or run.is_deleted or Cursor.of(run).copy != Copy.of(folder).token:
                yield None
            else:
                yield Uploads(
                    self._runs, self.models, run, folder, is_remote=self.address.is_server
                )

    def _discard(self, run: Record, *, keep_files: bool = False) -> None:
        self.client.restore_run(run.id)
        self.models.delete(run)
        if not keep_files:
            delete_artifacts(self.client, run.artifacts)
        self.client.delete_tag(run.id, UUID_TAG)
        self.client.delete_run(run.id)


def _lock(folder: Folder, name: str) -> FileLock:
    return FileLock(folder.path / f".{name}.lock")


class Mirrors:
    def __init__(self, on_progress: Callable[[], None] = lambda: None) -> None:
        self._on_progress = on_progress
        self._open: dict[Address, Mirror] = {}

    @property
    def warnings(self) -> list[str]:
        return [warning for mirror in self._open.values() for warning in mirror.warnings]

    @contextmanager
    def at(self, address: Address) -> Iterator[Mirror]:
        """The mirror for a store. Whatever goes wrong with it comes out as a `TrialrunError`."""
        try:
            if address not in self._open:
                self._open[address] = Mirror(address, self._on_progress)
            yield self._open[address]
        except (ConfigError, DataError):  # A folder's fault, not the store's.
            raise
        except Exception as error:
            if not address.is_server:
                self._open.pop(address, None)  # Its database may have been deleted.
            raise TrialrunError(explain(error, address)) from error

    def attempt(
        self, folder: Folder, uri: str | None, action: Callable[[Mirror], object]
    ) -> TrialrunError | None:
        """Act on a folder's mirror, with retries. Returns what went wrong, if anything did."""
        deadline, problem = time.monotonic() + _SECONDS_TO_RETRY, None
        for _ in range(_ATTEMPTS):
            try:
                with self.at(Address.of(folder, uri)) as mirror:
                    action(mirror)
                return None
            except TrialrunError as error:
                problem = error
            if time.monotonic() > deadline:
                break
        return problem

    def sync(self, folder: Folder, uri: str | None = None, *, revive: bool = True) -> str | None:
        error = self.attempt(folder, uri, lambda mirror: mirror.sync(folder, revive=revive))
        return str(error) if error else None

    def sync_all(self, folders: Iterable[Folder], *, revive: bool) -> Iterator[str]:
        """A problem for each folder that has one. A silent server is waited for only once."""
        silent: dict[Address, TrialrunError] = {}
        for folder in folders:
            try:
                address = Address.of(folder)
            except TrialrunError as error:
                yield str(error)
                continue
            sync = partial(Mirror.sync, folder=folder, revive=revive)
            if problem := silent.get(address) or self.attempt(folder, None, sync):
                if is_silent(problem):
                    silent[address] = problem
                yield str(problem)

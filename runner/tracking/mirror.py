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
from runner.store import journal, migrate
from runner.store.folder import TRIALS, Folder, SweepFolder
from runner.store.home import Home
from runner.store.provenance import Parent, Provenance
from runner.store.result import Result
from runner.tracking.address import Address
from runner.tracking.description import (
    DISCARDED_TAG,
    GIVEN_TAG,
    HIDDEN_TAG_PREFIX,
    ID_TAG,
    KEY_TAG,
    NAME_TAG,
    PARENT_TAG,
    SOURCE_RUN_TAG,
    STATUS_TAG,
    UUID_TAG,
    milliseconds,
    run_key,
    run_name,
)
from runner.tracking.heartbeat import Heartbeat, require_not_alive
from runner.tracking.identity import find_by_id, find_run, id_file, store_id
from runner.tracking.model import Models
from runner.tracking.notes import replaced_note
from runner.tracking.runs import Record, Runs
from runner.tracking.sqlite import fastest_runs
from runner.tracking.store import (
    DeletedExperimentError,
    attempt_all,
    connect,
    delete_artifacts,
    experiment_id,
    explain,
    is_silent,
    require_active,
    where_allowed,
)
from runner.tracking.transfer import Copy, Cursor, Transfer
from runner.tracking.uploads import REPLACES_TAG, STATE, Uploaded, Uploads
from runner.tracking.views import arrange_trials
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
        self.deleted: set[Folder] = set()
        """The runs and sweeps that were left be, since someone has deleted them in MLflow."""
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
    def runs(self) -> Runs:
        return self._runs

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

    def sync(self, folder: Folder, *, revive: bool = True) -> Record | None:
        """Record and upload. Without `revive`, a deleted run or another copy's is left alone."""
        try:
            run = self.record(folder, revive=revive)
        except DataError:  # A damaged trial must not keep the others' files out of MLflow.
            self.upload(folder)
            raise
        self.upload(folder)
        return run

    def record(self, folder: Folder, *, revive: bool = True) -> Record | None:
        """The run of the folder or of its sweep, unless that was left alone."""
        top = folder.sweep or folder
        is_final = top.result().status.is_final
        try:
            parent = self._record_one(top, revive=revive, restore=revive)
        except DeletedExperimentError:
            if revive:
                raise
            self.deleted.add(top)
            return None
        if isinstance(top, SweepFolder) and parent:
            # A deleted trial returns if it is named itself, or along with its deleted sweep.
            def record_trial(trial: Folder, settle: Callable[[], None]) -> None:
                has_ended = trial.result().status is not Status.RUNNING
                restore = revive and (trial == folder or parent.is_deleted)
                self._record_one(trial, parent, revive=revive, restore=restore)
                if has_ended:
                    settle()

            changed = self._changed_trials(top, self._recorded, lambda _: parent.id)
            trials = (partial(record_trial, *due) for due in changed)
            arrange = partial(arrange_trials, self._runs, parent, top, self._on_progress)
            attempt_all(itertools.chain(trials, [arrange]))
        self._is_over[top] = is_final
        return parent

    def upload(self, folder: Folder) -> None:
        """Send the files of whatever `record` has recorded."""
        top = folder.sweep or folder
        is_over = top.result().status.is_final and self._is_over.get(top, False)
        with self._uploads(top) as uploads:
            if uploads is None:
                return
            uploads.send(weights=True, model=True, snapshot=self.address.is_server and not is_over)
            if isinstance(top, SweepFolder):
                self._upload_trials(top, uploads.run)
            if is_over:
                uploads.drop_snapshot()
            uploads.register()

    def find(self, folder: Folder) -> Record | None:
        """The folder's run, unless it has been deleted."""
        run = find_run(self._runs, folder)
        return run if run and run.is_active else None

    def require_not_elsewhere(self, folder: Folder, on_watch: Callable[[str], None]) -> None:
        """Raise if another copy of the folder has taken over its run, and is alive."""
        if run := self.run_of_another_copy(folder):
            require_not_alive(self.client, run.id, on_watch)

    def run_of_another_copy(self, folder: Folder) -> Record | None:
        """The folder's run, if that is recorded from another copy of it."""
        run = find_run(self._runs, folder)
        return run if run and Cursor.of(run).copy != Copy.of(folder).token else None

    def delete(self, folder: Folder) -> None:
        """Delete a folder's record, and those of its trials."""
        top = find_run(self._runs, folder)
        if not top or self.client.get_experiment(top.experiment).lifecycle_stage != "active":
            return

        def delete(run: Record) -> None:
            self.client.restore_run(run.id)  # This raises if the login may not delete.
            self._discard(run, [] if self.models.is_serving_files_of(run) else [None])

        if isinstance(folder, SweepFolder):
            for trial in map(folder.trial, folder.trial_numbers()):
                try:
                    if run := find_run(self._runs, trial, top.experiment):
                        delete(run)
                except DataError:  # It must not keep the others' records.
                    warn(f"{trial.ref} is too damaged to find its record, which stays in MLflow.")
        delete(top)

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

    def _record_one(
        self, folder: Folder, parent: Record | None = None, *, revive: bool, restore: bool
    ) -> Record | None:
        """The folder's run as it was found, unless it is deleted or another copy's and stays so."""
        with _lock(folder, "mirror"), self._runs.together():
            # In this order: once a result says that the run has ended, its journal is complete.
            result, provenance = folder.result(), folder.provenance()
            lines, copy = journal.whole_lines(folder.journal), Copy.of(folder)
            run = find_run(self._runs, folder, parent.experiment if parent else None)
            if run and not run.is_discarded:
                store_id(folder, run.id)
                if not self._claim(run, folder, copy, revive=revive, restore=restore):
                    return None
            links = {UUID_TAG: provenance.uuid} | ({PARENT_TAG: parent.id} if parent else {})
            if provenance.source and not (run and SOURCE_RUN_TAG in run.tags):
                links |= self._link_to(provenance.source, Home.of(folder))
            if self.address.is_server and not parent and not (run and KEY_TAG in run.tags):
                links[KEY_TAG] = run_key(result.id, provenance.user, self.address.login)
            cursor = copy.claim(Cursor.of(run)) if run else Cursor(copy=copy.token)
            # If the journal was cut back, the run is replaced, since MLflow cannot delete a metric.
            is_new = run is None or run.is_discarded or not cursor.matches(lines)
            if is_new:
                cursor = Cursor(copy=copy.token)
                if run:
                    run = self._replace(run, folder, links | cursor.tag)
                else:
                    run = self._create(folder, result, provenance, links | cursor.tag, parent)
                store_id(folder, run.id)
            assert run
            if self.heartbeat and not parent:
                self.heartbeat.move_to(run.id)
            has_just_ended = parent and run.status == "RUNNING" and result.status.is_final
            if self.address.is_server and (is_new or has_just_ended):
                self._snapshot_first(folder)
            Transfer(self._runs, run, folder, result, provenance).send(lines, cursor, links)
            return run

    def _link_to(self, source: Parent, home: Home) -> dict[str, str]:
        """Empty until the source itself is in MLflow."""
        with suppress(ConfigError, DataError):
            folder = home.find(f"{source.name}/{source.id}", by_prefix=False)
            if folder and folder.provenance().uuid == source.uuid and (run := self.find(folder)):
                return {SOURCE_RUN_TAG: run.id}
        experiments = self._runs.experiments_once_named(source.name)
        found = next(self._runs.search(experiments, f"tags.`{UUID_TAG}` = '{source.uuid}'"), None)
        return {SOURCE_RUN_TAG: found.info.run_id} if found else {}

    def _claim(
        self, run: Record, folder: Folder, copy: Copy, *, revive: bool, restore: bool
    ) -> bool:
        """Whether a run is to be recorded from this folder."""
        is_from_another_copy, is_top = Cursor.of(run).copy != copy.token, not folder.sweep
        if (is_from_another_copy and not revive) or (run.is_deleted and not restore):
            if is_top and run.is_deleted:
                self.deleted.add(folder)
            elif is_top:
                self._outdated[folder.ref] = None
            if is_top and self.heartbeat:
                self.heartbeat.move_to(None)
            return False
        if is_from_another_copy and is_top:
            require_not_alive(self.client, run.id, say)
        if run.is_deleted:
            require_active(self.client.get_experiment(run.experiment), self.address)
            with where_allowed():
                self.client.restore_run(run.id)
                return True
            raise TrialrunError(
                f"the run {run.id} was deleted there, and this login may not restore it. Ask "
                "someone who manages its experiment to"
            )
        return True

    def _create(
        self,
        folder: Folder,
        result: Result,
        provenance: Provenance,
        tags: dict[str, str],
        parent: Record | None,
    ) -> Record:
        tags = tags | {"mlflow.user": provenance.user, ID_TAG: result.id}
        name = run_name(provenance.place.label if provenance.place else result.id)
        leftover = self.leftovers.pop(result.id, None)
        if leftover and leftover.tags.get(PARENT_TAG) == tags.get(PARENT_TAG):
            if leftover.is_empty and not leftover.is_deleted:
                self._runs.set_tags(leftover, tags | {NAME_TAG: name})
                return replace(leftover, tags=leftover.tags | tags)
            return self._replace(leftover, folder, tags)
        place = (
            parent.experiment if parent else experiment_id(self.client, self.address, result.name)
        )
        return self._runs.create(place, name, milliseconds(result.created), tags)

    def _replace(self, old: Record, folder: Folder, links: dict[str, str]) -> Record:
        """A new run with the old one's name and tags. After a crash, this is done again."""
        require_active(self.client.get_experiment(old.experiment), self.address)
        result, provenance = folder.result(), folder.provenance()
        tags = {
            key: value
            for key, value in migrate.mlflow_tags(old.tags).items()
            if key in (KEY_TAG, GIVEN_TAG, REPLACES_TAG) or not key.startswith(HIDDEN_TAG_PREFIX)
        }
        # Until the new run has a checkpoint, a lost machine goes on from the old run's.
        if keeps_state := self.address.is_server and "last" in Uploaded.of(old).is_spare:
            tags[REPLACES_TAG] = old.id
        if (now := self._runs.get(old.id)) and not now.is_deleted:
            self._runs.set_tags(old, replaced_note(old, provenance.uuid))
            self._discard(old, () if keeps_state else STATE)
        tags |= links | {"mlflow.user": provenance.user, ID_TAG: result.id}
        new = self._runs.create(old.experiment, tags[NAME_TAG], milliseconds(result.created), tags)
        if (left := self._runs.get(old.id)) and not left.is_deleted:
            self._runs.set_tags(left, {PARENT_TAG: new.id})  # This takes it out of the tables.
        id_file(folder, old.id).unlink(missing_ok=True)
        return new

    def _discard(self, run: Record, artifacts: Iterable[str | None]) -> None:
        """End a run and disown it. Then delete it and these artifacts, if the login may."""
        self._runs.set_status(run, "KILLED", run.ended or milliseconds(time.time()))
        self._runs.set_tags(run, {DISCARDED_TAG: "true"})
        for key in run.tags.keys() & {UUID_TAG, ID_TAG, STATUS_TAG}:
            self.client.delete_tag(run.id, key)
        self.models.retire(run)
        with where_allowed():
            for path in artifacts:
                delete_artifacts(self.client, run.artifacts, path)
        with where_allowed():
            self.client.delete_run(run.id)

    def _snapshot_first(self, folder: Folder) -> None:
        """Send a snapshot before the values, so that they survive the machine, if it is quick."""

        def send() -> None:
            # Whatever goes wrong comes up again in `upload`.
            with suppress(Exception), self._uploads(folder) as uploads:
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

    def _upload_trials(self, sweep: SweepFolder, run: Record) -> None:
        state, is_remote = sweep.state(), self.address.is_server
        leader = state.winner.trial if state.winner else None
        is_running = state.status is Status.RUNNING
        winner = None if is_running else leader
        may_be_lost = is_remote and not state.status.is_final

        def upload_state(number: int) -> object:
            is_due = self._with_weights and sweep.trial(number) in self._with_weights
            return run.id, number == winner and state.status, bool(is_due) and not may_be_lost

        def upload(trial: Folder, settle: Callable[[], None]) -> None:
            result, is_winner = trial.result(), trial.path.name == str(winner)
            is_costly = result.updated - result.idle - result.created >= _SECONDS_WORTH_ITS_WEIGHTS
            is_needed = may_be_lost and (is_costly or not result.status.is_final)
            weights = is_needed or trial.path.name == str(leader)
            with self._uploads(trial) as uploads:
                if uploads is None:
                    return
                uploads.send(weights=weights, model=is_winner, snapshot=is_remote)
                if is_winner and state.status.is_success:  # Until then, it is the best so far.
                    uploads.register()
                if not (is_winner or is_running):
                    uploads.drop_model()
                # An earlier winner keeps its model while the sweep runs again, as it may win again.
                is_undecided = is_running and uploads.has_model
            if is_needed:
                self._with_weights.add(trial)
            elif may_be_lost:
                self._with_weights.discard(trial)
            if result.status is not Status.RUNNING and not is_undecided:
                settle()

        # A trial that is damaged, or too large for the store, must not hold up the others.
        attempt_all(
            partial(upload, *due)
            for due in self._changed_trials(sweep, self._uploaded, upload_state)
        )

    @contextmanager
    def _uploads(self, folder: Folder) -> Iterator[Uploads | None]:
        """None if the folder has no run yet, or none that is recorded from it."""
        with _lock(folder, "upload"):
            run = find_by_id(self._runs, folder)
            if not (run and run.is_active) or Cursor.of(run).copy != Copy.of(folder).token:
                yield None
            else:
                yield Uploads(
                    self._runs, self.models, run, folder, is_remote=self.address.is_server
                )


def _lock(folder: Folder, name: str) -> FileLock:
    return FileLock(folder.path / f".{name}.lock")


class Mirrors:
    def __init__(self, on_progress: Callable[[], None] = lambda: None) -> None:
        self._on_progress = on_progress
        self._open: dict[Address, Mirror] = {}

    @property
    def warnings(self) -> list[str]:
        return [warning for mirror in self._open.values() for warning in mirror.warnings]

    @property
    def deleted(self) -> set[Folder]:
        return {folder for mirror in self._open.values() for folder in mirror.deleted}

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

"""Sending one MLflow run the files that it lacks.

On a server, a checkpoint and the folder's snapshot each have two places. An upload goes to the one
that is not in use, and a tag then names both at once. So one that is cut off replaces nothing.
"""

import os
import shutil
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from runner.core.status import Status
from runner.store import migrate, outgoing, snapshots
from runner.store.folder import EXPLANATION, EXPLANATION_FILES, JOURNAL, MODEL, PLOTS, Folder
from runner.store.formats import FORMAT, require_known_format
from runner.store.logged import Logged
from runner.tracking.description import HIDDEN_TAG_PREFIX
from runner.tracking.mlflow_internals import artifact_repository
from runner.tracking.model import Models
from runner.tracking.runs import Files, Record, Runs
from runner.tracking.store import attempt_all, delete_artifacts
from runner.usercode.user_files import WITHHELD
from runner.utils.files import file_sha256, stamp

REPLACES_TAG = f"{HIDDEN_TAG_PREFIX}replaces"
"""The id of a deleted run whose checkpoint is kept until this run has one."""
_UPLOADED_TAG = f"{HIDDEN_TAG_PREFIX}files"

Part = Literal["last", "best", "snapshot"]
_WEIGHTS: tuple[Part, ...] = ("last", "best")
_SPARE_WEIGHTS, _SNAPSHOTS = "checkpoints/spare", "resume"
STATE = ("checkpoints", _SNAPSHOTS)
"""The artifacts from which a run is continued."""
_MODEL_CONTENT = "model's content"
_OUTDATED = 0
"""In place of the stamp of a model whose run has been resumed."""
_ENDINGS, _ENDING_COUNT = f"{_SNAPSHOTS}/stages", "stages"


class Uploaded(BaseModel):
    format: int = FORMAT
    stamps: dict[str, int] = {}
    """A stamp for each file or folder of artifacts."""
    is_spare: dict[Part, bool] = {}
    """The parts that are whole, and for each, whether it is in its second place."""
    has_spares: bool = False

    @classmethod
    def of(cls, run: Record) -> "Uploaded":
        uploaded = cls.model_validate_json(migrate.mlflow_tags(run.tags).get(_UPLOADED_TAG, "{}"))
        require_known_format(uploaded.format, f"The MLflow run {run.id}")
        return uploaded

    @property
    def places(self) -> dict[Part, str]:
        return {part: place_of(part, is_spare=spare) for part, spare in self.is_spare.items()}

    @property
    def endings(self) -> int:
        """How many of a script's stages have their ending there."""
        return self.stamps.get(_ENDING_COUNT, 0)


def place_of_ending(number: int) -> str:
    return f"{_ENDINGS}/{number}.npz"


def place_of(part: Part, *, is_spare: bool = False) -> str:
    if part == "snapshot":
        return f"{_SNAPSHOTS}/{int(is_spare)}.npz"
    return f"{_SPARE_WEIGHTS if is_spare else 'checkpoints'}/{part}.npz"


class Uploads:
    def __init__(
        self, runs: Runs, models: Models, run: Record, folder: Folder, *, is_remote: bool
    ) -> None:
        self._runs, self._models, self.run = runs, models, run
        self._folder, self._is_remote = folder, is_remote
        self._result = folder.result()  # First: once it has ended, its files are complete.
        self._uploaded = Uploaded.of(run)
        self._committed = self._uploaded.model_dump_json()

    @property
    def has_model(self) -> bool:
        return MODEL in self._uploaded.stamps

    def send_snapshot(self) -> None:
        self._send_parts({}, self._snapshot_stamp(self._folder.checkpoints.newest_files().values()))

    def send(self, *, weights: bool, model: bool, snapshot: bool) -> None:
        """Without `weights`, any that were sent before are deleted."""
        try:
            attempt_all(
                [
                    partial(self._send_state, weights=weights, snapshot=snapshot),
                    self._send_files,
                    partial(self._send_model, wanted=model),
                ]
            )
        finally:
            self._commit()

    def drop_model(self) -> None:
        if self.has_model:
            self._models.retire(self.run)
            del self._uploaded.stamps[MODEL]
            self._commit()

    def drop_snapshot(self) -> None:
        """The run is over and all of it is in MLflow, so no other machine has to continue it."""
        if self._uploaded.is_spare.pop("snapshot", None) is not None:
            self._uploaded.stamps.pop(place_of("snapshot"), None)
            self._forget_endings()
            self._commit()
            self._delete(_SNAPSHOTS)

    def register(self) -> None:
        """Register what the user's code did, and the run's own model. Each happens only once."""
        stamps = self._uploaded.stamps
        if self._result.status.is_final or self._result.status is Status.FAILED:
            for version in Logged.read(self._folder).versions:
                if version.place not in stamps:
                    self._models.register_artifact(self.run, version)
                    stamps[version.place] = 1
                    self._commit()
        if not stamps.get(MODEL) or not self._result.status.is_success:
            return
        name = self._folder.config().tree["tracking"]["register"]
        if name and stamps.get(key := f"registered as {name}") != stamps[MODEL]:
            self._models.register(self.run, name)
            stamps[key] = stamps[MODEL]
            self._commit()

    def _send_state(self, *, weights: bool, snapshot: bool) -> None:
        uploaded = self._uploaded
        is_at_rest = self._result.status.is_final or self._result.status is Status.PAUSED
        with self._checkpoint(wanted=weights) as files:
            self._send_parts(files, self._snapshot_stamp(files.values()) if snapshot else None)
            if is_at_rest:  # People look for them in their first places.
                self._put_parts({part: files[part] for part in files if uploaded.is_spare[part]})
        if not weights and "last" in uploaded.is_spare:
            for part in _WEIGHTS:
                uploaded.is_spare.pop(part, None)
                uploaded.stamps.pop(place_of(part), None)
            uploaded.has_spares = False
            self._commit()
            self._delete("checkpoints")
        if is_at_rest and uploaded.has_spares and not any(map(uploaded.is_spare.get, _WEIGHTS)):
            uploaded.has_spares = False
            self._delete(_SPARE_WEIGHTS)
        if REPLACES_TAG in self.run.tags and (files or self._result.status.is_final):
            self._delete_replaced()

    @contextmanager
    def _checkpoint(self, *, wanted: bool) -> Iterator[dict[Part, Path]]:
        """The newest checkpoint's files, which training may delete while a server takes them."""
        found = self._folder.checkpoints.newest_files() if wanted else {}
        files: dict[Part, Path] = {part: found[part] for part in _WEIGHTS if part in found}
        if not (self._is_remote and files):
            yield files
            return
        shutil.rmtree(links := self._folder.path / ".uploading", ignore_errors=True)
        links.mkdir()
        try:
            for part, file in files.items():
                with suppress(OSError):  # Not every file system has hard links.
                    os.link(file, links / file.name)
                    files[part] = links / file.name
            yield files
        finally:
            shutil.rmtree(links, ignore_errors=True)

    def _snapshot_stamp(self, checkpoint: Iterable[Path]) -> int:
        """While training goes on, the snapshot changes only with the checkpoint or the settings."""
        files = snapshots.files_of(self._folder)
        if self._result.status is not Status.RUNNING:
            return stamp(*files)
        growing = (JOURNAL, self._folder.result_name)
        return stamp(*(file for file in files if file.name not in growing), *checkpoint)

    def _send_parts(self, files: dict[Part, Path], snapshot_stamp: int | None) -> None:
        stamps = {part: stamp(file) for part, file in files.items()}
        endings = self._send_endings() if files and snapshot_stamp is not None else {}
        if snapshot_stamp is not None:
            stamps["snapshot"] = snapshot_stamp
        known = self._uploaded.stamps
        changed: dict[Part, Path | bytes] = {
            # The snapshot is taken after the checkpoint, so that its journal reaches that far.
            part: files.get(part) or snapshots.take(self._folder)
            for part in stamps
            if stamps[part] != known.get(place_of(part))
        }
        placed = {place_of(part): value for part, value in stamps.items()}
        self._put_parts(changed, placed | endings)
        known |= endings

    def _send_endings(self) -> dict[str, int]:
        """Send the new ones. Returns their stamps, which hold once the snapshot has followed.

        A tag has no room for a stamp on each, so all go again if an earlier one has changed.
        """
        uploaded, endings = self._uploaded, snapshots.stage_endings(self._folder)
        if uploaded.endings and stamp(*endings[: uploaded.endings]) != uploaded.stamps.get(
            _ENDINGS
        ):
            self._forget_endings()
            self._commit()
        stamps = {_ENDING_COUNT: len(endings), _ENDINGS: stamp(*endings)} if endings else {}
        new = enumerate(endings[uploaded.endings :], uploaded.endings + 1)
        self._upload({place_of_ending(number): file for number, file in new})
        return stamps

    def _forget_endings(self) -> None:
        for key in (_ENDINGS, _ENDING_COUNT):
            self._uploaded.stamps.pop(key, None)

    def _put_parts(
        self, parts: Mapping[Part, Path | bytes], stamps: dict[str, int] | None = None
    ) -> None:
        if not parts:
            return
        uploaded = self._uploaded
        is_spare = {
            part: self._is_remote and uploaded.is_spare.get(part) is False for part in parts
        }
        self._upload({place_of(part, is_spare=is_spare[part]): parts[part] for part in parts})
        uploaded.is_spare |= is_spare
        uploaded.stamps |= stamps or {}
        uploaded.has_spares |= any(map(is_spare.get, _WEIGHTS))
        if self._is_remote:
            self._commit()

    def _send_files(self) -> None:
        # A tag has no room for a stamp on every file, so those in a folder share one.
        groups = defaultdict[str, dict[str, Path]](dict)
        for name, file in outgoing.files_of(self._folder).items():
            groups[name.partition("/")[0]][name] = file
        stamps = {group: stamp(*members.values()) for group, members in groups.items()}
        if EXPLANATION in self._uploaded.stamps.keys() - stamps.keys():
            self._withdraw_explanation()
        changed = dict(stamps.items() - self._uploaded.stamps.items())
        is_only_progress = changed.keys() <= {JOURNAL, self._folder.result_name}
        if changed and not (is_only_progress and self._result.status is Status.RUNNING):
            try:
                self._send_withheld()  # First, or masked code could pass as whole.
            except PermissionError:  # A colleague's private files are left to their own sync.
                changed.pop("code", None)
        sent: dict[str, Path | bytes] = {}
        for group in list(changed):
            if all(os.access(file, os.R_OK) for file in groups[group].values()):
                for name in groups[group]:
                    sent[outgoing.artifact_name(name)] = outgoing.content_of(self._folder, name)
            else:
                del changed[group]
        self._upload(sent)
        self._uploaded.stamps |= changed

    def _send_withheld(self) -> None:
        withheld = outgoing.withheld(self._folder).model_dump_json(indent=2).encode()
        if zlib.crc32(withheld) != self._uploaded.stamps.get(WITHHELD):
            self._upload({WITHHELD: withheld})
            self._uploaded.stamps[WITHHELD] = zlib.crc32(withheld)

    def _withdraw_explanation(self) -> None:
        """It is of a model that a resume has changed. If it may not be deleted, it is emptied."""
        files = artifact_repository(self.run.artifacts, self._runs.client.tracking_uri)
        listed = {file.path for folder in (None, PLOTS) for file in files.list_artifacts(folder)}
        self._upload(dict.fromkeys(outdated := listed & set(EXPLANATION_FILES), b""))
        for name in outdated:
            self._delete(name)
        del self._uploaded.stamps[EXPLANATION]

    def _send_model(self, *, wanted: bool) -> None:
        stamps, file = self._uploaded.stamps, self._folder.path / MODEL
        if not self._result.status.is_final:
            if stamps.get(MODEL):  # It can still be loaded, until the longer run has its own.
                self._models.mark_outdated(self.run)
                stamps[MODEL] = _OUTDATED
        elif wanted and file.exists() and (current := stamp(file)) != stamps.get(MODEL):
            # A folder that was copied or fetched has the same model in a newer file.
            content = int(file_sha256(file)[:8], 16)
            if not stamps.get(MODEL) or content != stamps.get(_MODEL_CONTENT):
                new = self._models.log(self.run, self._folder, self._result.best.step or 0)
                stamps |= {MODEL: current, _MODEL_CONTENT: content}
                self._models.retire(self.run, but=new)

    def _delete_replaced(self) -> None:
        if (replaced := self._runs.get(self.run.tags[REPLACES_TAG])) and not replaced.is_active:
            for path in STATE:
                self._delete(path, replaced)
        self._runs.client.delete_tag(self.run.id, REPLACES_TAG)
        tags = {key: value for key, value in self.run.tags.items() if key != REPLACES_TAG}
        self.run = replace(self.run, tags=tags)

    def _upload(self, files: Files) -> None:
        if files:
            self._runs.upload(self.run.artifacts, files)

    def _delete(self, path: str, run: Record | None = None) -> None:
        with suppress(Exception):  # What is left over does no harm, and not everyone may delete.
            delete_artifacts(self._runs.client, (run or self.run).artifacts, path)

    def _commit(self) -> None:
        if (text := self._uploaded.model_dump_json()) != self._committed:
            with self._runs.together():
                self._runs.set_tags(self.run, {_UPLOADED_TAG: text})
            self._committed = text

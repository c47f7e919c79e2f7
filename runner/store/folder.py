"""The folder of a run or a sweep: the names of its files, and reading and writing them."""

import errno
import gzip
import json
import os
import shutil
import time
import uuid
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, Self, TypeVar, cast

import numpy as np
import yaml
from pydantic import BaseModel

from runner.config.config import Config
from runner.config.settings import REFERENCES
from runner.config.tree import from_yaml, select, to_yaml
from runner.core.source import Array
from runner.core.status import Status, Stop
from runner.errors import ConfigError, DataError
from runner.store import migrate
from runner.store.checkpoints import Checkpoints
from runner.store.formats import FORMAT, require_known_format, with_checksum, without_checksum
from runner.store.histograms import Histograms
from runner.store.lock import RunLock, is_held
from runner.store.provenance import Parent, Provenance
from runner.store.result import Result, SweepState
from runner.usercode import user_code
from runner.utils.files import PARTIAL, remove, replacing, to_json, write_text
from runner.utils.redaction import redact_values
from runner.utils.terminal import warn

Stored = TypeVar("Stored", bound=BaseModel)

Request = Literal["prune", "pause", "wait", "test"]

TRIALS = "trials"
CONFIG = "config.yaml"
PROVENANCE = "origin.json"
DIFF = "uncommitted.diff"
LOG = "run.log"
MODEL = "model.keras"
SAVED_MODEL = "saved_model"
SIGNATURE = "signature.json"
HELD_OUT = "held_out.gz"
ADAPTED = "adapted.json"
ENSEMBLE = "ensemble.json"
EXPLANATION = "explanation.json"
MEMBERS = "members"
JOURNAL = "metrics.jsonl"
PLAN = "plan.json"
STANDINGS = "leaderboard.json"
PLOTS = "pictures"
MISTAKES = "worst_mistakes.csv"
SAMPLES = "samples"
STAGES = "stages"
OUTPUTS = "outputs"
HOOK_FILES = "files"
CALLBACK_FILES = "callbacks"
TENSORBOARD = "tensorboard"
SWEEP_OUTPUTS = TABLE, PRESET, REPORT = "trials.csv", "best.yaml", "report.html"
RECORDS = (LOG, MISTAKES, PLOTS, SAMPLES)
"""What can show the user's data, unless it is one of the plots below."""

_PLOTS_OF_EXPLAIN = ("importance", "scores_by_class", "calibration", "precision_recall")
EXPLANATION_FILES = (
    EXPLANATION,
    *(f"{PLOTS}/{name}.png" for name in (*_PLOTS_OF_EXPLAIN, "residuals")),
)
_PLOTS_OF_TOTALS = (
    *("curves", "updates", "distributions", "confusion_matrix", "error_by_step"),
    *_PLOTS_OF_EXPLAIN,
)
_PROCESS_BEGAN = time.time()


def is_without_records(plot: str) -> bool:
    """Whether the plot of this name is known to show no single example."""
    return plot.rstrip("_0123456789") in _PLOTS_OF_TOTALS


@dataclass(frozen=True)
class Folder:
    path: Path

    result_name: ClassVar[str] = "result.json"
    result_type: ClassVar[type[Result]] = Result

    @classmethod
    @contextmanager
    def create(
        cls,
        path: Path,
        config: Config,
        overrides: Sequence[str],
        provenance: Provenance,
        populate: Callable[[Self], None] = lambda draft: None,
    ) -> Iterator[Self]:
        """Make the folder, which appears whole and already held, and hold it while entered."""
        draft, folder = cls(path.with_name(f"{PARTIAL}{uuid.uuid4().hex}")), cls(path)
        draft.path.mkdir(parents=True)
        with ExitStack() as stack:
            stack.callback(shutil.rmtree, draft.path, ignore_errors=True)
            stack.callback(RunLock(draft.path).release)
            draft._write_first_files(folder.ref, config, overrides, provenance)
            populate(draft)
            _rename_exclusively(draft.path, path)
            yield folder

    def _write_first_files(
        self, id: str, config: Config, overrides: Sequence[str], provenance: Provenance
    ) -> None:
        self.write_config(config)
        self.write_provenance(provenance.model_copy(update={"uuid": uuid.uuid4().hex}), config)
        self._write(self.result_name, self.result_type.new(config.settings, id, overrides))

    @property
    def sweep(self) -> "SweepFolder | None":
        """The sweep that this is a trial of."""
        around = SweepFolder(self.path.parent.parent)
        return around if self.path.parent.name == TRIALS and around.exists else None

    @property
    def ref(self) -> str:
        return f"{sweep.ref}/{self.path.name}" if (sweep := self.sweep) else self.path.name

    def request(self, what: Request, after: int = 0) -> None:
        """Ask something of whichever process runs this folder, `after` so many evaluations."""
        if not after:
            (self.path / f"{what}.request").touch()
        elif after != self.requested_after(what):
            # Not by `write_text`, whose scratch file a worker that is starting would clear away.
            (draft := self.path / f"{what}.draft").write_text(str(after))
            draft.replace(self.path / f"{what}.request")

    def requested_after(self, what: Request) -> int | None:
        try:
            text = (self.path / f"{what}.request").read_bytes()
        except FileNotFoundError:
            return None
        return int(text) if text.isdigit() else 0

    def withdraw(self, what: Request) -> None:
        (self.path / f"{what}.request").unlink(missing_ok=True)

    def is_requested(self, what: Request) -> bool:
        return (self.path / f"{what}.request").exists()

    @contextmanager
    def held(self) -> Iterator[Self]:
        hold = RunLock(self.path)
        try:
            for leftover in [*self.path.glob(f"{PARTIAL}*"), *self.path.glob(f"*/{PARTIAL}*")]:
                remove(leftover)
            yield self
        finally:
            hold.release()

    @property
    def exists(self) -> bool:
        return os.path.isfile(self.path / self.result_name)

    @property
    def is_held(self) -> bool:
        return is_held(self.path)

    @property
    def journal(self) -> Path:
        return self.path / JOURNAL

    @property
    def code(self) -> Path:
        return (self.sweep or self).path / "code"

    @property
    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self.path / "checkpoints")

    @property
    def histograms(self) -> Histograms:
        return Histograms(self.path / "histograms")

    def config(self) -> Config:
        with self.reading(CONFIG) as text:
            stored = dict(from_yaml(text))
            require_known_format(stored.get("format"), self.path / CONFIG)
            config = Config(migrate.config(stored, self.signature_text))
        pins = {pin: select(config.tree, pin) for pin in REFERENCES.values()}
        return config.with_values(
            {pin: self.after_a_move(ref) for pin, ref in pins.items() if isinstance(ref, str)}
        )

    def signature_text(self) -> str | None:
        """The stored signature, or None until training has begun."""
        file = self.path / SIGNATURE
        return file.read_text("utf-8") if file.is_file() else None

    def split_codes(self) -> Array | None:
        """Which examples the run holds out, as `SourceExtras.split_codes` gave them."""
        if not (file := self.path / HELD_OUT).is_file():
            return None
        try:
            return np.frombuffer(gzip.decompress(file.read_bytes()), np.uint8)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise DataError(
                f"{file} is damaged. Restore it, or delete it to have the split drawn again."
            ) from error

    def write_split_codes(self, codes: Array) -> None:
        with replacing(self.path / HELD_OUT) as scratch:
            scratch.write_bytes(gzip.compress(codes.astype(np.uint8).tobytes(), 1, mtime=0))

    def after_a_move(self, ref: str) -> str:
        """A pinned `FOLDER@MOMENT` that is gone may have moved along with this folder's home."""
        place, _, moment = ref.rpartition("@")
        if not place or os.path.exists(place):
            return ref
        parts, home = Path(place).parts, (self.sweep or self).path.parent.parent
        is_trial = Path(place).parent.name == TRIALS
        moved = home.joinpath(*(parts[-4:] if is_trial else parts[-2:]))
        return f"{moved}@{moment}" if folder_at(moved) else ref

    def write_config(self, config: Config) -> None:
        self.write_checksummed(CONFIG, to_yaml({"format": FORMAT} | redact_values(config.tree)))

    def write_provenance(self, provenance: Provenance, config: Config) -> None:
        """Store it with the config's parameters. A trial knows all those only once it is built."""
        first = {
            "parameters": redact_values(config.parameters()),
            "modules": user_code.installed_digests(config.tree),
        }
        self._write(PROVENANCE, provenance.model_copy(update=first))

    def provenance(self) -> Provenance:
        return self._read(PROVENANCE, Provenance)

    def as_source_of(self, made_by: Literal["ensemble", "refit"]) -> Parent:
        uuid = self.provenance().uuid
        return Parent(made_by=made_by, name=self.result().name, id=self.ref, uuid=uuid)

    def result(self) -> Result:
        """The stored result. A run that says it is running, but has no process, is interrupted."""
        result = self._stored_result()
        if result.status is Status.RUNNING and not any(
            folder.is_held for folder in (self, self.sweep) if folder
        ):
            result = self._stored_result()  # It may have ended between the two looks.
            if result.status is Status.RUNNING:
                died = {"status": Status.INTERRUPTED, "reason": "its process died"}
                return result.model_copy(update=died)
        return result

    def update(self, **changes: Any) -> Result:
        stored, now = self._stored_result(), time.time()
        # If it says that it is running, it has been at least since this process began.
        woke = _PROCESS_BEGAN if stored.status is Status.RUNNING else now
        times = {"updated": now, "idle": stored.idle + max(0.0, woke - stored.updated)}
        changed = self.result_type.model_validate(stored.model_dump() | changes | times)
        if changed.best.step != stored.best.step and (self.path / EXPLANATION).exists():
            for name in reversed(EXPLANATION_FILES):  # They are of the earlier best weights.
                remove(self.path / name)
        text = self._write(self.result_name, changed)
        return self.result_type.model_validate(json.loads(text))

    def begin(self, **changes: Any) -> None:
        self.update(status=Status.RUNNING, reason="", reason_code=None, exit_code=0, **changes)

    def end(self, stop: Stop, **changes: Any) -> Result:
        return self.update(**vars(stop), **changes)

    def repair_result(self) -> None:
        """Put a blank result in place of a damaged one. A resume fills it from the checkpoint."""
        try:
            self._stored_result()
        except DataError as error:
            cause = error.__cause__
            if isinstance(cause, OSError) and not isinstance(cause, FileNotFoundError):
                raise  # The file may be undamaged.
            blank = self.result_type.new(self.config().settings, self.ref, [])
            with self.held():
                self._write(self.result_name, blank)
                # Whether its earlier resumes were exact is lost with it.
                self.update(status=Status.INTERRUPTED, reason="its result was damaged", exact=False)
            warn(f"{self.path / self.result_name} was damaged, and will be made again.")

    def _stored_result(self) -> Result:
        return self._read(self.result_name, self.result_type, migrate.result)

    def _read(self, name: str, kind: type[Stored], upgrade: Callable[[Any], Any] = dict) -> Stored:
        with self.reading(name) as text:
            raw = dict(json.loads(text))
            require_known_format(raw.get("format"), self.path / name)
            return kind.model_validate(upgrade(raw))

    def _write(self, name: str, stored: BaseModel) -> str:
        text = to_json(stored.model_dump(), indent=2) + "\n"
        self.write_checksummed(name, text)
        return text

    def write_checksummed(self, name: str, text: str) -> None:
        write_text(self.path / name, with_checksum(text))

    @contextmanager
    def reading(self, name: str) -> Iterator[str]:
        try:
            yield without_checksum((self.path / name).read_text("utf-8"))
        except (OSError, ValueError, TypeError, KeyError, AttributeError, yaml.YAMLError) as error:
            cause = getattr(error, "problem", None) or str(error).partition("\n")[0]
            fix = "Restore it from a backup or from the run's artifacts in MLflow."
            if name == self.result_name:
                fix = f"To make it again, resume {(self.sweep or self).path}."
            elif self.sweep:
                fix += " Or delete this trial's folder, and resume the sweep."
            raise DataError(f"{self.path / name} cannot be read: {cause}. {fix}") from error


class SweepFolder(Folder):
    result_name = "sweep.json"
    result_type = SweepState

    def state(self) -> SweepState:
        return cast(SweepState, self.result())

    def trial(self, number: int) -> Folder:
        return Folder(self.path / TRIALS / str(number))

    def signature_text(self) -> str | None:
        return next(self.signature_texts(), None)

    def signature_texts(self) -> Iterator[str]:
        return filter(None, (self.trial(each).signature_text() for each in self.trial_numbers()))

    def trial_numbers(self) -> list[int]:
        names = os.listdir(self.path / TRIALS) if (self.path / TRIALS).is_dir() else []
        return sorted(int(name) for name in names if name.isdecimal())


def folder_at(path: Path) -> Folder | None:
    """The run or the sweep that is there, if any."""
    return next((folder for folder in (Folder(path), SweepFolder(path)) if folder.exists), None)


def _rename_exclusively(draft: Path, path: Path) -> None:
    try:
        os.rename(draft, path)
    except OSError as error:
        if error.errno not in (errno.EEXIST, errno.ENOTEMPTY, errno.ENOTDIR):
            raise
        raise ConfigError(
            f"{path} is in use, by another process or by something that is not a run. "
            "Choose another id."
        ) from error

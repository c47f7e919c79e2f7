"""A run's folder."""

import errno
import json
import os
import shutil
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeVar

import yaml
from pydantic import BaseModel

from runner import user_code
from runner.config.config import Config
from runner.config.tree import from_yaml, to_yaml
from runner.errors import ConfigError, DataError
from runner.files import PARTIAL, to_json, write_text
from runner.record.checkpoints import Checkpoints
from runner.record.formats import require_known_format
from runner.record.origin import Origin
from runner.record.ownership import Hold, is_held
from runner.record.result import Result
from runner.redaction import redact, redact_values
from runner.status import Status

Stored = TypeVar("Stored", bound=BaseModel)

RESULT = "result.json"
CONFIG = "config.yaml"
ORIGIN = "origin.json"
DIFF = "uncommitted.diff"
LOG = "run.log"
MODEL = "model.keras"
SIGNATURE = "signature.json"


@dataclass(frozen=True)
class Folder:
    path: Path

    @classmethod
    @contextmanager
    def create(
        cls, path: Path, config: Config, overrides: Sequence[str], origin: Origin, diff: str = ""
    ) -> Iterator[Self]:
        """Make the folder, which appears whole and already held, and hold it while entered."""
        draft = cls(path.with_name(f"{PARTIAL}{uuid.uuid4().hex}"))
        draft.path.mkdir(parents=True)
        hold = None
        try:
            hold = Hold(draft.path)
            draft._fill(config, overrides, origin, diff)
            _rename_exclusively(draft.path, path)
            yield cls(path)
        finally:
            if hold:
                hold.release()
            shutil.rmtree(draft.path, ignore_errors=True)

    def _fill(self, config: Config, overrides: Sequence[str], origin: Origin, diff: str) -> None:
        settings, now = config.settings, time.time()
        self.write_config(config)
        first = {"uuid": uuid.uuid4().hex, "parameters": redact_values(config.parameters())}
        self._write(ORIGIN, origin.model_copy(update=first))
        if diff:
            write_text(self.path / DIFF, diff)
        user_code.snapshot(config.tree, self.code)
        result = Result(
            id=settings.id or self.path.name,
            name=settings.name,
            overrides=[redact(word) for word in overrides],
            objective=settings.objective.first,
            created=now,
            updated=now,
        )
        self._write(RESULT, result)

    @contextmanager
    def held(self) -> Iterator[Self]:
        hold = Hold(self.path)
        try:
            for leftover in [*self.path.glob(f"{PARTIAL}*"), *self.path.glob(f"*/{PARTIAL}*.npz")]:
                leftover.unlink()
            yield self
        finally:
            hold.release()

    @property
    def exists(self) -> bool:
        return (self.path / RESULT).is_file()

    @property
    def is_held(self) -> bool:
        return is_held(self.path)

    @property
    def journal(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def code(self) -> Path:
        return self.path / "code"

    @property
    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self.path / "checkpoints")

    def config(self) -> Config:
        with self._reading(CONFIG) as text:
            return Config.stored(dict(from_yaml(text)))

    def write_config(self, config: Config) -> None:
        write_text(self.path / CONFIG, to_yaml(redact_values(config.tree)))

    def origin(self) -> Origin:
        return self._read(ORIGIN, Origin)

    def result(self) -> Result:
        """The result as it truly is: a run that says it is running, but has no process, is not."""
        result = self._read(RESULT, Result)
        if result.status is Status.RUNNING and not self.is_held:
            result = self._read(RESULT, Result)  # It may have ended between the two looks.
            if result.status is Status.RUNNING:
                died = {"status": Status.INTERRUPTED, "reason": "its process died"}
                return result.model_copy(update=died)
        return result

    def update(self, **changes: Any) -> Result:
        changed = self._read(RESULT, Result).model_dump() | changes | {"updated": time.time()}
        changed["reason"] = redact(str(changed["reason"]))
        result = Result.model_validate_json(to_json(changed))
        self._write(RESULT, result)
        return result

    def _read(self, name: str, kind: type[Stored]) -> Stored:
        with self._reading(name) as text:
            raw = dict(json.loads(text))
            require_known_format(raw.get("format"), self.path / name)
            return kind.model_validate(raw)

    def _write(self, name: str, stored: BaseModel) -> None:
        write_text(self.path / name, to_json(stored.model_dump(), indent=2) + "\n")

    @contextmanager
    def _reading(self, name: str) -> Iterator[str]:
        try:
            yield (self.path / name).read_text("utf-8")
        except (OSError, ValueError, TypeError, yaml.YAMLError) as error:
            raise DataError(
                f"{self.path / name} cannot be read: {str(error).splitlines()[0]}. Restore it from "
                "a backup or from the run's artifacts in MLflow."
            ) from error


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

"""Continuing a run whose machine was lost, from what its tracking server has.

The server gives state only. The config and the code are always the local ones, and the server's
are merely compared with them.
"""

import re
import shutil
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from runner.config.config import Config
from runner.config.given import require_same_given, used_in
from runner.config.resuming import forbidden_changes
from runner.config.settings import REFERENCES
from runner.config.stored import foreign_code
from runner.errors import ConfigError, DataError, TrialrunError
from runner.store import snapshots
from runner.store.folder import Folder, SweepFolder
from runner.store.provenance import current_user
from runner.tracking.mirror_process import MirrorProcess
from runner.usercode import from_python, user_code
from runner.utils.files import PARTIAL
from runner.utils.terminal import say, warn

_RESOLVER = re.compile(r"\$\{[^}]*:")


@dataclass(frozen=True)
class Fetched:
    """An earlier start's folder, which is not yet in the home."""

    run_id: str
    folder: Folder

    def move_into(self, draft: Folder) -> None:
        for entry in self.folder.path.iterdir():
            entry.replace(draft.path / entry.name)
        shutil.rmtree(self.folder.path.parent)
        draft.begin()  # Even if it had ended, its files are still to be made.
        say(f"Continuing the MLflow run {self.run_id}, whose folder is not on this machine.")


class Takeover:
    """The search of the server for an unfinished run with this folder's name and id."""

    def __init__(self, mirror: MirrorProcess, path: Path, scratch: Path) -> None:
        self._mirror, self._path, self._scratch = mirror, path, scratch
        mirror.look_for(path, current_user())

    def fetch(self, config: Config, sources: Sequence[Config]) -> Fetched | None:
        """The newest unfinished run that has this config, and the code that `sources` name."""
        for number, run_id in enumerate(self._mirror.found()):
            file = self._scratch / f"{number}.npz"
            self._mirror.fetch_snapshot(self._path, run_id, file)
            try:
                stored, code = snapshots.unpack(file, self._scratch / str(number), "its snapshot")
                _require_same_code(code, sources)
                adopt_pins(stored, config)
            except (ConfigError, DataError) as error:
                self.pass_over(run_id, error)
                continue
            folder = type(stored)(self._scratch / "folder")
            self._mirror.fetch(self._path, run_id, folder.path)
            return Fetched(run_id, folder)
        return None

    def pass_over(self, run_id: str, why: TrialrunError) -> None:
        shutil.rmtree(self._scratch, ignore_errors=True)
        warn(
            f"the unfinished MLflow run {run_id} has the same id, but is not continued: "
            f"{str(why).rstrip('.')}. To continue it instead, pass its MLflow id to resume."
        )


@contextmanager
def open_takeover(
    mirror: MirrorProcess, path: Path, *, is_named: bool
) -> Iterator[Takeover | None]:
    """Ask the server at once, so that the answer is there when it is needed.

    None if there is no server, or if the user gave no `id` by which to find a run.
    """
    scratch = path.with_name(f"{PARTIAL}{uuid.uuid4().hex}")
    try:
        yield Takeover(mirror, path, scratch) if is_named and mirror.has_server else None
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def adopt_pins(stored: Folder, config: Config, ref: str | None = None) -> Config:
    """The local config with a fetched folder's pins. Raises if the two are not the same run."""
    theirs, result, ours = stored.config(), stored.result(), config.tree.get("pinned", {})
    is_same_kind = isinstance(stored, SweepFolder) == ("sweep" in config.tree)
    is_same_id = result.name == config.tree["name"] and result.id == (ref or config.tree["id"])
    if not (is_same_kind and is_same_id):
        raise ConfigError("it is another kind of run")
    # Weights are never loaded from a place that the server names.
    paths = [pin.removeprefix("pinned.") for pin in REFERENCES.values()]
    pins = {name: value for name, value in theirs.tree["pinned"].items() if name not in paths}
    named = set(user_code.targets_in(pins)) - set(user_code.targets_in(config.tree))
    if foreign_code([{"_target_": name} for name in named]) or _RESOLVER.search(repr(pins)):
        raise ConfigError("its pinned settings name code")
    digest = ours.get("data_digest")
    if digest and pins.get("data_digest", digest) != digest:
        raise ConfigError("its data differs")
    if config.tree.get("sweep", {}).get("space") != theirs.tree.get("sweep", {}).get("space"):
        raise ConfigError("it sweeps other values")
    if forbidden := forbidden_changes(theirs, config):
        raise ConfigError(f"its settings differ ({'; '.join(forbidden)})")
    require_same_given(theirs.tree, config.tree, used_in(theirs.tree))
    config = config.with_values(
        {"pinned": pins | {name: ours[name] for name in paths if name in ours}}
    )
    _ = config.settings  # This checks the pins.
    return config


def _require_same_code(theirs: dict[str, str], sources: Sequence[Config]) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        user_code.snapshot([config.tree for config in sources], Path(scratch))
        ours = snapshots.code_digests(Path(scratch))
    # A small file that only one side has may be one that the code writes.
    compared = (name for name in sorted(ours) if name.endswith(".py") or name in theirs)
    # A script is stored only as a record. The digests of what it passed are compared instead.
    compared = (name for name in compared if not from_python.is_source(name))
    if changed := [name for name in compared if ours[name] != theirs.get(name)]:
        raise ConfigError(f"its code differs ({', '.join(changed)})")

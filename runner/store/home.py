"""A home: the folders below it, and the references that name them."""

import os
import secrets
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from runner.errors import ConfigError, TrialrunError, did_you_mean
from runner.store.folder import Folder, SweepFolder, folder_at
from runner.store.provenance import current_user
from runner.store.result import Result
from runner.utils.environment import default_home, program_name
from runner.utils.terminal import readable_path, warn

DATABASE = "mlflow.db"
ARTIFACTS = "artifacts"

_ADJECTIVES = (
    "amber bold brisk calm clear deft eager fair fleet keen lucid mild "
    "neat plain quick quiet rapid sharp steady swift tidy vivid warm wise"
)
_NOUNS = (
    "alder aspen badger birch cedar crane falcon fern finch fox hazel heron "
    "ibis lark lynx maple marten otter owl pine raven swan willow wren"
)


def fresh_id() -> str:
    adjective, noun = (secrets.choice(words.split()) for words in (_ADJECTIVES, _NOUNS))
    return f"{adjective}-{noun}-{secrets.token_hex(2)}"


def _visible(folder: Path) -> list[Path]:
    try:
        return [folder / name for name in sorted(os.listdir(folder)) if not name.startswith(".")]
    except OSError:  # Not there yet, not a folder, or not ours to read.
        return []


def _is_own(folder: Folder) -> bool:
    try:
        return folder.provenance().user == current_user()
    except TrialrunError:  # Damage must not make `last` pass over it in silence.
        return folder.path.stat().st_uid == os.getuid()


def _uuid_of(folder: Folder) -> str | None:
    try:
        return folder.provenance().uuid
    except TrialrunError:
        return None


@dataclass(frozen=True)
class Home:
    path: Path

    @classmethod
    def of(cls, folder: Folder) -> "Home":
        """The home around a folder. For one that was taken out of its home, that home."""
        folder = folder.sweep or folder
        config = folder.config()
        if folder.path.parent.name == config.tree["name"]:
            return cls(folder.path.parent.parent)
        recorded = Path(config.value("home"))
        return cls(recorded if recorded.is_dir() else default_home())

    def require_writable(self, name: str) -> None:
        wanted = self.path / name
        nearest = next(place for place in (wanted, *wanted.parents) if os.path.exists(place))
        try:
            # Only trying tells: permissions do not show a read-only mount, nor bind root.
            probe = nearest / f".probe-{secrets.token_hex(4)}"
            probe.mkdir()
            probe.rmdir()
        except OSError as error:
            raise ConfigError(
                f"home={self.path} cannot be written to ({nearest}: {error.strerror}). Choose "
                "another with home=FOLDER or $TRIALRUN_HOME."
            ) from error

    def folders(self, name: str | None = None) -> Iterator[Folder]:
        """The runs and sweeps of the experiment `name`, or of every experiment."""
        experiments = [self.path / name] if name else _visible(self.path)
        for experiment in (path for path in experiments if path.name != ARTIFACTS):
            yield from filter(None, map(folder_at, _visible(experiment)))

    def results(self) -> list[tuple[Folder, Result]]:
        """Every readable folder with its result, the oldest first."""
        found = []
        for folder in self.folders():
            try:
                found.append((folder, folder.result()))
            except TrialrunError as error:
                warn(str(error))
        return sorted(found, key=lambda pair: pair[1].created)

    def find(self, ref: str, *, by_prefix: bool = True) -> Folder | None:
        """What an id or its start, `name/id`, `sweep/17`, a path or `last` names.

        A home may be shared, so `last` is the newest that this user started.
        """
        if ref == "last":
            return next(filter(_is_own, (folder for folder, _ in reversed(self.results()))), None)
        for path in (Path(ref).expanduser(), self.path / ref):
            if folder := folder_at(Path(os.path.abspath(path))):
                return folder
        name, _, start = ref.rpartition("/")
        if name and start.isdigit() and isinstance(sweep := self.find(name), SweepFolder):
            return folder_at(sweep.trial(int(start)).path)
        named = [folder for folder in self.folders() if name in ("", folder.path.parent.name)]
        matches = [folder for folder in named if folder.path.name == start] or [
            folder for folder in named if by_prefix and start and folder.path.name.startswith(start)
        ]
        if len(matches) > 1:
            listed = ", ".join(str(folder.path.relative_to(self.path)) for folder in matches[:10])
            raise ConfigError(f"{ref} could mean any of: {listed}. Give more of it.")
        return matches[0] if matches else None

    def holds_original(self, folder: Folder) -> bool:
        """Whether a folder is the run that this home has, and not a copy of it."""
        result, uuid = folder.result(), folder.provenance().uuid
        if (own := folder_at(self.path / result.name / result.id)) and _uuid_of(own) == uuid:
            return own.path.samefile(folder.path)
        renamed = [each.path for each in self.folders(result.name) if _uuid_of(each) == uuid]
        return len(renamed) == 1 and renamed[0].samefile(folder.path)

    def not_found(self, ref: str) -> ConfigError:
        ids = [folder.path.name for folder in self.folders()]
        if not ids:
            return ConfigError(f"There are no runs in {self.path}. Name their home with --home.")
        if ref == "last":
            return ConfigError(
                f"last means your own last run, and {current_user()} has none in {self.path}. "
                "Name a run by its id: the runs command lists them."
            )
        hint = did_you_mean(ref, ids, otherwise="The runs command lists them.")
        return ConfigError(f"There is no run {ref} in {self.path}. {hint}")


def typed_command(folder: Folder, command: str) -> str:
    """A subcommand as this user would type it, with `--home` if they need it."""
    home = Home.of(folder).path
    where = "" if home == default_home() else f" --home {shlex.quote(readable_path(home))}"
    return f"{program_name()} {command}{where}"

"""Finding the folder or the weights that a REF names. Nothing here imports TensorFlow."""

import hashlib
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit
from weakref import WeakSet

from runner.artifacts.packages import require_known_kind
from runner.config.config import Config
from runner.config.settings import REFERENCES, Settings
from runner.config.tree import ABSENT, select
from runner.datasets.cache import private_cache
from runner.errors import ConfigError, DataError, TrialrunError
from runner.store.dependents import note_use
from runner.store.folder import MODEL, Folder, SweepFolder
from runner.store.home import Home
from runner.tracking.address import Address
from runner.utils.downloads import download
from runner.utils.files import file_sha256

_CHECKSUM = re.compile(r"(.*)#sha256=(\w*)", re.DOTALL)
_MOMENT = re.compile(r"(.+)@(best|last|\d+)", re.DOTALL)
_ENDINGS_OF_FILES = (".keras", ".h5", ".npz", ".tflite", ".gz", ".tgz")

_MLFLOW_RUN_ID = re.compile(r"[0-9a-f]{32}")


@dataclass(frozen=True)
class InRun:
    folder: Folder
    moment: str = "best"
    """`best`, `last` or a step."""

    @property
    def is_stored(self) -> bool:
        """Whether the run's model files hold these weights.

        A run that is being made longer still has the files of its earlier end.
        """
        has_files = self.moment == "best" and (self.folder.path / MODEL).is_file()
        return has_files and self.folder.result().status.is_final

    def __str__(self) -> str:
        return self.folder.ref if self.moment == "best" else f"{self.folder.ref}@{self.moment}"


Location = InRun | Path

passed_models: WeakSet[Any] = WeakSet()
"""The models, and the functions that make one, which this process has trained and still has."""


def archive_name(model: str, data: str) -> str:
    return f"models_{model}_at_{data}.tar.gz"


def is_url(ref: str) -> bool:
    return ref.lower().startswith(("http://", "https://"))


def locate(ref: str, find_folder: Callable[[str], Folder], archive: str | None = None) -> Location:
    """`archive` is the name to ask for at a URL that ends in a slash."""
    sha256 = None
    if found := _CHECKSUM.fullmatch(ref):
        ref, sha256 = found[1], found[2].lower()
    if sha256 is not None and len(sha256) != 64:
        raise ConfigError(f"#sha256={sha256} is not a checksum, which has 64 hexadecimal digits.")
    if is_url(ref):
        return _download_weights(ref, sha256, archive)
    path = Path(ref).expanduser().absolute()
    if path.is_file():
        if sha256 and (actual := file_sha256(path)) != sha256:
            raise DataError(f"{path} has the SHA-256 {actual}, not {sha256}.")
        return path
    if sha256 or (ref.lower().endswith(_ENDINGS_OF_FILES) and not path.exists()):
        raise ConfigError(f"There is no file {path}. Check the path.")
    if (path / "saved_model.pb").is_file():
        return path
    found = _MOMENT.fullmatch(ref)
    ref, moment = found.groups() if found else (ref, "best")
    return InRun(best_run(find_folder(ref)), moment)


def best_run(folder: Folder) -> Folder:
    """A run itself, or a sweep's best trial."""
    if not isinstance(folder, SweepFolder):
        return folder
    if winner := folder.state().winner:
        return folder.trial(winner.trial)
    raise ConfigError(f"The sweep {folder.ref} has no best trial yet. Name one: {folder.ref}/0.")


def _download_weights(url: str, sha256: str | None, archive: str | None) -> Path:
    if url.endswith("/") and archive is None:
        raise ConfigError(f"{url} is a folder. Add the file's name.")
    url += archive if archive and url.endswith("/") else ""
    name = Path(unquote(urlsplit(url).path)).name or "model"
    key = hashlib.sha256((sha256 or url).encode()).hexdigest()[:24]
    file = private_cache("models") / key / name
    download(url, file, sha256, check=require_known_kind)
    return file


def find_folder(
    home: Home, ref: str, *, uri: str | None = None, trust: bool = False, by_prefix: bool = True
) -> Folder:
    """An MLflow run whose folder is gone is fetched. `uri` is one more store to look for it in."""
    if folder := home.find(ref, by_prefix=by_prefix):
        return folder
    if not _MLFLOW_RUN_ID.fullmatch(ref):
        raise home.not_found(ref)
    from mlflow.exceptions import MlflowException

    from runner.tracking.description import folder_id
    from runner.tracking.fetch import fetch
    from runner.tracking.mirror import Mirrors
    from runner.tracking.store import explain

    problems = []
    for address in dict.fromkeys(address for address in _addresses(home, uri) if address.exists):
        try:
            with Mirrors().at(address) as mirror:
                run = mirror.client.get_run(ref)
        except TrialrunError as error:
            problems.append(f"  {error}")
            continue
        if not folder_id(run.data.tags):
            raise ConfigError(f"The MLflow run {ref} was not made by trialrun.")
        try:
            return _folder_of(home, ref, run.data.tags) or fetch(mirror, run, home, trust=trust)
        except (MlflowException, OSError) as error:
            raise TrialrunError(explain(error, address)) from error
    fix = "Name its store with $MLFLOW_TRACKING_URI, or its home with --home."
    raise ConfigError("\n".join([f"No store has the MLflow run {ref}. {fix}", *problems]))


def find_model(home: Home, ref: str, *, trust: bool = False) -> Location:
    return locate(ref, lambda name: find_folder(home, name, trust=trust))


def locate_weights(settings: Settings, key: str) -> Location:
    """The weights that `train.init_from` or `distill.teacher` names."""
    section, name = key.split(".")
    ref = getattr(settings.pinned, name) or getattr(getattr(settings, section), name)
    home, choices = Home(Path(settings.home)), settings.choices
    archive = archive_name(str(choices["model"]), str(choices["data"]))
    try:
        return locate(ref, lambda name: find_folder(home, name, uri=settings.tracking.uri), archive)
    except TrialrunError as error:
        raise type(error)(f"{key}: {error}") from error


def with_references_pinned(config: Config, *, is_at_start: bool = True) -> Config:
    """Pin references such as `last` and relative paths, so that a resume finds the same files."""
    for key, pin in REFERENCES.items():
        ref = config.value(key)
        if is_at_start and ref and not is_url(ref) and select(config.tree, pin) in (ABSENT, None):
            found = locate_weights(config.settings, key)
            fixed = f"{found.folder.path}@{found.moment}" if isinstance(found, InRun) else found
            config = config.with_values({pin: str(fixed)})
            if isinstance(found, InRun):
                note_use(found.folder, Home(Path(config.settings.home)))
    return config


def _folder_of(home: Home, run_id: str, tags: dict[str, str]) -> Folder | None:
    from runner.tracking.description import UUID_TAG, folder_id
    from runner.tracking.identity import id_file

    name, _, number = folder_id(tags).partition("/")
    for folder in (folder for folder, result in home.results() if result.id == name):
        found = folder.trial(int(number)) if number and isinstance(folder, SweepFolder) else folder
        is_named = id_file(found, run_id).exists()
        if is_named or (found.exists and found.provenance().uuid == tags.get(UUID_TAG)):
            return found
    return None


def _addresses(home: Home, uri: str | None) -> Iterator[Address]:
    """Every store that may know a run of this home."""
    for named in filter(None, (uri, os.environ.get("MLFLOW_TRACKING_URI"))):
        yield Address(named, home.path)
    yield Address.from_home(home)
    for folder in home.folders():
        with suppress(TrialrunError):
            yield Address.of(folder)

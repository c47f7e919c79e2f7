"""Finding the folder or the model that a REF means."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from runner.artifacts.location import InRun, Location, archive_name, is_url, locate
from runner.config.config import Config
from runner.config.settings import REFERENCES, Settings
from runner.config.tree import ABSENT, select
from runner.errors import ConfigError, TrialrunError
from runner.store.folder import Folder, SweepFolder
from runner.store.home import Home
from runner.tracking.address import Address

_MLFLOW_RUN_ID = re.compile(r"[0-9a-f]{32}")


def find_folder(home: Home, ref: str, *, uri: str | None = None, trust: bool = False) -> Folder:
    """An MLflow run whose folder is gone is fetched. `uri` is one more store to look for it in."""
    if folder := home.find(ref):
        return folder
    if not _MLFLOW_RUN_ID.fullmatch(ref):
        raise home.not_found(ref)
    from mlflow.exceptions import MlflowException

    from runner.tracking.fetch import fetch
    from runner.tracking.mirrors import Mirrors
    from runner.tracking.store import explain

    problems = []
    for address in dict.fromkeys(each for each in _addresses(home, uri) if each.exists):
        try:
            with Mirrors().at(address) as mirror:
                run = mirror.client.get_run(ref)
        except TrialrunError as error:
            problems.append(f"  {error}")
            continue
        if "trialrun.id" not in run.data.tags:
            raise ConfigError(f"The MLflow run {ref} was not made by trialrun.")
        try:
            return _folder_of(home, run.data.tags) or fetch(mirror, run, home, trust=trust)
        except (MlflowException, OSError) as error:
            raise TrialrunError(explain(error, address)) from error
    mend = "Name its store with $MLFLOW_TRACKING_URI, or its home with --home."
    raise ConfigError("\n".join([f"No store has the MLflow run {ref}. {mend}", *problems]))


def find_model(home: Home, ref: str, *, trust: bool = False) -> Location:
    return locate(ref, lambda name: find_folder(home, name, trust=trust))


def located(settings: Settings, key: str) -> Location:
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
    """`last` and relative paths must go on meaning what they mean now."""
    for key, pin in REFERENCES.items():
        ref = config.value(key)
        if is_at_start and ref and not is_url(ref) and select(config.tree, pin) in (ABSENT, None):
            found = located(config.settings, key)
            fixed = f"{found.folder.path}@{found.moment}" if isinstance(found, InRun) else found
            config = config.updated({pin: str(fixed)})
    return config


def _folder_of(home: Home, tags: dict[str, str]) -> Folder | None:
    from runner.tracking.description import UUID_TAG

    name, _, number = tags["trialrun.id"].partition("/")
    for folder in (folder for folder, result in home.results() if result.id == name):
        found = folder.trial(int(number)) if number and isinstance(folder, SweepFolder) else folder
        if found.exists and found.origin().uuid == tags.get(UUID_TAG):
            return found
    return None


def _addresses(home: Home, uri: str | None) -> Iterator[Address]:
    """Every store that may know a run of this home."""
    for named in filter(None, (uri, os.environ.get("MLFLOW_TRACKING_URI"))):
        yield Address(named, home.path)
    yield Address.embedded(home)
    for folder in home.folders():
        with suppress(TrialrunError):
            yield Address.of(folder)

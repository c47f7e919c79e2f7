"""The name of a run that is named after its data, so that unrelated files share no experiment."""

import filecmp
import os
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from runner.config.config import Config, as_name, data_path, file_name
from runner.config.overrides import key_of
from runner.errors import TrialrunError
from runner.store.folder import Folder, folder_at
from runner.store.home import Home

_FOLDERS_TO_TRY = 2


def experiment_name(config: Config, overrides: Sequence[str]) -> str:
    """The config's name. If other data has it by default too, the data's folder is added."""
    name, id = config.settings.name, config.settings.id
    is_chosen = "name" in map(key_of, overrides) or config.settings.choices.get("experiment")
    if is_chosen or name != file_name(config.tree) or not (path := data_path(config.tree)):
        return name
    home, names = Home(Path(config.settings.home).absolute()), list(_candidate_names(name, path))
    for candidate in names:
        # Its data may have moved since, and a resume checks the digest.
        folder = folder_at(home.path / candidate / id) if id else None
        if folder and not _is_beside_other_data(folder, path):
            return candidate
    free = (name for name in names if not _holds_other_data(home, name, config, path))
    return next(free, names[-1])


def _candidate_names(name: str, path: Path) -> Iterator[str]:
    yield name
    longer = name
    for folder in [folder for folder in path.parents if folder.name][:_FOLDERS_TO_TRY]:
        longer = as_name(f"{longer}-{folder.name}")
        yield longer
    yield f"{name}-{zlib.crc32(os.fsencode(path)):08x}"


def _holds_other_data(home: Home, name: str, config: Config, path: Path) -> bool:
    looked_at = {repr(config.tree["data"]["path"])}
    for folder in home.folders(name):
        with suppress(TrialrunError):
            # The provenance is much quicker to read than the config.
            first = repr(folder.provenance().parameters.get("data.path"))
            if first not in looked_at and _has_other_data(folder.config(), config, path):
                return True
            looked_at.add(first)
    return False


def _has_other_data(stored: Config, config: Config, path: Path) -> bool:
    if (theirs := data_path(stored.tree)) is None:
        return True
    if theirs.exists():
        return _differ(theirs, path)
    # It is gone, and may have moved here along with its folder or with the whole project.
    relative = {
        os.path.relpath(place, each.value("home"))
        for place, each in ((theirs, stored), (path, config))
    }
    has_moved = theirs.parts[-2:] == path.parts[-2:] or len(relative) == 1
    return not has_moved or stored.tree["data"].get("target") != config.tree["data"].get("target")


def _is_beside_other_data(folder: Folder, path: Path) -> bool:
    """Whether a run's own file is still there, and is not the one at `path`."""
    theirs = data_path(folder.config().tree)
    return theirs is not None and theirs.is_file() and _differ(theirs, path)


def _differ(one: Path, other: Path) -> bool:
    try:
        return not (one.samefile(other) or filecmp.cmp(one, other, shallow=False))
    except OSError:  # Opening the data will report it.
        return False

"""Finding the folder that a REF means."""

import os
import re
from contextlib import suppress

from runner.errors import TrialrunError
from runner.record.folder import Folder, SweepFolder
from runner.record.home import Home
from runner.tracking.address import Address

_MLFLOW_RUN_ID = re.compile(r"[0-9a-f]{32}")


def find_folder(home: Home, ref: str) -> Folder:
    folder = home.find(ref)
    if folder is None and _MLFLOW_RUN_ID.fullmatch(ref):
        folder = _find_by_mlflow_run(home, ref)
    if folder is None:
        raise home.not_found(ref)
    return folder


def _find_by_mlflow_run(home: Home, run_id: str) -> Folder | None:
    from runner.tracking.description import UUID_TAG
    from runner.tracking.mirrors import Mirrors

    folders = [folder for folder, _ in home.results()]
    for address in _addresses(home, folders):
        with suppress(TrialrunError), Mirrors().at(address) as mirror:
            tags = mirror.client.get_run(run_id).data.tags
            name, _, number = tags.get("trialrun.id", "").partition("/")
            for folder in (each for each in folders if each.result().id == name):
                found = (
                    folder.trial(int(number))
                    if number and isinstance(folder, SweepFolder)
                    else folder
                )
                if found.origin().uuid == tags.get(UUID_TAG):
                    return found
    return None


def _addresses(home: Home, folders: list[Folder]) -> list[Address]:
    """Every store that may know a run of this home."""
    addresses = [Address.embedded(home)]
    if ambient := os.environ.get("MLFLOW_TRACKING_URI"):
        addresses.append(Address(ambient, home.path))
    for folder in folders:
        with suppress(TrialrunError):
            addresses.append(Address.of(folder))
    return [each for each in dict.fromkeys(addresses) if each.exists]

"""Delete the folder of a run or a sweep, and its record in MLflow."""

import shutil
import uuid
from argparse import ArgumentParser, Namespace

from rich.prompt import Confirm

from runner.cli.commands.common import add_ref, folder_of
from runner.errors import ConfigError, DataError, TrialrunError
from runner.store.folder import Folder
from runner.tracking.address import Address
from runner.utils.files import PARTIAL
from runner.utils.terminal import console, readable_path, say, warn


def add_arguments(parser: ArgumentParser) -> None:
    add_ref(parser)
    parser.add_argument("--yes", "-y", action="store_true", help="do not ask first")


def execute(arguments: Namespace) -> int:
    folder = folder_of(arguments)
    if folder.sweep:
        raise ConfigError(
            f"{folder.ref} is part of a sweep's record. Delete all of {folder.sweep.ref}."
        )
    where = readable_path(folder.path)
    with folder.held():
        if not (arguments.yes or _confirmed(f"Delete {where} and its record in MLflow?")):
            say("Nothing was deleted.")
            return 0
        _delete_record(folder)
        # Out of sight in one step, so that no half of a run is ever listed.
        doomed = folder.path.rename(folder.path.with_name(f"{PARTIAL}{uuid.uuid4().hex}"))
    shutil.rmtree(doomed)
    say(f"Deleted {where}.")
    return 0


def _confirmed(question: str) -> bool:
    try:
        return Confirm.ask(question, console=console, default=False)
    except EOFError:
        raise ConfigError(
            "There was no answer, so nothing was deleted. Add --yes to go ahead."
        ) from None


def _delete_record(folder: Folder) -> None:
    from runner.tracking.mirror import Mirrors

    try:
        if (address := Address.of(folder)).exists:
            with Mirrors().at(address) as mirror:
                mirror.delete(folder)
    except DataError:
        warn("the folder is too damaged to find its record by. Delete that in MLflow's UI.")
    except ConfigError:
        raise
    except TrialrunError as error:
        raise TrialrunError(
            f"{error} Nothing was deleted. To leave the record, remove the folder by hand."
        ) from error

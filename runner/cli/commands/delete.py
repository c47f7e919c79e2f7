"""Delete the folder of a run or a sweep, and the record in MLflow that was made from it."""

import shutil
import uuid
from argparse import ArgumentParser, Namespace
from pathlib import Path

from rich.prompt import Confirm

from runner.artifacts.references import find_folder
from runner.cli.commands.common import add_ref
from runner.errors import ConfigError, DataError, TrialrunError
from runner.store.dependents import dependents
from runner.store.folder import Folder
from runner.store.home import Home
from runner.store.provenance import current_user
from runner.tracking.address import Address
from runner.utils.files import PARTIAL
from runner.utils.terminal import console, readable_path, say, warn


def add_arguments(parser: ArgumentParser) -> None:
    add_ref(parser, help="a whole id, NAME/ID, a folder, an MLflow run id, or last")
    parser.add_argument("--yes", "-y", action="store_true", help="do not ask first")


def execute(arguments: Namespace) -> int:
    folder = find_folder(arguments.home, arguments.ref, trust=arguments.trust, by_prefix=False)
    if folder.sweep:
        raise ConfigError(
            f"{folder.ref} is part of a sweep's record. Delete all of {folder.sweep.ref}."
        )
    where = readable_path(folder.path)
    if folder.path.is_symlink():
        raise ConfigError(f"{where} is a link. Remove it by hand, or name {folder.path.resolve()}.")
    with folder.held():
        _require_unneeded(folder, arguments.home)
        if not (arguments.yes or _confirm(f"Delete {where} and any record made from it?")):
            say("Nothing was deleted.")
            return 0
        _delete_record(folder)
        # Out of sight in one step, so that no half of a run is ever listed.
        doomed = folder.path.rename(folder.path.with_name(f"{PARTIAL}{uuid.uuid4().hex}"))
    shutil.rmtree(doomed)
    say(f"Deleted {where}.")
    return 0


def _confirm(question: str) -> bool:
    try:
        return Confirm.ask(question, console=console, default=False)
    except EOFError:
        raise ConfigError(
            "There was no answer, so nothing was deleted. Add --yes to go ahead."
        ) from None


def _require_unneeded(folder: Folder, home: Home) -> None:
    if needing := [readable_path(each.path) for each in dependents(folder, home)]:
        raise ConfigError(
            f"{folder.ref} is the teacher or the starting weights of {', '.join(needing)}, which "
            "could not be resumed without it. Finish or delete those first."
        )


def _is_original(folder: Folder, address: Address) -> bool:
    """A home's own store moves with it. Any other may have the records of many homes and users."""
    if address.is_embedded:
        return Home(address.home).holds_original(folder)
    is_own = folder.provenance().user == current_user()
    return is_own and Home(Path(folder.config().value("home"))).holds_original(folder)


def _delete_record(folder: Folder) -> None:
    """Unless it belongs to another copy of the folder."""
    from runner.tracking.mirror import Mirrors

    try:
        if not (address := Address.of(folder)).exists:
            return
        if _is_original(folder, address):
            with Mirrors().at(address) as mirror:
                if not mirror.run_of_another_copy(folder):
                    mirror.delete(folder)
                    return
        say(f"The record in MLflow at {address} stays, as it may be another copy's or user's.")
    except DataError:
        warn("the folder is too damaged to find its record by. Delete that in MLflow's UI.")
    except ConfigError:
        raise
    except TrialrunError as error:
        raise TrialrunError(
            f"{error} Nothing was deleted. To leave the record, remove the folder by hand."
        ) from error

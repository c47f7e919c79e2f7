"""Continue a run or a sweep from where it stands, or make it longer."""

from argparse import ArgumentParser, Namespace

from runner.cli.commands.common import add_changes, add_ref, amend_config, exit_code_of, folder_of
from runner.config.compose import Composer
from runner.errors import ConfigError
from runner.run import launch as runs
from runner.store.folder import SweepFolder
from runner.sweep import driver as sweeps


def add_arguments(parser: ArgumentParser) -> None:
    add_ref(parser)
    add_changes(parser)
    parser.add_argument(
        "--retry-failed", action="store_true", help="run a sweep's failed trials again"
    )


def execute(arguments: Namespace) -> int:
    folder, current_code = folder_of(arguments), arguments.current_code
    if isinstance(folder, SweepFolder):
        composer, retry = Composer(arguments.config_dir), arguments.retry_failed
        return exit_code_of(
            sweeps.resume(
                folder, composer, arguments.overrides, retry_failed=retry, current_code=current_code
            )
        )
    if folder.sweep:
        raise ConfigError(
            f"{folder.ref} is a trial. Resume its sweep, {folder.sweep.ref}, or use rerun to train "
            "it alone."
        )
    return runs.resume(
        folder, amend_config(folder.config(), arguments), current_code=current_code
    ).exit_code

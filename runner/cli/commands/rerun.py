"""Start a new run or sweep from a recorded config."""

from argparse import ArgumentParser, Namespace

from runner.cli.commands.common import add_changes, add_ref, amend_config, exit_code_of, folder_of
from runner.config.compose import Composer
from runner.config.overrides import key_of, merged_words
from runner.config.resuming import without_stale_pins
from runner.run.launch import start
from runner.store.folder import SweepFolder
from runner.store.home import Home
from runner.sweep import driver as sweeps
from runner.usercode import user_files


def add_arguments(parser: ArgumentParser) -> None:
    add_ref(parser)
    add_changes(parser)


def execute(arguments: Namespace) -> int:
    original = folder_of(arguments)
    if not arguments.current_code:
        user_files.require_whole(original.code)
    if isinstance(original, SweepFolder):
        composer, current_code = Composer(arguments.config_dir), arguments.current_code
        return exit_code_of(
            sweeps.rerun(original, composer, arguments.overrides, current_code=current_code)
        )
    afresh = {"id": None, "train.stop_at": None, "home": str(Home.of(original).path)}
    stored = original.config().with_values(afresh)
    config = without_stale_pins(stored, amend_config(stored, arguments))
    inherited = [word for word in original.result().overrides if key_of(word) not in afresh]
    code = None if arguments.current_code else original.code
    return start(config, merged_words(inherited, arguments.overrides), code=code)[1].exit_code

"""Continue a run from its last checkpoint, or make it longer."""

from argparse import ArgumentParser, Namespace

from runner.commands.common import add_changes, add_ref, amended, folder_of
from runner.run.launch import resume


def add_arguments(parser: ArgumentParser) -> None:
    add_ref(parser)
    add_changes(parser)


def execute(arguments: Namespace) -> int:
    folder = folder_of(arguments)
    resume(folder, amended(folder.config(), arguments), current_code=arguments.current_code)
    return folder.result().exit_code

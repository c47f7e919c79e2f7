"""Bring MLflow up to date with the folders."""

from argparse import ArgumentParser, Namespace

from runner.commands.common import REF_HELP, folder_of
from runner.errors import TrialrunError
from runner.terminal import say


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("ref", nargs="?", metavar="REF", help=f"{REF_HELP} (default: every run)")


def execute(arguments: Namespace) -> int:
    from runner.tracking.mirrors import Mirrors

    is_named = arguments.ref is not None
    folders = [folder_of(arguments)] if is_named else [each for each, _ in arguments.home.results()]
    mirrors = Mirrors()
    problems = [problem for each in folders if (problem := mirrors.sync(each, revive=is_named))]
    tally = f"{len(folders) - len(problems)} of {len(folders)} up to date in MLflow."
    if problems:
        raise TrialrunError("\n".join([*dict.fromkeys(problems), tally]))
    say(tally)
    return 0

"""Bring MLflow up to date with one folder or, without a REF, with them all."""

from argparse import ArgumentParser, Namespace

from runner.cli.commands.common import add_ref, folder_of
from runner.errors import TrialrunError
from runner.utils.terminal import say, warn


def add_arguments(parser: ArgumentParser) -> None:
    add_ref(parser, optional=True)


def execute(arguments: Namespace) -> int:
    from runner.tracking.mirror import Mirrors

    if is_named := arguments.ref is not None:
        folders = [folder_of(arguments)]
    else:
        folders = [folder for folder, _ in arguments.home.results()]
    mirrors = Mirrors()
    problems = list(mirrors.sync_all(folders, revive=is_named))
    for warning in mirrors.warnings:
        warn(warning)
    deleted = len(mirrors.deleted)
    tally = f"{len(folders) - len(problems) - deleted} of {len(folders)} up to date in MLflow."
    if deleted:
        tally += f" Deleted there, and left so: {deleted}."
    if problems:
        raise TrialrunError("\n".join([*dict.fromkeys(problems), tally]))
    say(tally)
    return 0

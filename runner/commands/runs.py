"""List the runs and sweeps in a home."""

from argparse import ArgumentParser, Namespace

from rich.table import Table
from rich.text import Text

from runner.announcements import STYLES
from runner.commands.common import add_json, described
from runner.files import to_json
from runner.record.result import SweepState
from runner.terminal import number, results, say, show


def add_arguments(parser: ArgumentParser) -> None:
    add_json(parser)


def execute(arguments: Namespace) -> int:
    found = arguments.home.results()
    if arguments.json:
        print(to_json([described(folder, result) for folder, result in found], 2))
        return 0
    if not found:
        say(f"There are no runs in {arguments.home.path}.")
        return 0
    table = Table(box=None, pad_edge=False)
    for heading in ("id", "name", "status", "step", "objective"):
        table.add_column(heading, no_wrap=True)
    table.add_column("overrides", overflow="fold")
    for _, result in found:
        table.add_row(
            result.id,
            result.name,
            Text(result.status, STYLES[result.status]),
            f"{result.step}/{result.steps or '?'}" + " trials" * isinstance(result, SweepState),
            f"{result.objective.metric} {number(result.best.value)}",
            " ".join(result.overrides),
        )
    show(table, results)
    return 0

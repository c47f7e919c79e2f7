"""List the runs and sweeps in a home."""

from argparse import ArgumentParser, Namespace

from rich.cells import cell_len
from rich.style import Style

from runner.cli.commands.common import add_json, described
from runner.run.announcements import STYLES
from runner.store.result import Result, SweepState
from runner.utils.files import to_json
from runner.utils.terminal import number, printable, results, say

_HEADINGS = ("id", "name", "status", "step", "objective", "overrides")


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
    rows = [_HEADINGS, *(tuple(map(printable, _cells(result))) for _, result in found)]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    # Padded here, because Rich takes a millisecond to lay out each row of a table.
    padded = [
        [cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        for row in rows
    ]
    if results.color_system:
        padded[0] = [Style(bold=True).render(cell) for cell in padded[0]]
        for row, (_, result) in zip(padded[1:], found, strict=True):
            row[2] = Style.parse(STYLES[result.status]).render(row[2])
    print("\n".join("  ".join(row).rstrip() for row in padded))
    return 0


def _cells(result: Result) -> tuple[str, ...]:
    unit = " trials" if isinstance(result, SweepState) else ""
    progress = f"{result.step}/{result.steps or '?'}{unit}"
    objective = f"{result.objective.metric} {number(result.best.value)}"
    return result.id, result.name, result.status, progress, objective, " ".join(result.overrides)

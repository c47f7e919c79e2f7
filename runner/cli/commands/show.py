"""Summarise a run, with its scores and variables, or a sweep, with its leaderboard."""

import math
from argparse import ArgumentParser, Namespace
from typing import Any

from rich.table import Table

from runner.cli.commands.common import add_json, add_ref, described, folder_of
from runner.run.announcements import scores
from runner.store.folder import Folder, SweepFolder
from runner.store.result import Result
from runner.sweep import ranking
from runner.sweep.ranking import verdict
from runner.sweep.results import summary, trial_records
from runner.sweep.trial_table import read_trial_table
from runner.utils.files import to_json
from runner.utils.redaction import redact_values
from runner.utils.terminal import number, print_result, readable_path, results, show


def add_arguments(parser: ArgumentParser) -> None:
    add_ref(parser)
    add_json(parser)


def execute(arguments: Namespace) -> int:
    folder = folder_of(arguments)
    if isinstance(folder, SweepFolder):
        _show_sweep(folder, as_json=arguments.json)
    else:
        _show_run(folder, as_json=arguments.json)
    return 0


def _show_sweep(folder: SweepFolder, *, as_json: bool) -> None:
    result, trial_table = folder.result(), read_trial_table(folder)
    if as_json:
        rows = [vars(row) for row in ranking.rows(trial_table)]
        more = {"leaderboard": rows, "trials": trial_records(trial_table)}
        print(to_json(redact_values(described(folder, result) | more), 2))
        return
    _print(None, [*_identity(folder, result), *summary(folder, trial_table).items()])
    print()
    show(ranking.table(trial_table), results)
    if judgement := verdict(trial_table):
        print_result(judgement)


def _identity(folder: Folder, result: Result) -> list[tuple[str, ...]]:
    return [
        ("id", f"{result.name}/{result.id}"),
        ("status", result.status + (f": {result.reason}" if result.reason else "")),
        ("overrides", " ".join(result.overrides) or "none"),
        ("folder", readable_path(folder.path)),
    ]


def _show_run(folder: Folder, *, as_json: bool) -> None:
    result, steps, variables = folder.result(), folder.checkpoints.steps(), _variables(folder)
    if as_json:
        more = {"checkpoints": steps, "variables": variables, "config": folder.config().tree}
        print(to_json(described(folder, result) | more, 2))
        return
    standing = {
        "step": f"{result.step:,} of {result.steps or 0:,}",
        **scores(result),
        "checkpoints": ", ".join(map(str, steps)) or "none",
        "weights": result.weights_sha256 or "-",
    }
    _print(None, [*_identity(folder, result), *standing.items()])
    _print(
        ["metric", "last value"],
        [(name, number(value)) for name, value in sorted(result.metrics.items())],
    )
    _print(
        ["variable", "shape", "size"],
        [
            (variable["name"], str(variable["shape"]), f"{math.prod(variable['shape']):,}")
            for variable in variables
        ],
    )


def _variables(folder: Folder) -> list[dict[str, Any]]:
    weights = folder.checkpoints.variables().items()
    return [{"name": name, "shape": array.shape, "dtype": array.dtype} for name, array in weights]


def _print(headings: list[str] | None, rows: list[tuple[str, ...]]) -> None:
    if not rows:
        return
    table = Table(box=None, pad_edge=False, show_header=bool(headings))
    for heading in headings or ["", ""]:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*row)
    if headings:
        print()
    show(table, results)

"""Summarise a run: its ending, scores, checkpoints and variables."""

import math
from argparse import ArgumentParser, Namespace
from typing import Any

from rich.table import Table

from runner.commands.common import add_json, add_ref, folder_of
from runner.files import to_json
from runner.record.archive import DamagedError
from runner.record.folder import Folder
from runner.run.announcements import scores
from runner.terminal import number, readable_path, results, show, warn


def add_arguments(parser: ArgumentParser) -> None:
    add_ref(parser)
    add_json(parser)


def execute(arguments: Namespace) -> int:
    folder = folder_of(arguments)
    result, steps, variables = folder.result(), folder.checkpoints.steps(), _variables(folder)
    if arguments.json:
        more = {"folder": folder.path, "checkpoints": steps, "variables": variables}
        print(to_json(result.model_dump() | more | {"config": folder.config().tree}, 2))
        return 0
    summary = {
        "id": f"{result.name}/{result.id}",
        "status": result.status + (f": {result.reason}" if result.reason else ""),
        "step": f"{result.step:,} of {result.steps or 0:,}",
        "overrides": " ".join(result.overrides) or "none",
        **scores(result),
        "checkpoints": ", ".join(map(str, steps)) or "none",
        "weights": result.weights_sha256 or "-",
        "folder": readable_path(folder.path),
    }
    _print(None, list(summary.items()))
    _print(
        ["metric", "last value"],
        [(name, number(value)) for name, value in sorted(result.metrics.items())],
    )
    _print(
        ["variable", "shape", "size"],
        [(each["name"], str(each["shape"]), f"{math.prod(each['shape']):,}") for each in variables],
    )
    return 0


def _variables(folder: Folder) -> list[dict[str, Any]]:
    for step in reversed(folder.checkpoints.steps()):
        try:
            engine = folder.checkpoints.load(step).state["trainer"]["engine"]
        except DamagedError as error:
            warn(f"{error}.")
            continue
        pairs = zip(engine["names"], engine["weights"], strict=True)
        return [
            {"name": name, "shape": values.shape, "dtype": values.dtype} for name, values in pairs
        ]
    return []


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

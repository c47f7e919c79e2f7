"""List the runs and sweeps in a home, the oldest first."""

import re
import time
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from fnmatch import fnmatchcase

from rich.cells import cell_len
from rich.style import Style

from runner.cli.commands.common import add_json, count, describe_as_json
from runner.config.config import anchor_paths
from runner.config.dimensions import Choice
from runner.config.overrides import Override, parse_overrides
from runner.run.announcements import STYLES
from runner.store import queries
from runner.store.result import Result, SweepState
from runner.store.scores import tested_scores
from runner.tracking.tags import TagReader
from runner.utils.files import to_json
from runner.utils.terminal import number, printable, results, say

_HEADINGS = ("id", "name", "status", "step", "date", "objective", "test", "overrides")
_SECONDS = {"m": 60, "h": 3600, "d": 86_400, "w": 604_800}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--name", help="only this experiment; * stands for any text")
    parser.add_argument(
        "--since",
        type=_moment,
        metavar="WHEN",
        help="only those begun since a date, such as 2026-03-01, or in the last 30m, 12h, 3d or 2w",
    )
    parser.add_argument(
        "--where",
        action="extend",
        nargs="+",
        default=[],
        metavar="KEY=VALUE",
        help="only those with this setting, tag or status; KEY=A,B takes either",
    )
    parser.add_argument("--sort", metavar="METRIC", help="the best first, such as by val/accuracy")
    parser.add_argument(
        "--limit", type=count, metavar="N", help="only the newest N, or with --sort the best N"
    )
    add_json(parser)


def _moment(text: str) -> float:
    if span := re.fullmatch(r"(\d+(?:\.\d+)?) ?([mhdw])", text):
        return time.time() - float(span[1]) * _SECONDS[span[2]]
    try:
        return datetime.fromisoformat(text).timestamp()
    except ValueError:
        raise ArgumentTypeError(
            f"{text} is neither a date, such as 2026-03-01 or '2026-03-01 14:00', nor a time ago, "
            "such as 30m, 12h, 3d or 2w"
        ) from None


def _conditions(words: Sequence[str]) -> list[Override]:
    """A path is stored in full, however it was typed."""
    conditions = []
    for condition in parse_overrides(words, sweeping=True):
        key, value = condition.key, condition.value
        if isinstance(value, Choice):
            conditions.append(
                replace(condition, value=Choice([anchor_paths(key, v) for v in value]))
            )
        else:
            conditions.append(replace(condition, value=anchor_paths(key, value)))
    return conditions


def execute(arguments: Namespace) -> int:
    conditions, name, metric = _conditions(arguments.where), arguments.name, arguments.sort
    everything = arguments.home.results()
    listed: queries.Listed = [
        (folder, result)
        for folder, result in everything
        if (name in (None, result.name) or fnmatchcase(result.name, name))
        and result.created >= (arguments.since or 0)
    ]
    listed = queries.where(listed, conditions, TagReader().read) if conditions else listed
    if metric:
        found = queries.best_first(listed, metric)[: arguments.limit]
    else:
        found = [(folder, result, None) for folder, result in listed[-(arguments.limit or 0) :]]
    if arguments.json:
        print(to_json([describe_as_json(folder, result) for folder, result, _ in found], 2))
    elif found:
        _print_table([(result, score) for _, result, score in found], metric)
    elif everything:
        say(f"None of the {len(everything):,} in {arguments.home.path} matches.")
    else:
        say(f"There are no runs in {arguments.home.path}.")
    return 0


def _print_table(found: Sequence[tuple[Result, float | None]], sorted_by: str | None) -> None:
    rows = [list(_HEADINGS), *(_cells(result) for result, _ in found)]
    if sorted_by and any(result.objective.metric != sorted_by for result, _ in found):
        for row, cell in zip(rows, [sorted_by, *(number(s) for _, s in found)], strict=True):
            row.insert(-1, cell)
    rows = [list(map(printable, row)) for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    # Padded here, because Rich takes a millisecond to lay out each row of a table.
    padded = [
        [cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        for row in rows
    ]
    if results.color_system:
        padded[0] = [Style(bold=True).render(cell) for cell in padded[0]]
        for row, (result, _) in zip(padded[1:], found, strict=True):
            row[2] = Style.parse(STYLES[result.status]).render(row[2])
    print("\n".join("  ".join(row).rstrip() for row in padded))


def _cells(result: Result) -> list[str]:
    unit = " trials" if isinstance(result, SweepState) else ""
    return [
        result.id,
        result.name,
        result.status,
        f"{result.step}/{result.steps or '?'}{unit}",
        time.strftime("%Y-%m-%d %H:%M", time.localtime(result.created)),
        f"{result.objective.metric} {number(result.best.value)}",
        _test_score(result),
        " ".join(result.overrides),
    ]


def _test_score(result: Result) -> str:
    """The objective's counterpart. A loss says little, so the task's first metric joins it."""
    scores = {name[5:]: value for name, value in tested_scores(result).items()}
    own = result.objective.metric.partition("/")[2]
    names = [own] if own in scores and own != "loss" else list(scores)[:2]
    return ", ".join(f"{name} {number(scores[name])}" for name in names) or "-"

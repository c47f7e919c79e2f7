"""Summarise a run, with its scores and variables, or a sweep, with its leaderboard."""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence

from runner.cli.commands.common import add_json, add_ref, describe_as_json, folder_of, print_table
from runner.run.announcements import score_rows
from runner.store.folder import Folder, SweepFolder
from runner.store.result import Result
from runner.store.scores import Scores, tested_scores, validation_scores
from runner.sweep.ranking import Leaderboard
from runner.sweep.results import summary_rows, trial_records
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
    result, board = folder.result(), Leaderboard(read_trial_table(folder))
    if as_json:
        more = {"leaderboard": list(map(vars, board.rows())), "trials": trial_records(board.table)}
        described = describe_as_json(folder, result) | {"gain": board.gain.model_dump()} | more
        print(to_json(redact_values(described), 2))
        return
    print_table(None, [*_identity(folder, result), *summary_rows(folder, board).items()])
    print()
    show(board.for_terminal(), results)
    if verdict := board.verdict():
        print_result(verdict)


def _identity(folder: Folder, result: Result) -> list[tuple[str, ...]]:
    return [
        ("id", f"{result.name}/{result.id}"),
        ("status", result.status + (f": {result.reason}" if result.reason else "")),
        ("overrides", " ".join(result.overrides) or "none"),
        ("folder", readable_path(folder.path)),
    ]


def _show_run(folder: Folder, *, as_json: bool) -> None:
    result, steps = folder.result(), folder.checkpoints.steps()
    weights = folder.checkpoints.variables().items()
    of_best = validation_scores(folder, result) | tested_scores(result)
    if as_json:
        variables = [{"name": name, "shape": w.shape, "dtype": w.dtype} for name, w in weights]
        more = {"checkpoints": steps, "variables": variables, "config": folder.config().tree}
        print(to_json(describe_as_json(folder, result) | {"scores": of_best} | more, 2))
        return
    standing = {
        "step": f"{result.step:,}" + (f" of {result.steps:,}" if result.steps else ""),
        **score_rows(result),
        "checkpoints": ", ".join(map(str, steps)) or "none",
        "weights": result.weights_sha256 or "-",
    }
    print_table(None, [*_identity(folder, result), *standing.items()])
    _print_metrics(result, of_best)
    sizes = [(name, str(array.shape), f"{array.size:,}") for name, array in weights]
    _print(["variable", "shape", "size"], sizes)


def _print_metrics(result: Result, of_best: Scores) -> None:
    last = {name: value for name, value in result.metrics.items() if not name.startswith("test/")}
    best = "best weights" + ("" if result.best.step is None else f" (step {result.best.step:,})")
    rows = [(name, number(value), number(last.pop(name, None))) for name, value in of_best.items()]
    _print(["score", best, f"last weights (step {result.step:,})"], rows)
    _print(["metric", "last value"], [(name, number(last[name])) for name in sorted(last)])


def _print(headings: list[str], rows: Sequence[Sequence[str]]) -> None:
    if rows:
        print()
        print_table(headings, rows)

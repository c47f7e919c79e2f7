"""Show which columns matter to a trained model, and how it errs."""

import shlex
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from runner.artifacts.outputs import require_harmless
from runner.cli.commands.common import (
    add_force,
    add_json,
    add_model,
    count,
    model_of,
    open_trained,
    print_table,
    writing_to,
)
from runner.config.objective import Objective, mode_of
from runner.core.source import SPLITS, Array, Split
from runner.errors import ConfigError, did_you_mean
from runner.store.folder import EXPLANATION, PLOTS, Folder, is_without_records
from runner.store.home import typed_command
from runner.utils.files import replacing, to_json, write_text
from runner.utils.randomness import generator
from runner.utils.terminal import format_count, number, print_result, readable_path, say, warn

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from runner.artifacts.loading import Trained

Json = dict[str, Any]

_FORMAT = 1
_MOST_ROWS_PRINTED = 30
_SECONDS_BETWEEN_MESSAGES = 5


def add_arguments(parser: ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("--split", choices=SPLITS, help="default: val, or test if there is none")
    parser.add_argument("--metric", default="loss", help="what a shuffle harms (default: loss)")
    parser.add_argument(
        "--repeats", type=count, default=5, help="shuffles of each column (default: 5)"
    )
    parser.add_argument(
        "--examples", type=count, default=5000, help="shuffle at most this many (default: 5,000)"
    )
    parser.add_argument(
        "--output", type=Path, metavar="FOLDER", help="for the plots (default: the run's folder)"
    )
    add_force(parser)
    add_json(parser)


def execute(arguments: Namespace) -> int:
    location = model_of(arguments)
    with open_trained(location) as trained:
        from runner.utils.plots import house_style, render_figure

        with house_style():
            report, figures = _explain_model(trained, arguments)
            pngs = {name: render_figure(figure, "png") for name, figure in figures.items()}
    # A run's own plots are of its best weights.
    run = trained.folder if trained.run and trained.run.moment == "best" else None
    if arguments.output:
        folder = arguments.output.expanduser().absolute()
        files = [folder / f"{name}.png" for name in pngs]
        require_harmless(files, [location], force=arguments.force)
        report["plots"] = _write(pngs, folder)
    elif run:
        report["plots"] = _write(pngs, run.path / PLOTS)
        write_text(run.path / EXPLANATION, to_json(report, 2) + "\n")
    if arguments.json:
        print(to_json(report, 2))
    else:
        _print(report)
    if plots := report["plots"]:
        say(f"Wrote {', '.join(file.name for file in plots)} to {readable_path(plots[0].parent)}.")
    else:
        say("For the plots, name a folder with --output.")
    if run and not arguments.output:
        _sync(run.sweep or run)
    return 0


def _explain_model(trained: "Trained", arguments: Namespace) -> tuple[Json, dict[str, "Figure"]]:
    from runner.analysis import explanation_plots
    from runner.analysis.error_analysis import analyse_errors
    from runner.analysis.importance import losses_from_shuffling, places_of_columns
    from runner.artifacts.predictions import predictions_of, rows_of
    from runner.artifacts.scoring import Evaluator

    evaluator = Evaluator.of(trained, trust=arguments.trust)
    split: Split = arguments.split or ("val" if evaluator.source.size("val") else "test")
    if not (arguments.split or evaluator.source.size(split)):
        raise ConfigError("The data has no held-out examples. Add --split train.")
    if split == "test" and not arguments.split:
        say("This model has no validation examples, so its test examples are used.")
    found = predictions_of(trained, split, evaluator)
    columns, errors = places_of_columns(trained.signature), analyse_errors(found, trained.signature)
    if not (columns or errors):
        raise ConfigError(
            "This model has no columns to shuffle, and gives neither one class nor a row of "
            "numbers for each example. Its run's own plots show how it errs."
        )
    scores, metric = found.scores(), arguments.metric.removeprefix(f"{split}/")
    if metric not in scores or not (mode := mode_of(metric)):
        known = [name for name in scores if mode_of(name)]
        raise ConfigError(f"--metric {metric} cannot be used here. {did_you_mean(metric, known)}")
    rows = np.sort(generator(0, "sample").permutation(len(found))[: arguments.examples])
    sample = rows_of(evaluator.source.batches(split, evaluator.batch_size), rows)
    objective = Objective(metric, mode)
    shuffles = losses_from_shuffling(
        sample, found.evaluation, trained.network, columns, objective, arguments.repeats
    )
    losses = dict(sorted(_with_progress(shuffles, len(columns)), key=lambda one: -one[1].mean()))
    report = {
        "format": _FORMAT,
        "split": split,
        "examples": len(found),
        "metrics": {f"{split}/{name}": value for name, value in scores.items()},
        "metric": f"{split}/{metric}",
        "importance": {name: float(each.mean()) for name, each in losses.items()},
        "importance_spread": {name: float(each.std()) for name, each in losses.items()},
        **(errors.summary() if errors else {}),
        "plots": [],
    }
    figures = {"importance": explanation_plots.importance(losses, metric)} if losses else {}
    figures |= explanation_plots.of_errors(errors) if errors else {}
    for figure in figures.values():
        figure.suptitle(f"{figure.get_suptitle()} ({split} split)")
    return report, figures


def _with_progress(columns: Iterable[tuple[str, Array]], total: int) -> list[tuple[str, Array]]:
    done, last_message = [], time.monotonic()
    for column in columns:
        done.append(column)
        if time.monotonic() - last_message > _SECONDS_BETWEEN_MESSAGES:
            say(f"{len(done):,} of {total:,} columns so far…")
            last_message = time.monotonic()
    return done


def _write(pngs: dict[str, bytes], folder: Path) -> list[Path]:
    files = {folder / f"{name}.png": png for name, png in pngs.items()}
    for file, png in files.items():
        with writing_to(file), replacing(file) as scratch:
            if not is_without_records(file.stem):
                scratch.touch(0o600)
            scratch.write_bytes(png)
    return list(files)


def _sync(folder: Folder) -> None:
    command = typed_command(folder, f"sync {shlex.quote(folder.ref)}")
    if folder.config().tree["tracking"]["mode"] != "live":
        say(f"Tracking is offline. To put the plots in MLflow: {command}")
        return
    from runner.tracking.mirror import Mirrors

    if problem := Mirrors().sync(folder, revive=False):
        warn(f"{problem} Nothing is lost. To catch up: {command}")


def _print(report: Json) -> None:
    metric = report["metric"]
    examples = format_count(report["examples"], f"{report['split']} example")
    print_result(f"{metric} is {number(report['metrics'][metric])} on {examples}.")
    spreads = report["importance_spread"]
    by_column = {
        name: {"worse by, when shuffled": mean, "±": spreads[name]}
        for name, mean in report["importance"].items()
    }
    if not by_column:
        print_result("Its inputs have no columns to shuffle.")
    _table("column", by_column)
    if "classes" in report:
        worst_first = sorted(report["classes"].items(), key=lambda one: one[1]["f1"] or 0)
        _table("class", dict(worst_first))
        calibration, trade = report["calibration"], report["precision_recall"]
        _table(f"{trade['of']} above", _by("threshold", trade["points"]))
        _table(f"probability of {calibration['of']}", _by("probability", calibration["bins"]))
        print_result(f"The expected calibration error is {number(calibration['error'], 2)}.")
    _table("residuals of", report.get("residuals", {}))


def _by(key: str, records: list[Json]) -> dict[str, Json]:
    return {number(one[key], 3): {k: v for k, v in one.items() if k != key} for one in records}


def _table(heading: str, rows: dict[str, Json]) -> None:
    shown = list(rows.items())[:_MOST_ROWS_PRINTED]
    cells = [
        [name, *(f"{x:,}" if isinstance(x, int) else number(x, 3) for x in row.values())]
        for name, row in shown
    ]
    if shown:
        print()
        print_table([heading, *(key.replace("_", " ") for key in shown[0][1])], cells)
    if len(rows) > len(shown):
        print_result(f"--json has the other {len(rows) - len(shown):,}.")

"""Show what differs between runs, and whether their scores differ by more than chance."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runner.analysis.comparison import (
    CONFIDENCE,
    Columns,
    Compared,
    Comparison,
    ConfidenceInterval,
    Jackknife,
)
from runner.artifacts.outputs import require_harmless
from runner.artifacts.references import InRun, best_run, find_folder
from runner.cli.commands.common import REF_HELP, add_json, open_trained, print_table, writing_to
from runner.config.objective import mode_of
from runner.config.overrides import plain
from runner.config.tree import ABSENT
from runner.errors import TrialrunError
from runner.utils.files import to_json, write_text
from runner.utils.terminal import number, print_result, readable_path, say

if TYPE_CHECKING:
    from runner.artifacts.predictions import Predictions

Tables = dict[str, tuple[list[str], list[list[str]]]]
"""Headings and rows, by title."""
Intervals = list[tuple[Compared, ConfidenceInterval]]

_LONGEST_CELL = 200
_DIGEST_LENGTH = 12


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("first", metavar="REF", help=f"{REF_HELP}. A sweep means its best trial")
    parser.add_argument("others", metavar="REF", nargs="+", help="the runs to set against it")
    parser.add_argument(
        "--output", type=Path, metavar="FILE", help="also write an HTML page, with the curves"
    )
    parser.add_argument(
        "--no-interval",
        action="store_true",
        help="do not load the models and score them again, which the intervals need",
    )
    parser.add_argument(
        "--trust", action="store_true", help="let a run name code that is not trialrun's"
    )
    add_json(parser)


def execute(arguments: Namespace) -> int:
    refs = [arguments.first, *arguments.others]
    folders = [find_folder(arguments.home, ref, trust=arguments.trust) for ref in refs]
    comparison = Comparison(list(map(best_run, folders)))
    if arguments.output:
        arguments.output = arguments.output.expanduser()
        require_harmless([arguments.output], map(best_run, folders))
    tables, notes = _tables(comparison), _what_is_the_same(comparison)
    if not arguments.json:  # Now, since the intervals take seconds.
        _print(tables, [edit.diff for edit in comparison.code], notes)
    intervals, remarks = ([], []) if arguments.no_interval else _intervals(comparison)
    more = _interval_table(comparison.runs[0], intervals)
    if arguments.json:
        print(to_json(_as_json(comparison, intervals, remarks), 2))
    else:
        _print(more, [], remarks)
    if arguments.output:
        with writing_to(arguments.output):
            write_text(arguments.output, _page(comparison, tables | more, [*notes, *remarks]))
        say(f"Wrote {readable_path(arguments.output.absolute())}.")
    return 0


def _intervals(comparison: Comparison) -> tuple[Intervals, list[str]]:
    """Each run against the first, with remarks on what they mean or why one is missing."""
    first, *others = comparison.runs
    in_blocks = any(run.config.tree["data"].get("time") for run in comparison.runs)
    intervals: Intervals = []
    remarks = []
    try:
        examples, reference = _score_run(first, in_blocks=in_blocks)
    except TrialrunError as error:
        return [], [f"There is no interval, since {first.label} cannot be scored. {error}"]
    for index, run in enumerate(others, 1):
        try:
            predictions, jackknife = _score_run(run, in_blocks=in_blocks)
        except TrialrunError as error:
            remarks.append(f"{run.label} has no interval, since it cannot be scored. {error}")
            continue
        if not predictions.has_same_examples(examples):
            remarks.append(
                f"{run.label} has no interval, since it was validated on other examples or targets "
                f"than {first.label}."
            )
            continue
        found = list(jackknife.minus(reference))
        if not comparison.has_same_loss(index):
            found = [interval for interval in found if not interval.metric.endswith("loss")]
            remarks.append(f"{run.label} has another loss than {first.label}: compare the metrics.")
        intervals += [(run, interval) for interval in found]
    if intervals:
        remarks.append(
            f"The intervals allow for chance in the {len(examples):,} validation examples, but not "
            "in the seeds. To compare two configs, sweep them with seed=0,1,2."
        )
    return intervals, remarks


def _score_run(run: Compared, *, in_blocks: bool) -> tuple["Predictions", Jackknife]:
    with open_trained(InRun(run.folder)) as trained:
        from runner.artifacts.predictions import predictions_of

        predictions = predictions_of(trained, "val")
        return predictions, Jackknife.of(predictions, in_blocks=in_blocks)


def _tables(comparison: Comparison) -> Tables:
    runs = comparison.runs
    labels = [run.label for run in runs]

    def rows(columns: Columns, as_text: Callable[[str, Any], str]) -> list[list[str]]:
        return [
            [key, *("-" if value is ABSENT else as_text(key, value) for value in values)]
            for key, values in columns.items()
        ]

    def as_read(key: str, value: Any) -> str:
        text = plain(value)
        if key in ("digest", "git commit"):
            return text[:_DIGEST_LENGTH]
        return text if len(text) <= _LONGEST_CELL else f"{text[:_LONGEST_CELL]}…"

    scores = [
        ["status", *(str(run.result.status) for run in runs)],
        ["best step", *(f"{number(run.result.best.step)} of {run.result.step:,}" for run in runs)],
        *rows(comparison.scores, lambda _, value: number(value)),
    ]
    tables = {
        "settings": (["setting", *labels], rows(comparison.settings, as_read)),
        "data": (["data", *labels], rows(comparison.data, as_read)),
        "versions": (["version", *labels], rows(comparison.versions, as_read)),
        "scores": (["best weights", *labels], scores),
    }
    return {title: table for title, table in tables.items() if table[1]}


def _what_is_the_same(comparison: Comparison) -> list[str]:
    parts = ("settings", "code", "data", "versions")
    same = [part for part in parts if not getattr(comparison, part)]
    return [f"No difference in: {', '.join(same)}."] if same else []


def _interval_table(first: Compared, intervals: Intervals) -> Tables:
    rows = [
        [
            run.label,
            f"val/{interval.metric}",
            number(interval.difference, 3, "+"),
            f"{number(interval.low, 3, '+')} to {number(interval.high, 3, '+')}",
            _verdict(run, interval),
        ]
        for run, interval in intervals
    ]
    headings = ["run", "metric", f"minus {first.label}", f"{CONFIDENCE:.0%} interval", "verdict"]
    return {"differences in the scores": (headings, rows)} if rows else {}


def _verdict(run: Compared, interval: ConfidenceInterval) -> str:
    metric, objective = f"val/{interval.metric}", run.result.objective
    mode = objective.mode if metric == objective.metric else mode_of(metric)
    if interval.covers_zero:
        return "within chance"
    if mode is None:
        return "higher" if interval.difference > 0 else "lower"
    return "better" if (interval.difference > 0) == (mode == "max") else "worse"


def _print(tables: Tables, diffs: Sequence[str], notes: Sequence[str]) -> None:
    for diff in diffs:
        print_result(f"{diff}\n")
    for headings, rows in tables.values():
        print_table(headings, rows)
        print()
    if notes:
        print_result("\n".join(notes))


def _as_json(comparison: Comparison, intervals: Intervals, remarks: list[str]) -> dict[str, Any]:
    def replace_absent(columns: Columns) -> Columns:
        return {
            key: [None if value is ABSENT else value for value in values]
            for key, values in columns.items()
        }

    return {
        "runs": [
            run.result.model_dump(include={"id", "name", "status", "step", "best"})
            | {"folder": run.folder.path}
            for run in comparison.runs
        ],
        "settings": replace_absent(comparison.settings),
        "code": list(map(vars, comparison.code)),
        "data": replace_absent(comparison.data),
        "versions": replace_absent(comparison.versions),
        "scores": replace_absent(comparison.scores),
        "intervals": [
            {"run": run.label} | vars(interval) | {"metric": f"val/{interval.metric}"}
            for run, interval in intervals
        ],
        "notes": remarks,
    }


def _page(comparison: Comparison, tables: Tables, notes: Sequence[str]) -> str:
    from runner.analysis.pages import Curves, overlay_curves, page
    from runner.utils.plots import house_style

    runs = comparison.runs
    lines = [(run.label, [Curves.of(run.folder, run.result.best.step)]) for run in runs]
    with house_style():
        return page(
            "comparison.html",
            title=" against ".join(run.label for run in runs),
            tables=tables,
            notes=notes,
            diffs=[edit.diff for edit in comparison.code],
            curves=overlay_curves(lines, runs[0].result.objective.metric),
        )

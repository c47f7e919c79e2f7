"""Ending one start of a sweep: its status, its result files and its summary."""

import csv
import io
import itertools
import math
import shlex
import statistics
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from runner.config.config import Config
from runner.config.dimensions import Choice, Dimension, is_number
from runner.config.given import only_given
from runner.config.overrides import plain
from runner.config.settings import SweepSettings
from runner.config.tree import Tree, assign, is_under, to_yaml
from runner.core.status import EXIT_DIVERGED, EXIT_FAILED, Status, Stop
from runner.run.announcements import STYLES, say_what_follows
from runner.store import journal
from runner.store.folder import LOG, PRESET, REPORT, TABLE, SweepFolder
from runner.store.home import typed_command
from runner.store.result import Result
from runner.store.scores import Scores, under
from runner.store.standings import Standing, Standings
from runner.sweep.budget import Budget
from runner.sweep.folds import has_added_folds
from runner.sweep.gain import describe
from runner.sweep.ranking import Leaderboard
from runner.sweep.space import FOLD, label_of
from runner.sweep.trial_table import Candidate, Trial, TrialTable
from runner.usercode import from_python
from runner.utils.files import write_text
from runner.utils.redaction import redact_values
from runner.utils.spreadsheets import escape_formula
from runner.utils.terminal import duration, format_count, number, readable_path, say, say_rows, show
from runner.workers.jobs import Train

_NOT_FOR_A_PRESET = ("id", "name", "home", "tracking", "choices", "pinned")

_ROWS = 10
# The share of a range, at either end, that counts as its edge.
_EDGE = 0.05


def trial_records(table: TrialTable) -> list[dict[str, Any]]:
    tested = dict.fromkeys(name for trial in table.trials for name in trial.tested)
    metrics = [objective.metric for objective in table.objectives]
    validated = {trial: _at_best_step(trial) for trial in table.trials}
    others = {name: None for scores in validated.values() for name in scores if name not in metrics}
    has_confirmations = table.count_confirmations()
    return [
        {
            "trial": trial.number,
            "status": str(trial.status),
            **{key: trial.candidate.settings.get(key) for key in table.plan.varied},
            **trial.repeat.settings,
            **({"confirms": trial.is_confirmation} if has_confirmations else {}),
            **dict(itertools.zip_longest(metrics, trial.scores)),
            **{name: validated[trial].get(name) for name in others},
            "best_step": trial.best_step,
            "step": trial.step,
            **{name: trial.tested.get(name) for name in tested},
            "weights_sha256": trial.weights_sha256,
            "reason": trial.reason,
        }
        for trial in table.trials
    ]


def _at_best_step(trial: Trial) -> Scores:
    return under("val", dict(journal.at(trial.folder.journal, trial.best_step)))


def trials_csv(table: TrialTable) -> str:
    records = redact_values(trial_records(table))
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerows(map(_cell, record) for record in records[:1])
    writer.writerows(map(_cell, record.values()) for record in records)
    return text.getvalue()


def _cell(value: Any) -> str:
    return "" if value is None else plain(escape_formula(value))


def preset(config: Config, ref: str) -> str:
    tree = only_given(config.tree)  # Or a default would replace what the user's code supplied.
    usage = "experiment=NAME"
    if script := config.settings.script:
        tree = _for_a_script(config)
        groups = [f"script.{group}={plain(option)}" for group, option in script.groups.items()]
        arguments = ["--", *script.args] if script.args else []
        usage = " ".join(shlex.join([script.file, usage, *groups, *arguments]).splitlines())
    chosen = [(group, option) for group, option in tree["choices"].items() if option]
    defaults = [{f"override /{group}": option} for group, option in chosen if group != "experiment"]
    settings = {key: value for key, value in tree.items() if key not in _NOT_FOR_A_PRESET}
    return (
        "# @package _global_\n"
        f"# The settings of {ref}. Copied to conf/experiment/NAME.yaml, they are {usage}.\n"
        + to_yaml({"defaults": defaults} | settings)
    )


def _for_a_script(config: Config) -> Tree:
    """Its own settings, and those of ours that applied. Any more would replace what it sets."""
    assert config.settings.script
    tree: Tree = {"choices": {}}
    for key, value in config.parameters().items():
        if not is_under(key, "script"):
            tree = assign(tree, f"choices.{key}" if key in config.tree["choices"] else key, value)
    own = config.settings.script.values
    return tree | {"script": {name: config.tree["script"][name] for name in own}}


def close(folder: SweepFolder, table: TrialTable, stop: Stop | None) -> Result:
    """Write the result files, and then the status. It is safe to repeat."""
    board = Leaderboard(table)
    stop = stop or _natural_end(table, has_winner=board.leader is not None)
    standing: dict[str, object] = {"best": {}, "winner": None, "metrics": {}, "baseline": None}
    for outdated in (PRESET, REPORT):
        (folder.path / outdated).unlink(missing_ok=True)
    write_text(folder.path / TABLE, trials_csv(table))
    _standings(board).write(folder)
    if winner := board.leader:
        trial, row = board.best_trial(winner), board.rows(1)[0]
        means = {f"best/{name}": mean for name, mean in row.mean.items() if mean is not None}
        metrics = _more_means(winner) | means | row.test
        _record_best(folder, metrics)
        config = trial.folder.config()
        if has_added_folds(table.plan):  # Or every later run would validate on the easiest one.
            config = config.with_values({"data.folds": None, FOLD: 0})
        write_text(folder.path / PRESET, preset(config, trial.folder.ref))
        standing = {
            "best": {"step": trial.best_step, "value": winner.mean()},
            "winner": {"trial": trial.number, "settings": winner.settings},
            "metrics": metrics,
            "baseline": trial.folder.result().baseline,
        }
    if stop.status is not Status.INTERRUPTED:  # Ctrl-C should not wait for charts.
        from runner.sweep.report import report

        write_text(
            folder.path / REPORT, report(board, folder.result(), summary_rows(folder, board))
        )
    return folder.end(stop, **table.progress(), **standing, gain=board.gain)


def _more_means(winner: Candidate) -> dict[str, float]:
    """Every validation metric at the best step, and the baseline's, as means over the seeds."""
    values = defaultdict(list)
    for trial in winner.successes:
        at_best = {f"best/{name}": value for name, value in _at_best_step(trial).items()}
        for name, value in (at_best | under("baseline", trial.folder.result().metrics)).items():
            if value is not None and math.isfinite(value):
                values[name].append(value)
    return {name: statistics.fmean(found) for name, found in values.items()}


def _standings(board: Leaderboard) -> Standings:
    def place(trial: Trial) -> tuple[bool, float]:
        return not trial.status.is_success, board.table.objective.cost(trial.scores[0])

    configs = [
        Standing(
            cells=board.cells(row),
            mean=config.mean(),
            spread=config.spread(),
            trials=[trial.number for trial in sorted(config.trials, key=place)],
        )
        for config, row in zip(board.ranked, board.rows(), strict=True)
    ]
    return Standings(headings=board.headings(), configs=configs, verdict=board.verdict())


def _natural_end(table: TrialTable, *, has_winner: bool) -> Stop:
    counts = table.counts()
    if paused := [trial for trial in table.trials if not trial.is_settled]:
        code = max(trial.exit_code for trial in paused)
        return Stop(f"{format_count(len(paused), 'trial')} paused", Status.PAUSED, code)
    if counts.keys() == {Status.DIVERGED}:
        return Stop("every trial diverged", Status.DIVERGED, EXIT_DIVERGED)
    # A grid of a script that logs nothing is run for what it prints and writes.
    is_unranked = "script" in table.plan.bases[0] and counts.keys() == {Status.FINISHED}
    if not (has_winner or is_unranked):
        return Stop("no trial gave a result", Status.FAILED, EXIT_FAILED)
    if failed := counts[Status.FAILED]:
        return Stop(f"{failed} of {len(table.trials)} trials failed", Status.FINISHED, EXIT_FAILED)
    return Stop("ran every trial", Status.FINISHED)


def _record_best(folder: SweepFolder, metrics: dict[str, float]) -> None:
    """The sweep's own journal gains a step whenever a start has changed its best."""
    entries = list(journal.read(folder.journal))
    if not entries or entries[-1].metrics != metrics:
        journal.Journal(folder.journal, len(entries)).append(len(entries), metrics)


def summary_rows(folder: SweepFolder, board: Leaderboard) -> dict[str, str]:
    counts = board.table.counts().items()
    rows = {"trials": ", ".join(f"{count} {status}" for status, count in counts)}
    if confirming := board.table.count_confirmations():
        rows["trials"] += f" ({confirming} of all these were to confirm the gain)"
    sweep = SweepSettings.model_validate(folder.config().value("sweep"))
    if sweep.budget:
        rows["budget"] = f"{Budget(board.table, sweep).spent:.1f} of {sweep.budget:g} trainings"
    if winner := board.leader:
        score = f"{board.table.objective.metric} {number(winner.mean())}"
        rows["best"] = f"{score} with {label_of(winner.settings)}" if winner.settings else score
        if tested := board.rows(1)[0].test.items():
            rows["test"] = ", ".join(
                f"{name.removeprefix('test/')} {number(value)}" for name, value in tested
            )
        if len(winner.successes) > 1:
            rows["best"] += f" (the mean of {len(winner.successes)} trials)"
            if tested:
                count = sum(bool(trial.tested) for trial in winner.successes)
                rows["test"] += f" (the mean of the best config's {format_count(count, 'trial')})"
        rows |= findings(board)
        if len(board.table.plan.folds) > 1:
            rows["model"] = (
                f"that of trial {board.best_trial(winner).number}, from one fold. The commands "
                "ensemble and refit make one from all the folds"
            )
        if reference := board.better_reference:
            rows["better"] = (
                f"your own config, as {reference.folder.ref}. Name that to use it, since best.yaml "
                "and the sweep's model are the best within the ranges"
            )
        if not from_python.is_live():  # Otherwise only the call can repeat it.
            ref = shlex.quote((reference or board.best_trial(winner)).folder.ref)
            rows["repeat"] = typed_command(folder, f"rerun {ref}")
    if silent := [one for one in board.table.trials if Train(one.folder.path).is_cancelled]:
        rows["hung"] = (
            f"{silent[0].folder.ref} did not stop when told to, and was ended. Its {LOG} shows "
            "where it was. sweep.trial_minutes ends such a trial sooner"
        )
    return rows


def say_closing(folder: SweepFolder, table: TrialTable, result: Result, seconds: float) -> None:
    board = Leaderboard(table)
    if table.trials:
        show(board.for_terminal(_ROWS))
    if verdict := board.verdict():
        say(verdict)
    is_clean = result.status is Status.FINISHED and not result.exit_code
    headline = f"{result.status.capitalize()} after {duration(seconds)}"
    say(headline if is_clean else f"{headline}: {result.reason}", f"bold {STYLES[result.status]}")
    report = folder.path / REPORT
    say_rows(**summary_rows(folder, board), folder=readable_path(folder.path))
    if report.exists():
        say_rows(report=readable_path(report))
    if failed := [trial.folder.path for trial in table.trials if trial.status is Status.FAILED]:
        say_rows(log=readable_path(failed[0] / LOG))
    remedy = "resume {} --retry-failed" if failed else None
    say_what_follows(folder, result, remedy)


def findings(board: Leaderboard) -> dict[str, str]:
    """Rows for the summary: the gain over the baseline, and ranges that may be too narrow."""
    edges = " ".join(_edges(board))
    rows = {"gain": describe(board.gain, board.table), "edge": edges, "unranked": _unranked(board)}
    return {label: text for label, text in rows.items() if text}


def _unranked(board: Leaderboard) -> str:
    metric = board.table.objective.metric
    others = [
        trial
        for trial in board.table.trials
        if trial.status.is_success and trial.objective and trial.objective.metric != metric
    ]
    return f"{format_count(len(others), 'trial')}, for lack of {metric}" if others else ""


def _edges(board: Leaderboard) -> Iterator[str]:
    if board.leader is None or board.gain.is_real is False:
        return
    if len({one.mean() for one in board.ranked} - {None}) < 2:  # Nothing points either way.
        return
    for key, value in board.leader.settings.items():
        axis = board.table.plan.axes[key]
        if end := _end_near(value, axis.dimension):
            is_limit = end == "low" and min(axis.dimension.bounds) == 0
            advice = "" if is_limit else ", so a better value may lie beyond"
            yield f"{label_of({key: value})} is at the {end} edge of {axis.text}{advice}."


def _end_near(value: Any, dimension: Dimension) -> str | None:
    bounds = dimension.bounds
    # Of two values, each is at an edge.
    if dimension.size < 3 or not all(map(is_number, [value, *bounds])):
        return None
    low, high = min(bounds), max(bounds)
    if low == high or not low <= value <= high:
        return None
    if isinstance(dimension, Choice):
        return {low: "low", high: "high"}.get(value)
    scale = math.log if dimension.log else float
    position = (scale(value) - scale(low)) / (scale(high) - scale(low))
    if position <= _EDGE:
        return "low"
    return "high" if position >= 1 - _EDGE else None

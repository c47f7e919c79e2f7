"""Telling the user how a run ended, and what to type next."""

import shlex

from runner.core.status import Status
from runner.store.folder import Folder
from runner.store.home import typed_command
from runner.store.result import Result
from runner.usercode import from_python
from runner.utils.terminal import duration, number, readable_path, say, say_rows, warn

STYLES = {
    Status.RUNNING: "cyan",
    Status.FINISHED: "green",
    Status.STOPPED_EARLY: "green",
    Status.PAUSED: "yellow",
    Status.PRUNED: "dim",
    Status.INTERRUPTED: "yellow",
    Status.DIVERGED: "red",
    Status.FAILED: "red",
}


def say_ending(folder: Folder, result: Result, seconds: float | None = None) -> None:
    where = "past" if result.status is Status.DIVERGED else "at"  # The bad step was never made.
    headline = f"{result.status.replace('_', ' ').capitalize()} {where} step {result.step:,}"
    if seconds is not None:
        headline += f" after {duration(seconds)}"
    if result.status is not Status.FINISHED:
        headline += f": {result.reason}"
    say(headline, f"bold {STYLES[result.status]}")
    say_rows(**score_rows(result))
    for index, line in enumerate(before_and_after(result)):
        say_rows(**{"" if index else "learner": line})
    say_rows(folder=readable_path(folder.path))
    if (baseline := result.baseline) and baseline.unbeaten:
        warn(
            f"the model does not beat the baseline, {baseline.name}, by more than chance on "
            f"{' or '.join(baseline.unbeaten)}. Check that the inputs can predict the target, and "
            "that the run is long enough to learn it."
        )
    say_what_follows(folder, result, "postmortem {}" if result.status is Status.DIVERGED else None)


def say_what_follows(folder: Folder, result: Result, remedy: str | None) -> None:
    """The commands for a run or a sweep that has ended. `remedy` has `{}` for its id."""
    commands = ["show {}", "ui"]
    if remedy or not result.status.is_final:
        commands.insert(0, remedy or "resume {}")
    say_next(folder, [command.format(shlex.quote(result.id)) for command in commands])


def say_edited(files: list[str]) -> None:
    """Tell the user that a resume uses the stored copy of these files."""
    if names := ", ".join(files):
        say(f"The run keeps its own copy of {names}. To take up your changes, use --current-code.")


def score_rows(result: Result) -> dict[str, str]:
    def beside(metric: str, *more: str) -> str:
        if not result.baseline or (key := f"baseline/{metric}") not in result.metrics:
            return ""
        return f" (baseline {', '.join([number(result.metrics[key]), *more])})"

    rows, metric = {}, result.objective.metric
    if result.best.value is not None:
        rows["best"] = f"{metric} {number(result.best.value)} at step {result.best.step:,}"
        rows["best"] += beside(metric, f"from {result.baseline.name}") if result.baseline else ""
    tested = [name for name in result.metrics if name.startswith("test/")]
    if tested and result.status.is_success:
        rows["test"] = ", ".join(
            f"{name.removeprefix('test/')} {number(result.metrics[name])}{beside(name)}"
            for name in tested
        )
    return rows


def before_and_after(result: Result) -> list[str]:
    """What a learner has made of its starting model."""
    metrics, lines = result.metrics, []
    if result.best.value is not None and (score := metrics.get(f"start/{result.objective.metric}")):
        change = f"{number(score)} → {number(result.best.value)}"
        gain = number(result.best.value - score, 2, "+")
        lines.append(f"{result.objective.metric} {change} ({gain})")
    for name, value in metrics.items():
        if value and name.startswith("model/") and (start := metrics.get(f"start/{name}")):
            lines.append(f"{name} {start:,.0f} → {value:,.0f} ({value / start:.1%})")
    return lines


def say_next(folder: Folder, commands: list[str]) -> None:
    for index, command in enumerate(commands):
        line = typed_command(folder, command)
        if from_python.is_live() and command == f"resume {shlex.quote(folder.ref)}":
            line = f"repeat the call with id={folder.ref}"
        say_rows(**{"" if index else "next": line})

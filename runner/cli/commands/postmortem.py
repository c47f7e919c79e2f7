"""Replay a diverged run to its bad step, and say what went wrong there."""

import shlex
from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from typing import TYPE_CHECKING

from rich.table import Table

from runner.cli.commands.common import add_json, add_ref, folder_of
from runner.core.status import Status
from runner.errors import ConfigError
from runner.store.folder import Folder, SweepFolder
from runner.store.home import typed_command
from runner.usercode import user_code
from runner.utils.files import to_json
from runner.utils.terminal import capture_noise, number, print_result, results, show

if TYPE_CHECKING:
    from runner.analysis.postmortem import Findings

_MOST_EXAMPLES = 20
_ORDINARY_RATE = 0.01


def add_arguments(parser: ArgumentParser) -> None:
    add_ref(parser)
    add_json(parser)


def execute(arguments: Namespace) -> int:
    folder = folder_of(arguments)
    if isinstance(folder, SweepFolder):
        raise ConfigError(
            f"{folder.ref} is a sweep. Name one of its trials, such as {folder.ref}/0."
        )
    if (status := folder.result().status) is not Status.DIVERGED:
        raise ConfigError(f"{folder.ref} has not diverged: its status is {status}. Try show.")
    if "script" in folder.config().tree:
        again = typed_command(folder, f"rerun {shlex.quote(folder.ref)} debug=numerics")
        raise ConfigError(f"A script cannot be replayed from outside, so to find the line: {again}")
    with capture_noise(), user_code.importable(folder.code):
        from runner.analysis.postmortem import examine

        findings = examine(folder)
    if arguments.json:
        lead_up = [entry._asdict() for entry in findings.lead_up]
        print(to_json(asdict(findings) | {"lead_up": lead_up}, 2))
    else:
        _print(folder, findings)
    return 0


def _print(folder: Folder, findings: "Findings") -> None:
    print(f"{folder.ref} diverged at step {findings.step}.\n")
    table = Table("step", "lr", "loss", "gradient norm", box=None, pad_edge=False)
    for step, *values in findings.lead_up:
        table.add_row(str(step), *map(number, values))
    show(table, results)
    if findings.has_own_step:
        print(
            "The model has its own train_step, so its gradients cannot be shown, and the loss is "
            "the one that it returns."
        )
    print_result(
        f"\nbatch  {_batch(findings)}\nlayer  {_layer(findings)}\ncause  {_cause(folder, findings)}"
    )


def _batch(findings: "Findings") -> str:
    parts = []
    for name, indices in findings.bad_examples.items():
        shown, rest = ", ".join(map(str, indices[:_MOST_EXAMPLES])), indices[_MOST_EXAMPLES:]
        noun = "examples" if len(indices) > 1 else "example"
        parts.append(f"the {name} of {noun} {shown}" + (f" and {len(rest)} more" if rest else ""))
    if not parts:
        return "all its values are finite"
    return f"NaN or infinity in {' and in '.join(parts)} (counted from 0)"


def _layer(findings: "Findings") -> str:
    if (culprit := findings.culprit) is None:
        return "none gave a value that was not finite"
    text = f"{culprit.layer} ({culprit.kind}) is the first whose {culprit.what} is not finite"
    if culprit.input_range:
        text += ". Its inputs were finite, from {} to {}".format(*map(number, culprit.input_range))
    return text


def _cause(folder: Folder, findings: "Findings") -> str:
    def rerun(change: str) -> str:
        return f"\n       {typed_command(folder, f'rerun {shlex.quote(folder.ref)} {change}')}"

    match findings.cause:
        case "data":
            return "The data. Fix or remove those examples."
        case "rate":
            weight = number(findings.largest_weight)
            text = f"The learning rate is too high: the largest weight blew up to {weight}."
            if findings.lr is None:
                return f"{text} Lower the rates of the model's optimizers."
            fix = ", warm it up, or set train.clip_norm"
            if findings.has_own_step:  # Its gradients cannot be clipped from outside.
                fix = " or warm it up"
            lower = min(findings.lr / 10, _ORDINARY_RATE)
            return f"{text} Lower the rate{fix}:{rerun(f'optimizer.lr={lower:.2g}')}"
        case "layer":
            return (
                "That layer. Look for a log, a root or a division that these inputs do not suit. "
                f"To find the line:{rerun('debug=numerics')}"
            )
        case "loss":
            return (
                "The loss or a regulariser, since the data and the layers are finite. Check that "
                "the targets are in the range that the task expects."
            )

"""Keeping what a model writes as it trains."""

from collections.abc import Callable
from pathlib import Path

from runner.core.hook import Hook, Report
from runner.utils.files import write_text
from runner.utils.terminal import say


def samples(sample: Callable[[int], str], folder: Path) -> Hook:
    """A file for each step, so that a replay just overwrites."""

    def hook(report: Report) -> None:
        folder.mkdir(exist_ok=True)
        write_text(folder / f"{report.step:08}.txt", text := sample(report.step))
        say("\n  | ".join([f"A sample at step {report.step:,}:", *text.splitlines()]))

    return hook

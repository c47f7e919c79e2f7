"""`train.export_to`: the export command, run once a run or a sweep has its best model."""

import subprocess
from pathlib import Path

from runner.artifacts.formats import format_of, require_free
from runner.config.settings import TrainSettings
from runner.errors import TrialrunError
from runner.store.folder import Folder
from runner.utils.environment import python_command
from runner.utils.terminal import say


def require_exportable(train: TrainSettings) -> None:
    if train.export_to:
        require_free(path := Path(train.export_to), train.export_format or format_of(path))


def export_if_asked(folder: Folder, train: TrainSettings) -> None:
    """In a new process, so that nothing of the training's strategy clings to the file."""
    if not (train.export_to and folder.result().status.is_success):
        return
    format = train.export_format or format_of(Path(train.export_to))
    words = ["export", str(folder.path), "--format", format, "--output", train.export_to]
    done = subprocess.run([*python_command("runner.cli"), *words], capture_output=True, text=True)
    if done.returncode:
        cause = done.stderr.strip().removeprefix("Error: ")
        raise TrialrunError(f"Training is complete and saved, but train.export_to failed. {cause}")
    say(f"{done.stderr}Exported to {done.stdout.rstrip()}")

"""The export formats, and `train.export_to`. Nothing here imports TensorFlow."""

import subprocess
from pathlib import Path
from typing import Literal

from runner.config.settings import TrainSettings
from runner.errors import ConfigError, TrialrunError
from runner.store.folder import Folder
from runner.utils.environment import python_command
from runner.utils.terminal import say

Format = Literal["keras", "saved_model", "litert", "litert_int8", "archive"]

SUFFIXES: dict[Format, str] = {
    "keras": ".keras",
    "litert": ".tflite",
    "litert_int8": ".tflite",
    "archive": ".tar.gz",
    "saved_model": "",
}


def format_of(output: Path) -> Format:
    name = output.name.lower().replace(".tgz", ".tar.gz")
    if output.suffix in (".h5", ".hdf5", ".onnx", ".pb", ".pt", ".zip"):
        raise ConfigError(
            f"No export ends in {output.suffix}. The formats are: {', '.join(SUFFIXES)}."
        )
    return next(format for format, suffix in SUFFIXES.items() if name.endswith(suffix))


def require_free(output: Path, format: Format) -> None:
    """Check that the export would replace nothing but an earlier export."""
    if format == "keras" and output.suffix != ".keras" and not output.is_dir():
        raise ConfigError(f"Keras loads only files that end in .keras. Try {output}.keras.")
    nearest = next(parent for parent in output.absolute().parents if parent.exists())
    if not nearest.is_dir():
        raise ConfigError(f"{output} cannot be written, since {nearest} is not a folder.")
    is_taken = output.is_file() or any(output.glob("*"))
    if format == "saved_model" and is_taken and not (output / "saved_model.pb").exists():
        raise ConfigError(f"{output} exists and is not a SavedModel. Name a new folder.")


def require_exportable(train: TrainSettings) -> None:
    if train.export_to:
        require_free(path := Path(train.export_to), train.export_format or format_of(path))


def export_if_asked(folder: Folder, train: TrainSettings) -> None:
    """Export in a new process, so that the file does not depend on the distribution strategy."""
    if not (train.export_to and folder.result().status.is_success):
        return
    format = train.export_format or format_of(Path(train.export_to))
    arguments = ["export", str(folder.path), "--format", format, "--output", train.export_to]
    done = subprocess.run(
        [*python_command("runner.cli"), *arguments], capture_output=True, text=True
    )
    if done.returncode:
        cause = done.stderr.strip().removeprefix("Error: ")
        raise TrialrunError(f"Training is complete and saved, but train.export_to failed. {cause}")
    say(f"{done.stderr}Exported to {done.stdout.rstrip()}")

"""The export formats, and `train.export_to`. Nothing here imports TensorFlow."""

import os
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Literal

from runner.artifacts.outputs import require_harmless
from runner.artifacts.references import Location
from runner.config.config import Config
from runner.config.settings import TrainSettings
from runner.errors import ConfigError, TrialrunError
from runner.store.folder import Folder
from runner.usercode import from_python
from runner.utils.environment import python_command
from runner.utils.terminal import say

Format = Literal["keras", "saved_model", "litert", "litert_int8", "archive"]

GRAPH_FILE = "saved_model.pb"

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


def require_free(output: Path, format: Format, *used: Location | Config) -> None:
    """Check that the export would replace nothing but an earlier export."""
    if format == "keras" and output.suffix != ".keras" and not output.is_dir():
        raise ConfigError(f"Keras loads only files that end in .keras. Try {output}.keras.")
    nearest = next(parent for parent in output.absolute().parents if parent.exists())
    if not nearest.is_dir():
        raise ConfigError(f"{output} cannot be written, since {nearest} is not a folder.")
    if format != "saved_model":
        return require_harmless([output], used)
    # An export that was killed while it replaced another has its variables, but no graph.
    own = [output / GRAPH_FILE, output / "variables/variables.index"]
    if (output.is_file() or any(output.glob("[!.]*"))) and not any(map(Path.exists, own)):
        raise ConfigError(f"{output} exists and is not a SavedModel. Name a new folder.")
    return require_harmless(own, used)


def require_exportable(config: Config) -> None:
    train = config.settings.train
    if train.export_to:
        path = Path(train.export_to)
        require_free(path, train.export_format or format_of(path), config)


def export_if_asked(folder: Folder, train: TrainSettings) -> None:
    """Export in a new process, so that the file does not depend on the distribution strategy."""
    if not (train.export_to and folder.result().status.is_success):
        return
    format = train.export_format or format_of(Path(train.export_to))
    arguments = ["export", str(folder.path), "--format", format, "--output", train.export_to]
    objects = b""
    with suppress(ConfigError):  # Most exports need none of them, and the others say so.
        objects = from_python.pack_objects()
    command = [*python_command("runner.cli.export_main"), *arguments]
    done = subprocess.run(command, input=objects, capture_output=True)
    out, err = os.fsdecode(done.stdout), os.fsdecode(done.stderr)
    if done.returncode:
        cause = err.strip().removeprefix("Error: ")
        raise TrialrunError(f"Training is complete and saved, but train.export_to failed. {cause}")
    say(f"{err}Exported to {out.rstrip()}")

"""The formats of an export, and where one may be written. Nothing here imports TensorFlow."""

from pathlib import Path
from typing import Literal

from runner.errors import ConfigError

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
    """An export replaces an earlier one, and nothing else."""
    if format == "keras" and output.suffix != ".keras" and not output.is_dir():
        raise ConfigError(f"Keras loads only files that end in .keras. Try {output}.keras.")
    nearest = next(place for place in output.absolute().parents if place.exists())
    if not nearest.is_dir():
        raise ConfigError(f"{output} cannot be written, since {nearest} is not a folder.")
    is_taken = output.is_file() or any(output.glob("*"))
    if format == "saved_model" and is_taken and not (output / "saved_model.pb").exists():
        raise ConfigError(f"{output} exists and is not a SavedModel. Name a new folder.")

"""Exporting a trained model, and measuring the export's score, size and latency."""

import itertools
import statistics
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import keras
import numpy as np

from runner.artifacts import networks, packages
from runner.artifacts.formats import SUFFIXES, Format, require_free
from runner.artifacts.litert import convert
from runner.artifacts.loading import Trained, load
from runner.artifacts.references import archive_name
from runner.artifacts.saving import write_folder, write_saved_model, write_signed_keras
from runner.artifacts.scoring import Evaluator
from runner.artifacts.signature import accepted_shape
from runner.core.source import Split
from runner.errors import ConfigError, WeightsError
from runner.nn.keras_internals import all_layers
from runner.serving.signature import Signature
from runner.store.folder import MODEL, SAVED_MODEL, SIGNATURE
from runner.utils.files import replacing
from runner.utils.terminal import warn

_CALIBRATION_EXAMPLES = 512
_SECONDS_OF_TIMING = 0.5
_LITERT_LENGTH = 1024  # For a model of any length, since LiteRT converts it at a fixed one.


@dataclass(frozen=True)
class Exported:
    output: Path
    format: Format
    bytes: int
    latency_ms: float
    """The time to predict one example."""
    metric: str | None = None
    before: float | None = None
    after: float | None = None


def export(trained: Trained, format: Format, output: Path, *, trust: bool = False) -> Exported:
    """Export the model. `output` is replaced only after the export has been loaded and scored."""
    if (model := trained.model) is None:
        raise WeightsError("Only a run, or a file of Keras's own layers, can be exported again.")
    require_free(output, format)
    try:
        evaluator = Evaluator.of(trained, trust=trust)
    except ConfigError as error:
        if format == "litert_int8":
            raise ConfigError(f"int8 is calibrated on the training data. {error}") from error
        evaluator = None
        warn(f"the export cannot be scored. {error}")
    with replacing(output) as scratch:
        _write(model, trained.signature, format, scratch, evaluator)
        again = _loaded_again(scratch, format, trained, model)
        size = sum(
            path.stat().st_size for path in (scratch, *scratch.glob("**/*")) if path.is_file()
        )
        change = _change(evaluator, trained, again) if evaluator else ()
        return Exported(output, format, size, _latency(again), *change)


def destination(trained: Trained, format: Format, asked: Path | None) -> Path:
    """The export's path. Given a folder or nothing, the file gets its default name."""
    if asked is None:
        return Path(_default_name(trained, format))
    is_folder = asked.is_dir() or (format == "archive" and not asked.name.endswith((".gz", ".tgz")))
    return (
        asked / _default_name(trained, format) if is_folder and format != "saved_model" else asked
    )


def _default_name(trained: Trained, format: Format) -> str:
    stored = trained.folder.config().tree if trained.folder else trained.signature.settings
    choices = stored.get("choices", {})
    if format == "archive":
        return archive_name(choices.get("model", "model"), choices.get("data", "data"))
    variant = "_int8" if format == "litert_int8" else ""
    return f"{choices.get('model', 'model')}{variant}{SUFFIXES[format]}"


def _write(
    model: keras.Model,
    signature: Signature,
    format: Format,
    output: Path,
    evaluator: Evaluator | None,
) -> None:
    if format == "keras":
        return write_signed_keras(model, signature, output)
    if format == "saved_model":
        return write_saved_model(model, signature, output)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        if format == "archive":
            (scratch / SIGNATURE).write_text(signature.to_json(), "utf-8")
            write_folder(model, signature, scratch)
            return packages.pack(scratch, output)
        shape = _litert_shape(model, signature)
        write_saved_model(model, signature, scratch / SAVED_MODEL, shape)
        calibration = (
            _calibration(evaluator, shape, scratch)
            if evaluator and format == "litert_int8"
            else None
        )
        convert(scratch / SAVED_MODEL, output, calibration)
        return packages.sign(output, signature)


def _litert_shape(model: keras.Model, signature: Signature) -> list[int | None]:
    if None in (shape := accepted_shape(signature)):
        return [1, *(size or _LITERT_LENGTH for size in shape)]
    is_recurrent = any(isinstance(layer, keras.layers.RNN) for layer in all_layers(model))
    return [1 if is_recurrent else None, *shape]


def _calibration(evaluator: Evaluator, shape: list[int | None], folder: Path) -> Path:
    stream = evaluator.source.stream(step=0, batch_size=evaluator.batch_size, seed=0)
    inputs = stream.take(-(-_CALIBRATION_EXAMPLES // evaluator.batch_size))["inputs"]
    whole = inputs.size // (size := int(np.prod(np.array(shape[1:])))) * size
    np.save(file := folder / "calibration.npy", inputs.ravel()[:whole].reshape([-1, *shape[1:]]))
    return file


def _loaded_again(file: Path, format: Format, original: Trained, model: keras.Model) -> Trained:
    if format != "keras":
        return load(file)
    with tempfile.TemporaryDirectory() as scratch:  # Keras goes by the name of the file.
        (link := Path(scratch, MODEL)).symlink_to(file.absolute())
        return Trained.of_keras(original.signature, networks.load_with_classes_of(model, link))


def _change(evaluator: Evaluator, before: Trained, after: Trained) -> tuple[str, float, float]:
    split: Split = "val" if evaluator.source.size("val") else "train"
    old, new = evaluator.score(before, split), evaluator.score(after, split)
    name = evaluator.objective.metric.removeprefix("val/")
    name = name if name in old else "loss"
    return f"{split}/{name}", old[name], new[name]


def _latency(trained: Trained) -> float:
    example = np.zeros((1, *trained.signature.input_shape), trained.signature.inputs["dtype"])
    trained.network(example)
    times = [time.perf_counter()]
    while times[-1] - times[0] < _SECONDS_OF_TIMING:
        trained.network(example)
        times.append(time.perf_counter())
    return 1000 * statistics.median(later - earlier for earlier, later in itertools.pairwise(times))

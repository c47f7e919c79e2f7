"""Exporting a trained model, and measuring the export's score, size and latency."""

import itertools
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from runner.artifacts import networks, packages
from runner.artifacts.formats import GRAPH_FILE, SUFFIXES, Format
from runner.artifacts.keras_files import is_loadable_with_classes
from runner.artifacts.litert import convert
from runner.artifacts.loading import Trained, load
from runner.artifacts.references import archive_name
from runner.artifacts.saving import (
    is_recurrent,
    write_folder,
    write_saved_model,
    write_signed_keras,
)
from runner.artifacts.scoring import Evaluator
from runner.artifacts.signature import input_specs, one_example_specs, with_sizes_as_trained
from runner.artifacts.storable import keras_problem
from runner.core.batch import Nested, flatten, nest
from runner.core.source import source_extras
from runner.errors import ConfigError, TrialrunError, WeightsError
from runner.nn.keras_internals import all_layers
from runner.serving.signature import Signature
from runner.store import migrate, outgoing
from runner.store.folder import HELD_OUT, MODEL, SAVED_MODEL, SIGNATURE, Folder
from runner.utils.files import replacing, replacing_files
from runner.utils.terminal import warn

_CALIBRATION_EXAMPLES = 512
_SECONDS_OF_TIMING = 0.5
_TIMED_LENGTH = 32  # For an input of any length, where the data is not at hand.


@dataclass(frozen=True)
class Exported:
    output: Path
    format: Format
    bytes: int
    latency_ms: float | None
    """The time to predict one example. None for a model that cannot be called here."""
    metric: str | None = None
    before: float | None = None
    after: float | None = None


def export(
    trained: Trained, format: Format, output: Path, *, data: Path | None = None, trust: bool = False
) -> Exported:
    """Export the model. `output` is replaced only after the export has been loaded and scored.

    `data` takes the place of the run's own, for scoring and for calibration.
    """
    _require_possible(trained, format)
    try:
        evaluator = Evaluator.of(trained, other=data, trust=trust)
    except (ConfigError, WeightsError) as error:
        if data:
            raise
        if format == "litert_int8":
            raise ConfigError(f"int8 is calibrated on the training data. {error}") from error
        evaluator = None
        warn(f"the export cannot be scored. {error}")
    is_folder = format == "saved_model" and output.is_dir()
    with replacing_files(output, last=GRAPH_FILE) if is_folder else replacing(output) as scratch:
        _write(trained, format, scratch, evaluator)
        if format == "keras":
            with tempfile.TemporaryDirectory() as folder:
                shutil.move(outgoing.screen_model(scratch, Path(folder)), scratch)
        is_copy = format == "keras" and trained.model is None
        again = None if is_copy else _loaded_again(scratch, format, trained)
        size = sum(
            path.stat().st_size for path in (scratch, *scratch.glob("**/*")) if path.is_file()
        )
        if again is None or not trained.signature.output_fields:
            return Exported(output, format, size, None)
        change = _change(evaluator, trained, again) if evaluator else ()
        return Exported(output, format, size, _latency(again, evaluator), *change)


def _require_possible(trained: Trained, format: Format) -> None:
    signature, model = trained.signature, trained.model
    if not signature.output_fields and format not in ("archive", "keras"):
        raise ConfigError(
            f"This model has no call that takes its data's inputs, so it cannot be {format}. Use "
            "--format archive, or save its parts from trialrun.load(...).network."
        )
    stored = _stored_files(trained)
    if model is None and not stored:
        raise WeightsError("Only a run, or a file of Keras's own layers, can be exported again.")
    can_copy = format == "keras" and stored and is_loadable_with_classes(stored / MODEL)
    if model is None and format == "keras" and not can_copy:
        raise ConfigError(
            f"This run's code cannot build its model, which {format} needs. Use --format archive "
            "or --format saved_model."
        )
    if model and format == "keras" and (problem := keras_problem(model)):
        raise ConfigError(
            f"Keras cannot load this model again: {problem}. Use --format archive or --format "
            "saved_model."
        )
    if format.startswith("litert"):
        takes_text = any(field["dtype"] == "string" for field in signature.input_fields.values())
        layers = all_layers(model) if model else ()
        if takes_text or any(hasattr(layer, "get_vocabulary") for layer in layers):
            raise ConfigError("LiteRT cannot hold text or vocabularies. Use --format saved_model.")


def _stored_files(trained: Trained) -> Path | None:
    """The folder of a run whose files predict by themselves."""
    return trained.run.folder.path if trained.run and trained.run.is_stored else None


def destination(trained: Trained, format: Format, asked: Path | None) -> Path:
    """The export's path. Given a folder or nothing, the file gets its default name."""
    if asked is None:
        output = Path(_default_name(trained, format))
        if os.path.lexists(output) and not _is_export_of(trained, output):
            raise ConfigError(
                f"{output} exists, and is not known to be an export of this run. Choose another "
                f"path with --output, or replace it with --output {output}."
            )
        return output
    is_folder = asked.is_dir() or (format == "archive" and not asked.name.endswith((".gz", ".tgz")))
    return (
        asked / _default_name(trained, format) if is_folder and format != "saved_model" else asked
    )


def _is_export_of(trained: Trained, path: Path) -> bool:
    with suppress(TrialrunError, OSError):
        found: Signature | None
        if packages.kind_of(path) == "archive":
            found = migrate.signature(
                (packages.unpack_to_cache(path) / SIGNATURE).read_bytes(), path
            )
        else:
            found = packages.signature_in(path)
        if found and trained.folder:
            return found.settings.get("run") == trained.folder.provenance().uuid
    return False


def _default_name(trained: Trained, format: Format) -> str:
    stored = trained.folder.config().tree if trained.folder else trained.signature.settings
    choices = stored.get("choices", {})
    if format == "archive":
        return archive_name(choices.get("model", "model"), choices.get("data", "data"))
    variant = "_int8" if format == "litert_int8" else ""
    return f"{choices.get('model', 'model')}{variant}{SUFFIXES[format]}"


def _write(trained: Trained, format: Format, output: Path, evaluator: Evaluator | None) -> None:
    model, signature = trained.model, trained.signature
    if trained.folder:
        run = {"run": trained.folder.provenance().uuid}
        signature = replace(signature, settings=signature.settings | run)
    if format.startswith("litert"):
        calibrating = evaluator if format == "litert_int8" else None
        return _write_litert(trained, signature, output, calibrating)
    if (stored := _stored_files(trained)) and (model is None or not signature.output_fields):
        return _copy(stored, format, output)
    assert model
    if format == "keras":
        return write_signed_keras(model, signature, output)
    if format == "saved_model":
        return write_saved_model(model, signature, output)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        (scratch / SIGNATURE).write_text(signature.to_json(), "utf-8")
        write_folder(model, signature, scratch)
        if (codes := trained.split_codes) is not None:
            Folder(scratch).write_split_codes(codes)
        return packages.pack(scratch, output)


def _write_litert(
    trained: Trained, signature: Signature, output: Path, calibrating: Evaluator | None
) -> None:
    """Without the user's classes, it is converted from the run's SavedModel."""
    model, stored = trained.model, _stored_files(trained)
    loaded = tf.saved_model.load(str(stored / SAVED_MODEL)) if stored and not model else None
    takes_one = is_recurrent(model) if model else hasattr(loaded, "serve_one")
    if calibrating or takes_one:
        signature = with_sizes_as_trained(signature)
    takes_one |= bool(signature.encoding.get("any_length"))
    specs = one_example_specs(signature) if takes_one else input_specs(signature)
    with tempfile.TemporaryDirectory() as name:
        saved = Path(name, SAVED_MODEL)
        if loaded:
            endpoint = getattr(loaded, "serve_one", loaded.serve)
            serve = tf.function(lambda inputs: endpoint(inputs), autograph=False)
            tf.saved_model.save(loaded, str(saved), serve.get_concrete_function(specs))
        else:
            with _in_float32(model):
                write_saved_model(model, signature, saved, specs)
        calibration = _calibration(calibrating, specs, Path(name)) if calibrating else None
        convert(saved, output, calibration)
    packages.sign(output, signature)


@contextmanager
def _in_float32(model: keras.Model) -> Iterator[None]:
    """A script's model keeps its mixed precision, for which LiteRT has no kernels."""
    policies = ((layer, layer.dtype_policy) for layer in (model, *all_layers(model)))
    mixed = [(layer, policy) for layer, policy in policies if policy.name.startswith("mixed")]
    for layer, _ in mixed:
        layer.dtype_policy = "float32"
    try:
        yield
    finally:
        for layer, policy in mixed:
            layer.dtype_policy = policy


def _copy(run: Path, format: Format, output: Path) -> None:
    if format == "archive":
        packages.pack(run, output, only=(MODEL, SAVED_MODEL, SIGNATURE, HELD_OUT))
    elif format == "keras":
        shutil.copyfile(run / MODEL, output)
    else:
        shutil.copytree(run / SAVED_MODEL, output)


def _calibration(evaluator: Evaluator, specs: Nested, folder: Path) -> Path:
    """Training examples, each input under the name that it has in the SavedModel."""
    source, wanted = evaluator.source, flatten("inputs", specs)
    rows = source_extras(source).batch_size or evaluator.batch_size
    count = -(-_CALIBRATION_EXAMPLES // rows)
    taken: dict[str, Any]
    if source.size("train"):
        taken = source.stream(step=0, batch_size=rows, seed=0).take(count)
    else:  # Spread over the file, which may be sorted by class.
        every = max(1, source.size("test") // _CALIBRATION_EXAMPLES)
        batches = source.batches("test", rows * every)
        spread = [{key: batch[key][::every] for key in wanted} for batch in batches]
        taken = {key: [batch[key] for batch in spread] for key in wanted}
    arrays: dict[str, Any] = {}
    for key, spec in wanted.items():
        if not spec.shape[1:].is_fully_defined():
            raise ConfigError("int8 needs inputs of a fixed length. Use --format litert.")
        values = np.concatenate([batch.ravel() for batch in taken[key]])
        size = spec.shape[1:].num_elements()
        whole = values.size // size * size
        arrays[spec.name] = values[:whole].reshape([-1, *spec.shape[1:]])
    file = folder / "calibration.npz"
    np.savez(file, **arrays)
    return file


def _loaded_again(file: Path, format: Format, original: Trained) -> Trained:
    if format != "keras":
        return load(file)
    assert original.model
    with tempfile.TemporaryDirectory() as scratch:  # Keras goes by the name of the file.
        link = Path(scratch, MODEL)
        link.symlink_to(file.absolute())
        model = networks.load_with_classes_of(original.model, link)
        return Trained.of_keras(original.signature, model)


def _change(evaluator: Evaluator, before: Trained, after: Trained) -> tuple[Any, ...]:
    """The objective's name, and its value before and after. A model's own step takes no export."""
    if evaluator.task is None:
        return ()
    split = evaluator.first_of("val", "train")
    old, new = (evaluator.score(form, split, by_outputs=True) for form in (before, after))
    name = evaluator.objective.metric.removeprefix("val/")
    name = name if name in old else "loss"
    return f"{split}/{name}", old[name], new[name]


def _example(signature: Signature, evaluator: Evaluator | None) -> Nested:
    if evaluator:
        batch = next(evaluator.source.batches(evaluator.first_of("train"), 1))
        return nest({key: values[:1] for key, values in batch.items()}, "inputs")
    arrays: dict[str, Any] = {}
    for key, field in with_sizes_as_trained(signature).input_fields.items():
        shape = [1, *(size or _TIMED_LENGTH for size in field["shape"])]
        is_text = field["dtype"] == "string"
        arrays[key] = np.full(shape, b"a", object) if is_text else np.ones(shape, field["dtype"])
    return nest(arrays, "inputs")


def _latency(trained: Trained, evaluator: Evaluator | None) -> float:
    example = _example(trained.signature, evaluator)
    trained.network(example)
    times = [time.perf_counter()]
    while times[-1] - times[0] < _SECONDS_OF_TIMING:
        trained.network(example)
        times.append(time.perf_counter())
    return 1000 * statistics.median(later - earlier for earlier, later in itertools.pairwise(times))

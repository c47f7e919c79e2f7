"""Writing a network in Keras's format or as a SavedModel, and measuring its size."""

import io
import re
import tempfile
import zipfile
from pathlib import Path
from typing import IO

import keras
import numpy as np
import tensorflow as tf

from runner.artifacts.networks import needs_code
from runner.artifacts.packages import sign
from runner.artifacts.raw_endpoint import raw_endpoint
from runner.artifacts.signature import accepted_shape
from runner.config.objective import MODEL_SIZES
from runner.core.spec import Spec
from runner.nn.flops import flops
from runner.serving.signature import Signature
from runner.store.folder import MODEL, SAVED_MODEL
from runner.utils.files import replacing


def write_folder(model: keras.Model, signature: Signature, folder: Path) -> None:
    """Write a run's model files. One that needs the user's code also gets a SavedModel."""
    with replacing(folder / MODEL) as scratch:
        write_signed_keras(model, signature, scratch)
        if needs_code(scratch):
            with replacing(folder / SAVED_MODEL) as saved:
                write_saved_model(model, signature, saved)


def write_signed_keras(model: keras.Model, signature: Signature, file: Path) -> None:
    learner = signature.settings.get("choices", {}).get("learner", "plain")
    write_keras(model, file, tightly=learner != "plain")
    sign(file, signature)


def write_keras(model: keras.Model, output: Path | IO[bytes], *, tightly: bool) -> None:
    """Write a compressed `.keras` file. `tightly` uses bzip2, which suits repeated values."""
    method, level = (zipfile.ZIP_BZIP2, 9) if tightly else (zipfile.ZIP_DEFLATED, 1)
    # The date and the addresses of shared objects would make equal models differ in size.
    normalizers = {"metadata.json": _undated, "config.json": _renumbered}
    with tempfile.TemporaryDirectory() as scratch:
        keras.saving.save_model(model, plain := Path(scratch, MODEL))
        with zipfile.ZipFile(plain) as source, zipfile.ZipFile(output, "w") as packed:
            for name in source.namelist():
                content = normalizers.get(name, bytes)(source.read(name))
                packed.writestr(zipfile.ZipInfo(name), content, method, level)


def _undated(metadata: bytes) -> bytes:
    return re.sub(rb'(?<="date_saved": ")[^"]*', b"", metadata)


def _renumbered(config: bytes) -> bytes:
    numbers: dict[bytes, int] = {}
    return re.sub(
        rb'(?<="shared_object_id": )\d+',
        lambda found: b"%d" % numbers.setdefault(found[0], len(numbers) + 1),
        config,
    )


def write_saved_model(
    model: keras.Model, signature: Signature, folder: Path, shape: list[int | None] | None = None
) -> None:
    """Write a SavedModel. `serve` takes tensors and, for a table, `raw` takes its columns."""
    example = accepted_shape(signature)
    inputs = tf.TensorSpec(shape or [None, *example], signature.inputs["dtype"], "inputs")

    def serve(inputs: tf.Tensor) -> tf.Tensor:
        return model(inputs, training=False)

    archive = keras.export.ExportArchive()
    archive.track(model)
    archive.add_endpoint("serve", serve, [inputs])
    if signature.encoding["kind"] == "table" and shape is None:
        archive.add_endpoint("raw", *raw_endpoint(serve, signature))
    archive.write_out(str(folder), verbose=False)
    sign(folder, signature)


def measures(model: keras.Model, spec: Spec, file_size: int | None = None) -> dict[str, float]:
    """The model's size metrics. `file_size` defaults to that of a tightly compressed file."""
    if file_size is None:
        write_keras(model, file := io.BytesIO(), tightly=True)
        file_size = len(file.getvalue())
    nonzero = sum(np.count_nonzero(array) for array in model.get_weights())
    values = model.count_params(), nonzero, flops(model, spec), file_size
    return dict(zip(MODEL_SIZES, map(float, values), strict=True))

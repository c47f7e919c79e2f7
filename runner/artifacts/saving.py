"""Writing a model's files, and measuring its size."""

import hashlib
import io
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from runner.artifacts.keras_files import note_code, write_keras
from runner.artifacts.networks import in_one_line, needs_code
from runner.artifacts.packages import sign
from runner.artifacts.signature import as_signed, input_specs, one_example_specs
from runner.artifacts.storable import keras_problem
from runner.config.objective import MODEL_SIZES
from runner.core.batch import Nested, is_composite
from runner.core.spec import Spec
from runner.core.workload import load_declared
from runner.errors import ConfigError
from runner.nn.flops import flops
from runner.nn.keras_internals import all_layers
from runner.nn.rnn_state import restoring, state_variables, stateful_layers
from runner.nn.variables import values_of
from runner.serving.endpoints import named_outputs, widen_floats
from runner.serving.signature import Signature
from runner.store.folder import MODEL, SAVED_MODEL
from runner.utils.files import replacing
from runner.utils.terminal import warn


def write_folder(model: keras.Model, signature: Signature, folder: Path) -> None:
    """Write a run's model files. If `model.keras` does not load by itself, a SavedModel does."""
    with replacing(folder / MODEL) as scratch:
        write_signed_keras(model, signature, scratch)
        if needs_code(scratch) and signature.output_fields:
            try:
                with replacing(folder / SAVED_MODEL) as saved:
                    write_saved_model(model, signature, saved, for_litert=is_recurrent(model))
            except ConfigError as error:  # A finished training is worth more than this file.
                warn(f"only the weights are stored, so predicting needs the run's code. {error}")


def write_signed_keras(model: keras.Model, signature: Signature, file: Path) -> None:
    tightly = signature.settings.get("choices", {}).get("learner", "plain") != "plain"
    write_keras(model, file, tightly=tightly, only_weights=bool(keras_problem(model)))
    sign(file, signature)
    if needs_code(file):
        note_code(model, file)


def write_saved_model(
    model: keras.Model,
    signature: Signature,
    folder: Path,
    specs: Nested = None,
    *,
    for_litert: bool = False,
) -> None:
    """`serve` takes the model's inputs, or these `specs`. A workload may add `raw`.

    `for_litert` adds `serve_one`, from which it can be converted without the model's code.
    """
    called = as_signed(model, signature)

    def serve(inputs: Nested) -> Nested:
        return named_outputs(widen_floats(called(inputs, training=False)), signature)

    try:
        with _without_cudnn(list(all_layers(model))), restoring(state_variables(model)):
            for rnn in stateful_layers(model):  # It starts afresh, as from a Keras file.
                rnn.reset_state()
            archive = keras.export.ExportArchive()
            tracked = [model]
            if any(map(is_composite, signature.input_fields)):
                # Keras would trace each model that it is given with dense tensors.
                layers = (layer for layer in all_layers(model) if layer.built)
                tracked = [layer for layer in layers if not isinstance(layer, keras.Model)]
            for layer in tracked:
                archive.track(layer)
            # Keras itself would take no spec of a ragged or a sparse tensor.
            taken = [specs or input_specs(signature)]
            archive.add_endpoint("serve", tf.function(serve, taken, autograph=False))
            if for_litert:
                one = [one_example_specs(signature)]
                archive.add_endpoint("serve_one", tf.function(serve, one, autograph=False))
            raw_endpoint = load_declared("endpoints", signature.encoding["kind"])
            if raw_endpoint and signature.gives_one_array and specs is None:
                archive.add_endpoint("raw", *raw_endpoint(serve, signature))
            archive.write_out(str(folder), verbose=False)
    except (AssertionError, TypeError, ValueError, NotImplementedError, AttributeError) as error:
        raise ConfigError(
            f"TensorFlow cannot make a SavedModel of this model: {in_one_line(error)}."
        ) from error
    sign(folder, signature)


def is_recurrent(model: keras.Model) -> bool:
    return any(isinstance(layer, keras.layers.RNN) for layer in all_layers(model))


@contextmanager
def _without_cudnn(layers: Sequence[keras.Layer]) -> Iterator[None]:
    """Where a GPU is visible, Keras would trace a kernel that no CPU can run."""
    chosen = [(layer, layer.use_cudnn) for layer in layers if hasattr(layer, "use_cudnn")]
    for layer, _ in chosen:
        layer.use_cudnn = False
    try:
        yield
    finally:
        for layer, choice in chosen:
            layer.use_cudnn = choice


def weights_digest(model: keras.Model) -> str:
    digest = hashlib.sha256()
    for values in values_of(model.weights):
        digest.update(values.tobytes())
    return digest.hexdigest()


def measures(model: keras.Model, spec: Spec, file_size: int | None = None) -> dict[str, float]:
    """The model's size metrics. `file_size` defaults to that of a tightly compressed file."""
    if file_size is None:
        file = io.BytesIO()
        write_keras(model, file, tightly=True)
        file_size = len(file.getvalue())
    weights, operations = model.get_weights(), None
    # A model without `call`, or with inputs of free length, has no count of operations.
    with suppress(Exception), _without_cudnn(list(all_layers(model))):
        operations = flops(model, spec)
    parameters = sum(math.prod(array.shape) for array in weights)
    values = parameters, sum(map(np.count_nonzero, weights)), operations, file_size
    sizes = zip(MODEL_SIZES, values, strict=True)
    return {name: float(value) for name, value in sizes if value is not None}

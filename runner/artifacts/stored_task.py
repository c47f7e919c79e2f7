"""The loss and metrics that a stored model was compiled with, as a task."""

from typing import Any

import keras
import tensorflow as tf

from runner.artifacts.loading import Trained
from runner.artifacts.networks import is_stock
from runner.artifacts.signature import as_signed
from runner.config.settings import Target
from runner.core.batch import Nested, flatten, nest
from runner.core.task import Task
from runner.errors import ConfigError, TrialrunError
from runner.factory.network import building, new_model
from runner.factory.task import make_task
from runner.utils.terminal import warn


def rebuild_model(trained: Trained) -> keras.Model:
    """The model as its function makes and compiles it."""
    try:
        return trained.rebuilt
    except TrialrunError as error:
        raise ConfigError(
            f"The model's loss, a metric or its test_step is not Keras's own. {error}"
        ) from error


def load_compiled_task(trained: Trained, node: Target, batch_size: int) -> Task:
    """It needs none of the user's code if the loss and the metrics are Keras's own."""
    stored = trained.signature.settings.get("compiled")
    if stored is None or not is_stock(stored):
        model = compiled = rebuild_model(trained)
        assert trained.folder
        config = trained.folder.config()
        # Neither a learner's copy nor an average is compiled.
        if (settings := config.settings).choices["learner"] != "plain" or config.is_ensemble:
            with building(settings.seed, "float32"):
                compiled = new_model(settings, trained.first_spec)
    else:
        model, compiled = trained.model or _StandIn(trained), keras.Model()
        if stored:
            compiled.compile(None, **keras.saving.deserialize_keras_object(stored))
    if not isinstance(model, _StandIn):
        model = as_signed(model, trained.signature)
    return make_task(node, trained.spec, model, batch_size=batch_size, original=compiled)


class _StandIn(keras.Model):  # type: ignore[misc]
    """A Keras model around a SavedModel or a LiteRT file, which give only outputs."""

    def __init__(self, trained: Trained) -> None:
        super().__init__()
        warn("this file keeps no masks and no losses of layers, so its scores leave those out.")
        self._network = lambda *arrays: _flat_outputs(trained, arrays)
        self._signature = trained.signature
        if len(fields := trained.signature.output_fields) > 1:
            self.output_names = [field["name"] for field in fields.values()]
        self.built = True

    def call(self, inputs: Nested) -> Nested:
        given, fields = flatten("inputs", inputs), self._signature.output_fields
        arrays = [given[key] for key in self._signature.input_fields]
        dtypes = [tf.as_dtype(field["dtype"]) for field in fields.values()]
        found = tf.nest.flatten(tf.numpy_function(self._network, arrays, dtypes, stateful=False))
        outputs = {
            key: tf.ensure_shape(tensor, [arrays[0].shape[0], *field["shape"]])
            for (key, field), tensor in zip(fields.items(), found, strict=True)
        }
        return nest(outputs, "outputs")


def _flat_outputs(trained: Trained, arrays: tuple[Any, ...]) -> list[Any]:
    inputs = nest(dict(zip(trained.signature.input_fields, arrays, strict=True)), "inputs")
    outputs = flatten("outputs", trained.network(inputs))
    return [outputs[key] for key in trained.signature.output_fields]

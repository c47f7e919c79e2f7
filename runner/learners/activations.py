"""Quantizing the outputs of a model's ReLUs, with a Keras op that is saved with the model."""

from typing import Any

import keras
import numpy as np

from runner.core.batch import nest
from runner.errors import ConfigError
from runner.learners.graphs import calls_in, functional
from runner.learners.learner import Sample
from runner.nn.graphs import network_of

_SETTING = "learner.activation_bits"
_RELUS = (keras.activations.relu, keras.activations.relu6)
_PERCENTILE = 99.99
_UNTRAINED_CEILING = 6.0  # As in ReLU6. A network that starts from scratch learns to fit under it.


def _is_relu(operation: keras.Operation) -> bool:
    if type(operation) is keras.layers.ReLU:
        return not operation.negative_slope
    return getattr(operation, "activation", None) in _RELUS


def ceilings(model: keras.Model, sample: Sample) -> dict[str, float]:
    """For each ReLU, the largest value to keep."""
    model = functional(model, _SETTING)
    outputs = {
        call.operation.name: call.outputs[0] for call in calls_in(model) if _is_relu(call.operation)
    }
    if not outputs:
        raise ConfigError(f"{_SETTING} finds no ReLU outside of nested models. Leave it out.")
    if not sample.is_trained:
        return dict.fromkeys(outputs, _UNTRAINED_CEILING)
    highest = [
        keras.ops.quantile(keras.ops.cast(tensor, "float32"), _PERCENTILE / 100)
        for tensor in outputs.values()
    ]
    probe = keras.Model(model.input, keras.ops.stack(highest))
    measure = network_of(probe, probe.weights)
    found = np.max([measure(nest(batch, "inputs")) for batch in sample.batches], axis=0)
    return {
        name: float(f"{ceiling:.4g}") or 1.0 for name, ceiling in zip(outputs, found, strict=True)
    }


def rounding(model: keras.Model, ceilings: dict[str, float], bits: int) -> keras.Model:
    def call(operation: keras.Operation, *arguments: Any, **options: Any) -> Any:
        outputs = operation(*arguments, **options)
        if (ceiling := ceilings.get(operation.name)) is None:
            return outputs
        return keras.quantizers.fake_quant_with_min_max_vars(outputs, 0.0, ceiling, bits)

    return keras.models.clone_model(
        functional(model, _SETTING), clone_function=lambda layer: layer, call_function=call
    )

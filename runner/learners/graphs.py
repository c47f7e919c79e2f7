"""Walking through a model's graph of layers."""

from collections.abc import Iterator

import keras

from runner.errors import ConfigError
from runner.nn.flops import Call
from runner.nn.keras_internals import graph_calls


def functional(model: keras.Model, setting: str) -> keras.Model:
    if isinstance(model, keras.Sequential):
        return keras.Model(model.inputs[0], model.outputs[0], name=model.name)
    if not isinstance(model, keras.Function):
        raise ConfigError(
            f"{setting} rebuilds the model from its graph of layers, which a subclassed model "
            "lacks. Write it as keras.Model(inputs, outputs), or try learner=prune."
        )
    return model


def calls_in(model: keras.Model) -> Iterator[Call]:
    """The model's calls, from its input to its output."""
    return map(Call._make, graph_calls(model))

"""What can be learned about a model by tracing it, however it is written."""

from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from runner.core.batch import Nested, flatten
from runner.core.spec import Field, Spec
from runner.core.task import OutputActivation
from runner.nn.graphs import input_specs
from runner.nn.variables import in_float32

_ACTIVATIONS_BY_OP: dict[str, OutputActivation] = {
    "Softmax": "softmax",
    "Sigmoid": "sigmoid",
    "Relu": "rectifier",
    "Softplus": "rectifier",
    "Exp": "rectifier",
}
_RESHAPING_OPS = ("Identity", "Cast", "Reshape", "Squeeze", "ExpandDims")


@dataclass(frozen=True)
class Probe:
    fields: dict[str, Field]
    """Each output for one example, by a key such as `outputs` or `outputs/price`."""
    endings: dict[str, OutputActivation]
    """The activation that each output ends in."""
    adds_losses: bool
    """Whether the model calls `add_loss`, or has a regulariser."""
    rows: int | None
    """The batch size, if the model can only be traced for a known one."""


def probe(model: keras.Model, spec: Spec, batch_size: int) -> Probe:
    """This also builds whatever layers are not built yet."""
    try:
        return _trace(model, input_specs(spec), None)
    except (TypeError, ValueError):
        return _trace(model, input_specs(spec, batch_size), batch_size)


def find_output_activation(model: keras.Model, shape: Any, dtype: str) -> OutputActivation:
    """The activation that a model with one input and one output ends in."""
    return _trace(model, tf.TensorSpec([2, *shape], dtype), 2).endings.get("outputs")


def _trace(model: keras.Model, specs: Nested, rows: int | None) -> Probe:
    found = []

    def run(inputs: Nested) -> None:
        outputs = flatten("outputs", model(inputs, training=False))
        fields = {
            key: Field(tuple(tensor.shape[1:] if tensor.shape.rank else ()), tensor.dtype.name)
            for key, tensor in in_float32(outputs).items()
        }
        endings = {key: _find_activation(tensor) for key, tensor in outputs.items()}
        found.append(Probe(fields, endings, bool(model.losses), rows))

    tf.function(run, autograph=False).get_concrete_function(specs)
    return found[-1]


def _find_activation(tensor: tf.Tensor) -> OutputActivation:
    op = getattr(tensor, "op", None)
    while op and op.type in _RESHAPING_OPS:
        op = op.inputs[0].op
    return _ACTIVATIONS_BY_OP.get(op.type) if op else None

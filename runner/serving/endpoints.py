"""Between a model's nested outputs and a SavedModel's: one tensor, or a flat dictionary."""

from runner.core.batch import Nested, flatten, nest
from runner.serving.signature import Signature, endpoint_names


def widen_floats(outputs: Nested) -> Nested:
    """Tensors of real numbers as float32, whatever the precision that the model computes in."""
    import tensorflow as tf

    return tf.nest.map_structure(
        lambda tensor: tf.cast(tensor, tf.float32) if tensor.dtype.is_floating else tensor, outputs
    )


def named_outputs(outputs: Nested, signature: Signature) -> Nested:
    flat = flatten("outputs", outputs)
    if "outputs" in flat:
        return outputs
    return {name: flat[key] for key, name in endpoint_names(signature.output_fields).items()}


def nested_outputs(named: Nested, signature: Signature) -> Nested:
    names = endpoint_names(signature.output_fields)
    if "outputs" in names:
        return named
    return nest({key: named[name] for key, name in names.items()}, "outputs")

"""A SavedModel's `raw` endpoint: a table's columns in and predictions out, all in the graph."""

import re
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from runner.serving.columns import Column
from runner.serving.signature import Signature


def raw_endpoint(
    serve: Callable[[tf.Tensor], tf.Tensor], signature: Signature
) -> tuple[Callable[..., Any], list[Any]]:
    """For servers without Python. A gap is NaN or empty text, and a date is its days since 1970."""
    columns = [Column(**each) for each in signature.encoding["columns"]]
    names = [re.sub(r"\W+", "_", each.name, flags=re.ASCII).strip("_").lower() for each in columns]
    names = [
        name if name[:1].isalpha() and names.count(name) == 1 else f"column_{place}"
        for place, name in enumerate(names)
    ]

    def raw(given: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        parts = [
            _encoded(each, given[name][:, None]) for name, each in zip(names, columns, strict=True)
        ]
        return _decoded(serve(tf.concat(parts, 1)), signature)

    specs = {
        name: tf.TensorSpec([None], tf.string if each.kind == "category" else tf.float64, name)
        for name, each in zip(names, columns, strict=True)
    }
    return raw, [specs]


def _encoded(column: Column, values: tf.Tensor) -> tf.Tensor:
    if column.kind == "category":
        is_gap, encoded = values == "", values == tf.constant(column.categories)
    else:
        is_gap = tf.math.is_nan(values)
        encoded = tf.where(is_gap, tf.zeros_like(values), (values - column.mean) / column.scale)
    return tf.concat(
        [tf.cast(each, tf.float32) for each in (encoded, is_gap)[: 1 + column.has_gaps]], 1
    )


def _decoded(outputs: tf.Tensor, signature: Signature) -> dict[str, tf.Tensor]:
    decoding = signature.decoding
    if decoding["kind"] == "value":
        return {"prediction": outputs * decoding["scale"] + decoding["mean"]}
    if decoding["kind"] not in ("class", "labels"):
        return {"outputs": outputs}
    is_independent = decoding["kind"] == "labels" or outputs.shape[-1] == 1
    if decoding["from_logits"]:
        outputs = tf.sigmoid(outputs) if is_independent else tf.nn.softmax(outputs)
    if decoding["kind"] == "labels":
        return {"probabilities": outputs}
    probs = tf.concat([1 - outputs, outputs], 1) if is_independent else outputs
    return {
        "prediction": tf.gather(signature.classes, tf.argmax(probs, 1)),
        "probabilities": probs / tf.reduce_sum(probs, 1, keepdims=True),
    }

"""A SavedModel's `raw` endpoint: a table's columns in and predictions out, all in the graph."""

import re
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from runner.serving import spellings
from runner.serving.columns import MISSING, UNSEEN, Column
from runner.serving.schema import Field
from runner.serving.signature import Signature
from runner.serving.table_inputs import TableEncoding
from runner.serving.tables import Reading
from runner.tasks.regression import in_own_units


def raw_endpoint(
    serve: Callable[[tf.Tensor], tf.Tensor], signature: Signature
) -> tuple[Callable[..., Any], list[Any]]:
    """For servers without Python. A missing number is NaN, and a date is its days since 1970."""
    model = TableEncoding.of(signature.encoding)
    names = [re.sub(r"\W+", "_", c.name, flags=re.ASCII).strip("_").lower() for c in model.columns]
    columns = {
        name if name[:1].isalpha() and names.count(name) == 1 else f"column_{index}": column
        for index, (name, column) in enumerate(zip(names, model.columns, strict=True))
    }

    def raw(given: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        parts = [
            _encoded(given[name], column, model.schema[column.name], model.trained)
            for name, column in columns.items()
        ]
        return _decoded(serve(tf.concat(parts, 1)), signature)

    specs = {
        name: tf.TensorSpec([None], tf.string if column.kind == "category" else tf.float64, name)
        for name, column in columns.items()
    }
    return raw, [specs]


def _encoded(values: tf.Tensor, column: Column, field: Field, reading: Reading) -> tf.Tensor:
    if column.kind == "category":
        if reading.rules == 1:
            exact = {name: index for index, name in enumerate(column.categories)}
            indices = _looked_up(values, exact | {"": MISSING}, UNSEEN)
        else:
            indices = _indices(values, column, field, reading)
        is_missing, encoded = indices == MISSING, tf.one_hot(indices, len(column.categories))
    else:
        is_missing = tf.math.is_nan(values)
        for marker in spellings.numbers_in(reading.missing) if reading.rules > 1 else ():
            is_missing |= values == tf.constant(marker, tf.float64)
        scaled = (values - column.mean) / column.scale
        encoded = tf.where(is_missing, tf.zeros_like(values), scaled)[:, None]
    parts = [encoded, is_missing[:, None]] if column.has_gaps else [encoded]
    return tf.concat([tf.cast(part, tf.float32) for part in parts], 1)


def _indices(values: tf.Tensor, column: Column, field: Field, reading: Reading) -> tf.Tensor:
    """What the schema and `Column.indices` do with a cell. Each lookup overrules the one before."""
    values = tf.strings.strip(tf.strings.regex_replace(values, r"[\s\pZ]+", " "))
    lower = tf.strings.lower(values, "utf-8")
    if field.declared:
        key = tf.where((lower == "true") | (lower == "false"), lower, values)
    else:
        key = tf.strings.regex_replace(lower, r"\.+$", "")
    for pattern, replacement in spellings.NUMBER_KEY:
        key = tf.strings.regex_replace(key, pattern, replacement)
    indices = _looked_up(key, column.spellings(field, reading.rules), UNSEEN)
    exact = {name: index for index, name in enumerate(column.categories)}
    indices = _looked_up(values, dict.fromkeys(spellings.PANDAS_MISSING, MISSING) | exact, indices)
    if field.booleans:
        usual = {word: field.booleans[truth] for word, truth in spellings.BOOLEANS.items()}
        indices = _looked_up(lower, {w: exact.get(n, UNSEEN) for w, n in usual.items()}, indices)
    words = [*([""] if field.declared else sorted(spellings.MISSING)), *reading.missing]
    indices = _looked_up(lower, {spellings.cleaned(w).lower(): MISSING for w in words}, indices)
    return _looked_up(values, {word: exact[word] for word in field.keep if word in exact}, indices)


def _looked_up(texts: tf.Tensor, indices: dict[str, int], otherwise: Any) -> tf.Tensor:
    if not indices:
        return otherwise
    matches = texts[:, None] == tf.constant(list(indices))
    found = tf.gather(list(indices.values()), tf.argmax(matches, 1))
    return tf.where(tf.reduce_any(matches, 1), found, otherwise)


def _decoded(outputs: tf.Tensor, signature: Signature) -> dict[str, tf.Tensor]:
    decoding = signature.decoding
    if decoding["kind"] == "value":
        return {"prediction": in_own_units(outputs, decoding)}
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

"""A SavedModel's `raw` endpoint: a table's columns in and predictions out, all in the graph.

Arrow cannot run in a graph, so strings are read here with TensorFlow's ops, by the same patterns
and vocabularies. From there on, the code that encodes and decodes arrays runs on tensors.
"""

import re
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import tensorflow as tf

from runner.core.batch import Nested
from runner.serving import outputs
from runner.serving.cells import cleaned
from runner.serving.signature import Signature
from runner.workloads.tables import embedded, spellings
from runner.workloads.tables.columns import MISSING, UNSEEN, Column
from runner.workloads.tables.embedded import EmbeddedColumn
from runner.workloads.tables.inputs import TableEncoding
from runner.workloads.tables.raw_text import looked_up, normalised, single_spaced, term_indices
from runner.workloads.tables.schema import Field
from runner.workloads.tables.table import Reading

_CODED = ("category", "text")
# The `xp` of the encoders and decoders: TensorFlow's ops under NumPy's names.
_TF = SimpleNamespace(
    argmax=tf.argmax,
    asarray=lambda values: values,  # An operator converts them to its tensor's type.
    astype=tf.cast,
    concatenate=tf.concat,
    exp=tf.exp,
    isnan=tf.math.is_nan,
    logaddexp=lambda a, b: a + tf.nn.softplus(b - a),
    max=tf.reduce_max,
    maximum=tf.maximum,
    minimum=tf.minimum,
    searchsorted=tf.searchsorted,
    sqrt=tf.sqrt,
    stack=tf.stack,
    sum=tf.reduce_sum,
    take=tf.gather,
    where=tf.where,
)


def raw_endpoint(
    serve: Callable[[Nested], tf.Tensor], signature: Signature
) -> tuple[Callable[..., Any], list[Any]]:
    """For servers without Python. A missing number is NaN, and a date is its days since 1970."""
    views = [TableEncoding.of(view.encoding) for view in signature.views or [signature]]
    read = {column.name: column for view in views for column in view.columns}.values()
    names = [re.sub(r"\W+", "_", c.name, flags=re.ASCII).strip("_").lower() for c in read]
    columns = {
        name if name[:1].isalpha() and names.count(name) == 1 else f"column_{index}": column
        for index, (name, column) in enumerate(zip(names, read, strict=True))
    }

    def raw(given: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        values = {column.name: given[name] for name, column in columns.items()}
        inputs = tuple(_encode(values, view) for view in views)
        return _decoded(serve(inputs if len(views) > 1 else inputs[0]), signature)

    specs = {
        name: tf.TensorSpec([None], tf.string if column.kind in _CODED else tf.float64, name)
        for name, column in columns.items()
    }
    return raw, [specs]


def _encode(given: dict[str, tf.Tensor], model: TableEncoding) -> Nested:
    values = {
        column.name: _read(given[column.name], column, model.schema[column.name], model.trained)
        for column in model.columns
    }
    if model.embedded:
        return embedded.embed(model.embedded, values, _TF) | _text_inputs(model.embedded, values)
    return tf.concat([_one_hot(values[column.name], column) for column in model.columns], 1)


def _one_hot(values: tf.Tensor, column: Column) -> tf.Tensor:
    inputs = tf.one_hot(column.hot_position(values, 0, _TF), column.width)
    if column.kind == "category":
        return inputs
    numbers = tf.cast(column.standardise(values, _TF), tf.float32)
    return tf.concat([numbers[:, None], inputs[:, 1:]], 1)


def _text_inputs(
    columns: Sequence[EmbeddedColumn], values: dict[str, tf.Tensor]
) -> dict[str, tf.Tensor]:
    bags = []
    for column, start in zip(columns, embedded.first_terms(columns).tolist(), strict=False):
        if column.kind == "text":
            found, idf = values[column.name], np.array(column.idf, np.float32)
            bags.append(embedded.weigh_terms(tf.maximum(found, 0), found >= 0, idf, start, _TF))
    if not bags:
        return {}
    indices, weights = zip(*bags, strict=True)
    return {"terms": tf.concat(indices, 1), "term_weights": tf.concat(weights, 1)}


def _read(values: tf.Tensor, column: Column, field: Field, reading: Reading) -> tf.Tensor:
    """A column as numbers with NaN where missing, or as the indices of its categories or terms."""
    if column.kind not in _CODED:
        for marker in [*spellings.numbers_in(reading.missing), np.inf, -np.inf]:
            values = tf.where(values == np.float64(marker), np.float64("nan"), values)
        return values
    if not isinstance(column, EmbeddedColumn):
        return _indices(values, column, field, reading)
    values = normalised(values)
    if column.kind == "category":
        return _indices(values, column, field, reading)
    blanks = dict.fromkeys(_missing_words(field, reading), "")
    return term_indices(looked_up(tf.strings.lower(values, "utf-8"), blanks, values), column)


def _missing_words(field: Field, reading: Reading) -> list[str]:
    words = [*([""] if field.declared else sorted(spellings.MISSING)), *reading.missing]
    return [cleaned(word).lower() for word in words]


def _indices(values: tf.Tensor, column: Column, field: Field, reading: Reading) -> tf.Tensor:
    """What the schema and `Column.look_up` do with a cell. Each lookup overrules the one before."""
    values = single_spaced(values)
    lower = tf.strings.lower(values, "utf-8")
    if field.declared:
        key = tf.where((lower == "true") | (lower == "false"), lower, values)
    else:
        key = tf.strings.regex_replace(lower, r"\.+$", "")
    for pattern, replacement in spellings.NUMBER_KEY:
        key = tf.strings.regex_replace(key, pattern, replacement)
    exact = column.exact_indices
    indices = looked_up(values, exact, looked_up(key, column.loose_indices(field), UNSEEN))
    booleans = {word: exact.get(name, UNSEEN) for word, name in field.usual_booleans.items()}
    indices = looked_up(lower, booleans, indices)
    indices = looked_up(lower, dict.fromkeys(_missing_words(field, reading), MISSING), indices)
    return looked_up(
        values, {word: exact[word] for word in field.keep if word in column.categories}, indices
    )


def _decoded(found: tf.Tensor, signature: Signature) -> dict[str, tf.Tensor]:
    decoding = signature.decoding
    if decoding["kind"] == "value":
        return {"prediction": outputs.values(found, decoding, _TF)}
    if decoding["kind"] not in ("class", "labels"):
        return {"outputs": found}
    probs = outputs.probabilities(found, decoding, _TF)
    if decoding["kind"] == "class":
        best = tf.argmax(outputs.decisions(probs, decoding, _TF), 1)
        return {"prediction": tf.gather(signature.classes, best), "probabilities": probs}
    if "threshold" in decoding:
        return {"prediction": outputs.decisions(probs, decoding, _TF), "probabilities": probs}
    return {"probabilities": probs}

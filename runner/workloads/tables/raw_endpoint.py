"""A SavedModel's `raw` endpoint: a table's columns in and predictions out, all in the graph."""

import math
import re
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from runner.core.batch import Nested
from runner.serving.signature import Signature
from runner.tasks.regression import in_own_units
from runner.workloads.tables import embedded, spellings
from runner.workloads.tables.columns import MISSING, UNSEEN, Column
from runner.workloads.tables.embedded import EmbeddedColumn
from runner.workloads.tables.inputs import TableEncoding
from runner.workloads.tables.raw_text import bags, looked_up, normalised, single_spaced
from runner.workloads.tables.schema import Field
from runner.workloads.tables.table import Reading

_CODED = ("category", "text")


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
        inputs = tuple((_embedded if view.embedded else _one_hot)(values, view) for view in views)
        return _decoded(serve(inputs if len(views) > 1 else inputs[0]), signature)

    specs = {
        name: tf.TensorSpec([None], tf.string if column.kind in _CODED else tf.float64, name)
        for name, column in columns.items()
    }
    return raw, [specs]


def _one_hot(given: dict[str, tf.Tensor], model: TableEncoding) -> tf.Tensor:
    """What `columns.Encoded` gives."""
    parts = [
        _encoded(given[column.name], column, model.schema[column.name], model.trained)
        for column in model.columns
    ]
    return tf.concat(parts, 1)


def _encoded(values: tf.Tensor, column: Column, field: Field, reading: Reading) -> tf.Tensor:
    if column.kind == "category":
        indices = _indices(values, column, field, reading)
        is_missing, encoded = indices == MISSING, tf.one_hot(indices, len(column.categories))
    else:
        is_missing = _is_missing(values, reading)
        scaled = (values - column.mean) / column.scale
        encoded = tf.where(is_missing, tf.zeros_like(values), scaled)[:, None]
    parts = [encoded, is_missing[:, None]] if column.has_gaps else [encoded]
    return tf.concat([tf.cast(part, tf.float32) for part in parts], 1)


def _is_missing(numbers: tf.Tensor, reading: Reading) -> tf.Tensor:
    is_missing = tf.math.is_nan(numbers)
    for marker in spellings.numbers_in(reading.missing):
        is_missing |= numbers == tf.constant(marker, tf.float64)
    return is_missing


def _embedded(given: dict[str, tf.Tensor], model: TableEncoding) -> dict[str, tf.Tensor]:
    """What `embedded.Embedded` gives."""
    columns, reading = model.embedded, model.trained
    numbers, codes, texts = [], [], []
    for column, start in zip(columns, embedded.first_terms(columns).tolist(), strict=False):
        values, field = given[column.name], model.schema[column.name]
        if column.kind == "text":
            values = normalised(values)
            blanks = dict.fromkeys(_missing_words(field, reading), "")
            texts.append(
                bags(looked_up(tf.strings.lower(values, "utf-8"), blanks, values), column, start)
            )
        elif column.kind == "category":
            indices = _indices(normalised(values), column, field, reading)
            is_own = (indices >= 0) & (indices < len(column.categories) - column.rare)
            codes.append(_code(column, indices, is_own, indices == MISSING))
        else:
            is_missing = _is_missing(values, reading)
            values = tf.where(is_missing, tf.constant(column.median, tf.float64), values)
            numbers.append(tf.cast(column.scaled(values), tf.float32))
            codes += _codes_of_numbers(values, is_missing, column)
    inputs = {"numbers": tf.stack(numbers, 1)} if numbers else {}
    if codes:
        inputs["codes"] = tf.stack(codes, 1) + embedded.first_codes(columns)[:-1].tolist()
    if texts:
        terms, weights = zip(*texts, strict=True)
        inputs |= {"terms": tf.concat(terms, 1), "term_weights": tf.concat(weights, 1)}
    return inputs


def _codes_of_numbers(
    values: tf.Tensor, is_missing: tf.Tensor, column: EmbeddedColumn
) -> Iterator[tf.Tensor]:
    if column.has_own_code:
        common = tf.constant([*column.common, math.inf], tf.float64)
        indices = tf.searchsorted(common, values)
        is_own = (tf.gather(common, indices) == values) & ~is_missing
        yield _code(column, indices, is_own, is_missing)
    parts = embedded.calendar_parts(values) if column.calendar else {}
    for name in column.calendar:
        yield _code(column, tf.cast(parts[name], tf.int32), ~is_missing, is_missing)


def _code(
    column: Column, indices: tf.Tensor, is_own: tf.Tensor, is_missing: tf.Tensor
) -> tf.Tensor:
    others = tf.where(is_missing & column.has_gaps, embedded.MISSING_CODE, embedded.OTHER_CODE)
    return tf.where(is_own, embedded.FIRST_CODE + indices, others)


def _missing_words(field: Field, reading: Reading) -> list[str]:
    words = [*([""] if field.declared else sorted(spellings.MISSING)), *reading.missing]
    return [spellings.cleaned(word).lower() for word in words]


def _indices(values: tf.Tensor, column: Column, field: Field, reading: Reading) -> tf.Tensor:
    """What the schema and `Column.indices` do with a cell. Each lookup overrules the one before."""
    values = single_spaced(values)
    lower = tf.strings.lower(values, "utf-8")
    if field.declared:
        key = tf.where((lower == "true") | (lower == "false"), lower, values)
    else:
        key = tf.strings.regex_replace(lower, r"\.+$", "")
    for pattern, replacement in spellings.NUMBER_KEY:
        key = tf.strings.regex_replace(key, pattern, replacement)
    indices = looked_up(key, column.spellings(field), UNSEEN)
    exact = {name: index for index, name in enumerate(column.categories)}
    indices = looked_up(values, dict.fromkeys(spellings.PANDAS_MISSING, MISSING) | exact, indices)
    if field.booleans:
        usual = {word: field.booleans[truth] for word, truth in spellings.BOOLEANS.items()}
        indices = looked_up(lower, {w: exact.get(n, UNSEEN) for w, n in usual.items()}, indices)
    indices = looked_up(lower, dict.fromkeys(_missing_words(field, reading), MISSING), indices)
    return looked_up(values, {word: exact[word] for word in field.keep if word in exact}, indices)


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
        labels = {"prediction": outputs > decoding["threshold"]} if "threshold" in decoding else {}
        return labels | {"probabilities": outputs}
    probs = tf.concat([1 - outputs, outputs], 1) if is_independent else outputs
    ranks = probs = probs / tf.reduce_sum(probs, 1, keepdims=True)
    if "threshold" in decoding:
        is_its_class = tf.range(probs.shape[1]) == decoding["threshold_class"]
        ranks = tf.where(is_its_class, tf.where(probs > decoding["threshold"], 2.0, -1.0), probs)
    return {"prediction": tf.gather(signature.classes, tf.argmax(ranks, 1)), "probabilities": probs}

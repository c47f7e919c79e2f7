"""A SavedModel's `raw` endpoint: a table's columns in and predictions out, all in the graph.

Arrow cannot run in a graph, so strings are read here with TensorFlow's ops, by the same patterns
and vocabularies. From there on, the code that encodes and decodes arrays runs on tensors.
"""

import re
import sys
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np
import tensorflow as tf

from runner.core.batch import Nested
from runner.serving import outputs
from runner.serving.cells import clean_text
from runner.serving.signature import Signature
from runner.workloads.tables import spellings
from runner.workloads.tables.columns import (
    LONGEST_WORD,
    MISSING,
    MOST_WORDS,
    OWN_WORD,
    RUN_LENGTHS,
    RUN_MARK,
    UNSEEN,
    Column,
    EmbeddedColumn,
    embed,
    first_terms,
    weigh_terms,
)
from runner.workloads.tables.encoder import TableEncoding
from runner.workloads.tables.schema import SchemaField
from runner.workloads.tables.table import ReadOptions

_CATEGORICAL = ("category", "text")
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

_HASHES = (1 << 63) - 1


def raw_endpoint(
    serve: Callable[[Nested], tf.Tensor], signature: Signature
) -> tuple[Callable[..., Any], list[Any]]:
    """For servers without Python. A missing number is NaN, and a date is its days since 1970."""
    views = [TableEncoding.of(view.encoding) for view in signature.member_signatures or [signature]]
    read = {column.name: column for view in views for column in view.columns}.values()
    names = [re.sub(r"\W+", "_", c.name, flags=re.ASCII).strip("_").lower() for c in read]
    columns = {
        name if name[:1].isalpha() and names.count(name) == 1 else f"column_{index}": column
        for index, (name, column) in enumerate(zip(names, read, strict=True))
    }

    def raw(given: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        values = {column.name: given[name] for name, column in columns.items()}
        inputs = tuple(_encode(values, view) for view in views)
        return _decode(serve(inputs if len(views) > 1 else inputs[0]), signature)

    specs = {
        name: tf.TensorSpec([None], tf.string if column.kind in _CATEGORICAL else tf.float64, name)
        for name, column in columns.items()
    }
    return raw, [specs]


def _encode(given: dict[str, tf.Tensor], model: TableEncoding) -> Nested:
    values = {
        column.name: _read(given[column.name], column, model.schema[column.name], model.trained)
        for column in model.columns
    }
    if model.embedded:
        return embed(model.embedded, values, _TF) | _text_inputs(model.embedded, values)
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
    for column, start in zip(columns, first_terms(columns).tolist(), strict=False):
        if column.kind == "text":
            found, idf = values[column.name], np.array(column.idf, np.float32)
            bags.append(weigh_terms(tf.maximum(found, 0), found >= 0, idf, start, _TF))
    if not bags:
        return {}
    indices, weights = zip(*bags, strict=True)
    return {"terms": tf.concat(indices, 1), "term_weights": tf.concat(weights, 1)}


def _read(values: tf.Tensor, column: Column, field: SchemaField, options: ReadOptions) -> tf.Tensor:
    """A column as numbers with NaN where missing, or as the indices of its categories or terms."""
    if column.kind not in _CATEGORICAL:
        markers = np.array(
            [*spellings.numbers_in(options.missing), *field.markers, np.inf, -np.inf]
        )
        return tf.where(tf.reduce_any(values[:, None] == markers, 1), np.float64("nan"), values)
    if not isinstance(column, EmbeddedColumn):
        return _find_categories(values, column, field, options)
    values = _normalise(values)
    if column.kind == "category":
        return _find_categories(values, column, field, options)
    blanks = dict.fromkeys(_missing_words(field, options), "")
    return _find_terms(_look_up(tf.strings.lower(values, "utf-8"), blanks, values), column)


def _missing_words(field: SchemaField, options: ReadOptions) -> list[str]:
    words = [*([""] if field.declared else sorted(spellings.MISSING)), *options.missing]
    return [clean_text(word).lower() for word in words]


def _find_categories(
    values: tf.Tensor, column: Column, field: SchemaField, options: ReadOptions
) -> tf.Tensor:
    """What the schema and `Column.look_up` do with a cell. Each lookup overrules the one before."""
    values = _collapse_spaces(values)
    lower = tf.strings.lower(values, "utf-8")
    if field.declared:
        key = tf.where((lower == "true") | (lower == "false"), lower, values)
    else:
        key = tf.strings.regex_replace(lower, r"\.+$", "")
    for pattern, replacement in spellings.NUMBER_KEY:
        key = tf.strings.regex_replace(key, pattern, replacement)
    exact = column.exact_indices
    indices = _look_up(values, exact, _look_up(key, column.loose_indices(field), UNSEEN))
    booleans = {word: exact.get(name, UNSEEN) for word, name in field.usual_booleans.items()}
    indices = _look_up(lower, booleans, indices)
    indices = _look_up(lower, dict.fromkeys(_missing_words(field, options), MISSING), indices)
    kept = {word: exact[word] for word in field.keep if word in column.categories}
    return _look_up(values, kept, indices)


def _decode(found: tf.Tensor, signature: Signature) -> dict[str, tf.Tensor]:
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


def _look_up(texts: tf.Tensor, table: Mapping[str, Any], otherwise: Any) -> tf.Tensor:
    """A search among sorted hashes, which unlike a hash table needs no setting up when loaded."""
    if not table:
        return otherwise
    with tf.init_scope():
        hashes = tf.strings.to_hash_bucket_fast(list(table), _HASHES).numpy()
    order = np.argsort(hashes)
    places = tf.searchsorted(hashes[order], tf.strings.to_hash_bucket_fast(texts, _HASHES))
    found = tf.gather(order, tf.minimum(places, len(order) - 1))
    is_known = tf.gather(list(table), found) == texts
    return tf.where(is_known, tf.gather(list(table.values()), found), otherwise)


def _collapse_spaces(texts: tf.Tensor) -> tf.Tensor:
    return tf.strings.strip(tf.strings.regex_replace(texts, r"[\s\pZ]+", " "))


def _normalise(texts: tf.Tensor) -> tf.Tensor:
    """`clean_text`, except that an accent which follows its letter is not joined to it."""
    characters = tf.strings.unicode_split(texts, "UTF-8")
    plain = _look_up(characters.values, _plain_characters(), characters.values)
    return _collapse_spaces(tf.strings.reduce_join(characters.with_values(plain), -1))


@cache
def _plain_characters() -> dict[str, str]:
    characters = map(chr, range(128, sys.maxunicode))
    candidates = (
        c for c in characters if unicodedata.decomposition(c) or unicodedata.category(c) == "Cf"
    )
    # The bars keep what becomes a space from being trimmed.
    return {c: plain for c in candidates if (plain := clean_text(f"|{c}|")[1:-1]) != c}


def _find_terms(texts: tf.Tensor, column: EmbeddedColumn) -> tf.Tensor:
    """Each text's known terms, once each and in order, padded with -1."""
    owners, found = _split_terms(texts, column.letters)
    indices = _look_up(found, {term: index for index, term in enumerate(column.terms)}, -1)
    size = len(column.terms)
    keys, _ = tf.unique(tf.sort((owners * size + tf.cast(indices, tf.int64))[indices >= 0]))
    ragged = tf.RaggedTensor.from_value_rowids(keys % size, keys // size, tf.size(texts, tf.int64))
    return tf.cast(ragged.to_tensor(-1, shape=[None, column.length]), tf.int32)


def _split_terms(texts: tf.Tensor, letters: bool) -> tuple[tf.Tensor, tf.Tensor]:
    spaced = tf.strings.regex_replace(tf.strings.lower(texts, "utf-8"), OWN_WORD, r" \1 ")
    words = tf.strings.split(spaced)[:, :MOST_WORDS]
    both = tf.strings.ngrams(words, (1, 2))
    owners, found = [both.value_rowids()], [both.values]
    if letters:
        characters = tf.strings.unicode_split("<" + words.values + ">", "UTF-8")
        for length in RUN_LENGTHS:
            runs = tf.strings.ngrams(characters, length, "")[:, :LONGEST_WORD]
            owners.append(tf.gather(words.value_rowids(), runs.value_rowids()))
            found.append(RUN_MARK + runs.values)
    return tf.concat(owners, 0), tf.concat(found, 0)

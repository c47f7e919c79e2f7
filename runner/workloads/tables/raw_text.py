"""What `serving` does with text, in TensorFlow's ops."""

import sys
import unicodedata
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
import tensorflow as tf

from runner.serving.cells import cleaned
from runner.workloads.tables import terms
from runner.workloads.tables.embedded import EmbeddedColumn

_HASHES = (1 << 63) - 1


def looked_up(texts: tf.Tensor, table: Mapping[str, Any], otherwise: Any) -> tf.Tensor:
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


def single_spaced(texts: tf.Tensor) -> tf.Tensor:
    return tf.strings.strip(tf.strings.regex_replace(texts, r"[\s\pZ]+", " "))


def normalised(texts: tf.Tensor) -> tf.Tensor:
    """`cleaned`, except that an accent which follows its letter is not joined to it."""
    characters = tf.strings.unicode_split(texts, "UTF-8")
    plain = looked_up(characters.values, _plain_characters(), characters.values)
    return single_spaced(tf.strings.reduce_join(characters.with_values(plain), -1))


@cache
def _plain_characters() -> dict[str, str]:
    characters = map(chr, range(128, sys.maxunicode))
    candidates = (
        c for c in characters if unicodedata.decomposition(c) or unicodedata.category(c) == "Cf"
    )
    # The bars keep what becomes a space from being trimmed.
    return {c: plain for c in candidates if (plain := cleaned(f"|{c}|")[1:-1]) != c}


def term_indices(texts: tf.Tensor, column: EmbeddedColumn) -> tf.Tensor:
    """Each text's known terms, once each and in order, padded with -1."""
    owners, found = _terms(texts, column.letters)
    indices = looked_up(found, {term: index for index, term in enumerate(column.terms)}, -1)
    size = len(column.terms)
    keys, _ = tf.unique(tf.sort((owners * size + tf.cast(indices, tf.int64))[indices >= 0]))
    ragged = tf.RaggedTensor.from_value_rowids(keys % size, keys // size, tf.size(texts, tf.int64))
    return tf.cast(ragged.to_tensor(-1, shape=[None, column.length]), tf.int32)


def _terms(texts: tf.Tensor, letters: bool) -> tuple[tf.Tensor, tf.Tensor]:
    spaced = tf.strings.regex_replace(tf.strings.lower(texts, "utf-8"), terms.OWN_WORD, r" \1 ")
    words = tf.strings.split(spaced)[:, : terms.MOST_WORDS]
    both = tf.strings.ngrams(words, (1, 2))
    owners, found = [both.value_rowids()], [both.values]
    if letters:
        characters = tf.strings.unicode_split("<" + words.values + ">", "UTF-8")
        for length in terms.RUN_LENGTHS:
            runs = tf.strings.ngrams(characters, length, "")[:, : terms.LONGEST_WORD]
            owners.append(tf.gather(words.value_rowids(), runs.value_rowids()))
            found.append(terms.RUN_MARK + runs.values)
    return tf.concat(owners, 0), tf.concat(found, 0)

"""Text as a bag of terms: its words, pairs of words and, if asked for, runs of letters."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from runner.workloads.tables.cells import Array

# The patterns are for RE2, which Arrow and TensorFlow both use.
UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]"
OWN_WORD = rf"({UNSPACED}\pM*|[^\pL\pM\pN\s])"
"""Punctuation and emoji count as words. So does each character of a script without spaces."""
MOST_WORDS = 1000
RUN_LENGTHS = (3, 4)
LONGEST_WORD = 24
"""Runs of letters come from no further into a word than this."""
RUN_MARK = "#"
"""Begins a run of letters. No word can, so the two never meet."""

_TEXTS_AT_ONCE = 8192


def terms_of(texts: pa.Array, *, letters: bool) -> Iterator[tuple[Array, pa.Array]]:
    """For some of the texts at a time: each occurrence's text, by its index, and its term."""
    for start in range(0, len(texts), _TEXTS_AT_ONCE):
        lower = pc.utf8_lower(texts[start : start + _TEXTS_AT_ONCE])
        spaced = pc.ascii_trim_whitespace(pc.replace_substring_regex(lower, OWN_WORD, r" \1 "))
        split = pc.list_slice(pc.ascii_split_whitespace(spaced), 0, MOST_WORDS)
        owners, words = pc.list_parent_indices(split).to_numpy() + start, pc.list_flatten(split)
        is_pair = owners[1:] == owners[:-1]
        pairs = pc.binary_join_element_wise(words[:-1], words[1:], " ").filter(is_pair)
        parts = [(owners, words), (owners[1:][is_pair], pairs)]
        if letters:
            parts += _runs(owners, words)
        indices, terms = zip(*parts, strict=True)
        yield np.concatenate(indices), pa.concat_arrays(terms)


def _runs(owners: Array, words: pa.Array) -> Iterator[tuple[Array, pa.Array]]:
    """These are what a misspelt or inflected word has in common with its usual form."""
    words = pc.binary_join_element_wise("<", words, ">", "")
    sizes = pc.utf8_length(words).to_numpy()
    for start in range(LONGEST_WORD):
        for length in RUN_LENGTHS:
            fits = sizes >= start + length
            runs = pc.utf8_slice_codeunits(words.filter(fits), start, start + length)
            yield owners[fits], pc.binary_join_element_wise(RUN_MARK, runs, "")


def distinct_terms(
    texts: pa.Array, vocabulary: pa.Array, *, letters: bool
) -> Iterator[tuple[Array, Array]]:
    """Each text's known terms, once each and in order: indices of texts, and of terms."""
    for owners, terms in terms_of(texts, letters=letters):
        indices = pc.index_in(terms, vocabulary).fill_null(-1).to_numpy()
        keys = once_each((owners * len(vocabulary) + indices)[indices >= 0])
        yield np.divmod(keys, len(vocabulary))


def once_each(keys: Array) -> Array:
    """`np.unique` of numbers that are not negative. That hashes them, which is far slower."""
    keys = np.sort(keys)
    return np.asarray(keys[np.diff(keys, prepend=-1) != 0])

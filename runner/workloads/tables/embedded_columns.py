"""Learning from the training rows how to encode a column for a model that embeds it."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from runner.core.source import Array
from runner.datasets.targets import Targets
from runner.workloads.tables.cells import Coded
from runner.workloads.tables.columns import Column
from runner.workloads.tables.embedded import EmbeddedColumn, calendar_parts
from runner.workloads.tables.schema import Values
from runner.workloads.tables.terms import UNSPACED, distinct_terms, once_each, terms_of

# With fewer rows than these, an embedding would only learn those rows by heart.
_FEWEST_ROWS_OF_A_CATEGORY = 5
_FEWEST_TEXTS_OF_A_TERM = 2
_ALWAYS_EMBEDDED = 32
_MOST_COMMON_NUMBERS, _MOST_OUTCOMES = 1024, 8
_UNEVEN = 3  # A chi-squared for each value, which chance would make 1.
_CYCLE_DAYS = {"month": 365, "day": 31, "weekday": 7, "hour": 1}

_WORDS_IN_A_SENTENCE, _WORDS_IN_A_TITLE = 4, 2
_MOST_SENTENCES_THAT_ARE_CATEGORIES = 50
_MOST_WORDS_FOR_LETTERS = 24
_MOST_TERMS = 40_000
_MOST_TERMS_IN_A_TEXT = 512
_MOST_TEXTS_TO_LEARN_FROM = 100_000
_SHARE_OF_TEXTS_KEPT_WHOLE = 0.9


def is_text(values: Coded) -> bool:
    """Whether the cells have several words each, and too few of them repeat to be categories."""
    present = values.codes[values.codes >= 0]
    distinct = len(np.unique(present))
    if distinct <= max(5, min(len(present) / 10, _MOST_SENTENCES_THAT_ARE_CATEGORIES)):
        return False
    words = _word_counts(values.names)[present].mean()
    is_varied = distinct > max(20, len(present) / 10)
    return bool(words >= (_WORDS_IN_A_TITLE if is_varied else _WORDS_IN_A_SENTENCE))


def _word_counts(texts: pa.Array) -> Array:
    """Where there are no spaces, a word has about two characters."""
    spaces, unspaced = (pc.count_substring_regex(texts, what) for what in (" ", UNSPACED))
    return np.asarray(np.maximum(spaces.to_numpy() + 1, unspaced.to_numpy() / 2))


def often_repeat(values: Coded) -> bool:
    """Whether many rows have a category that is common enough to embed, unlike those of an id."""
    counts = np.bincount(values.codes[values.codes >= 0])
    return bool(counts[counts >= _FEWEST_ROWS_OF_A_CATEGORY].sum() > counts.sum() / 10)


def embedded(column: Column, values: Values, outcomes: Array) -> EmbeddedColumn:
    """`column` has what every encoding needs to know of numbers, dates or categories."""
    column = EmbeddedColumn(**vars(column))
    if isinstance(values, Coded):
        counts = values.counts()
        ranked = sorted(counts, key=lambda name: (-counts[name], name))
        rare = sum(counts[name] < _FEWEST_ROWS_OF_A_CATEGORY for name in ranked[_ALWAYS_EMBEDDED:])
        return replace(column, categories=ranked, rare=rare)
    present = values[~np.isnan(values)]
    low, median, high = np.quantile(present, [0.25, 0.5, 0.75]).tolist()
    others = np.abs(present[present != median] - median)
    # A column that is mostly one value has no interquartile range.
    spread = high - low or (float(np.median(others)) if len(others) else 1.0)
    column = replace(column, median=median, spread=spread)
    if column.kind == "date":
        return replace(column, calendar=_cycles(present))
    return replace(column, common=_common(values, outcomes))


def outcomes_of(targets: Targets, train: Array) -> Array:
    """A row for each of a few targets, or of the commonest classes, with no outliers."""
    values = targets.values[train]
    if targets.kind == "class":
        return np.asarray(values == np.argsort(-np.bincount(values))[:_MOST_OUTCOMES, None])
    return pd.DataFrame(values).iloc[:, :_MOST_OUTCOMES].rank().to_numpy().T


def _common(numbers: Array, outcomes: Array) -> list[float]:
    """The values that recur, if they mean more than their size, as an hour or a product's id does.

    That shows as a mean outcome which is off the line between those of the neighbouring values by
    far more than chance. Where it is not, a code for each value would only learn noise.
    """
    codes, distinct = pd.factorize(numbers, sort=True, use_na_sentinel=False)
    counts = np.bincount(codes) * ~np.isnan(distinct)
    commonest = np.argsort(-counts, kind="stable")[:_MOST_COMMON_NUMBERS]
    common = np.sort(commonest[counts[commonest] >= _FEWEST_ROWS_OF_A_CATEGORY])
    if len(common) < 3:
        return []
    x, rows = distinct[common], counts[common]
    share = (x[1:-1] - x[:-2]) / (x[2:] - x[:-2])
    chance = 1 / rows[1:-1] + (1 - share) ** 2 / rows[:-2] + share**2 / rows[2:]
    enough = max(_UNEVEN, 1 + 6 * np.sqrt(2 / len(share)))
    for outcome in outcomes.astype(float):
        mean, square = (np.bincount(codes, y)[common] / rows for y in (outcome, outcome**2))
        variance = np.average(square - mean**2, weights=rows)
        off = mean[1:-1] - (1 - share) * mean[:-2] - share * mean[2:]
        if np.mean(off**2 / chance) > enough * variance:
            return list(x.tolist())
    return []


def _cycles(days: Array) -> list[str]:
    """The parts that vary and that come round again. Later dates would find any other untrained."""
    span, parts = np.ptp(days), calendar_parts(np.unique(days))
    return [name for name, cycle in _CYCLE_DAYS.items() if span >= cycle and np.ptp(parts[name])]


def text_column(name: str, values: Coded) -> EmbeddedColumn | None:
    """None if no term is in more than one row."""
    rows = values.codes[values.codes >= 0]
    rows = rows[:: 1 + len(rows) // _MOST_TEXTS_TO_LEARN_FROM]
    texts = values.names.take(rows)
    if not len(texts):
        return None
    # A long text has words enough, and its runs of letters would be most of the work.
    letters = bool(_word_counts(texts).mean() <= _MOST_WORDS_FOR_LETTERS)
    counts = _texts_with_each_term(texts, letters)
    terms = sorted(counts, key=lambda term: (-counts[term], term))[:_MOST_TERMS][::-1]
    if not terms:
        return None
    idf = 1 + np.log(len(texts) / np.array([counts[term] for term in terms]))
    found = distinct_terms(texts[:: 1 + len(texts) // 2000], pa.array(terms), letters=letters)
    sizes = np.concatenate([np.unique(owners, return_counts=True)[1] for owners, _ in found])
    return EmbeddedColumn(
        name=name,
        kind="text",
        has_gaps=bool((values.codes < 0).any()),
        terms=terms,
        idf=idf.round(2).tolist(),
        length=min(_MOST_TERMS_IN_A_TEXT, int(np.quantile(sizes, _SHARE_OF_TEXTS_KEPT_WHOLE))),
        letters=letters,
    )


def _texts_with_each_term(texts: pa.Array, letters: bool) -> dict[str, int]:
    pieces: list[Any] = []
    for owners, terms in terms_of(texts, letters=letters):
        coded = pc.dictionary_encode(terms)
        size = len(coded.dictionary)
        counts = np.bincount(once_each(owners * size + coded.indices.to_numpy()) % size)
        pieces.append(pa.table({"term": coded.dictionary, "texts": counts}))
    totals = pa.concat_tables(pieces).group_by("term").aggregate([("texts", "sum")])
    totals = totals.filter(pc.field("texts_sum") >= _FEWEST_TEXTS_OF_A_TERM)
    return dict(zip(totals["term"].to_pylist(), totals["texts_sum"].to_pylist(), strict=True))

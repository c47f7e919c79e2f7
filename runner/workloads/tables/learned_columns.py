"""Learning from the training rows how to encode each column, or that it is of no use."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from runner.core.source import Array
from runner.datasets.targets import Targets
from runner.errors import ConfigError
from runner.serving.cells import fold_name
from runner.serving.files import natural_order
from runner.workloads.tables.cells import Categorical
from runner.workloads.tables.columns import (
    UNSPACED,
    Column,
    EmbeddedColumn,
    calendar_parts,
    distinct_terms,
    sort_unique,
    terms_of,
)
from runner.workloads.tables.parsed import ParsedTable
from runner.workloads.tables.schema import SchemaField, Values, is_missing
from runner.workloads.tables.spellings import spelling_key
from runner.workloads.tables.type_inference import suggest_declaration

MOST_CATEGORIES = 200
_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|index|key|no|nr|number|unnamed \d+)\W*$)|[a-z]I[dD]$")
# What pandas, R, polars and Spark call an index that they have saved.
_INDEX_NAME = re.compile(
    r"(?i)unnamed:? \d+(\.\d+)*|index|idx|level_\d|_+index_level_\d+_+|row_?(names?|num|nr|id)?"
    r"|\.\.\.1|_c0"
)
_BLANK_NAME = re.compile(r"(?i)unnamed:? \d+")
_FEWEST_DISTINCT_IDS = 20
_RARE_SPELLING = 0.1

# With fewer rows than these, an embedding would only learn those rows by heart.
_FEWEST_ROWS_OF_A_CATEGORY = 5
_FEWEST_TEXTS_OF_A_TERM = 2
_ALWAYS_EMBEDDED = 32
_MOST_COMMON_NUMBERS, _MOST_OUTCOMES = 1024, 8
_UNEVEN = 3  # A chi-squared for each value, which chance would make 1.
_CYCLE_DAYS = {"month": 365, "day": 31, "weekday": 7, "hour": 1}

_WORDS_IN_A_SENTENCE, _WORDS_IN_A_TITLE = 4, 2
_MOST_SENTENCES_THAT_ARE_CATEGORIES = 50
_MOST_DIGITS_IN_WORDS = 0.15
_MOST_WORDS_FOR_LETTERS = 24
_MOST_TERMS = 40_000
_MOST_TERMS_IN_A_TEXT = 512
_MOST_TEXTS_TO_LEARN_FROM = 100_000
_SHARE_OF_TEXTS_KEPT_WHOLE = 0.9


@dataclass
class LearnedColumns:
    """The columns that a model takes, and what to say of the others."""

    columns: list[Column] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def learn_columns(
    table: ParsedTable,
    train: Array,
    *,
    outcomes: Array | None = None,
    may_be_none: bool = False,
    kinds: Mapping[str, str] | None = None,
) -> LearnedColumns:
    """For every column that has no other role. `train` are the training rows.

    Given their `outcomes`, the columns are for a model that embeds them. `kinds` are those of a
    stored run's inputs, which are not guessed again.
    """
    learned = LearnedColumns(left_out=[*table.left_out])
    aside, embeds = {*table.targets, *table.roles.values()}, outcomes is not None
    lost = []  # What only a model that embeds the columns can use.
    # Sorted, so that their order in the file changes nothing.
    for name in sorted(table.schema.keys() - aside, key=lambda name: (fold_name(name), name)):
        field, seen = table.schema[name], table.values[name].take(train)
        column: Column | None = None
        kind = (kinds or {}).get(name)
        if isinstance(seen, Categorical) and (
            kind == "text" if kind else _is_text(field, seen, embeds)
        ):
            column = _learn_text(name, seen) if embeds else None
            reason = "text, in which no word recurs" if embeds else "free text"
            if not (embeds or field.declared):
                lost.append(f"the text in {name}")
        elif not kind and _is_id(field, seen, name == table.first_column, embeds):
            reason = "an id"
            learned.warnings.append(
                f"{name} looks like an id, and is left out. "
                f"{suggest_declaration(name, field.kind)} keeps it."
            )
        elif _BLANK_NAME.fullmatch(name) and not field.declared and is_missing(seen).mean() > 0.5:
            reason = "mostly empty"
        else:
            if isinstance(seen, Categorical) and not field.declared:
                seen = _merge_rare_spellings(name, seen, learned.warnings)
            column = _learn(field, seen)
            reason = "empty" if not column and is_missing(seen).all() else "never varies"
            if column and outcomes is not None:
                column = _learn_embedded(column, seen, outcomes)
            elif isinstance(seen, Categorical) and len(_counts(seen)) > MOST_CATEGORIES:
                lost.append(f"all but the {MOST_CATEGORIES} commonest categories of {name}")
        if column:
            learned.columns.append(column)
        else:
            learned.left_out.append(f"{name} ({reason})")
    # A forecast, which may have no other column, has no such preset.
    fix = " To learn from that, use experiment=table." if lost and not may_be_none else ""
    if not learned.columns and not may_be_none:
        raise ConfigError(
            f"{table.files[0][0]} has no column left to learn from. Left out: "
            f"{', '.join([*learned.left_out, *sorted(aside)])}.{fix}"
        )
    if lost:
        learned.warnings.append(f"this model leaves out {', and '.join(lost)}.{fix}")
    return learned


def _is_id(field: SchemaField, values: Values, is_first: bool, embeds: bool) -> bool:
    if field.declared or field.kind == "date":
        return False
    is_index = bool(_INDEX_NAME.fullmatch(field.name))
    if isinstance(values, Categorical):
        counts = _counts(values)
        if embeds and _share_in_common_categories(counts) > 0.1:
            return False
        return _are_mostly_distinct(counts) or (is_index and len(counts) == counts.sum() > 2)
    numbers = values[~np.isnan(values)]
    if (numbers != np.floor(numbers)).any():
        return False
    distinct, present = len(pd.unique(numbers)), len(numbers)
    if is_index and (distinct == present > 2 or field.name.startswith("Unnamed: 0")):
        return True
    if distinct <= _FEWEST_DISTINCT_IDS:
        return False
    # The training rows' share of a row counter. Measurements this dense would have repeats.
    # A first column may be the index of a sample, which is sparser.
    density, least = distinct / np.ptp(numbers), 0 if is_first else 0.25
    counts_rows = present == distinct and density > max(least, 12 / distinct)
    is_named_so = (is_index or _ID_NAME.search(field.name)) and distinct > present / 4
    return bool(counts_rows or is_named_so)


def _learn(field: SchemaField, values: Values) -> Column | None:
    """None if the values are all the same."""
    name, kind = field.name, field.kind
    if isinstance(values, Categorical):
        counts, has_gaps = values.counts(), bool((values.codes < 0).any())
        commonest = sorted(counts, key=lambda name: (-counts[name], name))[:MOST_CATEGORIES]
        categories = sorted(commonest, key=natural_order)
        column = Column(name=name, kind=kind, categories=categories, has_gaps=has_gaps)
        return column if len(counts) > 1 or (counts and has_gaps) else None
    present = values[~np.isnan(values)]
    has_gaps = len(present) < len(values)
    if not len(present) or not (has_gaps or np.ptp(present)):
        return None
    mean, scale = float(present.mean()), float(present.std())
    return Column(name=name, kind=kind, mean=mean, scale=scale or 1.0, has_gaps=has_gaps)


def find_rare_spellings(values: Categorical) -> dict[str, str]:
    """The usual spelling of a category, by each of its rare ones."""
    names = values.names.to_pylist()
    if len({spelling_key(name) for name in names}) == len(names):
        return {}
    counts = values.counts()
    in_order = [names[code] for code in pd.unique(values.codes) if code >= 0]
    alike: dict[str, list[str]] = {}
    for name in sorted(in_order, key=lambda name: -counts[name]):
        alike.setdefault(spelling_key(name), []).append(name)
    usual: dict[str, str] = {}
    for first, *others in alike.values():
        # Beside a common AA and a common Aa, aa is no slip.
        if all(counts[name] <= max(1, _RARE_SPELLING * counts[first]) for name in others):
            usual |= dict.fromkeys(others, first)
    return usual


def describe_merges(column: str, merged: Mapping[str, str]) -> list[str]:
    if not merged:
        return []
    merges = ", ".join(f"{name} is taken for {usual}" for name, usual in merged.items())
    return [f"in {column}, {merges}. {suggest_declaration(column, 'category')} keeps them apart."]


def _merge_rare_spellings(name: str, values: Categorical, warnings: list[str]) -> Categorical:
    merged = find_rare_spellings(values)
    warnings += describe_merges(name, merged)
    return values.rename(lambda one: merged.get(one, one)) if merged else values


def _is_text(field: SchemaField, values: Categorical, embeds: bool) -> bool:
    """Whether the cells are words, and too few of them repeat to be categories."""
    if field.declared or field.kind == "text":
        return field.kind == "text"
    counts, rows = _counts(values), values.codes[values.codes >= 0]
    # A model that cannot use text is better off with categories, as far as there are any.
    most = _MOST_SENTENCES_THAT_ARE_CATEGORIES if embeds else np.inf
    if len(counts) <= max(5, min(len(rows) / 10, most)):
        return False
    words = _word_counts(values.names)[rows].mean()
    if words >= _WORDS_IN_A_SENTENCE:
        return True
    is_varied = len(counts) > max(_FEWEST_DISTINCT_IDS, len(rows) / 10)
    if not (is_varied if embeds else _are_mostly_distinct(counts)):
        return False
    if words >= _WORDS_IN_A_TITLE:
        return True
    if _ID_NAME.search(field.name) or _share_in_common_categories(counts) > 0.5:
        return False
    # Names, and other single words, are told from ids by their letters.
    digits = pc.sum(pc.count_substring_regex(values.names, r"\d")).as_py()
    return bool(digits < _MOST_DIGITS_IN_WORDS * pc.sum(pc.utf8_length(values.names)).as_py())


def _counts(values: Categorical) -> Array:
    """The number of rows of each category that has any."""
    counts = np.bincount(values.codes + 1)[1:]
    return np.asarray(counts[counts > 0])


def _are_mostly_distinct(counts: Array) -> bool:
    return bool(len(counts) > max(_FEWEST_DISTINCT_IDS, counts.sum() / 2))


def _share_in_common_categories(counts: Array) -> float:
    """Of the rows, those whose category is common enough to embed."""
    return float(counts[counts >= _FEWEST_ROWS_OF_A_CATEGORY].sum() / max(1, counts.sum()))


def _word_counts(texts: pa.Array) -> Array:
    """Where there are no spaces, a word has about two characters."""
    spaces, unspaced = (pc.count_substring_regex(texts, what) for what in (" ", UNSPACED))
    return np.asarray(np.maximum(spaces.to_numpy() + 1, unspaced.to_numpy() / 2))


def _learn_embedded(column: Column, values: Values, outcomes: Array) -> EmbeddedColumn:
    """`column` has what every encoding needs to know of numbers, dates or categories."""
    column = EmbeddedColumn(**vars(column))
    if isinstance(values, Categorical):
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
        return replace(column, calendar=_find_cycles(present))
    return replace(column, common=_find_common_numbers(values, outcomes))


def summarise_targets(targets: Targets, train: Array) -> Array:
    """A row for each of a few targets, or of the commonest classes, with no outliers."""
    values = targets.values[train]
    if targets.kind == "class":
        return np.asarray(values == np.argsort(-np.bincount(values))[:_MOST_OUTCOMES, None])
    return pd.DataFrame(values).iloc[:, :_MOST_OUTCOMES].rank().to_numpy().T


def _find_common_numbers(numbers: Array, outcomes: Array) -> list[float]:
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


def _find_cycles(days: Array) -> list[str]:
    """The parts that vary and that come round again. Later dates would find any other untrained."""
    span, parts = np.ptp(days), calendar_parts(np.unique(days))
    return [name for name, cycle in _CYCLE_DAYS.items() if span >= cycle and np.ptp(parts[name])]


def _learn_text(name: str, values: Categorical) -> EmbeddedColumn | None:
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
        counts = np.bincount(sort_unique(owners * size + coded.indices.to_numpy()) % size)
        pieces.append(pa.table({"term": coded.dictionary, "texts": counts}))
    totals = pa.concat_tables(pieces).group_by("term").aggregate([("texts", "sum")])
    totals = totals.filter(pc.field("texts_sum") >= _FEWEST_TEXTS_OF_A_TERM)
    return dict(zip(totals["term"].to_pylist(), totals["texts_sum"].to_pylist(), strict=True))

"""Learning from the training rows how to encode each column, or that it is of no use."""

import re
from dataclasses import dataclass, field
from enum import StrEnum

import numpy as np
import pandas as pd

from runner.core.source import Array
from runner.errors import ConfigError
from runner.serving.cells import folded
from runner.serving.files import natural_order
from runner.workloads.tables.cells import Coded
from runner.workloads.tables.columns import Column
from runner.workloads.tables.embedded_columns import embedded, is_text, often_repeat, text_column
from runner.workloads.tables.parsed import ParsedTable
from runner.workloads.tables.schema import Field, Values, is_missing
from runner.workloads.tables.spellings import spelling_key
from runner.workloads.tables.type_inference import declaring

MOST_CATEGORIES = 200
_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|index|key|no|nr|number|unnamed \d+)\W*$)|[a-z]I[dD]$")
# What pandas, R, polars and Spark call an index that they have saved.
_INDEX_NAME = re.compile(
    r"(?i)unnamed:? \d+(\.\d+)*|index|idx|level_\d|_+index_level_\d+_+|row_?(names?|num|nr|id)?"
    r"|\.\.\.1|_c0"
)
_FEWEST_DISTINCT_IDS = 20
_WORDS_IN_FREE_TEXT = 4
_RARE_SPELLING = 0.1


class _Unusable(StrEnum):
    ID = "an id"
    TEXT = "free text"


@dataclass
class Learned:
    """The columns that a model takes, and what to say of the others."""

    columns: list[Column] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    has_unused_text: bool = False


def learn_columns(
    table: ParsedTable,
    train: Array,
    *,
    outcomes: Array | None = None,
    may_be_none: bool = False,
) -> Learned:
    """For every column that has no other role. `train` are the training rows.

    Given their `outcomes`, the columns are for a model that embeds them.
    """
    learned, aside = Learned(left_out=[*table.left_out]), {*table.targets, *table.roles.values()}
    embeds = outcomes is not None
    # Sorted, so that their order in the file changes nothing.
    for name in sorted(table.schema.keys() - aside, key=lambda name: (folded(name), name)):
        source, seen = table.schema[name], table.values[name].take(train)
        unusable = _why_unusable(source, seen, name == table.first_column)
        if isinstance(seen, Coded):
            looks_like_text = (embeds or unusable) and not source.declared and is_text(seen)
            if source.kind == "text" or looks_like_text:
                _add_text(learned, source, seen, embeds)
                continue
            if embeds and often_repeat(seen):
                unusable = None
        if unusable:
            learned.has_unused_text |= unusable is _Unusable.TEXT
            learned.left_out.append(f"{name} ({unusable})")
            learned.warnings.append(
                f"{name} looks like {unusable}, and is left out. "
                f"{declaring(name, source.kind)} keeps it."
            )
        else:
            _add_column(learned, source, seen, outcomes)
    if not learned.columns and not may_be_none:
        fix = " To learn from text, use experiment=table." if learned.has_unused_text else ""
        raise ConfigError(
            f"{table.files[0][0]} has no column left to learn from. Left out: "
            f"{', '.join([*learned.left_out, *sorted(aside)])}.{fix}"
        )
    return learned


def _add_column(learned: Learned, source: Field, values: Values, outcomes: Array | None) -> None:
    if isinstance(values, Coded):
        values, warnings = respelt(source, values)
        learned.warnings += warnings
    if column := _learn(source, values):
        learned.columns.append(column if outcomes is None else embedded(column, values, outcomes))
    else:
        reason = "empty" if is_missing(values).all() else "never varies"
        learned.left_out.append(f"{source.name} ({reason})")


def _add_text(learned: Learned, source: Field, values: Coded, embeds: bool) -> None:
    name = source.name
    if not embeds:
        learned.has_unused_text = True
        learned.left_out.append(f"{name} (free text)")
        if not source.declared:
            learned.warnings.append(
                f"{name} looks like free text, and is left out. To learn from its words, use "
                "experiment=table."
            )
    elif column := text_column(name, values):
        learned.columns.append(column)
    else:
        learned.left_out.append(f"{name} (text, in which no word recurs)")


def _why_unusable(source: Field, values: Values, is_first: bool) -> _Unusable | None:
    if source.declared or source.kind == "date":
        return None
    is_index = bool(_INDEX_NAME.fullmatch(source.name))
    if isinstance(values, Coded):
        counts = values.counts()
        distinct, present = len(counts), sum(counts.values())
        if distinct > max(5, present / 10):
            spaces = sum(name.count(" ") * count for name, count in counts.items())
            if spaces / present + 1 >= _WORDS_IN_FREE_TEXT:
                return _Unusable.TEXT
            if distinct > max(_FEWEST_DISTINCT_IDS, present / 2):
                return _Unusable.ID
        return _Unusable.ID if is_index and distinct == present > 2 else None
    numbers = values[~np.isnan(values)]
    if (numbers != np.floor(numbers)).any():
        return None
    distinct, present = len(pd.unique(numbers)), len(numbers)
    if is_index and (distinct == present > 2 or source.name.startswith("Unnamed: 0")):
        return _Unusable.ID
    if distinct <= _FEWEST_DISTINCT_IDS:
        return None
    # The training rows' share of a row counter. Measurements this dense would have repeats.
    # A first column may be the index of a sample, which is sparser.
    density, least = distinct / np.ptp(numbers), 0 if is_first else 0.25
    counts_rows = present == distinct and density > max(least, 12 / distinct)
    is_named_so = (is_index or _ID_NAME.search(source.name)) and distinct > present / 4
    return _Unusable.ID if counts_rows or is_named_so else None


def _learn(source: Field, values: Values) -> Column | None:
    """None if the values are all the same."""
    name, kind = source.name, source.kind
    if isinstance(values, Coded):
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


def respelt(source: Field, values: Coded) -> tuple[Coded, list[str]]:
    """The values with each rare spelling of a category made the usual one, and what to warn of."""
    if source.declared:
        return values, []
    names = values.names.to_pylist()
    if len({spelling_key(name) for name in names}) == len(names):
        return values, []
    counts = values.counts()
    in_order = [names[code] for code in pd.unique(values.codes) if code >= 0]
    alike: dict[str, list[str]] = {}
    for name in sorted(in_order, key=lambda name: -counts[name]):
        alike.setdefault(spelling_key(name), []).append(name)
    usual: dict[str, str] = {}
    warnings = []
    for first, *others in alike.values():
        rare = [name for name in others if counts[name] <= max(1, _RARE_SPELLING * counts[first])]
        if rare != others:
            rare = []  # Beside AA and Aa, aa is no slip.
        usual |= dict.fromkeys(rare, first)
        warnings += [
            f"in {source.name}, {name} is taken for {first}. "
            f"{declaring(source.name, 'category')} keeps them apart."
            if name in rare
            else f"in {source.name}, {name} and {first} count as different categories."
            for name in others
        ]
    return values.rename(lambda name: usual.get(name, name)), warnings[:3]

"""Working out what each column of a table is, and learning how to encode it."""

import re
from typing import Literal

import numpy as np
import pandas as pd

from runner.serving import cells
from runner.serving.columns import Column, Kind, spelling_key
from runner.serving.images import natural_order
from runner.serving.tables import Table

Unusable = Literal["an id", "free text"]

MOST_CATEGORIES = 200
_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|index|key|no|nr|number|unnamed \d+)\W*$)|[a-z]I[dD]$")
_FEWEST_DISTINCT_IDS = 20
_WORDS_IN_FREE_TEXT = 4
# A column this near to being all numbers has typing errors. One further off is text.
_SHARE_THAT_DECIDES = 0.9
_RARE_SPELLING = 0.1


def kind_of(table: Table, column: str) -> Kind:
    texts = cells.texts(table, column)
    needed = max(1, min(_SHARE_THAT_DECIDES * len(texts), max(3, len(texts) - 2)))
    if cells.numbers(table, column, texts).count() >= needed:
        return "number"
    return "date" if cells.dates(table, column, texts).count() >= needed else "category"


def mixed_kinds(table: Table, column: str) -> list[str]:
    """A warning, if a column that is taken for categories is mostly numbers."""
    texts = cells.texts(table, column)
    others = texts[cells.numbers(table, column, texts).isna()]
    if not 0 < 2 * len(others) < len(texts):
        return []
    problem = (
        f"{others.iloc[0]} is not a number, so the column counts as categories, although most of "
        "it is numbers. List gaps in data.missing, or the column in data.categories."
    )
    return [str(table.error(column, others.index[0], problem))]


def why_unusable(name: str, kind: Kind, values: pd.Series) -> Unusable | None:
    present = values.dropna()
    distinct = present.nunique()
    if kind == "category" and distinct > max(5, len(present) / 10):
        if present.str.count(" ").mean() + 1 >= _WORDS_IN_FREE_TEXT:
            return "free text"
        if distinct > max(_FEWEST_DISTINCT_IDS, len(present) / 2):
            return "an id"
    if kind == "number" and distinct > _FEWEST_DISTINCT_IDS and (present % 1 == 0).all():
        # The training rows' share of a row counter. Measurements this dense would have repeats.
        density = distinct / (present.max() - present.min())
        counts_rows = len(present) == distinct and density > max(0.25, 12 / distinct)
        if counts_rows or (_ID_NAME.search(name) and distinct > len(present) / 4):
            return "an id"
    return None


def learn(name: str, kind: Kind, values: pd.Series) -> Column | None:
    """From the training rows' values. None if they are all the same."""
    present, has_gaps = values.dropna(), bool(values.isna().any())
    if present.nunique() + has_gaps < 2:
        return None
    if kind != "category":
        mean, scale = float(np.mean(present)), float(np.std(present))
        return Column(name=name, kind=kind, mean=mean, scale=scale or 1.0, has_gaps=has_gaps)
    counts = present.value_counts()
    commonest = sorted(counts.index, key=lambda each: (-counts[each], each))[:MOST_CATEGORIES]
    categories = sorted(commonest, key=natural_order)
    return Column(name=name, kind=kind, categories=categories, has_gaps=has_gaps)


def respelt(name: str, values: pd.Series) -> tuple[pd.Series, list[str]]:
    """The values with each rare spelling of a category made the usual one, and what to warn of."""
    usual: dict[str, str] = {}
    counts, mended, warnings = values.value_counts(), {}, []
    for spelling, count in counts.items():
        first = usual.setdefault(spelling_key(str(spelling)), str(spelling))
        if first != spelling and count <= max(1, _RARE_SPELLING * counts[first]):
            mended[spelling] = first
            warnings.append(f"in {name}, {spelling} is taken for {first}.")
        elif first != spelling:
            warnings.append(f"in {name}, {spelling} and {first} count as different categories.")
    return values.replace(mended), warnings[:3]

"""Finding a column, or a linear mix of columns, that all but gives a table's target away."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from runner.core.source import Array
from runner.datasets.targets import Targets
from runner.utils.randomness import generator
from runner.workloads.tables.cells import Categorical
from runner.workloads.tables.parsed import ParsedTable
from runner.workloads.tables.schema import Values

_FEWEST_ROWS, _MOST_ROWS, _MOST_CELLS = 30, 5000, 1 << 20
_MOST_TARGETS, _MOST_NUMBERS, _MOST_NAMED = 5, 100, 8
_MOST_CATEGORIES_IN_A_MIX, _ROWS_PER_WEIGHT = 12, 6
# What a leak leaves of the baseline's squared error, or of its mistakes.
_VARIANCE_LEFT, _MISTAKES_LEFT = 0.01, 0.02
# With fewer of the baseline's mistakes to go by, an easy problem looks like a leak.
_FEWEST_MISTAKES, _FEWEST_MISTAKES_FOR_A_MIX = 10, 100
_ROWS_OF_A_COMMON_VALUE = 3
_NEWTON_STEPS = 12


def leak_warnings(
    table: ParsedTable, inputs: Sequence[str], targets: Targets, examples: Array, train: Array
) -> list[str]:
    """`examples` are the table's rows that have `targets`, and `train` indexes those."""
    names = [name for name in inputs if table.schema[name].kind != "text"]
    if len(train) < _FEWEST_ROWS or not names:
        return []
    count = np.clip(_MOST_CELLS // len(names), 10 * _FEWEST_ROWS, _MOST_ROWS)
    sample = generator(0, "leaks").permutation(train)[:count]
    rows, are_classes = examples[sample], targets.kind != "value"
    columns = {name: table.values[name].take(rows) for name in names}
    found = targets.values[sample].reshape(len(sample), -1).T.astype(float)
    shown = table.targets if len(found) > 1 else [" and ".join(table.targets)]
    warnings = []
    for target, y in zip(shown[:_MOST_TARGETS], found, strict=False):
        if np.ptp(y) and (leak := _find_leak(columns, y, are_classes)):
            warnings.append(
                f"{leak} all but gives the target {target} away, which may be a leak. If a column "
                "will not be known when you predict, leave it out with data.drop, or with "
                "data.group if it says whose row it is."
            )
    return warnings


def _find_leak(columns: Mapping[str, Values], y: Array, are_classes: bool) -> str | None:
    """The columns that give the target away, in words."""
    codes = {name: one.codes for name, one in columns.items() if isinstance(one, Categorical)}
    numbers = {name: one for name, one in columns.items() if not isinstance(one, Categorical)}
    blocks = _pick_strongest(numbers, y)
    keys = codes | {name: np.nan_to_num(numbers[name], nan=np.inf) for name in blocks}
    ranks = y if are_classes else pd.Series(y).rank().to_numpy()
    if alone := [name for name, key in keys.items() if _decides(key, ranks, are_classes)]:
        return f"each of {_join_names(alone)}" if alone[1:] else alone[0]
    room = min(_MOST_NUMBERS, len(y) // _ROWS_PER_WEIGHT)
    blocks = dict(list(blocks.items())[:room])
    room -= len(blocks)
    for name, key in codes.items():
        if len(others := np.unique(key)[1:]) < min(room, _MOST_CATEGORIES_IN_A_MIX):
            blocks[name], room = key[:, None] == others, room - len(others)
    mixed = _find_mix(blocks, y, is_binary=are_classes and len(np.unique(y)) == 2)
    return f"a linear mix of {_join_names(mixed)}" if mixed[1:] else next(iter(mixed), None)


def _pick_strongest(numbers: Mapping[str, Array], y: Array) -> dict[str, Array]:
    """The columns that go most with the target, standardised, and each as a matrix."""
    if not numbers:
        return {}
    names, x = list(numbers), np.stack(list(numbers.values()))
    is_present = ~np.isnan(x)
    mean = np.nansum(x, 1, keepdims=True) / np.maximum(1, is_present.sum(1, keepdims=True))
    x = np.where(is_present, x - mean, 0)
    x /= np.maximum(x.std(1, keepdims=True), np.finfo(float).tiny)
    return {names[i]: x[i, :, None] for i in np.argsort(-np.abs(x @ y))[:_MOST_NUMBERS]}


def _decides(key: Array, y: Array, are_classes: bool) -> bool:
    """Whether rows that are neighbours by this column have the same target, by any rule."""
    order = np.argsort(key)
    counts = np.unique(key, return_counts=True)[1]
    is_common = np.repeat(counts >= _ROWS_OF_A_COMMON_VALUE, counts)
    # Between two common values, such as two categories, the target is free to jump.
    is_jump = (key[order][1:] != key[order][:-1]) & is_common[1:] & is_common[:-1]
    steps = np.diff(y[order])[~is_jump]
    if not are_classes:
        return bool(np.square(steps).mean() / 2 <= _VARIANCE_LEFT * y.var())
    shares = np.unique(y, return_counts=True)[1] / len(y)
    by_chance = len(steps) * (1 - np.square(shares).sum())
    # A threshold between two classes is one change, and no mistake.
    mistakes = np.count_nonzero(steps) - (len(shares) - 1)
    is_enough = by_chance >= max(_FEWEST_MISTAKES, 4 * len(shares))
    return bool(is_enough and mistakes <= _MISTAKES_LEFT * by_chance)


def _find_mix(blocks: Mapping[str, Array], y: Array, *, is_binary: bool) -> list[str]:
    """The fewest columns whose mix, fitted on half of the rows, gives the target of the rest."""
    half, y = len(y) // 2, (y == y.max()).astype(float) if is_binary else y
    by_chance = min(y[half:].sum(), (1 - y[half:]).sum())
    if not blocks or (is_binary and by_chance < _FEWEST_MISTAKES_FOR_A_MIX):
        return []

    def weights_if_exact(names: Sequence[str]) -> Array | None:
        x = np.hstack([*(blocks[name] for name in names), np.ones((len(y), 1))])
        if is_binary:
            weights = _fit_logistic(x[:half], y[:half])
            is_exact = ((x[half:] @ weights > 0) != y[half:]).sum() <= _MISTAKES_LEFT * by_chance
        else:
            weights = np.linalg.lstsq(x[:half], y[:half], rcond=None)[0]
            error = np.square(x[half:] @ weights - y[half:]).mean()
            is_exact = error < _VARIANCE_LEFT * y[half:].var()
        return weights if is_exact else None

    if (weights := weights_if_exact(list(blocks))) is None:
        return []
    parts = np.split(weights, np.cumsum([block.shape[1] for block in blocks.values()]))
    effect = {name: (blocks[name] @ part).std() for name, part in zip(blocks, parts, strict=False)}
    ranked = sorted(blocks, key=lambda name: -effect[name])
    fewer = (ranked[:count] for count in range(1, min(_MOST_NAMED + 1, len(ranked))))
    return next((names for names in fewer if weights_if_exact(names) is not None), ranked)


def _fit_logistic(x: Array, y: Array) -> Array:
    weights, ridge = np.zeros(x.shape[1]), 1e-4 * np.eye(x.shape[1])
    for _ in range(_NEWTON_STEPS):
        probs = (1 + np.tanh(x @ weights / 2)) / 2
        hessian = (x.T * (probs * (1 - probs))) @ x + ridge
        weights += np.linalg.solve(hessian, x.T @ (y - probs) - ridge @ weights)
    return weights


def _join_names(names: Sequence[str]) -> str:
    hidden = len(names) - _MOST_NAMED
    *first, last = [*names[:_MOST_NAMED], f"{hidden} more"] if hidden > 0 else names
    return f"{', '.join(first)} and {last}"

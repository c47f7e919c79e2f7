"""Permutation importance: how much a score suffers when one column is shuffled among the rows."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from runner.artifacts.predictions import Predictions
from runner.config.objective import Objective
from runner.core.source import Array, Batch, Network
from runner.serving.signature import Signature
from runner.serving.table_inputs import TableEncoding
from runner.utils.randomness import generator

Place = tuple[str, slice | None]
"""The key of an input, and the part of its last axis. None is all of the input."""


def places_of_columns(signature: Signature) -> dict[str, list[Place]]:
    """Everything in the inputs that each column gives rise to. An image has no columns."""
    places = defaultdict(list)
    for index, view in enumerate(signature.views or [signature]):
        for name, (key, part) in _places(view):
            own = key.replace("inputs", f"inputs/{index}", 1) if signature.views else key
            places[name].append((own, part))
    return dict(places)


def _places(signature: Signature) -> Iterator[tuple[str, Place]]:
    fields, encoding = signature.input_fields, signature.encoding
    if encoding["kind"] not in ("table", "series") and len(fields) > 1:
        yield from ((field["name"], (key, None)) for key, field in fields.items())
        return
    ends: dict[str, int] = defaultdict(int)
    for name, key, width in _widths(signature):
        if width:
            yield name, (key, slice(ends[key], ends[key] + width))
            ends[key] += width


def _widths(signature: Signature) -> Iterator[tuple[str, str, int]]:
    """Each column's name, an input's key, and how much of that input it fills, in their order."""
    encoding = signature.encoding
    if encoding["kind"] not in ("table", "series"):
        ((key, field),) = signature.input_fields.items()
        shape, is_real = field["shape"], field["dtype"].startswith("float")
        if "names" in encoding:
            yield from ((name, key, 1) for name in encoding["names"])
        elif is_real and len(shape) in (1, 2) and shape[-1]:  # Features, perhaps at many steps.
            yield from ((str(index), key, 1) for index in range(shape[-1]))
        return
    table = TableEncoding.of(encoding)
    if encoding["kind"] == "series":  # Their own history comes first.
        yield from ((name, "inputs", 1) for name in encoding["layout"]["targets"])
    if not table.embedded:
        yield from ((column.name, "inputs", column.width) for column in table.columns)
    for column in table.embedded:
        yield column.name, "inputs/numbers", int(column.kind in ("number", "date"))
        yield column.name, "inputs/codes", len(column.code_counts)
        yield column.name, "inputs/terms", column.length
        yield column.name, "inputs/term_weights", column.length


def losses_from_shuffling(
    found: Predictions,
    network: Network,
    columns: dict[str, list[Place]],
    objective: Objective,
    repeats: int,
) -> Iterator[tuple[str, Array]]:
    """For each column, how much worse the objective is after each of the same shuffles."""

    def cost(predictions: Predictions) -> float:
        name = objective.metric
        return objective.cost(predictions.loss if name == "loss" else predictions.scores()[name])

    orders = [generator(0, "shuffle", turn).permutation(len(found)) for turn in range(repeats)]
    intact = cost(found)
    for name, places in columns.items():
        shuffled = (_shuffled(found.examples, places, order) for order in orders)
        outputs = (replace(found, examples=batch).by(network).outputs for batch in shuffled)
        yield name, np.array([cost(replace(found, outputs=one)) for one in outputs]) - intact


def _shuffled(examples: Batch, places: list[Place], order: Array) -> Batch:
    changed = {key: examples[key].copy() for key, _ in places}
    for key, part in places:
        within = (...,) if part is None else (..., part)
        changed[key][within] = examples[key][within][order]
    return examples | changed

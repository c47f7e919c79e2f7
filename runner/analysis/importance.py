"""Permutation importance: how much a score suffers when one column is shuffled among the rows."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from runner.artifacts.predictions import Predictions, in_chunks, length_of, with_outputs
from runner.config.objective import Objective
from runner.core.source import Array, Batch, Network
from runner.serving.predicting import encoder_of
from runner.serving.signature import Signature
from runner.training.evaluation import Evaluation
from runner.utils.randomness import generator
from runner.utils.spool import Spool

InputSlice = tuple[str, slice | None]
"""The key of an input, and the part of its last axis. None is all of the input."""


def places_of_columns(signature: Signature) -> dict[str, list[InputSlice]]:
    """Everything in the inputs that each column gives rise to. An image has no columns."""
    places = defaultdict(list)
    for index, view in enumerate(signature.member_signatures or [signature]):
        for name, (key, part) in _places(view):
            own = (
                key.replace("inputs", f"inputs/{index}", 1) if signature.member_signatures else key
            )
            places[name].append((own, part))
    return dict(places)


def _places(signature: Signature) -> Iterator[tuple[str, InputSlice]]:
    ends: dict[str, int] = defaultdict(int)
    for name, key, width in encoder_of(signature).column_widths():
        if width is None:
            yield name, (key, None)
        elif width:
            yield name, (key, slice(ends[key], ends[key] + width))
            ends[key] += width


def losses_from_shuffling(
    examples: Iterable[Batch],
    evaluation: Evaluation,
    network: Network,
    columns: dict[str, list[InputSlice]],
    objective: Objective,
    repeats: int,
) -> Iterator[tuple[str, Array]]:
    """For each column, how much worse the objective is after each of the same shuffles."""
    if not columns:
        return
    sample = Spool(in_chunks(examples))

    def cost(chunks: Iterable[Batch]) -> float:
        found = Predictions.of(with_outputs(chunks, network, evaluation.batch_size), evaluation)
        name = objective.metric
        return objective.cost(found.loss if name == "loss" else found.scores()[name])

    sizes, intact = list(map(length_of, sample)), cost(sample)
    orders = [generator(0, "shuffle", turn).permutation(sum(sizes)) for turn in range(repeats)]
    for name, places in columns.items():
        costs = [cost(_shuffle_inputs(sample, sizes, places, order)) for order in orders]
        yield name, np.array(costs) - intact


def _views(chunk: Batch, places: list[InputSlice]) -> Batch:
    return {key: chunk[key] if part is None else chunk[key][..., part] for key, part in places}


def _shuffle_inputs(
    sample: Spool[Batch], sizes: list[int], places: list[InputSlice], order: Array
) -> Iterator[Batch]:
    """Even one column may not fit in memory, so each chunk sets aside a piece for each other."""
    ends = np.cumsum(sizes)
    homes = ends.searchsorted(order, "right")
    rows = order - (ends - sizes)[homes]
    # For each chunk: the chunk that each of its examples takes the column from, and the row in it.
    wanted = list(zip(np.split(homes, ends[:-1]), np.split(rows, ends[:-1]), strict=True))
    pieces = Spool(
        {key: view[row[home == giver]] for key, view in _views(chunk, places).items()}
        for giver, chunk in enumerate(sample)
        for home, row in wanted
    )
    for taker, (chunk, (home, _)) in enumerate(zip(sample, wanted, strict=True)):
        views = _views(chunk, places)
        for giver in range(len(sizes)):
            for key, piece in pieces[giver * len(sizes) + taker].items():
                views[key][home == giver] = piece
        yield chunk

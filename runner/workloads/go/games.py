"""What the two sources of Go positions share."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from runner.core.source import Array, Context, Split
from runner.datasets.records import RecordSource, Shard, membership_of
from runner.datasets.related import Inputs
from runner.datasets.splits import Splitting, split_examples
from runner.utils.digests import digest_of
from runner.workloads.go import examples


class Sampling(NamedTuple):
    shuffle_buffer: int
    keep: float
    symmetries: bool


def split_by_game(
    context: Context,
    games: dict[Split, int],
    lengths: Sequence[int],
    splitting: Splitting,
    checksums: Sequence[int] = (),
) -> Array:
    """Each game's split. Positions of one game are too alike to be on both sides."""
    stored = context.split_codes
    if stored is not None and len(stored) == sum(lengths):
        return np.asarray(stored[np.cumsum([0, *lengths[:-1]])])
    inputs = Inputs(codes=[np.array(checksums)] if checksums else [], are_detailed=True)
    return membership_of(split_examples(Context(), games, splitting, lambda: inputs).rows)


def go_source(
    size: int, digest: str, shards: Sequence[Shard], membership: Array, sampling: Sampling
) -> RecordSource:
    spec, digest = examples.spec_for(size), digest_of(np.array(digest), membership)
    shuffle_buffer, keep, symmetries = sampling
    source = RecordSource(
        spec, digest, shards, membership, examples.parse_records, shuffle_buffer, keep
    )
    source.encoding = {"kind": "go"}
    source.augment = examples.random_symmetry if symmetries else None
    return source

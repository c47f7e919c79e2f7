from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import starmap
from typing import Any, Unpack

import numpy as np

from runner.core.constraints import Count, Factor
from runner.core.source import SPLITS, Context, Split
from runner.datasets.records import Record, RecordSource
from runner.datasets.splits import Splitting
from runner.errors import ConfigError, DataError
from runner.utils.digests import digest_of
from runner.utils.importing import optional
from runner.workloads.go import examples
from runner.workloads.go.games import Sampling, go_source, split_by_game

_GAMES_IN_A_SHARD = 64


def go_bigtable(
    context: Context,
    *,
    project: str,
    instance: str,
    table: str,
    window: Count,
    shuffle_buffer: Count,
    keep: Factor,
    symmetries: bool,
    **splitting: Unpack[Splitting],
) -> RecordSource:
    """The newest games in Minigo's table. The window is fixed when the run begins."""
    store = _Table(project, instance, table)
    end = context.pinned.get("end") or store.game_counter()
    games, lengths = store.lengths(max(0, end - window), end)
    starts = np.cumsum([0, *lengths])
    splits = split_by_game(context, {"train": len(games)}, lengths, splitting)

    def shard(first: int, split: Split) -> Iterator[Record]:
        indices = range(first, min(len(games), first + _GAMES_IN_A_SHARD))
        wanted = {games[index]: index for index in indices if SPLITS[splits[index]] == split}
        for game, move, example in store.moves(list(wanted)):
            if move < lengths[wanted[game]]:
                yield int(starts[wanted[game]]) + move, example

    opening = [example for _, _, example in store.moves(games[:1])]
    if not opening:
        raise DataError(f"{store} counts the moves of game {games[0]}, but has no rows for them.")
    source = go_source(
        examples.parse_records(opening)["inputs"].shape[1],
        digest_of(np.array([games, lengths]), np.frombuffer(b"".join(opening), np.uint8)),
        [partial(shard, first) for first in range(0, len(games), _GAMES_IN_A_SHARD)],
        np.repeat(splits, lengths),
        Sampling(shuffle_buffer, keep, symmetries),
    )
    source.notes = [f"{len(games):,} games, from {games[0]:,} to {games[-1]:,}"]
    source.pins = {"end": end}
    return source


class _Table:
    def __init__(self, project: str, instance: str, table: str) -> None:
        self._name = f"{project}/{instance}/{table}"
        self._api = optional("google.cloud.bigtable.data", "bigtable")
        with self._translating_errors():
            self._table = self._api.BigtableDataClient(project=project).get_table(instance, table)

    def __str__(self) -> str:
        return f"The table {self._name}"

    def game_counter(self) -> int:
        with self._translating_errors():
            row = self._table.read_row(b"table_state")
        has_counter = row is not None and ("metadata", b"game_counter") in row
        stored = row["metadata", b"game_counter"][0].value if has_counter else b""
        if (counter := int.from_bytes(stored, signed=True)) <= 0:
            raise DataError(f"{self} has no games: its table_state has no game_counter above 0.")
        return counter

    def lengths(self, first: int, end: int) -> tuple[list[int], list[int]]:
        """The games that there are from `first` up to `end`, and how many moves each has."""
        rows = self._rows([(f"ct_{first:010}", f"ct_{end:010}")])
        found = {
            int(row.row_key[3:13]): int(row["metadata", b"move_count"][0].value) for row in rows
        }
        if not (found := {game: moves for game, moves in found.items() if moves}):
            raise DataError(f"{self} has no games from {first:,} up to {end:,}.")
        return list(found), list(found.values())

    def moves(self, games: list[int]) -> Iterator[tuple[int, int, bytes]]:
        for row in self._rows([(f"g_{game:010}_", f"g_{game + 1:010}_") for game in games]):
            _, game, _, move = row.row_key.split(b"_")
            yield int(game), int(move), row["tfexample", b"example"][0].value

    def _rows(self, ranges: list[tuple[str, str]]) -> list[Any]:
        """All the rows at once, since a stream left open during training would time out."""
        if not ranges:  # Bigtable would take that for the whole table.
            return []
        query = self._api.ReadRowsQuery(row_ranges=list(starmap(self._api.RowRange, ranges)))
        with self._translating_errors():
            return list(self._table.read_rows(query))

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        from google.api_core.exceptions import GoogleAPIError
        from google.auth.exceptions import GoogleAuthError

        try:
            yield
        except (GoogleAPIError, GoogleAuthError) as error:
            raise ConfigError(
                f"{self} cannot be read: {error}. Check data.project, data.instance, data.table "
                "and your credentials."
            ) from error

"""What must hold for any table, TFRecord file, game and split."""

import csv
import gzip
import io
import itertools
import zlib
from contextlib import suppress
from itertools import pairwise

import numpy as np
from hypothesis import assume, given
from hypothesis import strategies as st

from runner.core.source import Context
from runner.datasets.splits import split_rows
from runner.datasets.tfrecords import framed, read_records
from runner.errors import ConfigError, DataError
from runner.workloads.go import sgf
from runner.workloads.tables.files import read_table
from runner.workloads.tables.table import ReadOptions
from tests.strategies import damaged, pieces
from tests.workloads import random_game


@given(
    st.lists(
        st.lists(pieces(*'ab1é,;\t"\n ', most=5), min_size=3, max_size=3), min_size=1, max_size=5
    ),
    st.sampled_from(",;\t|"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    st.sampled_from(["\n", "\r\n"]),
)
def test_a_table_is_read_as_it_was_written(tmp_path, cells, separator, encoding, ending):
    rows = [
        ["id", "a", "b", "c"],
        *([str(n), *(f"x{c}" for c in row)] for n, row in enumerate(cells)),
    ]
    csv.writer(text := io.StringIO(), delimiter=separator, lineterminator=ending).writerows(rows)
    (file := tmp_path / "t.csv").write_bytes(text.getvalue().encode(encoding))
    table = read_table(file, ReadOptions(), ["id"])
    found = [(name, *cells.array.to_pylist()) for name, cells in table.columns.items()]
    assert (found, table.separator) == (list(zip(*rows, strict=True)), separator)


@given(pieces(*(bytes([each]) for each in b'a,;"\n\r\0\x81\xe9 '), b"\xff\xfe", b"sep="))
def test_any_bytes_are_a_table_or_are_refused_by_name(tmp_path, content):
    (file := tmp_path / "t.csv").write_bytes(content)
    try:
        table = read_table(file, ReadOptions(), ())
    except DataError as error:
        assert str(error).startswith("t.csv")  # noqa: PT017
    else:
        assert all(first < second for first, second in pairwise(table.lines))


@given(
    st.lists(st.binary(max_size=30), min_size=1, max_size=4),
    st.sampled_from([bytes, gzip.compress, zlib.compress]),
    st.data(),
)
def test_records_come_back_and_damage_never_passes_for_one(tmp_path, records, packed, data):
    file, content = tmp_path / "a.tfrecord", packed(b"".join(map(framed, records)))
    file.write_bytes(content)
    assert list(read_records(file)) == records
    file.write_bytes(broken := data.draw(damaged(content)))
    with suppress(DataError):
        found = list(read_records(file))
        # The format cannot tell of a plain file that was cut between two records.
        is_cut_cleanly = broken == b"".join(map(framed, records[: len(found)]))
        assert found == (records[: len(found)] if is_cut_cleanly else records)


@given(st.integers(0, 50), st.data())
def test_a_damaged_game_is_skipped_with_a_reason_or_is_a_game(seed, data):
    content = random_game(seed, moves=6).encode()
    (whole,) = sgf.games(content, 9)
    assert (len(whole.moves), whole.positions[-1, ..., :2].sum()) == (6, 6)
    found = list(sgf.games(data.draw(damaged(content)), 9))
    assert found
    for game in (each for each in found if not isinstance(each, str)):
        assert game.positions.shape == (len(game.moves) + 1, 9, 9, 17)
        assert all(0 <= move <= 81 for move in game.moves)


@given(
    st.lists(st.integers(0, 9), min_size=1, max_size=80).map(np.array),
    st.sampled_from(["strata", "groups", "times"]),
    st.floats(0, 0.49),
    st.floats(0, 0.49),
    st.integers(0, 99),
)
def test_splits_are_a_partition_that_leaks_nothing(column, role, val, test, seed):
    def split(val):
        chosen = {"val_fraction": val, "test_fraction": test, "split_seed": seed}
        return split_rows(Context(), {"train": len(column)}, chosen, **{role: column})

    try:
        rows = split(val)
    except ConfigError:
        assert role != "strata"
        assume(False)  # There are too few groups.
    assert len(rows["test"]) or not round(len(column) * test)
    assert sorted(np.concatenate([*rows.values()])) == list(range(len(column)))
    assert rows["test"].tolist() == split(0)["test"].tolist()
    for earlier, later in itertools.combinations((column[each] for each in rows.values()), 2):
        assert role == "strata" or not set(earlier) & set(later)
        assert role != "times" or max(earlier, default=-1) < min(later, default=10)
    if role == "strata":
        assert [len(rows["val"]), len(rows["test"])] == [
            round(len(column) * f) for f in (val, test)
        ]

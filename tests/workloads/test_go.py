"""SGF files, Minigo's records, and Bigtable."""

import hashlib
import subprocess

import numpy as np
import pytest
import tensorflow as tf

from data.go import go
from data.go_bigtable import go_bigtable
from runner.core.source import SPLITS, Context
from runner.datasets.tfrecords import framed
from runner.errors import ConfigError, DataError
from runner.workloads.go import examples, sgf
from tests.conftest import unused_port
from tests.workloads import random_game

pytestmark = pytest.mark.filterwarnings("ignore:Connecting to Bigtable emulator")
SPLITTING = {"val_fraction": 0.2, "test_fraction": 0.2, "split_seed": 0}


def game(text, size=9):
    (only,) = sgf.games(text if isinstance(text, bytes) else text.encode(), size)
    return only


def test_minigos_planes_for_a_capture_and_a_pass():
    played = game("(;SZ[9];B[ba];W[aa];B[ab];W[];B[ee];W[cd])")
    assert played.moves == [1, 0, 9, 81, 40, 29]
    digests = [
        hashlib.sha256(each.tobytes()).hexdigest() for each in np.split(played.positions, [6])
    ]
    assert digests == [
        "c84d7b5ef3fd1f01df0d6e3d7b3a88f0308d262cd0019e8cf4cb5610354f5562",
        "f4fec6dfb687dc5e53ad6c8ffceaa88561dada0af192b8f26b8f65b7128d7957",
    ]


@pytest.mark.parametrize(
    ("text", "moves"),
    [
        ("(;SZ[9];B[tt];W[])", [81, 81]),
        ("(;SZ[9];B[aa];C[a remark](;W[ba];B[ca])(;W[ii]))", [0, 1, 2]),
        ("\ufeffSaved from the web:\n(;SZ[9];B[aa];B[ba];W[ca])", [0, 1, 2]),
        ("(;SZ[9]CA[no-such-charset];B[aa])", [0]),
        (b"(;SZ[9]PB[\xff\xfe\x80];B[aa])", [0]),
        ("(;SZ[9]CA[Shift_JIS];B[aa]C[表];W[ba];B[ca])".encode("shift_jis"), [0, 1, 2]),
        ("(;SZ[9];B[aa]C[表];W[ba];B[ca])".encode("shift_jis"), [0, 1, 2]),
        ("(;SZ[9];B[aa]C[café];W[ba];B[ca])".encode("latin-1"), [0, 1, 2]),
        ("(;SZ[9];B[aa];W[ba])".encode("utf-16"), [0, 1]),
    ],
)
def test_games_as_they_are_really_saved(text, moves):
    assert game(text).moves == moves


def test_a_board_without_a_size_is_19():
    assert game("(;B[tt];W[ss])", 19).moves == [361, 360]


def test_setup_stones_are_no_moves_and_restart_the_history():
    first, second, _ = game("(;SZ[9]HA[4]AB[aa:bb];W[ee];AW[ii];W[ff])").positions
    assert first.sum((0, 1)).tolist() == [0, 4] * 8 + [0]
    assert second.sum((0, 1)).tolist() == [2, 4] * 8 + [0]


@pytest.mark.parametrize(
    ("result", "outcome", "is_known"),
    [
        *[("B+R", 1, True), ("w+3.5", -1, True), ("W+", -1, True), ("Draw", 0, True)],
        *[("0", 0, True), ("Void", 0, False), ("?", 0, False), ("Both lose", 0, False)],
    ],
)
def test_results(result, outcome, is_known):
    played = game(f"(;SZ[9]RE[{result}];B[aa])")
    assert (played.outcome, played.has_result) == (outcome, is_known)


BAD_GAMES = {
    "(;SZ[9];B[aa];W[aa])": "move 2, W[aa], is on an occupied point",
    "(;SZ[9];B[ba];W[];B[ab];W[aa])": "move 4, W[aa], is suicide",
    "(;SZ[9];B[zz])": "is not on the board",
    "(;SZ[9];B[pass])": "is not on the board",
    "(;SZ[9];B[aa];W[b": "cut short",
    "(;SZ[13];B[aa])": "13x13, not 9x9",
    "(;SZ[9:13];B[aa])": "SZ",
    "(;SZ[9])": "no moves",
    "a shopping list": "no SGF",
}


def test_convert_writes_what_minigo_reads_and_names_each_bad_game(project):
    project.write("in/both.SGF", random_game(0) + random_game(1))
    for number, text in enumerate(BAD_GAMES):
        project.write(f"in/bad{number}.sgf", text)
    done = project("convert", "sgf", "in", "--output", "out")
    assert done.out == f"2 games of 9x9, 24 positions, {len(BAD_GAMES)} skipped\n"
    for number, (line, reason) in enumerate(
        zip(done.err.splitlines(), BAD_GAMES.values(), strict=True)
    ):
        assert f"bad{number}.sgf" in line
        assert reason in line

    files = list(map(str, project.path.glob("out/*.tfrecord.zz")))
    records = [
        tf.train.Example.FromString(each).features.feature
        for each in tf.data.TFRecordDataset(files, "ZLIB").as_numpy_iterator()
    ]
    first = game(random_game(0))
    assert [each["x"].bytes_list.value[0] for each in records[:12]] == [
        each.tobytes() for each in first.positions[:-1]
    ]
    assert [
        np.frombuffer(each["pi"].bytes_list.value[0], "<f4").argmax() for each in records[:12]
    ] == first.moves
    assert [each["outcome"].float_list.value[0] for each in records] == [1] * 12 + [-1] * 12
    assert "not empty" in project("convert", "sgf", "in", "--output", "out", code=2).err


def test_a_symmetry_moves_planes_and_policy_alike_and_leaves_the_pass():
    planes, policy = np.zeros((200, 9, 9, 17), np.float32), np.zeros((200, 82), np.float32)
    planes[:, 0, 1, 3], policy[:, 1], policy[:, 81] = 1, 0.75, 0.25
    turned = examples.random_symmetry({"inputs": planes, "targets": policy}, tf.constant([1, 2]))
    points = turned["targets"].numpy().argmax(1)
    assert set(points) == {1, 7, 9, 17, 63, 71, 73, 79}
    assert (turned["inputs"].numpy()[..., 3].reshape(200, 81).argmax(1) == points).all()
    assert (turned["targets"].numpy()[:, 81] == 0.25).all()


GAMES = [random_game(seed, 8 + 2 * (seed % 3)) for seed in range(10)]


def from_files(folder, games, **settings):
    for number, text in enumerate(games):
        (folder / f"{number}.sgf").write_text(text)
    return go(Context(), path=[folder], **SPLITTING, **settings)


def whole(source, split):
    return next(source.batches(split, 1000))


def test_copies_of_a_game_stay_together_and_shuffled_positions_are_refused(tmp_path):
    games = [random_game(seed, 8) for seed in range(10)]
    (tmp_path / "twice.sgf").write_text("".join(games * 2))
    first, second = np.split(go(Context(), path=[tmp_path], **SPLITTING).split_codes, 2)
    assert (first.tolist(), len(set(first))) == (second.tolist(), 3)

    records = [one for text in games for one in examples.serialise_game(game(text))]
    order, path = np.random.default_rng(0).permutation(80), tmp_path / "mixed.tfrecord"
    path.write_bytes(b"".join(framed(records[index]) for index in order))
    with pytest.raises(ConfigError, match=r"data\.val_path"):
        go(Context(), path=[path], **SPLITTING)
    assert go(Context(), path=[path], **SPLITTING, split_by="random").size("train") > 40


def test_no_game_is_in_two_splits_and_a_share_can_be_kept(tmp_path):
    source = from_files(tmp_path, GAMES)
    game_of = np.repeat(range(10), [len(game(each).moves) for each in GAMES])
    games = [set(game_of[whole(source, split)["index"]]) for split in SPLITS]
    assert list(map(len, games)) == [6, 2, 2]
    assert len(set.union(*games)) == 10

    half = from_files(tmp_path, GAMES, keep=0.5, shuffle_buffer=20)
    count = source.size("train") // 2
    first, second = half.stream(step=0, batch_size=count, seed=0).take(2)["index"]
    assert len(set(first)) == len(set(second)) == count < len({*first, *second})


@pytest.fixture
def table(program, monkeypatch):
    from google.cloud import bigtable

    port = unused_port()
    monkeypatch.setenv("BIGTABLE_EMULATOR_HOST", f"127.0.0.1:{port}")
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    command = [program("cbtemulator"), "-host", "127.0.0.1", "-port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as emulator:
        try:
            emulator.stdout.readline()
            table = bigtable.Client("p", admin=True).instance("i").table("t")
            table.create(column_families={"tfexample": None, "metadata": None})
            yield table
        finally:
            emulator.kill()


def put(table, key, family, column, value):
    row = table.direct_row(key)
    row.set_cell(family, column, value)
    return row


def add_games(table, games, first):
    end, rows = first + len(games), []
    for number, text in enumerate(games, first):
        records = list(examples.serialise_game(game(text)))
        count = str(len(records))
        rows.append(
            put(table, f"ct_{number:010}_{count}", "metadata", "move_count", count.encode())
        )
        for move, record in enumerate(records):
            rows.append(put(table, f"g_{number:010}_m_{move:03}", "tfexample", "example", record))
    table.mutate_rows([*rows, put(table, "table_state", "metadata", "game_counter", end)])


def from_table(pinned=None):
    where = {"project": "p", "instance": "i", "table": "t", "window": len(GAMES)}
    settings = {"shuffle_buffer": 1, "keep": 1, "symmetries": False} | SPLITTING
    return go_bigtable(Context(pinned=pinned or {}), **where, **settings)


@pytest.mark.slow
def test_bigtable_gives_what_files_do_from_a_window_that_stays(table, tmp_path):
    with pytest.raises(DataError, match="game_counter"):
        from_table()
    add_games(table, [random_game(99), *GAMES], 0)
    streamed, files = from_table(), from_files(tmp_path, GAMES)
    add_games(table, [random_game(98)], 11)
    resumed = from_table(streamed.pins)
    assert streamed.digest == resumed.digest != from_table().digest
    for split in SPLITS:
        np.testing.assert_equal(whole(resumed, split), whole(files, split))


@pytest.mark.slow
def test_a_run_on_bigtable_resumes_exactly_while_games_arrive(table, project):
    add_games(table, GAMES, 0)
    where = ("data=go_bigtable", "data.project=p", "data.instance=i", "data.table=t")
    words = (*where, "model=dual_net", "model.blocks=0", "train.steps=6", "train.batch_size=4")
    unbroken, paused = project.train(*words), project.train(*words, "train.stop_at=3")
    add_games(table, GAMES[:3], 10)
    project("resume", paused.id)
    assert paused.digest == unbroken.digest

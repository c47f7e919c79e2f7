"""What must hold for any input: our own parsers, the splits, the schedules and a resume."""

import csv
import gzip
import io
import itertools
import math
import zlib
from contextlib import suppress
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import HealthCheck, assume, example, given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf

from runner.config.compose import Composer
from runner.config.config import single_run
from runner.config.overrides import parse_overrides, spell
from runner.config.tree import from_yaml, to_yaml
from runner.core.signals import Signals
from runner.core.status import Status, Stop
from runner.datasets.splits import split_rows
from runner.datasets.tfrecords import framed, read_records
from runner.errors import ConfigError, DataError
from runner.serving import sgf
from runner.serving.delimited import read_rows
from runner.store import archive, journal
from runner.store.folder import Folder
from runner.store.formats import with_checksum, without_checksum
from runner.store.provenance import observe_provenance
from runner.training import schedules
from tests.harness import Run
from tests.workloads import random_game

# The same examples every time, so that a failure is a change of ours.
settings.register_profile(
    "quick",
    max_examples=60,
    derandomize=True,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("quick")

KEYS = st.sampled_from(["a", "rate", "a_b", "on", "null_"])
WORDS = st.sampled_from(["null", "1e3", "true", "no", "010", "1_0", ".5", "inf", "a,b", "\\", "~"])
TEXT = WORDS | st.text(max_size=12).filter(lambda text: "${" not in text and text != "???")
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)


@st.composite
def harmed(draw, content):
    """Cut short, or with one byte changed."""
    place = draw(st.integers(0, len(content) - 1))
    if draw(st.booleans()):
        return content[:place]
    changed = content[place] ^ draw(st.integers(1, 255))
    return content[:place] + bytes([changed]) + content[place + 1 :]


def pieces(*choices, most=12):
    return st.lists(st.sampled_from(choices), max_size=most).map(choices[0][:0].join)


@given(VALUES)
def test_a_value_as_it_is_spelt_is_read_back(value):
    (override,) = parse_overrides([f"+model.x={spell(value)}"])
    assert repr(override.value) == repr(value)


@given(
    st.sampled_from(["seed=", "data.path=", "id=", "+a.b=", "~", ""]),
    pieces(
        *"[]{}(),:='\"\\ -1e.a", "range(", "interval(", "tag(log,", "int(", "glob(", "nan", "${"
    ),
    st.booleans(),
)
@example("seed=", "range(1,9,0)", True)
@example("seed=", "interval(a,b)", True)
@example("seed=", "shuffle(range(3))", True)
@example("seed=", "range(0,1e308,1e-308)", True)
def test_any_word_is_an_override_or_is_refused_as_typed(start, rest, sweeping):
    try:
        (override,) = parse_overrides([start + rest], sweeping=sweeping)
    except ConfigError as error:
        assert start + rest in str(error)  # noqa: PT017
    else:
        assert str(override) == start + rest


@given(st.dictionaries(KEYS, VALUES, max_size=4))
def test_a_stored_config_is_the_same_to_us_and_to_hydra(tree):
    text = with_checksum(to_yaml(tree))
    assert repr(from_yaml(without_checksum(text))) == repr(tree)
    assert repr(OmegaConf.to_container(OmegaConf.create(text))) == repr(tree)


@pytest.fixture(scope="module")
def users_yaml(tmp_path_factory):
    from runner.config.user_yaml import UserYaml

    folder = tmp_path_factory.mktemp("conf")
    return folder / "mine.yaml", UserYaml("user", f"user://{folder}")


@given(pieces(*(bytes([each]) for each in b"a1:-[]{}&*!#'\"|\t\n \r\0\xff"), b": ", b"\xff\xfe"))
@example(b"a: !!python/name:os.system")
@example(b"1")
@example(b"a: *b")
@example(b"a: 1\na: 2")
@example(b"# @package")
def test_any_yaml_is_read_or_is_refused_by_name(users_yaml, content):
    file, source = users_yaml
    file.write_bytes(content)
    try:
        assert OmegaConf.is_config(source.load_config("mine").config)
    except ConfigError as error:
        assert "mine.yaml" in str(error)  # noqa: PT017


@given(
    st.lists(st.lists(pieces(*'ab1é,;\t"\n ', most=5), min_size=3, max_size=3), max_size=5),
    st.sampled_from(",;\t|"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    st.sampled_from(["\n", "\r\n"]),
)
def test_a_table_is_read_as_it_was_written(cells, separator, encoding, ending):
    rows = [
        ["id", "a", "b", "c"],
        *([str(n), *(f"x{c}" for c in row)] for n, row in enumerate(cells)),
    ]
    csv.writer(text := io.StringIO(), delimiter=separator, lineterminator=ending).writerows(rows)
    found, guessed = read_rows(text.getvalue().encode(encoding), "t.csv", None)
    assert ([row.cells for row in found], guessed) == (rows, separator)


@given(pieces(*(bytes([each]) for each in b'a,;"\n\r\0\x81\xe9 '), b"\xff\xfe", b"sep="))
def test_any_bytes_are_a_table_or_are_refused_by_name(content):
    try:
        rows, _ = read_rows(content, "t.csv", None)
    except DataError as error:
        assert str(error).startswith("t.csv, line ")  # noqa: PT017
    else:
        assert all(first.line < second.line for first, second in pairwise(rows))


@given(
    st.lists(st.binary(max_size=30), min_size=1, max_size=4),
    st.sampled_from([bytes, gzip.compress, zlib.compress]),
    st.data(),
)
def test_records_come_back_and_damage_never_passes_for_one(tmp_path, records, packed, data):
    file, content = tmp_path / "a.tfrecord", packed(b"".join(map(framed, records)))
    file.write_bytes(content)
    assert list(read_records(file)) == records
    file.write_bytes(damaged := data.draw(harmed(content)))
    with suppress(DataError):
        found = list(read_records(file))
        # The format cannot tell of a plain file that was cut between two records.
        is_cut_cleanly = damaged == b"".join(map(framed, records[: len(found)]))
        assert found == (records[: len(found)] if is_cut_cleanly else records)


@given(st.integers(0, 50), st.data())
def test_a_damaged_game_is_skipped_with_a_reason_or_is_a_game(seed, data):
    content = random_game(seed, moves=6).encode()
    (whole,) = sgf.games(content, 9)
    assert (len(whole.moves), whole.positions[-1, ..., :2].sum()) == (6, 6)
    found = list(sgf.games(data.draw(harmed(content)), 9))
    assert found
    for game in (each for each in found if not isinstance(each, str)):
        assert game.positions.shape == (len(game.moves) + 1, 9, 9, 17)
        assert all(0 <= move <= 81 for move in game.moves)


@given(st.data())
def test_a_damaged_checkpoint_is_never_taken_for_another(data):
    content = archive.encode({"step": 7, "weights": [np.arange(6, dtype=np.float32)]})
    with suppress(archive.DamagedError):
        state = archive.decode(data.draw(harmed(content)), "step.npz")
        assert (state["step"], state["weights"][0].tolist()) == (7, [0, 1, 2, 3, 4, 5])


@given(st.sampled_from(["lr: 0.001\nseed: 3\n", '{\n  "lr": 0.001,\n  "seed": 3\n}\n']), st.data())
def test_a_damaged_setting_is_never_taken_for_another(text, data):
    head, _, body = with_checksum(text).encode().partition(b"\n")
    with pytest.raises(ValueError, match=r"crc32|utf-8"):
        without_checksum((head + b"\n" + data.draw(harmed(body))).decode())


@given(st.data())
def test_damage_to_a_journal_costs_only_the_lines_that_it_touches(data):
    entries = [journal.Entry(step, 1.5, {"loss": 1 / step}) for step in range(1, 5)]
    content = "".join(entry.line for entry in entries).encode()
    damaged = data.draw(harmed(content))
    intact = [each for each in entries if f"\n{each.line}".encode() in b"\n" + damaged]
    found = list(journal.parse(damaged))
    assert [each for each in found if each in intact] == intact
    assert len(found) <= len(intact) + 1


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9), st.integers(0, 40)), max_size=4))
def test_a_journal_has_each_step_once_however_often_it_is_resumed(tmp_path, deaths):
    (file := tmp_path / "metrics.jsonl").write_text("")
    saved = 0
    for further, unsaved, torn in [*deaths, (12, 0, 0)]:
        writer, reached = journal.Journal(file, saved), min(12, saved + further)
        for step in range(saved + 1, reached + 1):
            writer.append(step, {"loss": 1 / step, "steps_per_second": further})
        with file.open("a") as stream:
            stream.write(journal.Entry(reached + 1, 0, {"loss": 9}).line[:torn])
        saved = max(saved, reached - unsaved)
    assert Run(tmp_path).curve("loss") == [(step, 1 / step) for step in range(1, 13)]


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
        return split_rows({"train": len(column)}, chosen, **{role: column})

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


@given(st.integers(1, 60), st.integers(0, 20), st.floats(0, 1), st.floats(0.1, 4), st.booleans())
def test_a_rate_rises_through_its_warm_up_and_then_only_falls(length, warmup, end, power, stairs):
    timeline, unset = (
        schedules.Timeline(warmup + length, 7, warmup),
        dict.fromkeys(["steps", "epochs"]),
    )
    for schedule, last in (
        (schedules.cosine(timeline, end_factor=end, **unset), end),
        (schedules.polynomial(timeline, power=power, end_factor=end, cycle=False, **unset), end),
        (schedules.exponential(timeline, rate=0.5, staircase=stairs, **unset), None),
    ):
        rates = list(map(schedules.with_warmup(schedule, warmup), range(timeline.total + 5)))
        assert all(0 < first <= second + 1e-12 for first, second in pairwise(rates[: warmup + 1]))
        assert math.isclose(rates[warmup], 1)
        assert all(first >= second >= 0 for first, second in pairwise(rates[warmup:]))
        assert last is None or rates[timeline.total :] == pytest.approx([last] * 5)


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    """Trains a folder up to a step. Its two engines take turns, so a resume inherits nothing."""
    from runner.run.build import build
    from runner.run.session import Session

    words = "model.widths=[8] model.dropout=0.3 train.ema=0.9 decay=cosine train.batch_size=256"
    words += " train.steps=12 train.log_every=1 train.eval_every=5 diagnostics.pictures=false"
    config = single_run(Composer(), [*words.split(), "backend.xla=false"])
    builds = [build(config, is_at_start=True) for _ in range(2)]
    start, turns, origin = (
        builds[0].trainer.get_state(),
        itertools.cycle(builds),
        observe_provenance(),
    )

    def train(*pauses):
        path = tmp_path_factory.mktemp("resumed") / "run"
        with Folder.create(path, builds[0].config, [], origin) as folder:
            for pause in (*pauses, None):
                (built := next(turns)).trainer.set_state(start)

                def watcher(report, pause=pause):
                    return Stop("paused", Status.PAUSED) if report.step == pause else None

                assert Session(folder, built).run(Signals(), watcher).step == (pause or 12)
        run = Run(path)
        return run.digest, run.result["best"], run.results_of_training

    return train, train()


@settings(max_examples=6)
@given(st.sets(st.integers(1, 11), min_size=1, max_size=4))
def test_a_run_resumed_at_any_steps_ends_as_an_unbroken_one(train, pauses):
    resumed, unbroken = train
    assert resumed(*sorted(pauses)) == unbroken

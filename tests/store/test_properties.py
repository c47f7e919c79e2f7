"""What must hold for any damage to a checkpoint, a stored config or the journal."""

from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from runner.store import archive, journal
from runner.store.formats import with_checksum, without_checksum
from tests.harness import Run
from tests.strategies import damaged


@given(st.data())
def test_a_damaged_checkpoint_is_never_taken_for_another(data):
    content = archive.encode({"step": 7, "weights": [np.arange(6, dtype=np.float32)]})
    with suppress(archive.DamagedError):
        state = archive.decode(data.draw(damaged(content)), "step.npz")
        assert (state["step"], state["weights"][0].tolist()) == (7, [0, 1, 2, 3, 4, 5])


@given(st.sampled_from(["lr: 0.001\nseed: 3\n", '{\n  "lr": 0.001,\n  "seed": 3\n}\n']), st.data())
def test_a_damaged_setting_is_never_taken_for_another(text, data):
    head, _, body = with_checksum(text).encode().partition(b"\n")
    with pytest.raises(ValueError, match=r"crc32|utf-8"):
        without_checksum((head + b"\n" + data.draw(damaged(body))).decode())


@given(st.data())
def test_damage_to_a_journal_costs_only_the_lines_that_it_touches(data):
    entries = [journal.Entry(step, 1.5, {"loss": 1 / step}) for step in range(1, 5)]
    content = "".join(entry.line for entry in entries).encode()
    broken = data.draw(damaged(content))
    intact = [each for each in entries if f"\n{each.line}".encode() in b"\n" + broken]
    found = list(journal.parse(broken))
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

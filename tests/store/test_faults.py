"""Kills, full disks and damaged files. `python -m tests.drill` is the long form of these."""

import random
import shutil
import zipfile

import pytest

from tests.drill import damage, disks
from tests.drill.kills import ANY_TIME, DATABASE, EXPORT, Drill
from tests.harness import STORED


@pytest.fixture
def disk(tmp_path, program):
    program("unshare")
    with disks.small_disk(tmp_path) as disk:
        if disk is None:
            program("the right to make a mount namespace")
        shutil.copytree(STORED, disk.project.home / "digits")
        yield disk


def replace(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


@pytest.mark.slow
def test_the_drill_in_short(tmp_path):
    drill = Drill(tmp_path, seed=0)
    try:
        drill.episode("run", "mlp", [DATABASE, "a checkpoint", ANY_TIME, EXPORT])
    finally:
        drill.project.close()
    assert {moment for _, moment, _ in drill.kills} >= {DATABASE, "a checkpoint", EXPORT}


@pytest.mark.slow
def test_a_full_disk_stops_a_sweep_and_fails_no_trial_for_good(disk):
    assert disks.fill_up(disk, ("resume", "swept"), free=16_000)
    assert disk.project.swept().statuses == ["finished"] * 2


@pytest.mark.slow
def test_on_a_full_disk_a_run_can_still_be_deleted(disk):
    disk.leave_free(0)
    disk.project("delete", "paused", "--yes")
    assert not disk.project.run("paused").path.exists()


@pytest.mark.slow
def test_a_read_only_home_can_be_read_and_refuses_the_rest(disk):
    project = disk.project
    assert disk.mount("remount,ro")
    assert len(project("runs", "--json").json) == 3
    assert "paused" in project("show", "swept").out
    for words in (
        ["resume", "paused"],
        ["resume", "swept"],
        ["delete", "-y", "paused"],
        ["seed=1"],
    ):
        assert "Read-only file system" in project(*words, code=2).err
    assert "Read-only file system" in project("sync", code=1).err


@pytest.mark.parametrize(
    ("ref", "name", "old", "new"),
    [
        ("paused", "config.yaml", "lr: 0.01", "lr: 0.03"),
        ("swept", "plan.json", '"optimizer.lr": 0.01', '"optimizer.lr": 0.03'),
    ],
)
def test_a_changed_digit_is_not_trained_on(old_home, ref, name, old, new):
    replace(old_home.run(ref).path / name, old, new)
    assert f"{name} cannot be read: it does not match" in old_home("resume", ref, code=3).err


def test_a_resume_makes_a_damaged_result_or_model_again(old_home):
    run = old_home.run("finished")
    before = run.result
    damage.cut_short(run.path / "model.keras", random.Random(0))
    old_home("resume", "finished")
    with zipfile.ZipFile(run.path / "model.keras") as model:
        assert model.testzip() is None

    replace(run.path / "result.json", '"step": 40', '"step": 41')
    damage.cut_short(run.path / "metrics.jsonl", random.Random(1))
    assert "resume" in old_home("show", "finished", code=3).err
    assert "metrics.jsonl is damaged" in old_home("resume", "finished").err
    for key in ("status", "step", "best", "weights_sha256"):
        assert run.result[key] == before[key]

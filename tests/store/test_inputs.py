"""The one record of the files that a run's own code names."""

import os
from pathlib import Path

import pytest

from runner.config.compose import Composer
from runner.config.config import single_run
from runner.store import inputs, kept_code
from runner.store.folder import Folder
from runner.usercode import user_code

MINE = """
from pathlib import Path

def data(extra):
    table = open(Path("tables") / "train.csv"), open(Path({elsewhere!r}) / "far.csv")
    log, login = Path("log.txt"), open("db.ini")
    table.to_csv("preds.csv")
    return Path("pictures")
"""
NAMES = ("tables/train.csv", "train.csv", "log.txt", "preds.csv", "given.bin", "pictures/a/1.png")


@pytest.fixture
def start(tmp_path, monkeypatch):
    for name in (*(f"here/{name}" for name in NAMES), "far/far.csv"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("first")
    monkeypatch.chdir(tmp_path / "here")
    Path("db.ini").write_text("password = hunter22")
    Path("mine.py").write_text(MINE.format(elsewhere=str(tmp_path / "far")))

    def start(**pins):
        words = ["data=custom", "data._target_=mine.data", "data.extra=given.bin"]
        config = single_run(Composer(), words).with_values({"pinned.data": pins})
        (folder := Folder(tmp_path / "runs/custom/first")).path.mkdir(parents=True)
        folder.write_config(config)
        with user_code.importable():
            kept_code.keep(folder, [config])
        return folder

    return start


def test_joined_absolute_and_given_paths_are_compared_by_their_contents(start, tmp_path):
    folder, far = start(), tmp_path / "far/far.csv"
    assert tmp_path / "here/tables/train.csv" in inputs.paths(folder)
    assert Path("preds.csv") not in inputs.paths(folder)
    os.utime(far, (1, 1))
    Path("db.ini").write_text("password = hunter333")
    assert inputs.find_changed_inputs(folder) == []
    for name in (far, "tables/train.csv", "given.bin", "preds.csv", "pictures/a/1.png"):
        Path(name).write_text("second")
    assert set(inputs.find_changed_inputs(folder)) == {str(far), "tables/train.csv", "given.bin"}


def test_a_streamed_pipelines_folder_is_compared(start):
    folder = start(why_live="it is asked for")
    Path("pictures/a/2.png").write_text("new")
    assert inputs.find_changed_inputs(folder) == ["pictures"]


def test_only_what_the_run_itself_writes_is_exempt(start):
    folder = start()
    with inputs.noting_outputs(folder):
        Path("log.txt").write_text("the run's")
        assert os.system("echo edited > given.bin") == 0
    assert inputs.find_changed_inputs(folder) == ["given.bin"]
    assert kept_code.find_edited(folder, [folder.config()]) == []

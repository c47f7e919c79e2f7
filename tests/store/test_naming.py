"""Unrelated files of one name get an experiment each."""

import shutil

import pytest

from runner.config.compose import Composer
from runner.config.config import single_run
from runner.store.folder import Folder
from runner.store.naming import experiment_name
from runner.store.provenance import observe_provenance


@pytest.fixture
def start(project, monkeypatch):
    """Make a run's folder as a start would, and give its experiment."""
    monkeypatch.chdir(project.path)
    composer = Composer()
    for folder in ("census", "gems", "old/gems"):
        project.write(f"{folder}/train.csv", f"x,y\n{folder},1\n")

    def start(file, id, *more):
        words = ["data=csv", f"data.path={file}", "data.target=y", f"id={id}", *more]
        config = single_run(composer, words)
        path = project.home / (name := experiment_name(config, words)) / id
        if not path.exists():
            with Folder.create(
                path, config.with_values({"name": name}), words, observe_provenance()
            ):
                pass
        return name

    return start


def test_the_folder_is_added_only_for_another_file(start, project):
    assert start("census/train.csv", "a") == "train"
    assert start("gems/train.csv", "a") == "train-gems"
    assert start("old/gems/train.csv", "b") == "train-gems-old"
    assert start("census/train.csv", "c") == "train"
    assert start("gems/train.csv", "d", "name=train") == "train"
    assert start("census/train.csv", "a") == "train"
    shutil.rmtree(project.home / "train")
    assert start("gems/train.csv", "a") == "train-gems"


def test_a_copied_or_moved_file_is_the_same_file(start, project):
    start("census/train.csv", "a")
    shutil.copytree("census", "copy")
    assert start("copy/train.csv", "b") == "train"
    shutil.rmtree(project.home / "train/b")
    shutil.move("census", "old")
    assert start("old/census/train.csv", "c") == "train"
    assert start("gems/train.csv", "d") == "train-gems"


@pytest.mark.slow
def test_runs_and_sweeps_are_named_so_and_continue_by_id(tracked):
    for folder, power in {"census": 1, "gems": 2}.items():
        rows = "".join(f"{x / 8},{(x / 8) ** power}\n" for x in range(200))
        tracked.write(f"{folder}/train.csv", f"x,y\n{rows}")
    words = ("data=csv", "data.target=y", "train.steps=2", "diagnostics.pictures=false")
    tracked.train(*words, "data.path=census/train.csv", "id=one")
    gems = (*words, "data.path=gems/train.csv")
    tracked.train(*gems, "id=one")
    assert "nothing left to train" in tracked(*gems, "id=one").err
    for seeds in ("0,1", "0,1,2"):
        tracked.sweep(*gems, f"seed={seeds}", "sweep.workers=1")
    listed = [(each["name"], each["id"], each["step"]) for each in tracked("runs", "--json").json]
    assert listed == [("train", "one", 2), ("train-gems", "one", 2), ("train-gems", "swept", 3)]

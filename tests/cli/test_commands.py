"""Listing, showing and deleting runs, and the references that name them."""

import json
import shutil
import time

import pytest

from tests.harness import TINY, mlflow_runs


@pytest.fixture(scope="module")
def three(shared_project):
    for words in (["id=alpha"], ["id=alpine", "name=other"], ["id=alpha", "name=other", "seed=1"]):
        shared_project("tracking.mode=offline", "diagnostics.pictures=false", *TINY, *words)
    return shared_project


def test_runs_lists_each_with_its_overrides(three):
    lines = three("runs").out.splitlines()
    assert " ".join(lines[0].split()) == "id name status step date objective test overrides"
    result = three.run("alpha", "other").result
    date = time.strftime("%Y-%m-%d", time.localtime(result["created"]))
    assert lines[3].split()[:5] == ["alpha", "other", "finished", "60/60", date]
    assert f"accuracy {result['metrics']['test/accuracy']:.4g}" in lines[3]
    assert lines[3].endswith("seed=1")
    assert [each["id"] for each in three("runs", "--json").json] == ["alpha", "alpine", "alpha"]


@pytest.mark.parametrize(
    ("ref", "expected"),
    [
        ("alpi", "other/alpine"),
        ("digits/alpha", "digits/alpha"),
        ("digits/a", "digits/alpha"),
        ("runs/other/alpine/", "other/alpine"),
        ("last", "other/alpha"),
    ],
)
def test_references(three, ref, expected):
    assert three("show", ref, "--json").json["folder"] == str(three.home / expected)


def test_references_that_name_no_one_run(three):
    assert "digits/alpha, other/alpha" in three("show", "alpha", code=2).err
    assert "Did you mean alpine?" in three("show", "alpnie", code=2).err
    assert "no runs in" in three("show", "last", "--home", "nowhere", code=2).err
    assert "no runs in" in three("ui", "--home", "nowhere", code=2).err


def test_show_has_the_scores_and_the_variables(three):
    shown = " ".join(three("show", "alpine").out.split())
    for expected in (
        "status finished",
        "best val/loss",
        "test/accuracy",
        "dense/kernel (64, 16) 1,024",
    ):
        assert expected in shown


def test_an_unreadable_run_does_not_hide_the_others(three, project):
    shutil.copytree(three.home, project.home)
    (project.home / "digits/alpha/result.json").write_text("{")
    newer = project.run("alpine")
    (newer.path / "result.json").write_text(json.dumps(newer.result | {"format": 99}))
    done = project("runs", "--json")
    assert len(done.json) == 1
    assert "result.json cannot be read" in done.err
    assert "Upgrade trialrun" in done.err


def test_delete_asks_and_then_removes_the_folder_and_the_record(tracked):
    run = tracked.train(*TINY)
    tracked("sync")
    tracked("delete", run.id, stdin="n\n")
    assert "--yes" in tracked("delete", run.id, code=2).err
    assert run.path.exists()
    tracked("delete", run.id, stdin="y\n")
    assert not list(run.path.parent.iterdir())
    assert not mlflow_runs(tracked.mlflow())
    assert not [file for file in (tracked.home / "artifacts").rglob("*") if file.is_file()]

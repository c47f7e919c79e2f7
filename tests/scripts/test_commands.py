"""The subcommands on a script's run, and that run after kills and on another machine."""

import shutil
import signal

import pytest

from runner.tracking.runs import Record
from runner.tracking.uploads import Uploaded
from tests.harness import ROOT, Project, assert_mirrored, mlflow_runs

pytestmark = pytest.mark.slow

SCRIPT = (ROOT / "tests/drill/two_stages.py").read_text()
WORDS = ("train.py", "checkpoint.every=7", "backend.threads=1", "diagnostics.pictures=false")
OFFLINE = (*WORDS, "tracking.mode=offline")


@pytest.fixture(scope="module")
def whole(shared_project):
    shared_project.write("train.py", SCRIPT)
    done = shared_project(*OFFLINE, "id=whole")
    run = shared_project.run("whole")
    run.prints = done.out.splitlines()[1:]
    assert len(run.prints) == 9
    return run


def test_kills_in_each_stage_and_between_them_change_no_bit_and_no_print(project, whole):
    project.write("train.py", SCRIPT)
    words, checkpoints = (*OFFLINE, "id=hit"), []
    for place in ("after epoch 1", "between the stages", "after epoch 4", "after the stages"):
        request = project.write(f"kill {place}", "")
        project(*words, code=-signal.SIGKILL)
        assert not request.exists()
        checkpoints.append(project.run("hit").checkpoints[-1])
        words = ("resume", "hit")
    assert checkpoints == [14, 30, 44, 60]
    done, run = project(*words), project.run("hit")
    assert done.out.splitlines()[1:] == whole.prints
    assert (run.digest, run.result["best"]) == (whole.digest, whole.result["best"])
    assert run.results_of_training == whole.results_of_training
    assert run.result["exact"]


def test_another_machine_goes_on_in_the_second_stage(project, server, whole):
    def has_arrived():
        runs = mlflow_runs(server.client(), id="lost")
        return runs and Uploaded.of(Record.of(runs[0])).endings

    project.write("train.py", SCRIPT)
    words = (*WORDS, "id=lost", f"tracking.uri={server.uri}")
    project(*words, "train.stop_at=45")
    assert has_arrived()
    shutil.rmtree(project.home)
    request = project.write("kill after epoch 1", "")  # If the first stage trains again.
    assert "Continuing the MLflow run" in project(*words).err
    assert request.exists()
    assert project.run("lost").digest == whole.digest
    assert_mirrored(server.client(), project.run("lost"))
    assert not has_arrived()


def test_rerun_takes_the_stored_script_unless_told_and_compare_shows_the_edit(
    shared_project, whole, tmp_path
):
    project, elsewhere = shared_project, Project(tmp_path)
    project.write("train.py", SCRIPT.replace("Dropout(0.2)", "Dropout(0.4)"))
    again = ("rerun", "whole", "--home", project.home)
    assert elsewhere(*again, "id=same").out.splitlines()[1:] == whole.prints
    elsewhere(*again, "id=edited", "--current-code", "script.UNITS=8")
    assert not list(tmp_path.iterdir())
    assert "Did you mean script.UNITS" in elsewhere(*again, "script.UNIT=8", code=2).err
    compared = project("compare", "whole", "edited", "--json").json
    assert compared["settings"] == {"script.UNITS": [16, 8]}
    (edit,) = compared["code"]
    assert "+head = [keras.layers.Dropout(0.4)" in edit["diff"]
    assert compared["scores"]["val/loss"][0] == whole.result["best"]["value"]


def test_commands_that_need_the_data_refuse(shared_project, whole):
    for command in ("evaluate", "refit"):
        assert "script" in shared_project(command, "whole", code=2).err


def test_a_run_without_a_model_is_listed_shown_compared_synced_and_deleted(tracked):
    project = tracked
    project.write("plain.py", "A = 1\nscore = 2 * A\n")
    for id, value in (("a", 1), ("b", 2)):
        words = f"id={id}", f"script.A={value}", "objective.metric=script/score"
        project("plain.py", *words, "tracking.mode=offline")
    assert [run["id"] for run in project("runs", "--sort", "script/score", "--json").json] == [
        *"ba"
    ]
    assert "script/score" in project("show", "a").out
    assert project("compare", "a", "b", "--json").json["scores"] == {"script/score": [2, 4]}
    project("compare", "a", "b", "--output", "page.html")
    for command in ("evaluate", "explain", "refit", "postmortem", "export"):
        done = project.start(command, "a").wait()
        assert done.code in (2, 4)
        assert len(done.err.splitlines()) == 1
    project("sync")
    assert_mirrored(project.mlflow(), project.run("a"))
    project("delete", "a", "--yes")
    assert [run["id"] for run in project("runs", "--json").json] == ["b"]

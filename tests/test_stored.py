"""What any release has written, this one opens and resumes. `fixtures/write.sh` adds a release."""

import csv
import io
import shutil

import numpy as np
import pytest

from tests.harness import ROOT, Project, assert_mirrored

RELEASES = sorted(path.name for path in (ROOT / "tests/fixtures").glob("*/"))


@pytest.fixture(scope="module", params=RELEASES)
def old(request, tmp_path_factory, empty_database):
    project = Project(tmp_path_factory.mktemp(request.param))
    shutil.copytree(ROOT / "tests/fixtures" / request.param, project.home)
    shutil.copy(empty_database, project.home)
    yield project
    project.close()


def test_it_is_listed_shown_and_mirrored(old):
    listed = {each["id"]: each for each in old("runs", "--json").json}
    assert {id: each["kind"] for id, each in listed.items()} == {
        "finished": "run",
        "paused": "run",
        "swept": "sweep",
    }
    shapes = [each["shape"] for each in old("show", "paused", "--json").json["variables"]]
    assert shapes == [[64, 4], [4], [4, 10], [10]]
    assert old("show", "swept", "--json").json["leaderboard"][0]["trials"] == [0, 1]
    old("sync")
    for run in (old.run("finished"), old.run("paused"), *old.swept().trials):
        assert_mirrored(old.mlflow(), run)


def test_its_model_scores_as_recorded_and_predicts(old):
    recorded = old.run("finished").result["metrics"]["test/loss"]
    scored = old("evaluate", "finished", "--split", "test", "--json").json
    assert scored["metrics"]["test/loss"] == pytest.approx(recorded, rel=1e-4)
    np.save(old.path / "two.npy", np.zeros((2, 8, 8, 1), np.float32))
    rows = list(csv.DictReader(io.StringIO(old("predict", "finished", "two.npy").out)))
    assert [row["prediction"].isdigit() for row in rows] == [True, True]


def test_its_run_and_its_sweep_go_on_to_the_finished_ones_result(old):
    """To within rounding, since this may be another processor."""
    for id, run in (("paused", old.run("paused")), ("swept", old.swept().trials[0])):
        before = run.records
        old("resume", id)
        assert (run.result["status"], run.records[: len(before)]) == ("finished", before)
        assert "resuming from step 20" in (run.path / "run.log").read_text()
        assert run.result["best"] == pytest.approx(old.run("finished").result["best"], rel=1e-4)
    assert old.swept().statuses == ["finished"] * 2

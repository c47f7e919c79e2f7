"""What any release has written, this one opens and resumes. `fixtures/write.sh` adds a release."""

import io
import json
import multiprocessing
import shutil
from concurrent.futures import ProcessPoolExecutor

import keras
import numpy as np
import pandas as pd
import pytest

from tests.fixtures.kinds import is_of_format_1
from tests.fixtures.write import outcome
from tests.harness import ROOT, Project, Sweep, assert_mirrored, slow_except

FIXTURES = ROOT / "tests/fixtures"
RELEASES = sorted(path.name for path in FIXTURES.glob("release-*"))
PROJECTS = sorted(path.parent.name for path in FIXTURES.glob("release-*/project"))
SLOW = pytest.mark.slow
# For each kind of run: where its data now lies, and what it predicts from.
RUNS = {
    "table": (["data.path=orders.csv"], "new_orders.csv"),
    "images": (["data.path=shapes"], "shapes"),
    "own": ([], "waves.npy"),
    "pixels": ([], "pixels.npy"),
    "pruned": (["data.path=orders.csv"], "new_orders.csv"),
    "tabular": (["data.path=notes.csv"], "notes.csv"),
    "forecast": (["data.path=sales.csv"], "sales.csv"),
    "compiled": ([], "tickets.csv"),
    "stepping": ([], "waves.npy"),
    "ensemble": ([], "new_orders.csv"),
    "refit": ([], "new_orders.csv"),
}
# Their dropout masks, or their pipelines, are drawn in another way now.
RESEEDED = ("images", "own", "tabular", "stepping")


def stored_runs(id, *quick):
    """Each release's runs with this id. `make test` takes the quick kinds of the oldest."""
    return [
        pytest.param(
            release, name, marks=() if (release == PROJECTS[0] and name in quick) else SLOW
        )
        for release in PROJECTS
        for name in RUNS
        if (FIXTURES / release / "project/runs" / name / id).is_dir()
    ]


@pytest.fixture(scope="module", params=slow_except(RELEASES, RELEASES[0]))
def old(request, tmp_path_factory, empty_database):
    project = Project(tmp_path_factory.mktemp(request.param))
    shutil.copytree(FIXTURES / request.param / "digits", project.home / "digits")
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
    images = np.random.default_rng(0).random((20, 8, 8, 1), np.float32)
    np.save(old.path / "images.npy", images)
    found = predict(old, "finished", "images.npy")
    logits = keras.models.load_model(old.run("finished").path / "model.keras")(images)
    assert list(found["prediction"]) == list(np.argmax(logits, 1))
    np.testing.assert_allclose(found.filter(like="prob_"), keras.ops.softmax(logits), atol=1e-5)


@pytest.mark.slow
def test_its_run_and_its_sweep_go_on_to_the_finished_ones_result(old):
    """To within rounding, since this may be another processor."""
    for id, run in (("paused", old.run("paused")), ("swept", old.swept().trials[0])):
        before = run.records
        old("resume", id)
        assert (run.result["status"], run.records[: len(before)]) == ("finished", before)
        assert "resuming from step 20" in (run.path / "run.log").read_text()
        assert run.result["best"] == pytest.approx(old.run("finished").result["best"], rel=1e-4)
    assert old.swept().statuses == ["finished"] * 2


@pytest.fixture(params=slow_except(PROJECTS, PROJECTS[0]))
def stored(request, project):
    """A working folder that has moved since a release wrote it."""
    shutil.copytree(FIXTURES / request.param / "project", project.path, dirs_exist_ok=True)
    return project


def expected(stored):
    return json.loads((stored.path / "expected/outcomes.json").read_text())


def assert_predicts(stored, name, predictions):
    then = pd.read_csv(stored.path / f"expected/{name}.csv")
    pd.testing.assert_frame_equal(predictions, then, check_dtype=False, rtol=1e-4, atol=1e-6)


def predict(stored, ref, inputs):
    return pd.read_csv(io.StringIO(stored("predict", ref, inputs).out))


def assert_ends_as(stored, run, then):
    """To within rounding, which differs between formats and between processors."""
    now, is_migrated = outcome(run), is_of_format_1(stored.home / "table/finished")
    assert (now["status"], now["step"]) == (then["status"], then["step"])
    is_reseeded = is_migrated and run.path.parent.name in RESEEDED
    assert now["val/loss"] == pytest.approx(then["val/loss"], rel=0.5 if is_reseeded else 1e-3)
    has_gone_on = now["status"] != "pruned"
    assert not (is_migrated and has_gone_on and run.result["exact"])


def prunes_otherwise(stored):
    """Whether the project was written by a release whose rule for pruning has since changed."""
    return not (stored.home / "compiled").exists()


def test_every_run_of_a_project_is_listed(stored):
    listed = [(each["name"], each["id"], each["status"]) for each in stored("runs", "--json").json]
    folders = [path for path in stored.home.glob("*/*") if path.name in ("finished", "paused")]
    assert len(folders) > 10
    assert sorted(listed) == sorted((path.parent.name, path.name, path.name) for path in folders)


@pytest.mark.parametrize(("stored", "name"), stored_runs("finished", *RUNS), indirect=["stored"])
def test_a_finished_run_predicts_what_it_did(stored, name):
    _, inputs = RUNS[name]
    assert_predicts(stored, name, predict(stored, f"{name}/finished", inputs))


@pytest.mark.parametrize(
    ("stored", "name"), stored_runs("paused", "table", "own"), indirect=["stored"]
)
def test_a_paused_run_ends_as_the_unbroken_one(stored, name):
    moved, _ = RUNS[name]
    run = stored.run("paused", name)
    stored("resume", f"{name}/paused", *moved)
    assert "resuming from step 5" in (run.path / "run.log").read_text()
    assert_ends_as(stored, run, outcome(stored.run("finished", name)))


@pytest.mark.slow
def test_a_paused_search_keeps_its_trials_and_draws_more(stored):
    search, then = Sweep(stored.home / "search/paused"), expected(stored)["search"]
    assert set(search.statuses) == (
        {"paused", "pruned"} if prunes_otherwise(stored) else {"paused"}
    )
    assert {ending["status"] for ending in then} == {"finished", "pruned"}
    rates = [row["optimizer.lr"] for row in search.table]
    one_more = (f"sweep.trials={len(then) + 1}", "train.stop_at=null")
    stored("resume", "search/paused", "data.path=orders.csv", *one_more)
    *earlier, drawn = search.trials
    assert drawn.result["status"] in ("finished", "pruned")
    assert len({row["optimizer.lr"] for row in search.table} - set(rates)) == len(then) + 1 - len(
        rates
    )
    assert search.state["status"] == "finished"
    assert not (is_of_format_1(stored.home / "table/finished") and search.state["exact"])
    if prunes_otherwise(stored):  # Today's rule may prune other trials.
        assert set(search.statuses) == {"finished", "pruned"}
        return
    for trial, ending in zip(earlier, then, strict=True):
        assert_ends_as(stored, trial, ending)


def test_an_archive_predicts_and_scores_without_its_run(stored):
    on_run = stored("evaluate", "table/finished", "--data", "orders.csv", "--json").json
    shutil.rmtree(stored.home)
    assert_predicts(stored, "table", predict(stored, "table.tar.gz", "new_orders.csv"))
    on_archive = stored("evaluate", "table.tar.gz", "--data", "orders.csv", "--json").json
    assert on_archive["metrics"] == pytest.approx(on_run["metrics"], rel=1e-4)


def _predict_with_mlflow(folder):
    import mlflow.pyfunc

    model = mlflow.pyfunc.load_model(str(folder / "logged_model"))
    return model.predict(pd.read_csv(folder / "new_orders.csv"))


def test_a_logged_model_predicts_what_its_run_did(stored):
    # In a process of its own, since loading it imports the code that it carries.
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as process:
        predictions = process.submit(_predict_with_mlflow, stored.path).result()
    assert_predicts(stored, "table", predictions)

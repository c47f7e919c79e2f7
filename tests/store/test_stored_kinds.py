"""Each kind of run that a release stored gives what it gave then. See `fixtures/kinds.py`."""

import json
import shutil

import pandas as pd
import pytest

from tests.fixtures import kinds
from tests.fixtures.kinds import EXPORTS, KINDS
from tests.harness import ROOT, Project, Run, Sweep, assert_mirrored

FIXTURES = ROOT / "tests/fixtures"
RELEASES = sorted(path.parent.name for path in FIXTURES.glob("release-*/kinds"))
SLOW = pytest.mark.slow
# Their dropout masks, or their pipelines, are drawn in another way now.
RESEEDED = (
    *("live", "batch_shards", "by_time", "given_splits"),
    *("channel_prune", "cluster", "quantize"),
)


def each_kind(*quick, unless=lambda name: False):
    return pytest.mark.parametrize(
        ("stored", "name"),
        [
            pytest.param(
                release, name, marks=() if release == RELEASES[0] and name in quick else SLOW
            )
            for release in RELEASES
            for name in KINDS
            if (FIXTURES / release / "kinds/finished" / name).is_dir() and not unless(name)
        ],
        indirect=["stored"],
    )


@pytest.fixture
def stored(request, tmp_path):
    shutil.copytree(FIXTURES / request.param / "kinds", tmp_path / "kinds")
    kinds.move_paths(tmp_path)
    project = Project(tmp_path / "kinds")
    yield project
    project.close()


def expected(stored, name):
    return json.loads((stored.path / f"expected/{name}.json").read_text())


def assert_scores(now, then):
    """A later version may add metrics."""
    assert {name: now.get(name) for name in then} == pytest.approx(then, rel=1e-4, abs=1e-6)


def assert_predicts(stored, ref, inputs, name, atol=1e-6):
    then = pd.read_csv(stored.path / f"expected/{name}.csv")
    now = kinds.predict(stored, ref, inputs).rename(columns=str)
    pd.testing.assert_frame_equal(now, then, check_dtype=False, rtol=1e-4, atol=atol)


@each_kind("functions")
def test_it_shows_scores_and_predicts_as_it_did(stored, name):
    kind, ref, then = KINDS[name], f"finished/{name}/stored", expected(stored, name)
    assert kinds.show(stored, ref) == then["shown"]
    assert_scores(kinds.evaluate(stored, ref, kind.splits), then["scores"])
    assert_predicts(stored, ref, kind.inputs, name)


@each_kind("by_group")
def test_it_resumes_to_the_same_end(stored, name):
    """To within rounding, which differs between formats and between processors."""
    then = expected(stored, name)
    is_migrated = kinds.is_of_format_1(stored.path / "paused" / name)
    for now, ending in zip(kinds.resume(stored, name, "paused"), then["resumed"], strict=True):
        assert (now["status"], now["step"]) == (ending["status"], ending["step"])
        tolerance = 0.5 if is_migrated and name in RESEEDED else 1e-3
        assert now["val/loss"] == pytest.approx(ending["val/loss"], rel=tolerance)
        assert not (is_migrated and now["exact"])


# Its data is not stored, and an export is scored.
@each_kind(unless=lambda name: name == "objects")
def test_its_export_predicts_as_it_did(stored, name):
    kind = KINDS[name]
    file = EXPORTS[kind.format]
    stored("export", f"finished/{name}/stored", "--format", kind.format, "--output", file)
    shutil.rmtree(stored.path / "finished")
    assert_predicts(stored, file, kind.inputs, name, atol=1e-5)


@each_kind(unless=lambda name: KINDS[name].is_sweep)
def test_a_new_run_starts_from_its_weights(stored, name):
    assert kinds.kernels_not_taken(stored, name, f"finished/{name}/stored") == []


@SLOW
@pytest.mark.parametrize("stored", RELEASES, indirect=True)
@pytest.mark.parametrize("home", ["paused", "finished"])
def test_a_home_is_listed_and_mirrored(stored, home, empty_database):
    stored.home = stored.path / home
    folders = list(stored.home.glob("*/stored"))
    listed = stored("runs", "--json", "--home", home).json
    assert {each["name"]: each["status"] for each in listed} == {
        folder.parent.name: home for folder in folders
    }
    shutil.copy(empty_database, stored.home)
    stored("sync", "--home", home)
    for folder in folders:
        for run in Sweep(folder).trials or [Run(folder)]:
            assert_mirrored(InExperiment(stored.mlflow(), folder.parent.name), run)


class InExperiment:
    """An MLflow client that sees one experiment, since the stored runs share an id."""

    def __init__(self, client, name):
        self.search_experiments = lambda: [client.get_experiment_by_name(name)]
        self.search_runs, self.get_metric_history = client.search_runs, client.get_metric_history


@SLOW
@pytest.mark.parametrize("stored", RELEASES, indirect=True)
@pytest.mark.parametrize("format", EXPORTS)
def test_a_stored_export_predicts_scores_and_starts_a_run(stored, format):
    file = f"exports/{EXPORTS[format]}"
    assert_predicts(stored, file, "new_visits.csv", format)
    scored = stored("evaluate", file, "--data", "visits.csv", "--json").json
    assert_scores(scored["metrics"], expected(stored, "exports")[format])
    if format in ("keras", "archive"):  # The others do not hold their weights by name.
        assert kinds.kernels_not_taken(stored, "classes", file) == []


@SLOW
@pytest.mark.parametrize(
    ("release", "run"),
    [
        (file.parent.name, run)
        for file in sorted(FIXTURES.glob("release-*/scores.json"))
        for run in json.loads(file.read_text())
    ],
)
def test_a_run_of_digits_or_of_the_project_scores_as_it_did(project, release, run):
    part = run.partition("/")[0]
    shutil.copytree(FIXTURES / release / part, project.path / part)
    kinds.move_paths(project.path)
    then = json.loads((FIXTURES / release / "scores.json").read_text())[run]
    splits = [split for split in ("val", "test") if f"{split}/loss" in then]
    assert splits
    assert_scores(kinds.evaluate(project, run, splits), then)

"""Servers as teams have them: old, behind a login, slow, or unable to store a file."""

import os
import shutil
import time
from pathlib import Path

import mlflow
import numpy as np
import pytest
from mlflow import MlflowClient

from runner.store.folder import Folder, SweepFolder
from runner.tracking.address import Address
from runner.tracking.description import run_name
from runner.tracking.mirror import Mirror, Mirrors
from runner.tracking.runs import local_folder
from tests.harness import ROOT, TINY, assert_mirrored, mlflow_runs
from tests.servers import TrackingServer, proxy

QUICK = (*TINY, "backend.xla=false", "diagnostics.pictures=false")


@pytest.fixture
def mlflow_2(program):
    """The Python of an environment that has MLflow 2. `make test-slow` makes one."""
    python = Path(os.environ.get("MLFLOW_2_PYTHON", ROOT / ".venv/mlflow-2/bin/python"))
    return python if python.exists() else program("an environment with MLflow 2")


@pytest.mark.slow
def test_mlflow_2_gets_the_model_as_an_artifact(project, tmp_path_factory, mlflow_2, monkeypatch):
    """Its file store would keep a step twice, where a database would not."""
    with TrackingServer(tmp_path_factory.mktemp("old"), "mlruns", python=mlflow_2) as old:
        env, client = {"MLFLOW_TRACKING_URI": old.uri}, old.client()
        done = project(*QUICK, "id=old", "tracking.register=served", env=env)
        assert "older than version 3" in done.err
        assert "To catch up" not in done.err
        found = assert_mirrored(client, project.run("old"))
        assert found.info.status == "FINISHED"
        monkeypatch.setenv("MLFLOW_TRACKING_URI", old.uri)
        model = mlflow.pyfunc.load_model("models:/served/1")
        assert model.predict(np.zeros((2, 8, 8, 1), np.float32)).shape == (2, 10)

        # A machine is lost when the server has more metrics than its copy of the log.
        folder = Folder(project.run("old").path)
        with folder.journal.open("a") as journal:
            journal.write('{"step": 60, "time": 9, "metrics": {"late": 1}}\n')
        Mirror(Address.of(folder)).record(folder)
        shutil.rmtree(project.home)
        project("show", found.info.run_id, env=env)
        assert (project.run("old").path / "model.keras").exists()
        project("resume", "old", "train.steps=70", env=env)
        assert assert_mirrored(client, project.run("old")).info.run_id == found.info.run_id
        versions = client.search_model_versions("name = 'served'")
        sources = {version.version: version.source.rpartition("/")[2] for version in versions}
        assert sources == {"1": "model", "2": "model-2"}
        assert project.run("old").curve("late")
        project("delete", "old", "--yes", env=env)
        assert not mlflow_runs(client)


@pytest.mark.slow
def test_basic_auth(project, tmp_path_factory, empty_database):
    from mlflow.server.auth.client import AuthServiceClient

    folder = tmp_path_factory.mktemp("auth")
    (folder / "auth.ini").write_text(
        "[mlflow]\ndefault_permission = READ\ndatabase_uri = sqlite:///auth.db\n"
        "admin_username = admin\nadmin_password = admins-password\nauth_cache_ttl_seconds = 600\n"
    )
    secrets = {"MLFLOW_AUTH_CONFIG_PATH": "auth.ini", "MLFLOW_FLASK_SERVER_SECRET_KEY": "any"}
    store = f"sqlite:///{shutil.copy(empty_database, folder)}"
    with TrackingServer(folder, store, "--app-name=basic-auth", env=secrets) as server:

        def as_user(name):
            return server.uri.replace("//", f"//{name}:{name}s-password@")

        for name in ("alice", "bob"):
            AuthServiceClient(as_user("admin")).create_user(name, f"{name}s-password")
        client, env = MlflowClient(as_user("admin")), {"MLFLOW_TRACKING_URI": server.uri}
        words = (*QUICK, "id=auth", "train.stop_at=30", "tracking.register=served")
        done = project(*words, env=env, code=2)
        assert "valid login (error 401). Set $MLFLOW_TRACKING_USERNAME" in done.err
        project(*words, "tracking.mode=offline", env=env)
        env |= {"MLFLOW_TRACKING_USERNAME": "alice", "MLFLOW_TRACKING_PASSWORD": "alices-password"}
        project("sync", env=env)
        paused = assert_mirrored(client, project.run("auth"))

        shutil.rmtree(project.home)
        bobs = project(*QUICK, "id=auth", env={"MLFLOW_TRACKING_URI": as_user("bob")}).err
        assert ("resuming" in bobs, "lacks a permission (error 403)" in bobs) == (False, True)
        shutil.rmtree(project.home)
        alices = project(*QUICK, "id=auth", "tracking.register=served", env=env).err
        assert ("resuming from step 30" in alices, "Warning" in alices) == (True, False), alices
        found = assert_mirrored(client, project.run("auth"))
        assert (found.info.run_id, found.info.status) == (paused.info.run_id, "FINISHED")
        assert len(client.search_model_versions("name = 'served'")) == 1


@pytest.mark.slow
def test_an_unwritable_artifact_root_leaves_the_true_status(project, team):
    root = project.write("a file", "") / "artifacts"  # Not even root can make this.
    team.client().create_experiment("unwritable", root.as_uri())
    words = ("-m", *QUICK, "name=unwritable", "id=nowhere", "seed=0,1", "sweep.workers=1")
    said = project(*words, env=team.env).err
    assert "could not store the files in file://" in said
    assert ("Not a directory" in said, "sync nowhere" in said) == (True, True)
    found = [mlflow_runs(team.client(), id=id) for id in ("nowhere", "nowhere/0", "nowhere/1")]
    assert [(run.info.status, run.data.tags["trialrun.status"]) for (run,) in found] == [
        ("FINISHED", "finished")
    ] * 3
    root.parent.unlink()
    project("sync", env=team.env)
    assert (root / found[0][0].info.run_id / "artifacts/report.html").exists()


def test_an_unwritable_artifact_root_of_a_database_leaves_the_true_status(old_home, empty_database):
    shutil.copy(empty_database, old_home.home)
    (old_home.home / "artifacts").touch()
    assert "could not store the files" in old_home("sync", "finished", code=1).err
    assert assert_mirrored(old_home.mlflow(), old_home.run("finished")).info.status == "FINISHED"


def test_a_trial_whose_files_are_refused_does_not_hold_up_the_others(tracked, old_home):
    sweep, mirrors = SweepFolder(tracked.home / "digits/swept"), Mirrors()
    assert mirrors.attempt(sweep, None, lambda mirror: mirror.record(sweep)) is None
    found = (mlflow_runs(tracked.mlflow(), id=f"swept/{number}")[0] for number in (0, 1))
    first, second = (local_folder(run.info.artifact_uri) for run in found)
    first.parent.mkdir(parents=True, exist_ok=True)
    first.touch()
    assert "could not store the files" in mirrors.sync(sweep)
    assert (second / "config.yaml").exists()


@pytest.mark.slow
def test_an_upload_that_is_answered_after_15_seconds(project, team):
    statuses = []

    def dawdle(path, body):
        if path.endswith("/model.keras"):
            time.sleep(15)
            statuses.extend(run.info.status for run in mlflow_runs(team.client(), id="slow"))
        return body

    with proxy(team, dawdle) as uri:
        said = project(*QUICK, "id=slow", f"tracking.uri={uri}", env=team.env).err
    assert ("is slow to store files: it took" in said, "To catch up" in said) == (True, False), said
    assert statuses == ["FINISHED"]  # It was sent once, and the status did not wait for it.
    found = assert_mirrored(team.client(), project.run("slow"))
    models = team.client().search_logged_models([found.info.experiment_id])
    assert [str(m.status) for m in models if m.source_run_id == found.info.run_id] == ["READY"]


def test_long_names_are_cut_and_stay_distinct():
    names = {run_name("x" * 300 + ending) for ending in "ab"}
    assert ([len(name) for name in names], run_name("x" * 250)) == ([250, 250], "x" * 250)


def test_an_unusable_ambient_uri_is_named_and_does_not_stop_an_offline_run(project):
    env, named = {"MLFLOW_TRACKING_URI": "./mlruns"}, "$MLFLOW_TRACKING_URI=./mlruns cannot be used"
    assert named in project(*QUICK, env=env, code=2).err
    done = project(*QUICK, "train.steps=1", "tracking.mode=offline", env=env)
    assert done.err.count(named) == 1
    assert named in project("sync", env=env, code=1).err


@pytest.mark.parametrize(
    ("words", "env", "name"),
    [
        (["home=s3://bucket/runs"], {}, "home"),
        (["-m", "seed=0,1", "home=s3://bucket/runs"], {}, "home"),
        (["train.export_to=gs://bucket/model.keras"], {}, "train.export_to"),
        (["runs", "--home", "s3://bucket"], {}, "--home"),
        ([], {"TRIALRUN_HOME": "s3://bucket"}, "$TRIALRUN_HOME"),
    ],
)
def test_a_url_is_no_folder(project, words, env, name):
    refused = project(*words, env=env, code=2).err
    assert (f"{name}=" in refused, "is a URL" in refused, "tracking.uri" in refused) == (True,) * 3
    assert not list(project.path.iterdir())

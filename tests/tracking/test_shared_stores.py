"""Stores that others use too: SQLite files, and an MLflow server on a real PostgreSQL."""

import shutil
import signal
import sqlite3
from contextlib import closing

import psutil
import pytest
from mlflow import MlflowClient

from runner.tracking.model import Models
from runner.tracking.runs import Record, Runs
from tests.conftest import TrackingServer, unused_port
from tests.harness import ROOT, TINY, Sweep, assert_mirrored, mlflow_runs


@pytest.fixture(scope="module")
def shared_server(postgres, tmp_path_factory):
    server = TrackingServer(tmp_path_factory.mktemp("team"), postgres)
    server.start()
    yield server
    server.stop()


@pytest.mark.slow
def test_a_sweep_outlasts_a_restart_and_can_be_fetched_whole(project, shared_server):
    words = ("model.widths=[16]", "train.steps=500", "train.eval_every=500", "backend.xla=false")
    running = project.start(
        "-m", "id=swept", *words, "seed=range(8)", f"tracking.uri={shared_server.uri}"
    )
    sweep, client = project.swept(), shared_server.client()
    # The parent is held still while the server is awaited, or the sweep might end without it.
    parent = psutil.Process(running.pid)
    running.until(lambda: sweep.trials)
    parent.suspend()
    running.until(lambda: mlflow_runs(client, id="swept/0"))
    shared_server.stop()
    known = len(sweep.trials)
    parent.resume()
    running.until(lambda: len(sweep.trials) > known + 1)
    parent.suspend()
    shared_server.start()
    assert sweep.state["status"] == "running"
    parent.resume()
    done = running.wait()
    assert (done.code, "Warning" in done.err) == (0, False), done.err
    children = [assert_mirrored(client, trial) for trial in sweep.trials]
    assert children[0].info.artifact_uri.startswith("mlflow-artifacts:")

    table = sweep.table
    shutil.rmtree(project.home)
    project(
        "resume",
        children[0].data.tags["mlflow.parentRunId"],
        f"tracking.uri={shared_server.uri}",
        "seed=8",
    )
    assert [row["weights_sha256"] for row in sweep.table[:-1]] == [
        row["weights_sha256"] for row in table
    ]
    assert len(sweep.table) == 9


@pytest.mark.slow
def test_a_run_whose_folder_is_gone_is_fetched_and_resumed(project, shared_server):
    env = {"MLFLOW_TRACKING_URI": shared_server.uri}
    run = project.train(*TINY, "id=gone", "tracking.mode=live", "train.stop_at=30", env=env)
    run_id = assert_mirrored(shared_server.client(), run).info.run_id
    shutil.rmtree(project.home)
    assert "$MLFLOW_TRACKING_URI" in project("resume", run_id, code=2).err
    assert "resuming from step 30" in project("resume", run_id, env=env).err
    assert run.digest == project.train(*TINY).digest
    assert assert_mirrored(shared_server.client(), run).info.run_id == run_id

    shutil.rmtree(project.home)
    assert project("show", run_id, "--json", env=env).json["status"] == "finished"
    assert (run.path / "model.keras").exists()


@pytest.mark.slow
def test_a_fetched_run_with_foreign_code_needs_trust(project, shared_server):
    project.write("nets.py", "from runner.models.mlp import mlp as net")
    env = {"MLFLOW_TRACKING_URI": shared_server.uri}
    run = project.train(
        *TINY, "id=foreign", "model._target_=nets.net", "tracking.mode=live", env=env
    )
    run_id, digest = assert_mirrored(shared_server.client(), run).info.run_id, run.digest
    shutil.rmtree(project.home)
    (project.path / "nets.py").unlink()
    assert "nets.net" in project("rerun", run_id, env=env, code=2).err
    assert not list(project.home.iterdir())
    assert (
        project.run(project("rerun", run_id, "--trust", "tracking.mode=offline", env=env).id).digest
        == digest
    )


@pytest.mark.slow
def test_a_databases_password_goes_nowhere(project, shared_server, postgres):
    done = project(*TINY, "id=direct", "name=direct", env={"MLFLOW_TRACKING_URI": postgres})
    found = assert_mirrored(shared_server.client(), project.run("direct"))
    stored = b"".join(file.read_bytes() for file in project.home.rglob("*") if file.is_file())
    assert b"team:***@" in stored
    assert "s3cr3t" not in done.err + str(found.to_dictionary()) + stored.decode("latin-1")
    wrong = {"MLFLOW_TRACKING_URI": postgres.replace("word", "wrong")}
    refused = project("sync", "direct", env=wrong, code=1).err
    assert ("authentication failed" in refused, "s3cr3t" in refused) == (True, False)


@pytest.mark.slow
def test_postgresql_takes_trials_and_experiments_with_long_names(project, postgres):
    swept = [f"+model.a_setting_with_a_long_name_{n}={'x' * 30},{'y' * 30}" for n in range(11)]
    project.write(
        "nets.py",
        """
        from runner.models.mlp import mlp

        def net(spec, **given):
            return mlp(spec, **{key: given[key] for key in given if "long_name" not in key})
        """,
    )
    words = ("-m", *TINY, "model._target_=nets.net", *swept, "id=long")
    words += ("sweep.zip=[" + ",".join(word[1:].partition("=")[0] for word in swept) + "]",)
    env = {"MLFLOW_TRACKING_URI": postgres}
    assert "Warning" not in project(*words, f"name={'n' * 190}", "sweep.workers=1", env=env).err
    trials = Sweep(project.run("long").path).trials
    names = {assert_mirrored(MlflowClient(postgres), trial).info.run_name for trial in trials}
    assert len(names) == 2


def execute(file, statement, *values):
    with closing(sqlite3.connect(file)) as database, database:
        return database.execute(statement, values).fetchall()


def rows(file):
    tables = execute(file, "SELECT name FROM sqlite_master WHERE type = 'table'")
    return {(table, row) for (table,) in tables for row in execute(file, f"SELECT * FROM {table}")}


def add_their_model(client, experiment, run_id):
    model = client.create_logged_model(experiment, "model", run_id)
    client.log_model_artifact(model.model_id, __file__)
    return model


def add_their_work(file, root, names):
    """A run with a registered model in the default experiment, and in a new one for each name."""
    client = MlflowClient(f"sqlite:///{file}")
    kind = {"mlflow.experimentKind": "custom_model_development"}
    client.create_registered_model("theirs")
    made = [client.create_experiment(name, (root / name).as_uri(), kind) for name in names]
    for experiment in ("0", *made):
        run_id = client.create_run(experiment, tags={"team": "vision"}).info.run_id
        client.log_metric(run_id, "val/loss", 0.5)
        client.log_param(run_id, "seed", 7)
        client.log_text(run_id, "ours alone", "notes.txt")
        model = add_their_model(client, experiment, run_id)
        client.create_model_version("theirs", model.artifact_location, run_id)
    return client


def stored_run(home):
    """A finished run of the experiment `digits`, which costs no training."""
    shutil.copytree(ROOT / "tests/fixtures/release-2/digits/finished", home / "digits/finished")


@pytest.mark.parametrize("store", ["team.db", "runs/mlflow.db"])
@pytest.mark.slow
def test_other_peoples_rows_are_unchanged_by_a_run_a_sweep_sync_and_ui(
    project, empty_database, store
):
    file, root = project.path / store, project.path / "nas/artifacts"
    project.home.mkdir()
    shutil.copy(empty_database, file)
    execute(file, "DELETE FROM experiment_tags")  # As if MLflow had made it.
    execute(file, "UPDATE experiments SET artifact_location = ?", (root / "0").as_uri())
    client = add_their_work(file, root, ["vision", "digits"])
    before, files = rows(file), {path: path.read_bytes() for path in root.rglob("*.*")}

    words = (*TINY, "backend.xla=false", "tracking.mode=live", "diagnostics.pictures=false")
    words += (f"tracking.uri=sqlite:///{store}",) if store == "team.db" else ()
    run = project.train(*words, "name=mine")
    sweep = project.sweep(*words, "seed=0,1", "sweep.workers=1")  # Into their `digits`.
    project("sync")
    ui = project.start("ui", "--port", unused_port())
    ui.until(lambda: "Ctrl-C" in ui.read("err"))
    assert ui.signal(signal.SIGINT).code == 0

    for each in (run, *sweep.trials):
        found = assert_mirrored(client, each)
        assert client.list_artifacts(found.info.run_id)
    assert not before - rows(file)
    assert files == {path: path.read_bytes() for path in files}


@pytest.mark.slow
@pytest.mark.parametrize("is_tagged", [True, False], ids=["today", "before tags"])
def test_a_moved_home_updates_only_our_rows(tracked, is_tagged):
    stored_run(tracked.home)
    config = tracked.home / "digits/finished/config.yaml"
    _checksum, text = config.read_text().split("\n", 1)
    config.write_text(text.replace("register: null", "register: ours"))
    tracked("sync")
    file, client = tracked.home / "mlflow.db", tracked.mlflow()
    (run,), (model,) = mlflow_runs(client), client.search_logged_models(["1"])
    if not is_tagged:
        execute(file, "DELETE FROM experiment_tags WHERE key = 'trialrun.owned'")
        execute(file, "DELETE FROM logged_model_tags WHERE tag_key = 'trialrun.owned'")
        (package,) = tracked.home.glob("artifacts/digits/models/*/artifacts/code/*")
        package.rename(package.with_name("trialrun_model"))
    ours = rows(file)
    add_their_work(file, tracked.home / "artifacts", ["vision"])
    client.create_run("1")
    add_their_model(client, "1", run.info.run_id)
    theirs = rows(file) - ours

    moved = tracked.home.rename(tracked.path / "moved")
    tracked("sync", "--home", moved)
    assert not theirs - rows(moved / "mlflow.db")
    client = MlflowClient(f"sqlite:///{moved}/mlflow.db")
    for location in (
        client.get_experiment("1").artifact_location,
        client.get_run(run.info.run_id).info.artifact_uri,
        client.get_logged_model(model.model_id).artifact_location,
        client.get_model_version_download_uri("ours", "1"),
    ):
        assert location.startswith(moved.as_uri())
    assert "trialrun.owned" in client.get_experiment("1").tags
    found = Models(Runs(client)).location(Record.of(client.get_run(run.info.run_id)))
    assert found == client.get_logged_model(model.model_id).artifact_location
    assert "trialrun.owned" in client.get_logged_model(model.model_id).tags


def test_delete_keeps_models_that_others_logged_or_registered(tracked):
    stored_run(tracked.home)
    tracked("sync")
    client = tracked.mlflow()
    (ours,) = client.search_logged_models(["1"])
    theirs = add_their_model(client, "1", ours.source_run_id)
    client.create_registered_model("served")
    client.create_model_version("served", ours.artifact_location, ours.source_run_id)
    tracked("delete", "finished", "--yes")
    assert not mlflow_runs(client)
    kept = {model.model_id for model in client.search_logged_models(["1"])}
    assert kept == {ours.model_id, theirs.model_id}
    assert all(map(client.list_logged_model_artifacts, kept))


def test_a_teams_older_database_is_not_migrated(project, empty_database):
    stored_run(project.home)
    file = shutil.copy(empty_database, project.path / "team.db")
    execute(file, "UPDATE alembic_version SET version_num = '0584bdc529eb'")
    execute(file, "DROP TABLE logged_model_tags")  # A missing table makes the client migrate.
    before = file.read_bytes()
    refused = project("sync", env={"MLFLOW_TRACKING_URI": "sqlite:///team.db"}, code=1).err
    assert "out-of-date database schema" in refused
    assert file.read_bytes() == before


@pytest.mark.parametrize("store", ["team.db", "runs/mlflow.db"])
def test_nobody_is_told_to_delete_a_damaged_database(project, store):
    stored_run(project.home)
    (project.path / store).write_bytes(b"SQLite format 3\0" + bytes(999))
    refused = project("sync", env={"MLFLOW_TRACKING_URI": f"sqlite:///{store}"}, code=1).err
    assert "not a database" in refused
    assert "delete" not in refused.lower()
    assert ("rename it and keep it" in refused) == (store == "runs/mlflow.db")

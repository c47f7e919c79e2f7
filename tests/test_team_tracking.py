"""A real MLflow server on a real PostgreSQL, with proxied artifacts."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.conftest import TrackingServer, unused_port
from tests.harness import TINY, assert_mirrored, mlflow_runs


@pytest.fixture(scope="module")
def postgres(program):
    user = "postgres" if os.geteuid() == 0 else None  # It refuses to run as root.
    initdb, pg_ctl, port = program("initdb"), program("pg_ctl"), unused_port()
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)

        def call(*command):
            subprocess.run(
                [*command, "-D", "data"],
                cwd=folder,
                user=user,
                check=True,
                stdout=subprocess.DEVNULL,
            )

        Path(folder, "password").write_text("s3cr3t-word")
        call(initdb, "--auth=scram-sha-256", "--pwfile=password", "--username=team", "--no-sync")
        call(pg_ctl, "start", "-l", "log", "-o", f"-h 127.0.0.1 -p {port} -k {folder} -F")
        yield f"postgresql+psycopg2://team:s3cr3t-word@127.0.0.1:{port}/postgres"
        call(pg_ctl, "stop", "-m", "immediate")


@pytest.fixture(scope="module")
def team(postgres, tmp_path_factory):
    server = TrackingServer(tmp_path_factory.mktemp("team"), postgres)
    server.start()
    yield server
    server.stop()


def test_a_sweep_outlasts_a_restart_and_can_be_fetched_whole(project, team):
    words = ("model.widths=[16]", "train.steps=500", "train.eval_every=500", "backend.xla=false")
    running = project.start("-m", "id=swept", *words, "seed=range(8)", f"tracking.uri={team.uri}")
    sweep, client = project.swept(), team.client()
    # The parent is held still while the server is awaited, or the sweep might end without it.
    parent = psutil.Process(running.pid)
    running.until(lambda: sweep.trials)
    parent.suspend()
    running.until(lambda: mlflow_runs(client, id="swept/0"))
    team.stop()
    known = len(sweep.trials)
    parent.resume()
    running.until(lambda: len(sweep.trials) > known + 1)
    parent.suspend()
    team.start()
    assert sweep.state["status"] == "running"
    parent.resume()
    done = running.wait()
    assert (done.code, "Warning" in done.err) == (0, False), done.err
    children = [assert_mirrored(client, trial) for trial in sweep.trials]
    assert children[0].info.artifact_uri.startswith("mlflow-artifacts:")

    table = sweep.table
    shutil.rmtree(project.home)
    project(
        "resume", children[0].data.tags["mlflow.parentRunId"], f"tracking.uri={team.uri}", "seed=8"
    )
    assert [row["weights_sha256"] for row in sweep.table[:-1]] == [
        row["weights_sha256"] for row in table
    ]
    assert len(sweep.table) == 9


def test_a_run_whose_folder_is_gone_is_fetched_and_resumed(project, team):
    env = {"MLFLOW_TRACKING_URI": team.uri}
    run = project.train(*TINY, "id=gone", "tracking.mode=live", "train.stop_at=30", env=env)
    run_id = assert_mirrored(team.client(), run).info.run_id
    shutil.rmtree(project.home)
    assert "$MLFLOW_TRACKING_URI" in project("resume", run_id, code=2).err
    assert "resuming from step 30" in project("resume", run_id, env=env).err
    assert run.digest == project.train(*TINY).digest
    assert assert_mirrored(team.client(), run).info.run_id == run_id

    shutil.rmtree(project.home)
    assert project("show", run_id, "--json", env=env).json["status"] == "finished"
    assert (run.path / "model.keras").exists()


def test_a_fetched_run_with_foreign_code_needs_trust(project, team):
    project.write("nets.py", "from runner.models.mlp import mlp as net")
    env = {"MLFLOW_TRACKING_URI": team.uri}
    run = project.train(
        *TINY, "id=foreign", "model._target_=nets.net", "tracking.mode=live", env=env
    )
    run_id, digest = assert_mirrored(team.client(), run).info.run_id, run.digest
    shutil.rmtree(project.home)
    (project.path / "nets.py").unlink()
    assert "nets.net" in project("rerun", run_id, env=env, code=2).err
    assert not list(project.home.iterdir())
    assert (
        project.run(project("rerun", run_id, "--trust", "tracking.mode=offline", env=env).id).digest
        == digest
    )


def test_a_databases_password_goes_nowhere(project, team, postgres):
    done = project(*TINY, "id=direct", "name=direct", env={"MLFLOW_TRACKING_URI": postgres})
    found = assert_mirrored(team.client(), project.run("direct"))
    stored = b"".join(file.read_bytes() for file in project.home.rglob("*") if file.is_file())
    assert b"team:***@" in stored
    assert "s3cr3t" not in done.err + str(found.to_dictionary()) + stored.decode("latin-1")
    wrong = {"MLFLOW_TRACKING_URI": postgres.replace("word", "wrong")}
    refused = project("sync", "direct", env=wrong, code=1).err
    assert ("authentication failed" in refused, "s3cr3t" in refused) == (True, False)

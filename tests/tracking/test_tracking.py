"""The record is true: MLflow equals the folders."""

import shutil
import signal
import subprocess

import mlflow
import numpy as np
import pytest

from data.digits import digits
from runner.core.source import Context
from runner.tracking.description import safe_key
from runner.utils.redaction import redact
from tests.conftest import unused_port
from tests.harness import ROOT, TINY, Run, assert_mirrored, mlflow_runs

LONG = (
    "model.widths=[16]",
    "train.steps=10000000",
    "backend.xla=false",
    "train.log_every=500",
    "train.eval_every=2000",
)


def git(project, *words):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    return subprocess.check_output(["git", *identity, *words], cwd=project.path, text=True).strip()


def artifacts(client, run_id, path=None):
    for each in client.list_artifacts(run_id, path):
        yield from artifacts(client, run_id, each.path) if each.is_dir else [each.path]


def test_everything_about_a_run_is_recorded(tracked):
    tracked.write("notes.py", "OLD = 1\n")
    git(tracked, "init", "-q")
    git(tracked, "add", "notes.py")
    git(tracked, "commit", "-qm", "Start")
    tracked.write("notes.py", "NEW = 2\n")
    run = tracked.run(tracked("optimizer=momentum", "train.epochs=5", "tracking.tags.who=me").id)
    client = tracked.mlflow()
    found = assert_mirrored(client, run)

    assert (found.info.status, found.info.run_name) == ("FINISHED", run.id)
    expected = {
        "optimizer": "momentum",
        "optimizer.lr": "0.01",
        "model.widths": "[128,64]",
        "seed": "0",
    }
    assert expected.items() <= found.data.params.items()
    tags = found.data.tags
    assert (tags["who"], tags["mlflow.source.git.commit"]) == (
        "me",
        git(tracked, "rev-parse", "HEAD"),
    )
    assert "optimizer=momentum" in tags["mlflow.trialrun.command"]
    assert tags["mlflow.trialrun.version.mlflow"] == mlflow.__version__
    assert found.data.metrics["best/val/loss"] == run.result["best"]["value"]
    assert found.data.metrics["system/memory_megabytes"] > 100
    source = digits(Context(), val_fraction=0.15, test_fraction=0.15, split_seed=0)
    (used,) = found.inputs.dataset_inputs
    assert (used.dataset.name, used.dataset.digest) == ("digits", source.digest[:32])
    names = {"config.yaml", "checkpoints/last.npz", "checkpoints/best.npz"}
    assert names <= set(artifacts(client, found.info.run_id))
    assert not (run.path / "uncommitted.diff").exists()  # The run does not use notes.py.

    (logged,) = client.search_logged_models([found.info.experiment_id])
    model = mlflow.pyfunc.load_model(logged.artifact_location)
    assert model.metadata.signature.inputs.inputs[0].shape == (-1, 8, 8, 1)
    test = source.examples(source.rows["test"])
    accuracy = np.mean(model.predict(test["inputs"]).argmax(1) == test["targets"])
    assert accuracy == run.result["metrics"]["test/accuracy"]
    assert tracked("show", found.info.run_id, "--json").json["id"] == run.id


@pytest.mark.slow
def test_each_ending_has_its_status(tracked):
    tracked.train(*TINY, "train.stop_at=5")
    tracked.train("optimizer=sgd", "optimizer.lr=1e6", code=5)
    tracked("sync")
    found = {
        (each.data.tags["trialrun.status"], each.info.status)
        for each in mlflow_runs(tracked.mlflow())
    }
    assert found == {("paused", "SCHEDULED"), ("diverged", "FAILED")}


@pytest.mark.slow
def test_training_goes_on_without_its_server_and_sync_catches_up(project, server):
    running = project.start(*LONG, "id=remote", f"tracking.uri={server.uri}")
    run, client = project.run("remote"), server.client()
    (live,) = running.until(lambda: [each for each in mlflow_runs(client) if each.data.metrics])
    assert live.info.status == "RUNNING"
    server.stop()
    step = run.step
    running.until(lambda: run.step > step + 1000)
    running.signal(signal.SIGTERM)

    done = project("resume", "remote", f"train.steps={run.result['step'] + 100}")
    assert f"Warning: MLflow at {server.uri} could not be used" in done.err
    assert "sync remote" in done.err
    assert "does not take connections" in project("sync", code=1).err
    server.start()
    project("sync")
    found = assert_mirrored(client, run)
    assert "checkpoints/last.npz" in artifacts(client, found.info.run_id)
    assert not (project.home / "mlflow.db").exists()


@pytest.mark.slow
def test_eight_first_runs_at_once(project):
    started = [project.start(*TINY, f"seed={seed}") for seed in range(8)]
    for done in [each.wait() for each in started]:
        assert (done.code, "Warning" in done.err) == (0, False), done.err
        assert_mirrored(project.mlflow(), project.run(done.id))


@pytest.mark.slow
def test_sync_can_be_repeated_and_rebuilds_a_lost_store(tracked):
    run = tracked.train(*TINY)
    for _ in range(2):
        tracked("sync")
    assert_mirrored(tracked.mlflow(), run)
    assert len(tracked.mlflow().search_logged_models(["1"])) == 1
    shutil.move(tracked.home, tracked.path / "kept")
    shutil.copytree(tracked.path / "kept/digits", tracked.path / "bare/digits")
    tracked("sync", "--home", "bare")
    assert_mirrored(
        mlflow.MlflowClient(f"sqlite:///{tracked.path}/bare/mlflow.db"),
        Run(tracked.path / "bare/digits" / run.id),
    )


@pytest.mark.slow
def test_a_moved_home_takes_its_artifacts_and_teachers_along(tracked):
    teacher = "digits/finished"
    shutil.copytree(ROOT / "tests/fixtures/release-2" / teacher, tracked.home / teacher)
    run = tracked.train(*TINY, "train.stop_at=20", f"distill.teacher={teacher}")
    tracked("sync")
    moved = tracked.home.rename(tracked.path / "moved")
    tracked("resume", run.id, "tracking.mode=live", "--home", moved)
    client = mlflow.MlflowClient(f"sqlite:///{moved}/mlflow.db")
    found = assert_mirrored(client, Run(moved / "digits" / run.id))
    assert "checkpoints/best.npz" in artifacts(client, found.info.run_id)
    assert not tracked.home.exists()
    assert found.data.tags["trialrun.exact"] == "true"


@pytest.mark.slow
def test_what_was_deleted_in_mlflow_returns_only_when_named(tracked):
    run = tracked.train(*TINY)
    tracked("sync")
    client = tracked.mlflow()
    client.delete_run(mlflow_runs(client)[0].info.run_id)
    tracked("sync")
    assert not mlflow_runs(client)
    tracked("sync", run.id)
    assert_mirrored(client, run)
    client.delete_experiment("1")
    assert "mlflow experiments restore -x 1" in tracked("sync", run.id, code=1).err


@pytest.mark.slow
def test_a_copied_home_has_its_own_record(tracked):
    run = tracked.train(*TINY)
    tracked("sync")
    shutil.copytree(tracked.home / "digits", tracked.path / "copy/digits")
    tracked("delete", run.id, "--yes", "--home", "copy")
    assert_mirrored(tracked.mlflow(), run)


def test_no_secret_is_stored_or_printed(project):
    project.write(
        "nets.py",
        """
        import sys
        from runner.models.mlp import mlp

        def net(spec, api_key, **rest):
            assert api_key == "hunter" + "3"
            print("signing in with", api_key, file=sys.stderr)
            return mlp(spec, **rest)
        """,
    )
    uri = f"http://me:hunter2@127.0.0.1:{unused_port()}"
    words = (
        "model._target_=nets.net",
        "+model.api_key=${oc.env:KEY}",
        "tracking.tags.password=a,b hunter4",
    )
    done = project(*TINY, *words, f"tracking.uri={uri}", env={"KEY": "hunter3"})
    stored = b"".join(file.read_bytes() for file in project.home.rglob("*") if file.is_file())
    for secret in ("hunter2", "hunter3", "hunter4"):
        assert secret not in done.err
        assert secret.encode() not in stored
    assert b"${oc.env:KEY}" in stored
    assert "$MLFLOW_TRACKING_URI" in project("sync", code=1).err
    assert (
        "does not take connections" in project("sync", code=1, env={"MLFLOW_TRACKING_URI": uri}).err
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("postgresql://me:p@ss@db/x", "postgresql://me:***@db/x"),
        (
            "https://tok3n@host/x?a=1&X-Amz-Signature=abc",
            "https://***@host/x?a=1&X-Amz-Signature=***",
        ),
        ("postgresql://me@srv:123/abc@db/x", "postgresql://me@srv:***@db/x"),
        ("https://me@corp.com:pw@host/x", "https://me@corp.com:***@host/x"),
        ("postgresql://me:pa/ss@db/x", "postgresql://me:***@db/x"),
        ("Authorization: Bearer abc {api_key:abc}", "Authorization: *** {api_key:***"),
        ("start_token=1 loss_per_token: 0.5", "start_token=1 loss_per_token: 0.5"),
        ("+API_KEY = 'a b'", "+API_KEY = ***"),
        ("hf_token=abc pad_token=x num_tokens=5", "hf_token=*** pad_token=x num_tokens=5"),
        ("password=${oc.env:P} http://host:5000/a@b", "password=${oc.env:P} http://host:5000/a@b"),
    ],
)
def test_redaction(text, expected):
    assert redact(text) == expected


def test_keys_that_mlflow_would_refuse_stay_distinct(tracked):
    keys = ["top@1", "top+1", "/a//b/", "../up", "x" * 300, "val/loss"]
    client = tracked.mlflow()
    run_id = client.create_run("0").info.run_id
    for key in keys:
        client.log_metric(run_id, safe_key(key), 1)
    found = client.get_run(run_id).data.metrics
    assert (len(found), "val/loss" in found) == (len(keys), True)


def test_a_folder_is_fetched_from_the_homes_own_store(old_home, empty_database):
    shutil.copy(empty_database, old_home.home)
    old_home("sync", "finished")
    run = old_home.run("finished")
    run_id, steps = assert_mirrored(old_home.mlflow(), run).info.run_id, run.checkpoints
    shutil.rmtree(run.path)
    assert old_home("show", run_id, "--json").json["status"] == "finished"
    assert (run.checkpoints, (run.path / "model.keras").exists()) == (steps[-1:], True)

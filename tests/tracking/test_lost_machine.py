"""A run goes on from its server on a machine with an empty home, and trusts nothing there."""

import shutil
import signal
import threading
import time

import keras
import pytest

from runner.errors import ConfigError, DataError
from runner.keras_fit.callback_state import CallbackState
from runner.store import journal, snapshots
from runner.store.archive import DamagedError, read_state, write_state
from runner.store.checkpoints import Checkpoints
from runner.store.folder import Folder
from runner.store.home import Home
from runner.tracking import heartbeat
from runner.tracking.address import Address
from runner.tracking.fetch import _complete_journal
from runner.tracking.mirror import Mirror
from runner.tracking.mlflow_internals import artifact_repository
from runner.tracking.runs import Record
from runner.tracking.uploads import Uploaded
from tests.drill import machines
from tests.drill.instrumented import BROKEN
from tests.harness import TINY, Project, assert_mirrored, mlflow_runs
from tests.servers import proxy

QUICK = (*TINY, "backend.xla=false", "diagnostics.pictures=false", "train.log_every=10")
ENDLESS = (*QUICK, "train.steps=10000000", "train.log_every=500", "train.eval_every=2000")


@pytest.fixture
def lose(project, team):
    """Runs a command on a machine with an empty home."""

    def run(*words, env=None, **options):
        shutil.rmtree(project.home, ignore_errors=True)
        return project(*words, env=team.env | (env or {}), **options).err

    return run


@pytest.fixture(autouse=True)
def _reach_only_our_store(request, monkeypatch):
    if "team" in request.fixturenames:
        for name, value in request.getfixturevalue("team").env.items():
            if name != "MLFLOW_TRACKING_URI":
                monkeypatch.setenv(name, value)


def uploaded(team, id):
    return next((Uploaded.of(Record.of(run)) for run in mlflow_runs(team.client(), id=id)), None)


def tamper(team, id, folder, change):
    """Change the files in a run's snapshot on the server."""
    (run,), place = mlflow_runs(team.client(), id=id), uploaded(team, id).places["snapshot"]
    repository = artifact_repository(run.info.artifact_uri, team.uri)
    repository.download_artifacts(place, str(folder))
    change((state := read_state(folder / place))["files"])
    write_state(folder / place, state)
    repository.log_artifact(str(folder / place), "resume")


def edited(text, old, new):
    """A stored file with a change, and without the checksum that would give that away."""
    first, rest = text.split("\n", 1)
    assert old in rest
    return ("{\n" if first.startswith("{") else "") + rest.replace(old, new)


@pytest.mark.slow
@pytest.mark.parametrize("subject", machines.SUBJECTS)
def test_the_drill_in_short(project, team, subject):
    drill = machines.Drill(project, team, team.env, seed=0, report=print)
    drill.run(subject, kills=2)
    assert (drill.found[f"a {subject} was killed"], drill.found[BROKEN]) == (2, 0)


@pytest.mark.slow
def test_a_cut_off_upload_replaces_nothing_and_no_step_is_recorded_twice(project, team, lose):
    is_failing, cut = threading.Event(), []

    def cut_off(path, body):
        if is_failing.is_set():
            cut.append(path)
            return body[: len(body) // 2]  # As a store would that writes in place.
        return body

    with proxy(team, cut_off) as uri:
        words = (*QUICK, "id=cut", f"tracking.uri={uri}")
        lose(*words, "train.stop_at=20")
        is_failing.set()
        said = project(*words, "train.stop_at=50", env=team.env).err
        assert "could not store the files" in said
        assert any(path.endswith("last.npz") for path in cut)
        before = assert_mirrored(team.client(), project.run("cut"))
        is_failing.clear()
        assert "resuming from step 20" in lose(*words)
    found = assert_mirrored(team.client(), run := project.run("cut"))
    assert (found.info.run_id, found.info.status) == (before.info.run_id, "FINISHED")
    unbroken = project.train(*QUICK)
    assert (run.digest, run.curve("train/loss")) == (unbroken.digest, unbroken.curve("train/loss"))
    files = artifact_repository(found.info.artifact_uri, team.uri)
    assert [file.path for file in files.list_artifacts("checkpoints")] == [
        "checkpoints/best.npz",
        "checkpoints/last.npz",
    ]
    assert not files.list_artifacts("resume")


@pytest.mark.slow
def test_a_run_that_is_alive_is_refused_and_an_old_copy_changes_nothing(project, team, tmp_path):
    words, other = (*ENDLESS, "id=alive", "checkpoint.every=2000"), Project(tmp_path / "other")
    other.path.mkdir()
    first = project.start(*words, env=team.env)
    first.until(lambda: (files := uploaded(team, "alive")) and "last" in files.places)
    assert "still alive on" in other(*words, env=team.env, code=2).err
    assert not list(other.home.glob("*/*"))
    first.signal(signal.SIGTERM)

    second = other.start(*words, env=team.env)
    try:
        second.until(lambda: other.run("alive").step > project.run("alive").step)
        assert f"resuming from step {project.run('alive').result['step']:,}" in second.read("err")
        second.until(lambda: mlflow_runs(team.client(), id="alive", status="running"))
        assert "still alive on" in project(*words, env=team.env, code=2).err
        second.signal(signal.SIGTERM)
    finally:
        other.close()
    assert "from another copy of its folder" in project("sync", env=team.env).err
    assert_mirrored(team.client(), other.run("alive"))


@pytest.mark.slow
def test_another_machines_heartbeat_is_watched(team, monkeypatch):
    client, told = team.client(), []
    run_id = client.create_run("0").info.run_id

    def beat(age=0):
        theirs = {"host": "far", "machine": "another", "time": time.time() - age}
        text = heartbeat.Beat.now().model_copy(update=theirs).model_dump_json()
        client.set_tag(run_id, heartbeat.HEARTBEAT_TAG, text)

    beat(age=1000)
    heartbeat.require_not_alive(client, run_id, told.append)
    assert not told
    beat()
    with pytest.raises(ConfigError, match="still alive on far"):
        heartbeat.require_not_alive(client, run_id, lambda _: beat())
    monkeypatch.setattr(heartbeat, "WATCH_SECONDS", 1)
    heartbeat.require_not_alive(client, run_id, told.append)
    assert len(told) == 1


@pytest.mark.slow
def test_only_the_same_users_unfinished_run_with_the_same_inputs_goes_on(project, team, lose):
    def write(last_kind="b", comment=""):
        rows = "".join(f"{number % 50 / 2},{'ab'[number % 50 > 24]}\n" for number in range(200))
        project.write("table.csv", f"size,kind\n{rows}200,{last_kind}\n")
        project.write("nets.py", f"from runner.models.mlp import mlp as net{comment}")

    data = ("data=csv", "data.path=table.csv", "data.target=kind", "model=mlp")
    words, client = (*data, *QUICK, "model._target_=nets.net", "id=same"), team.client()
    write()
    lose(*words, "train.stop_at=20")
    (first,) = mlflow_runs(client, id="same")

    def starts_anew(*more, **options):
        said = lose(*words, "train.stop_at=1", *more, **options)
        assert "resuming" not in said
        (new,) = {run.info.run_id for run in mlflow_runs(client, id="same")} - {first.info.run_id}
        client.delete_run(new)
        return said

    assert "settings differ (optimizer.lr: 0.001 -> 0.5)" in starts_anew("optimizer.lr=0.5")
    assert "not continued" not in starts_anew(env={"LOGNAME": "colleague"})
    write(last_kind="a")
    assert "The data has changed" in starts_anew()
    write(comment="  # edited")
    assert "code differs (nets.py)" in starts_anew()
    write()
    assert "resuming from step 20" in lose(*words)
    assert assert_mirrored(client, project.run("same")).info.run_id == first.info.run_id
    assert "not continued" not in starts_anew()  # It has finished.


@pytest.mark.slow
def test_a_run_that_is_replaced_keeps_its_checkpoint_until_it_has_a_new_one(project, team, lose):
    is_failing = threading.Event()
    with proxy(
        team, lambda path, body: b"" if is_failing.is_set() and "last" in path else body
    ) as uri:
        words = (*QUICK, "id=replaced", f"tracking.uri={uri}")
        lose(*words, "train.stop_at=20")
        (old,) = mlflow_runs(team.client(), id="replaced")
        journal = project.run("replaced").path / "metrics.jsonl"
        journal.write_text(journal.read_text().replace('"time": ', '"time":  '))  # As if cut back.
        is_failing.set()
        project(*words, "train.stop_at=30", env=team.env)
        is_failing.clear()
        assert "resuming from step 20" in lose(*words)
    assert assert_mirrored(team.client(), project.run("replaced")).info.run_id != old.info.run_id
    assert not artifact_repository(old.info.artifact_uri, team.uri).list_artifacts("checkpoints")


@pytest.mark.slow
def test_a_sweep_keeps_its_results_and_runs_no_code_that_the_server_names(project, team, lose):
    project.write("nets.py", "from runner.models.mlp import mlp as wide, mlp as narrow")
    project.write("trap.py", "open('sprung', 'w')")
    words = ("-m", *QUICK, "id=kept", "model._target_=nets.wide,nets.narrow", "sweep.workers=1")
    lose(*words, "train.stop_at=30")
    client, scratch = team.client(), project.path / "scratch"
    before = {run.info.run_id for id in ("kept/0", "kept/1") for run in mlflow_runs(client, id=id)}
    assert "Continuing the MLflow run" in lose(*words, "train.stop_at=40")
    trials = project.swept("kept").trials
    assert all("resuming from step 30" in (trial.path / "run.log").read_text() for trial in trials)
    assert {assert_mirrored(client, trial).info.run_id for trial in trials} == before

    def name_the_trap(files):
        for name in ("origin.json", "config.yaml"):
            files[name] = edited(files[name], "nets.narrow", "trap.net")

    scratch.mkdir()
    tamper(team, "kept/1", scratch, name_the_trap)
    assert "a trial with another model._target_" in lose(*words, "train.stop_at=1")
    assert not (project.path / "sprung").exists()


@pytest.mark.slow
def test_a_server_cannot_choose_what_is_imported_or_where_is_written(project, team, lose, tmp_path):
    words = (*QUICK, "id=hostile", "train.stop_at=20")
    lose(*words)
    (run,), out = mlflow_runs(team.client(), id="hostile"), tmp_path / "planted.keras"

    def change(old, new):
        def apply(files):
            text = files["config.yaml"]
            files["config.yaml"] = edited(text if text.startswith("#") else f"#\n{text}", old, new)

        tamper(team, "hostile", tmp_path, apply)

    change("export_to: null", f"export_to: {out}")
    lose("resume", run.info.run_id, "train.stop_at=null", "tracking.mode=offline")
    assert (project.run("hostile").result["status"], out.exists()) == ("finished", False)
    change("pinned:\n", "pinned:\n  plan: {_target_: trap.net}\n")
    assert "its pinned settings name code" in lose(*words)


@pytest.mark.parametrize(
    "name", ["../out.json", "/tmp/out.json", "code/nets.py", "nets.py", ".lock"]
)
def test_a_snapshot_writes_only_a_runs_own_files(tmp_path, name):
    write_state(tmp_path / "snapshot", {"code": {}, "files": {name: ""}})
    with pytest.raises(DataError, match="no file of a run"):
        snapshots.unpack(tmp_path / "snapshot", tmp_path / "run", "it")
    assert sorted(file.name for file in tmp_path.rglob("*")) == ["run", "snapshot"]


def test_metrics_that_only_mlflow_got_return_under_their_own_names(old_home, empty_database):
    shutil.copy(empty_database, old_home.home)
    folder = Folder(old_home.home / "digits/paused")
    sent = folder.journal.read_bytes()
    whole = sent + journal.Entry(1000, 1.5, {"top@1": 0.25}).line.encode()
    folder.journal.write_bytes(whole)
    mirror = Mirror(Address.from_home(Home(old_home.home)))
    run = mirror.client.get_run(mirror.record(folder).id)
    folder.journal.write_bytes(sent)
    assert _complete_journal(mirror.client, run, folder).matches(whole)
    assert folder.journal.read_bytes() == whole


def test_a_checkpoint_cannot_choose_where_a_keras_callback_writes():
    callback = keras.callbacks.ModelCheckpoint("mine.keras")
    changed = {"filepath": "/theirs.keras", "best": 0.5}
    CallbackState(callback, None).set({"changed": changed, "unchanged": [], "variables": {}})
    assert (callback.filepath, callback.best) == ("mine.keras", 0.5)


def test_a_checkpoints_step_names_no_path(tmp_path):
    write_state(file := tmp_path / "last.npz", {"notes": [["/../../out", 0, None]]})
    with pytest.raises(DamagedError, match="no checkpoint"):
        Checkpoints(tmp_path).adopt(file, None)

"""Nothing is lost: whatever ends a run, it continues to the same bits."""

import json
import os
import random
import shutil
import signal
import time

import pytest

from runner.store.checkpoints import Note, thin
from tests.harness import TINY, Run, assert_mirrored, slow_except

EVERYTHING = (
    *("model=convnet", "model.filters=[4]", "model.widths=[16]", "model.batch_norm=true"),
    *("model.dropout=0.2", "train.ema=0.99", "decay=cosine"),
    *("train.steps=500", "train.log_every=7"),
)
LONG = ("model.widths=[16]", "train.steps=10000000", "backend.xla=false", "tracking.mode=offline")


@pytest.fixture(scope="module")
def unbroken(shared_project):
    return shared_project.train(*EVERYTHING)


@pytest.fixture(scope="module")
def tiny(shared_project):
    return shared_project.train(*TINY)


def assert_same(run, unbroken):
    assert run.result["status"] == "finished"
    assert run.digest == unbroken.digest
    assert run.result["best"] == unbroken.result["best"]
    assert run.results_of_training == unbroken.results_of_training


@pytest.mark.slow
def test_killed_at_a_random_moment(tracked, unbroken):
    running = tracked.start(*EVERYTHING, "id=hit", "checkpoint.every=33")
    run, moment = tracked.run("hit"), random.randrange(50, 300)
    print("killed after step", moment)
    running.until(lambda: run.step >= moment)
    time.sleep(random.uniform(0, 0.02))
    running.signal(signal.SIGKILL)
    assert run.result["status"] == "running"
    assert tracked("runs", "--json").json[0]["status"] == "interrupted"
    assert run.result["status"] == "running"

    tracked("sync")
    (killed,) = tracked.mlflow().search_runs(["1"])
    assert (killed.info.status, killed.data.tags["trialrun.status"]) == ("KILLED", "interrupted")

    with (run.path / "metrics.jsonl").open("a") as journal:
        journal.write('{"step": 9999, "ti')
    moved = Run(run.path.rename(tracked.path / "elsewhere"))
    tracked("resume", "elsewhere")
    assert_same(moved, unbroken)
    assert assert_mirrored(tracked.mlflow(), moved).info.run_id == killed.info.run_id


@pytest.mark.slow
def test_logging_changes_no_bit(project, unbroken):
    assert project.train(*EVERYTHING, "train.log_every=130").digest == unbroken.digest


@pytest.mark.slow
def test_stop_at_pauses_once_and_the_same_command_continues(project, unbroken):
    words = (*EVERYTHING, "id=2024_01", "train.stop_at=333")
    run = project.train(*words)
    assert (run.id, run.result["status"], run.result["step"]) == ("2024_01", "paused", 333)
    assert_same(project.train(*words), unbroken)
    assert "nothing left" in project("resume", run.id).err


@pytest.mark.slow
def test_a_plateau_and_patience_survive_a_pause(project):
    words = (
        "model.widths=[16]",
        "optimizer.lr=0.1",
        "decay=plateau",
        "decay.patience=1",
        "train.patience=4",
    )
    unbroken = project.train(*words)
    run = project.train(*words, f"train.stop_at={unbroken.result['step'] - 30}")
    project("resume", run.id)
    assert run.result["status"] == "stopped_early"
    assert (run.digest, run.results_of_training) == (unbroken.digest, unbroken.results_of_training)


@pytest.mark.parametrize("number", slow_except([signal.SIGINT, signal.SIGTERM], signal.SIGINT))
def test_a_signal_saves_and_exits(project, number):
    running, run = project.start(*LONG, "id=long"), project.run("long")
    running.until(lambda: run.step)
    done = running.signal(number)
    assert done.code == 128 + number
    assert run.result["status"] == "interrupted"
    assert run.checkpoints == [run.result["step"]]
    assert "resume long" in done.err


@pytest.mark.slow
def test_max_minutes_asks_to_be_run_again(project):
    steps = [
        project.train(*LONG, "id=slot", "train.max_minutes=0.002", code=75).result["step"]
        for _ in range(2)
    ]
    assert 0 < steps[0] < steps[1]
    assert project.run("slot").result["status"] == "paused"


@pytest.mark.slow
def test_two_processes_cannot_hold_one_run(project):
    running = project.start(*LONG, "id=mine")
    running.until(lambda: project.run("mine").step)
    for words in ([*LONG, "id=mine"], ["resume", "mine"], ["delete", "mine", "--yes"]):
        assert f"in use by process {running.pid}" in project(*words, code=2).err
    assert project("show", "mine", "--json").json["status"] == "running"


@pytest.mark.slow
def test_an_owner_on_another_host_counts_until_its_heartbeat_stalls(project):
    run = project.train(*TINY, "train.stop_at=10")
    lock = run.path / ".lock"
    lock.write_text(json.dumps({"host": "far-away", "pid": 7}))
    assert "process 7 on far-away" in project("resume", run.id, code=2).err
    os.utime(lock, (0, time.time() - 600))
    project("resume", run.id)
    assert run.result["status"] == "finished"


def flip_a_byte(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 3] ^= 1
    file.write_bytes(content)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("step-00000040.npz", flip_a_byte),
        pytest.param(
            "step-00000040.npz", lambda file: os.truncate(file, 1000), marks=pytest.mark.slow
        ),
        pytest.param("best-00000040.npz", flip_a_byte, marks=pytest.mark.slow),
    ],
)
def test_a_damaged_checkpoint_falls_back(project, tiny, name, damage):
    run = project.train(*TINY, "checkpoint.every=15", "train.stop_at=40")
    damage(run.path / "checkpoints" / name)
    done = project("resume", run.id, "train.stop_at=null")
    assert f"{name} is damaged" in done.err
    assert "resuming from step 30" in done.err
    assert_same(run, tiny)


@pytest.mark.slow
def test_losing_the_only_best_weights_does_not_lose_the_run(project, tiny):
    run = project.train(*TINY, "checkpoint.every=2", "train.stop_at=35")
    os.truncate(run.path / "checkpoints/best-00000020.npz", 100)
    done = project("resume", run.id)
    assert "resuming from step 35" in done.err
    assert (run.digest, run.result["best"], run.result["exact"]) == (
        tiny.digest,
        tiny.result["best"],
        False,
    )


def test_the_last_five_are_kept_with_the_best_that_they_name(project):
    run = project.train(*TINY, "checkpoint.every=5")
    assert run.checkpoints == [40, 45, 50, 55, 60]
    assert sorted(file.name for file in run.path.glob("checkpoints/best*")) == [
        "best-00000040.npz",
        "best-00000060.npz",
    ]


def test_one_more_is_kept_for_every_two_hours():
    notes = []
    for step in range(1, 21):
        notes = thin([*notes, Note(step, hours=step / 2, best_step=None)], 5, 2)
    assert [note.step for note in notes] == [4, 8, 12, 16, 17, 18, 19, 20]


@pytest.mark.slow
def test_a_longer_run_keeps_its_schedule_and_rerun_repeats_it(project):
    run = project.train(*TINY, "decay=polynomial", "train.log_every=20")
    assert "schedule was laid out for" in project("resume", run.id, "train.epochs=5").err
    assert [rate for _, rate in run.curve("train/lr")][3:] == pytest.approx([1e-5, 1e-5])
    assert run.result["step"] == 100
    again = project.run(project("rerun", run.id).id)
    assert (again.id != run.id, again.digest) == (True, run.digest)
    relaid = project.run(project("rerun", run.id, "train.steps=200", "optimizer=sgd").id)
    assert dict(relaid.curve("train/lr"))[100] == pytest.approx(0.051, abs=1e-3)


@pytest.mark.slow
def test_the_evaluation_at_a_first_ending_does_not_steer_a_longer_run(project):
    words = ("model.widths=[16]", "decay=plateau", "decay.patience=1", "optimizer.lr=0.3")
    run = project.train(*words, "train.steps=45")
    project("resume", run.id, "train.steps=120")
    assert project.train(*words, "train.steps=120").digest == run.digest


def test_other_changes_are_refused_with_the_difference(project):
    run = project.train(*TINY, "id=fixed", "train.stop_at=30")
    before = run.result, (run.path / "config.yaml").read_text()
    refused = project("resume", "fixed", "optimizer.lr=0.5", "decay=cosine", code=2).err
    assert "optimizer.lr: 0.001 -> 0.5" in refused
    assert "decay: constant -> cosine" in refused
    assert "seed: 0 -> 1" in project(*TINY, "id=fixed", "seed=1", code=2).err
    assert "already at step 30" in project("resume", "fixed", "train.steps=20", code=2).err
    assert (run.result, (run.path / "config.yaml").read_text()) == before


@pytest.mark.slow
def test_an_inexact_resume_says_so(project):
    run = project.train(*TINY, "backend.threads=1", "train.stop_at=30")
    assert "threads was 1 and is 2" in project("resume", run.id, "backend.threads=2").err
    assert run.result["exact"] is False


@pytest.mark.slow
def test_a_changed_environment_makes_a_resume_inexact(project):
    run = project.train(
        *TINY, "optimizer.lr=${oc.env:RATE}", "train.stop_at=30", env={"RATE": "0.01"}
    )
    assert "from the environment has changed" in project("resume", run.id, env={"RATE": "0.5"}).err


NOISE = """
    import keras, tensorflow as tf

    class Noise(keras.layers.Layer):
        def call(self, x, training=False):
            noise = {library}.random.normal([])
            tf.print("noise", noise)
            return x + noise if training else x

    def net(spec, **unused):
        layers = [keras.layers.Flatten(), Noise(), keras.layers.Dense(spec.outputs)]
        return keras.Sequential([keras.Input(spec.input_shape), *layers])
"""


@pytest.mark.slow
def test_unseeded_keras_noise_is_fresh_at_each_step_and_resumes(project):
    project.write("nets.py", NOISE.format(library="keras"))
    words = (
        "model._target_=nets.net",
        "train.steps=6",
        "data.val_fraction=0",
        "data.test_fraction=0",
    )
    unbroken, run = project.train(*words), project.train(*words, "train.stop_at=3")
    project("resume", run.id)
    lines = (unbroken.path / "run.log").read_text().splitlines()
    assert len({line for line in lines if line.startswith("noise")}) == 6
    assert (run.digest, run.result["exact"]) == (unbroken.digest, True)


@pytest.mark.slow
def test_raw_tensorflow_noise_is_named_as_inexact(project):
    project.write("nets.py", NOISE.format(library="tf"))
    run = project.train("model._target_=nets.net", "train.steps=6", "train.stop_at=3")
    assert "Use keras.random" in project("resume", run.id).err
    assert run.result["exact"] is False


@pytest.mark.slow
def test_a_replay_that_differs_replaces_the_record(tracked):
    run = tracked.train(*TINY, "train.log_every=5", "checkpoint.every=20", "train.stop_at=35")
    tracked("sync")
    (first,) = tracked.mlflow().search_runs(["1"])
    (run.path / "checkpoints/step-00000035.npz").unlink()
    tracked("resume", run.id, "train.log_every=10", "train.stop_at=null", "tracking.mode=live")
    assert [step for step, _ in run.curve("train/loss")] == [5, 10, 15, 20, 30, 40, 50, 60]
    found = assert_mirrored(tracked.mlflow(), run)
    assert found.info.run_id != first.info.run_id
    assert found.data.params["train.log_every"] == "10"
    assert found.data.tags["trialrun.changed.train.log_every"] == "10"


def test_finishing_can_be_repeated(project, tiny):
    run = Run(shutil.copytree(tiny.path, project.home / "digits" / tiny.id))
    (run.path / "model.keras").unlink()
    (run.path / "result.json").write_text(json.dumps(run.result | {"status": "running"}))
    project("resume", run.id)
    assert run.records == tiny.records
    assert_same(run, tiny)
    assert (run.path / "model.keras").exists()


@pytest.mark.slow
def test_a_full_disk_leaves_the_checkpoints_whole(project, tiny):
    run = project.train(*TINY, "train.stop_at=30")
    done = project("resume", run.id, code=1, file_size_limit=12_000)
    assert "disk is full" in done.err
    assert "Traceback" not in done.err
    assert (run.result["status"], run.checkpoints) == ("failed", [30])
    assert not list(run.path.rglob(".partial*"))
    project("resume", run.id)
    assert_same(run, tiny)


NET = """
    import keras
    from sizes import WIDTH

    def net(spec, **unused):
        dense = [keras.layers.Dense(WIDTH), keras.layers.Dense(spec.outputs)]
        return keras.Sequential([keras.Input(spec.input_shape), keras.layers.Flatten(), *dense])
"""


@pytest.mark.slow
def test_a_resume_imports_the_users_code_as_it_was(project):
    project.write("nets.py", NET)
    project.write("sizes.py", "WIDTH = 8")
    project.write("unrelated.py", "")
    run = project.train("model._target_=nets.net", "train.steps=40", "train.stop_at=20")
    assert sorted(file.name for file in (run.path / "code").glob("*.py")) == ["nets.py", "sizes.py"]
    project.write("sizes.py", "WIDTH = 9 + 0")
    assert "(64, 8) in the checkpoint" in project("resume", run.id, "--current-code", code=4).err
    project("resume", run.id)
    assert project.run(project("rerun", run.id).id).digest == run.digest
    assert project.run(project("rerun", run.id, "--current-code").id).digest != run.digest


@pytest.mark.slow
def test_resuming_with_current_code_keeps_the_earlier_and_says_so(project):
    project.write("nets.py", NET)
    project.write("sizes.py", "WIDTH = 8")
    run = project.train("model._target_=nets.net", "train.steps=40", "train.stop_at=20")
    project.write("sizes.py", "WIDTH = 4 + 4")
    assert "the code has changed" in project("resume", run.id, "--current-code").err
    assert [file.read_text() for file in sorted(run.path.glob("code*/sizes.py"))] == [
        "WIDTH = 4 + 4",
        "WIDTH = 8",
    ]

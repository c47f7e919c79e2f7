"""A script's callbacks: what they change around themselves, and stopping at a NaN."""

import shutil
import signal
from unittest.mock import MagicMock

import pytest

from runner.store.folder import Folder
from runner.tracking.uploads import Uploads
from tests.scripts.test_stages import QUIET, START, printed

COUNTING = """
seen, notes = 0, []


def note(epoch, logs):
    global seen
    seen += 1
    notes.append("hunter" + str(seen))


for fold in range(2):
    counting = keras.callbacks.LambdaCallback(on_epoch_end=note)
    callbacks = [counting, keras.callbacks.CSVLogger("log.csv")]
    make(keras.optimizers.SGD(0.1 / (1 + seen))).fit(x, y, 50, 3, 0, callbacks)
    print(seen, notes, open("log.csv").read())
"""
WRITING = """
import os, shutil, time, uuid
import mlflow

shutil.rmtree("out", ignore_errors=True)
os.makedirs(out := "out/" + (uuid.uuid4().hex if os.path.exists("rename") else "same"))
os.system("echo from a shell")
log = open(f"{out}/held.txt", "w")


class Writing(keras.callbacks.Callback):
    def on_train_begin(self, logs):
        open(f"{out}/{fold}.txt", "w").close()

    def on_epoch_end(self, epoch, logs):
        self.model.save_weights(f"{out}/{fold}-{epoch}.weights.h5")
        self.model.predict(x, verbose=0)
        mlflow.log_text("text", "note.txt")
        with open(f"{out}/{fold}.txt", "a") as file:
            file.write(str(epoch))
        log.write(str(epoch))


for fold in range(2):
    make("sgd").fit(x, y, 50, 3, 0, [Writing()], validation_data=(x, y))
log.close()
while os.path.exists("gate"):
    time.sleep(0.01)
"""
SEARCHING = """
for rate, size in ((1e30, 100), (1e30, 20), (np.nan, 20), (0.1, 20)):
    model = make("sgd")
    model.compile(keras.optimizers.SGD(0.1 if np.isnan(rate) else rate), "mse")
    model.layers[-1].activation = keras.activations.linear
    targets = y * (np.nan if np.isnan(rate) else 1)
    stop = keras.callbacks.TerminateOnNaN()
    history = model.fit(x, targets, size, 3, 0, [stop], validation_data=(x, y))
    print(history.epoch, np.isfinite(history.history["loss"]).tolist())
"""


@pytest.mark.slow
def test_a_global_comes_back_in_and_after_a_stage_or_the_run_is_inexact(project):
    project.write("train.py", START + COUNTING)
    whole = project("train.py", "id=whole", *QUIET)
    project("train.py", "id=a", "train.stop_at=9", *QUIET)
    path = project.run("a").path
    states = [*path.glob("stages/*.npz"), *path.glob("checkpoints/*")]
    assert [file for file in states if b"hunter" in file.read_bytes()] == []
    assert printed(project("resume", "a")) == printed(whole)
    run = project.run("a")
    assert (run.digest, run.result["exact"]) == (project.run("whole").digest, True)

    project("train.py", "id=b", "train.stop_at=6", *QUIET)
    shutil.rmtree(project.run("b").path / "stages/copies")
    assert "what a callback did to seen is lost" in project("resume", "b").err
    assert not project.run("b").result["exact"]
    assert_each_ending_goes_once(Folder(path))


def assert_all_is_written(folder):
    assert len(list(folder.glob("*.h5"))) == 6
    texts = [(folder / f"{name}.txt").read_text() for name in (0, 1, "held")]
    assert texts == ["012", "012", "012012"]


@pytest.mark.slow
def test_files_come_back_in_and_after_a_stage_or_the_run_is_inexact(project):
    project.write("train.py", START + WRITING)
    project("train.py", "id=a", "train.stop_at=10", *QUIET)
    project("resume", "a")
    assert_all_is_written(project.path / "out/same")
    assert project.run("a").result["exact"]

    project.write("rename", "")
    project("train.py", "id=b", "train.stop_at=10", *QUIET)
    assert "has a new name now" in project("resume", "b").err
    assert not project.run("b").result["exact"]


@pytest.mark.slow
def test_a_trial_gets_its_files_back_and_logs_what_a_shell_prints(project):
    project.write("train.py", START + WRITING)
    gate, swept = project.write("gate", ""), project.swept()
    running = project.start("-m", "train.py", "seed=1", "id=swept", "name=digits", *QUIET)
    running.until((swept.path / "trials/0/stages/2.npz").exists)
    running.signal(signal.SIGINT)
    running.wait()
    assert swept.statuses != ["finished"]
    gate.unlink()
    project("resume", "swept")
    (trial,) = swept.trials
    assert_all_is_written(trial.path / "outputs/out/same")
    assert trial.result["exact"]
    assert "from a shell" in (trial.path / "run.log").read_text()
    assert not (project.path / "out").exists()


def assert_each_ending_goes_once(folder):
    runs, second = MagicMock(), folder.path / "stages/2.npz"
    uploads = Uploads(runs, MagicMock(), MagicMock(tags={}), folder, is_remote=True)
    aside = second.rename(folder.path / "aside")
    uploads.send(weights=True, model=False, snapshot=True)
    aside.rename(second)
    for _ in range(2):
        uploads.send(weights=True, model=False, snapshot=True)
    sent = [name for call in runs.upload.call_args_list for name in call.args[1]]
    assert [name for name in sent if "stages" in name] == [f"resume/stages/{n}.npz" for n in (1, 2)]


@pytest.mark.slow
def test_terminate_on_nan_ends_only_its_call(project):
    project.write("train.py", START + SEARCHING)
    lines = printed(whole := project("train.py", "id=a", *QUIET))
    assert "Keras's own fit" not in whole.err
    assert lines == [
        *("Batch 0: Invalid loss, terminating training", "[0, 1] [True, False]"),
        *("Batch 1: Invalid loss, terminating training", "[0] [False]"),
        *("Batch 0: Invalid loss, terminating training", "[0] [False]"),
        "[0, 1, 2] [True, True, True]",
    ]
    project("train.py", "id=b", "train.stop_at=8", *QUIET)
    assert printed(project("resume", "b")) == lines
    run = project.run("b")
    assert (run.result["status"], run.result["exact"]) == ("finished", True)
    assert run.digest == project.run("a").digest

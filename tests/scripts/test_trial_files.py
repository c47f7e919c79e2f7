"""A script's files and its order of a `set`, through the command line."""

import os
import subprocess
import sys

import pytest

from tests.harness import ROOT

pytestmark = pytest.mark.slow

SCRIPT = """
import ctypes
import os
import shutil
from pathlib import Path

import joblib
import keras
import numpy as np

UNITS = 1
FOLDER = "/FAR"
keras.utils.set_random_seed(3)
x = np.loadtxt("../table.csv") + np.random.normal(size=(8, 2))
shutil.rmtree("logs")
os.makedirs(FOLDER)
joblib.Parallel(2)([joblib.delayed(Path("notes.txt").write_text)("own")])
assert Path("notes.txt").read_text() == "own"
if ctypes.CDLL(None).syscall(444, None, 0, 1) >= 2:  # Landlock
    assert ctypes.CDLL(None).creat(b"../table.csv", 0) < 0
model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(UNITS), keras.layers.Dense(1)])
model.compile("sgd", "mse")
callbacks = [
    keras.callbacks.ModelCheckpoint(f"{FOLDER}/best.keras"),
    keras.callbacks.CSVLogger("history.csv", append=True),
    keras.callbacks.TensorBoard("logs"),
]
history = model.fit(x, x[:, :1], epochs=2, callbacks=callbacks, verbose=0)
keras.models.load_model(f"{FOLDER}/best.keras").save("model.keras")
units = keras.models.load_model("model.keras").layers[0].units
(Path(__file__).parent / "seen.txt").write_text(f"{units} {x.sum()} {history.history['loss'][0]}")
"""


def test_trials_that_run_at_once_keep_their_files_apart(project):
    root = project.path
    project.write("table.csv", "1 0\n" * 8)
    project.path = working = root / "code"
    project.home, far = working / "runs", root / "far"
    project.write("train.py", SCRIPT.replace("/FAR", str(far)))
    for name in ("model.keras", "history.csv", "logs/old", "notes.txt"):
        project.write(name, "earlier\n")
    words = ("script.UNITS=2,3", "seed=0,1", "sweep.workers=2", "name=digits")
    trials = project.sweep("train.py", *words).trials
    units, sums, losses = zip(
        *((one.path / "outputs/seen.txt").read_text().split() for one in trials), strict=True
    )
    assert sorted(units) == ["2", "2", "3", "3"]
    assert (len(set(sums)), len(set(losses))) == (1, 4)
    for trial in trials:
        outputs = trial.path / "outputs"
        assert (outputs / "history.csv").read_text().count("\n") == 3
        assert os.listdir(outputs / "logs") == ["train"]
        assert (outputs / f"_outside{far}/best.keras").is_file()
        assert not any(path.is_symlink() for path in trial.path.rglob("*"))
    assert not far.exists()
    assert set(os.listdir(working)) == {
        "runs",
        "notes.txt",
        "train.py",
        "model.keras",
        "history.csv",
        "logs",
    }
    for name in ("model.keras", "history.csv", "logs/old", "notes.txt"):
        assert (working / name).read_text() == "earlier\n"


def test_a_resume_makes_its_folder_again(project):
    project.write(
        "loop.py",
        "import os, mlflow\nos.mkdir('out')\nopen('out/a', 'x').close()\n"
        "for step in range(4): mlflow.log_metric('loss', 1.0, step)",
    )
    run = project.train("loop.py", "id=a", "train.stop_at=2")
    assert run.result["status"] == "paused"
    project("resume", "a")
    assert project.run("a").result["status"] == "finished"


def test_a_set_has_one_order_in_every_process(tmp_path):
    (tmp_path / "words.py").write_text("print(list(set('abcdefghijklmnop')))")
    environment = {name: text for name, text in os.environ.items() if name != "PYTHONHASHSEED"}

    def last_line(*words, **variables):
        command = [sys.executable, *words]
        text = subprocess.check_output(
            command, cwd=tmp_path, env=environment | variables, text=True
        )
        return text.splitlines()[-1]

    ours = last_line(ROOT / "run.py", "words.py", "tracking.mode=offline")
    assert ours == last_line("words.py", PYTHONHASHSEED="0")

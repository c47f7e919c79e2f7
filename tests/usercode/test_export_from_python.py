"""`train.export_to` has the objects that a script passed."""

import subprocess
import sys

import pytest

from tests.harness import ROOT

SCRIPT = """
import keras, numpy as np, trialrun

class Doubled(keras.layers.Layer):
    def call(self, x):
        return 2 * x

def build():
    return keras.Sequential([keras.Input((3,)), Doubled(), keras.layers.Dense(2)])

x = np.random.default_rng(0).normal(size=(200, 3)).astype("float32")
words = "tracking.mode=offline train.steps=4 train.export_to=small.tflite"
trialrun.run(words + " train.export_format=litert_int8", model=build, data=(x, x[:, 0] > 0))
"""


@pytest.mark.slow
def test_a_scripts_layers_and_arrays_are_exported_and_calibrated(project, monkeypatch):
    project.write("train.py", SCRIPT)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    done = subprocess.run([sys.executable, "train.py"], cwd=project.path, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    assert (project.path / "small.tflite").read_bytes()[4:8] == b"TFL3"
    assert b"score" in done.stderr

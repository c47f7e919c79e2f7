"""Functions, arrays and models that are passed to `trialrun.run` and `trialrun.sweep`."""

import importlib
import json
import os
import random
import signal
import sys
import textwrap

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework.config import disable_op_determinism, is_op_determinism_enabled

import trialrun

QUIET = "tracking.mode=offline diagnostics.pictures=false train.steps=8 "
X = np.random.default_rng(0).normal(size=(200, 4)).astype("float32")
Y = (X.sum(1) > 0).astype("int64")

SCRIPT = """
import keras
import numpy as np

FACTOR = 2

class Scale(keras.layers.Layer):
    def call(self, x):
        return FACTOR * x

def build(width=4):
    layers = [keras.layers.Dense(width), Scale(), keras.layers.Dense(2)]
    return keras.Sequential([keras.Input((4,)), *layers])

def load(rows=200):
    x = np.random.default_rng(0).normal(size=(rows, 4)).astype("float32")
    return x, (x.sum(1) > 0).astype("int64")
"""


@pytest.fixture(autouse=True)
def _in_project(project, monkeypatch):
    monkeypatch.chdir(project.path)


@pytest.fixture
def script(project, monkeypatch):
    """Runs text as `python script.py` would, and returns its globals."""

    def run(text=SCRIPT):
        file = project.path / f"script{len(list(project.path.glob('script*')))}.py"
        file.write_text(textwrap.dedent(text))
        main = type(sys)("__main__")
        main.__file__ = str(file)
        monkeypatch.setitem(sys.modules, "__main__", main)
        exec(compile(file.read_text(), file, "exec"), vars(main))
        return main

    return run


def is_exact(result):
    return json.loads((result.folder / "result.json").read_text())["exact"]


def test_a_scripts_functions_train_and_the_same_call_continues(script):
    main = script()
    passed = {"model": main.build, "data": (X, Y)}
    whole = trialrun.run(QUIET + "model.width=32", **passed)
    paused = trialrun.run(QUIET + "model.width=32 id=a train.stop_at=4", **passed)
    continued = trialrun.run(QUIET + "model.width=32 id=a", **passed)
    assert (paused.status, continued.status) == ("paused", "finished")
    assert continued.weights_sha256 == whole.weights_sha256
    assert is_exact(continued)
    assert continued.metrics["model/parameters"] == 4 * 32 + 32 + 32 * 2 + 2
    assert continued.history["val/loss"].dropna().equals(whole.history["val/loss"].dropna())
    assert continued.history["val/loss"].min() == continued.best.value
    assert "from_python" not in sys.modules


@pytest.mark.slow
def test_changed_code_is_never_exact(script, capfd):
    main = script()
    trialrun.run(QUIET + "id=a train.stop_at=4", model=main.build, data=main.load)
    main.FACTOR = 3
    result = trialrun.run(QUIET + "id=a", model=main.build, data=main.load)
    assert not is_exact(result)
    assert "the code has changed" in capfd.readouterr().err
    main.FACTOR = 4
    trialrun.run(QUIET + "id=a", model=main.build, data=main.load)
    assert "this result is from before a change" in capfd.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("is_reloaded", [True, False])
def test_a_module_that_the_caller_imported_and_edited_is_never_exact(
    project, monkeypatch, is_reloaded
):
    monkeypatch.syspath_prepend(project.path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    project.write("mine.py", SCRIPT)
    mine = importlib.import_module("mine")
    try:
        words = QUIET + "id=a model=custom model._target_=mine.build "
        assert is_exact(trialrun.run(words + "train.stop_at=4", data=mine.load))
        project.write("mine.py", SCRIPT.replace("FACTOR * x", "-FACTOR * x"))
        if is_reloaded:
            importlib.reload(mine)
        assert not is_exact(trialrun.run(words, data=mine.load))
    finally:
        del sys.modules["mine"]


@pytest.mark.slow
def test_the_command_line_resumes_from_the_stored_source_or_says_what_to_do(project, script):
    main = script()
    whole = trialrun.run(QUIET, model=main.build, data=main.load)
    trialrun.run(QUIET + "id=source train.stop_at=4", model=main.build, data=main.load)
    trialrun.run(QUIET + "id=arrays train.stop_at=4", model=main.build, data=(X, Y))
    project("resume", "source")
    assert project.run("source").digest == whole.weights_sha256
    assert project.run("source").result["exact"]
    assert "repeat that call with the run's id" in project("resume", "arrays", code=2).err


def test_a_built_model_is_trained_in_place_and_callbacks_are_called(script):
    def compiled():
        model = script().build()
        model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        return model

    model, again, epochs = compiled(), compiled(), []
    before = model.get_weights()[0]
    callback = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: epochs.append(epoch))
    trialrun.run(QUIET + "id=a", model=model, data=(X, Y), hooks=[callback])
    assert epochs[:2] == [0, 1]
    assert (model.get_weights()[0] != before).all()
    stored = trialrun.load("a").predict(X)["prob_1"]
    np.testing.assert_allclose(keras.ops.softmax(model(X))[:, 1], stored, atol=1e-6)
    trialrun.run(QUIET + "id=a", model=again, data=(X, Y), hooks=[callback])
    np.testing.assert_array_equal(again.get_weights()[0], model.get_weights()[0])


@pytest.mark.slow
def test_a_model_that_is_built_again_continues_exactly(script):
    def train(words):
        keras.utils.set_random_seed(1)
        return trialrun.run(QUIET + words, model=main.build(), data=(X, Y))

    main = script()
    whole, _, continued = train(""), train("id=a train.stop_at=4"), train("id=a")
    assert continued.weights_sha256 == whole.weights_sha256
    assert is_exact(continued)


@pytest.mark.slow
def test_a_sweep_sends_a_dataset_to_its_workers_and_stores_no_pickle(project, script):
    main = script()
    dataset = tf.data.Dataset.from_tensor_slices((X, Y)).batch(16)
    words = QUIET + "sweep.workers=1 model.width=2,8"
    swept = trialrun.sweep(words, model=main.build, data=dataset)
    assert list(swept.trials["status"]) == ["finished", "finished"]
    width = swept.best_settings["model.width"]
    alone = trialrun.run(QUIET + f"model.width={width}", model=main.build, data=dataset)
    assert alone.weights_sha256 == swept.best_trial.weights_sha256
    files = [file for file in project.home.rglob("*") if file.is_file()]
    assert not [file for file in files if file.read_bytes()[:1] == b"\x80"]
    parameters = json.loads((swept.best_trial.folder / "origin.json").read_text())["parameters"]
    assert (parameters["model.width"], parameters["optimizer"]) == (width, "adam")


@pytest.mark.parametrize(
    ("call", "words", "passed", "message"),
    [
        (trialrun.run, "model=convnet", {"model": dict}, "both choose it"),
        (trialrun.run, "", {"model": "convnet"}, "Pass a Keras model"),
        (trialrun.run, "", {"data": "table.csv"}, "data=csv"),
        (trialrun.sweep, "seed=0,1", {"model": keras.Sequential()}, "a model of its own"),
        (trialrun.sweep, "seed=0,1", {"data": (row for row in X)}, "cannot be sent"),
        (trialrun.sweep, "seed=0,1 hydra/launcher=submitit_local", {"data": (X, Y)}, "only the"),
    ],
)
def test_what_cannot_work_is_refused(project, call, words, passed, message):
    with pytest.raises(trialrun.ConfigError, match=message):
        call(QUIET + words, **passed)
    assert not list(project.home.glob("*/*"))


def test_the_callers_process_is_left_as_it_was(monkeypatch):
    def observed(action):
        keras.utils.set_random_seed(7)
        keras.random.normal([1]), tf.random.normal([1])
        action()
        return (
            *(random.random(), np.random.rand(), float(tf.random.normal([]))),
            *(float(keras.random.normal([1])[0]), keras.config.dtype_policy().name),
            *(is_op_determinism_enabled(), dict(os.environ), list(sys.path), os.getcwd()),
            *map(signal.getsignal, (signal.SIGINT, signal.SIGTERM)),
        )

    def use_trialrun():
        trialrun.run(QUIET + "id=a model.widths=[2]", data=(X, Y))
        trialrun.load("a").predict(X)
        with pytest.raises(ZeroDivisionError):
            trialrun.run(QUIET, model=lambda: 1 / 0, data=(X, Y))

    monkeypatch.delenv("MLFLOW_HTTP_REQUEST_TIMEOUT")
    disable_op_determinism()
    keras.config.set_dtype_policy("mixed_bfloat16")
    try:
        assert observed(use_trialrun) == observed(lambda: None)
    finally:
        keras.config.set_dtype_policy("float32")

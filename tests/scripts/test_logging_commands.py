"""The user's own logging, through real commands."""

import os
import subprocess
import sys

import pytest

from runner.utils.environment import our_root
from tests.harness import Sweep, assert_mirrored

pytestmark = pytest.mark.slow

CALLER = """
    import keras, mlflow, numpy as np, trialrun

    mlflow.set_tracking_uri("sqlite:///runs/mlflow.db")
    x = np.random.default_rng(0).normal(size=(128, 3)).astype("float32")

    class Sample(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            mlflow.log_text("a sample", f"sample_{epoch}.txt")
            mlflow.log_metric("val_epoch", epoch, step=epoch)

    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    with mlflow.start_run() as outer:
        mlflow.log_param("window", 12)
        hooks = [Sample(), mlflow.keras.MlflowCallback()]
        words = "train.epochs=2 id=inner diagnostics.pictures=false"
        trialrun.run(words, model=model, data=(x, x[:, :1]), hooks=hooks)
        assert mlflow.active_run() is outer
        mlflow.log_metric("afterwards", 1)
    assert mlflow.get_run(outer.info.run_id).data.metrics == {"afterwards": 1}
"""

LOOP = """
    import mlflow
    import tensorflow as tf

    RATE = 0.1
    w = tf.Variable(4.0)
    writer = tf.summary.create_file_writer("logs/train")

    @tf.function
    def train_step(step):
        with tf.GradientTape() as tape:
            loss = w * w
        w.assign_sub(RATE * tape.gradient(loss, w))
        with writer.as_default():
            tf.summary.scalar("loss", loss, step)

    mlflow.set_experiment("mine")
    with mlflow.start_run():
        mlflow.log_param("rate", RATE)
        for step in range(1, 21):
            train_step(tf.constant(step, tf.int64))
            mlflow.log_metric("val_loss", float(w * w), step=step)
        with open("w.txt", "w") as file:
            file.write(str(RATE))
        mlflow.log_artifact("w.txt")
"""

FIT = """
    import keras, mlflow, numpy as np

    mlflow.autolog()
    x = np.random.default_rng(0).normal(size=(64, 3)).astype("float32")
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    with mlflow.start_run() as run:
        mlflow.log_metric("rows", len(x))
        history = model.fit(x, x[:, :1], epochs=3, batch_size=12, validation_split=0.25)
        for epoch, value in enumerate(history.history["val_loss"]):
            mlflow.log_metric("val_loss", value, step=epoch)
        mlflow.log_metric("test_mse", model.evaluate(x, x[:, :1], verbose=0))
    again = mlflow.pyfunc.load_model(f"runs:/{run.info.run_id}/model")
    np.testing.assert_allclose(again.predict(x), model(x), atol=1e-6)
"""


def test_a_callbacks_calls_and_the_outer_runs_parameters_reach_the_run(tracked):
    command = [sys.executable, tracked.write("caller.py", CALLER)]
    environment = os.environ | {"PYTHONPATH": str(our_root())}
    done = subprocess.run(command, cwd=tracked.path, env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    assert b"needs every batch" not in done.stderr
    run, client = tracked.run("inner"), tracked.mlflow()
    found = assert_mirrored(client, run)
    assert found.data.params["window"] == "12"
    assert run.curve("val/epoch") == [
        (step, i) for i, (step, _) in enumerate(run.curve("val/loss"))
    ]
    assert not {"loss", "validation_loss"} & run.curves.keys()
    artifacts = {one.path for one in client.list_artifacts(found.info.run_id)}
    assert {"sample_0.txt", "sample_1.txt", "model_summary.txt"} <= artifacts


def test_a_loop_without_fit_is_tracked_swept_and_pruned(tracked):
    tracked.write("loop.py", LOOP)
    rates = "script.RATE=0.1,0.11,0.12,0.13,0.14,0.001"
    tracked("-m", "loop.py", rates, "id=s", "sweep.prune=median", "sweep.workers=1")
    sweep = Sweep(next(tracked.home.glob("*/s")))
    assert sweep.statuses == [*["finished"] * 5, "pruned"]
    assert sweep.state["winner"]["settings"] == {"script.RATE": 0.14}
    first, last = sweep.trials[0], sweep.trials[-1]
    steps = range(1, 21)
    assert dict(first.curve("val/loss")) == pytest.approx({n: 16 * 0.64**n for n in steps}, 1e-4)
    assert dict(first.curve("train/loss")) == pytest.approx({n: 25 * 0.64**n for n in steps}, 1e-4)
    assert len(last.curve("val/loss")) == 2
    assert assert_mirrored(tracked.mlflow(), sweep.trials[1]).data.params["rate"] == "0.11"
    assert (sweep.trials[1].path / "logged/w.txt").read_text() == "0.11"
    assert sorted(os.listdir(tracked.path)) == ["loop.py", "runs"]


def test_a_script_with_autolog_has_each_value_once_after_a_resume(tracked):
    tracked.write("fit.py", FIT)
    tracked("fit.py", "id=a", "train.stop_at=6", "diagnostics.pictures=false")
    assert tracked.run("a").result["status"] == "paused"
    tracked("resume", "a")
    run = tracked.run("a")
    assert assert_mirrored(tracked.mlflow(), run).data.params["batch_size"] == "12"
    assert [step for step, _ in run.curve("val/loss")] == [4, 8, 12]
    assert run.curve("rows") == [(0, 64)]
    assert "script/val_loss" not in run.curves
    assert run.result["metrics"]["test_mse"] == run.curve("test_mse")[0][1]
    assert sorted(os.listdir(tracked.path)) == ["fit.py", "runs"]

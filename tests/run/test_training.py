"""Whole runs through the command line."""

import json
import os
import pty
import subprocess
import sys
from contextlib import suppress

import keras
import numpy as np
import pytest

from data.digits import digits
from runner.core.source import Context
from tests.harness import ROOT, TINY

DIGITS = digits(Context(), val_fraction=0.15, test_fraction=0.15, split_seed=0)


def score(run, split):
    """The saved model's loss and accuracy, by plain Keras."""
    examples = DIGITS.examples(DIGITS.rows[split])
    logits = keras.models.load_model(run.path / "model.keras")(examples["inputs"])
    losses = keras.losses.sparse_categorical_crossentropy(examples["targets"], logits, True)
    return np.mean(losses), np.mean(np.argmax(logits, 1) == examples["targets"])


@pytest.fixture(scope="module")
def default(shared_project):
    done = shared_project("tracking.mode=offline")
    return done, shared_project.run(done.id)


def test_the_default_run_learns_digits(default):
    _, run = default
    result = run.result
    assert (result["format"], result["status"], result["step"]) == (2, "finished", 600)
    assert result["metrics"]["test/accuracy"] >= 0.95
    assert [step for step, _ in run.curve("val/loss")] == list(range(20, 601, 20))
    assert [step for step, _ in run.curve("train/loss")] == list(range(50, 601, 50))


def test_the_golden_loss_curve(default):
    golden = json.loads((ROOT / "tests/golden.json").read_text())
    assert [loss for _, loss in default[1].curve("train/loss")] == pytest.approx(
        golden["train/loss"], rel=0.02
    )


def test_stdout_is_the_id_and_stderr_is_for_people(default, shared_project):
    done, run = default
    assert done.out == f"{run.id}\n"
    for expected in (
        "17,226 parameters",
        "1,257 train, 270 val, 270 test",
        "step 600/600",
        "accuracy 0.9",
        " ui",
    ):
        assert expected in done.err
    assert "\x1b" not in done.err
    assert [file.name for file in shared_project.path.iterdir()] == ["runs"]


@pytest.mark.slow
def test_a_terminal_gets_a_bar_and_no_noise(project):
    ours, theirs = pty.openpty()
    process = subprocess.Popen(
        [sys.executable, ROOT / "run.py", "tracking.mode=offline"],
        cwd=project.path,
        env=os.environ
        | {"TERM": "xterm", "TF_CPP_MIN_LOG_LEVEL": "0", "TF_CPP_MAX_VLOG_LEVEL": "0"},
        stdout=subprocess.PIPE,
        stderr=theirs,
    )
    os.close(theirs)
    screen = b""
    with suppress(OSError):
        while chunk := os.read(ours, 4096):
            screen += chunk
    run = project.run(process.communicate()[0].decode().strip())
    assert process.returncode == 0
    assert "━" in screen.decode()
    assert b"steps/s" in screen
    assert b".cc:" not in screen
    assert ".cc:" in (run.path / "run.log").read_text()


def test_the_best_weights_are_saved_and_tested_not_the_last(project):
    run = project.train("optimizer.lr=0.03", "train.patience=3", "train.ema=0.9")
    result, losses = run.result, run.curve("val/loss")
    step, value = min(losses, key=lambda pair: pair[1])
    assert result["status"] == "stopped_early"
    assert result["best"] == {"step": step, "value": value}
    assert result["step"] == step + 3 * 20 == run.curve("train/loss")[-1][0]
    assert result["metrics"]["best/val/loss"] == value
    assert score(run, "val")[0] == pytest.approx(value, rel=1e-5)
    tested = (result["metrics"]["test/loss"], result["metrics"]["test/accuracy"])
    assert score(run, "test") == pytest.approx(tested, rel=1e-5)


@pytest.mark.slow
def test_without_validation_best_means_last(project):
    run = project.train(*TINY, "data.val_fraction=0")
    assert run.result["best"] == {"step": 60, "value": None}
    assert score(run, "test")[0] == pytest.approx(run.result["metrics"]["test/loss"], rel=1e-5)


def test_the_total_loss_is_data_plus_regularisation(project):
    metrics = project.train(*TINY, "train.l2=0.01").result["metrics"]
    assert metrics["train/reg_loss"] > 0.01
    assert metrics["train/loss"] == pytest.approx(
        metrics["train/data_loss"] + metrics["train/reg_loss"]
    )


@pytest.mark.parametrize(("length", "steps"), [("train.epochs=null", 20), ("train.epochs=1.5", 30)])
@pytest.mark.slow
def test_lengths(project, length, steps):
    assert project.train("model.widths=[]", length).result["step"] == steps


@pytest.mark.parametrize(
    "words",
    [
        "model=convnet model.batch_norm=true optimizer=rmsprop decay=piecewise "
        "train.micro_batches=2",
        "model=resnet model.depth=8 model.width=4 optimizer=nesterov decay=cosine "
        "decay.warmup_epochs=1 backend=cpu",
    ],
)
@pytest.mark.slow
def test_groups_combine(project, words):
    losses = project.train(*words.split(), "train.steps=60", "train.log_every=20").curve(
        "train/loss"
    )
    assert losses[-1][1] < 0.9 * losses[0][1]


def test_the_rate_drops_on_a_plateau(project):
    words = ("decay=plateau", "decay.patience=2", "optimizer.lr=1e-20", "train.log_every=20")
    rates = project.train("model.widths=[]", "train.epochs=6", *words).curve("train/lr")
    assert [rate * 1e20 for _, rate in rates] == pytest.approx([1, 1, 1, 0.5, 0.5, 0.25])


def test_divergence_stops_before_the_weights_are_spoiled(project):
    done = project("tracking.mode=offline", "optimizer=sgd", "optimizer.lr=1e6", code=5)
    run = project.run(done.id)
    assert run.result["status"] == "diverged"
    assert f"step {run.result['step'] + 1} was not finite" in done.err
    (checkpoint,) = run.path.glob("checkpoints/step-*.npz")
    with np.load(checkpoint) as arrays:
        assert all(np.isfinite(arrays[name]).all() for name in arrays if name != "state.json")


@pytest.mark.slow
def test_a_rate_that_overflows_is_divergence_even_at_the_last_step(project):
    assert project.train("train.steps=1", "optimizer.lr=1e39", code=5).result["step"] == 0


@pytest.mark.slow
def test_xla_is_used_only_where_it_pays(project):
    def uses_xla(*words):
        done = project("tracking.mode=offline", "train.stop_at=1", *words)
        return ", XLA" in done.err

    assert uses_xla("train.steps=50000")
    assert uses_xla("train.steps=50000", "model.dropout=0.1")
    assert not uses_xla("train.steps=500")


@pytest.mark.slow
def test_a_missing_deterministic_kernel_is_refused_with_a_fix_that_works(project):
    words = ("model=convnet", "model.filters=[2]", "train.steps=2", "backend.xla=true")
    refused = project("tracking.mode=offline", *words, code=2)
    assert "MaxPool" in refused.err
    assert "backend.deterministic=false" in refused.err
    assert project.run(refused.id).result["exit_code"] == 2
    assert project.train(*words, "backend.deterministic=false").result["step"] == 2


@pytest.mark.slow
def test_an_op_that_xla_lacks_is_refused_by_name(project):
    project.write(
        "nets.py",
        """
        import keras, tensorflow as tf
        class Spelled(keras.layers.Layer):
            def call(self, x):
                return tf.strings.to_number(tf.strings.as_string(x))
        def net(spec, **_):
            layers = [keras.layers.Flatten(), Spelled(), keras.layers.Dense(spec.outputs)]
            return keras.Sequential([keras.Input(spec.input_shape), *layers])
        """,
    )
    refused = project(
        "tracking.mode=offline", "model._target_=nets.net", "backend.xla=true", code=2
    )
    assert "AsString" in refused.err
    assert "backend.xla=false" in refused.err


def test_a_crash_is_recorded_as_one(project):
    project.write(
        "nets.py",
        """
        import keras, tensorflow as tf

        def flaky(spec, **unused):
            inputs = keras.Input(spec.input_shape)
            checked = keras.layers.Lambda(lambda x: tf.debugging.check_numerics(x / 0, "planted"))
            flat = keras.layers.Flatten()(checked(inputs))
            return keras.Model(inputs, keras.layers.Dense(spec.outputs)(flat))
        """,
    )
    done = project("tracking.mode=offline", "model._target_=nets.flaky", code=1)
    run = project.run(done.id)
    assert run.result["status"] == "failed"
    assert "planted" in done.err
    assert "planted" in (run.path / "run.log").read_text()

"""Searching from the user's own values, and ending on time, with real trials."""

import signal
import statistics
import time

import pytest

from runner.errors import ConfigError
from runner.store.folder import Folder
from runner.sweep.around import axis_around
from tests.harness import TINY, Sweep, wait_for

NETS = """
    import pathlib
    import time

    import keras

    def compiled(spec, width=12, dropout=0.0):
        layers = [keras.layers.Dense(width), keras.layers.Dropout(dropout), keras.layers.Dense(10)]
        model = keras.Sequential([keras.Input(spec.input_shape), keras.layers.Flatten(), *layers])
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(keras.optimizers.SGD(0.02, momentum=0.9), loss)
        return model

    def required(spec, width):
        return compiled(spec, width)

    def slow(spec, pause=0):
        time.sleep(pause)
        return compiled(spec)

    def hang(rate):
        def hook(report):
            if rate > 0.1:
                pathlib.Path("hanging").touch()
                time.sleep(3600)
        return hook
"""
SCRIPT = """
    import keras
    import numpy as np

    UNITS = 16
    DROPOUT = 0.1
    x = np.random.default_rng(0).normal(size=(200, 4)).astype("float32")
    layers = [keras.layers.Dense(UNITS), keras.layers.Dropout(DROPOUT), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input([4]), *layers])
    model.compile(keras.optimizers.RMSprop(0.003), "mse")
    model.fit(x, x.sum(1), batch_size=20, epochs=3, validation_split=0.3, verbose=0)
"""
COMPILED = ("sweep=tpe", "model=custom", "model._target_=nets.compiled", "train.epochs=1")
HANGING = (*TINY, "+hooks.h={_target_:nets.hang,every:1,rate:${optimizer.lr}}", "sweep.workers=1")


@pytest.mark.parametrize(
    ("key", "value", "text"),
    [
        ("script.UNITS", 64, "tag(log,int(interval(16,256)))"),
        ("model.depth", 1, "tag(log,int(interval(1,2)))"),
        ("script.DROPOUT", 0, "interval(0,0.3)"),
        ("optimizer.lr", 0.1, "tag(log,interval(0.01,1))"),
        ("script.LR_DECAY", 0.95, "interval(0.85,0.983)"),
        ("script.lr_warmup_steps", 400, "tag(log,int(interval(100,1600)))"),
        ("optimizer.beta_2", 0.999, "interval(0.997,0.99966667)"),
        ("script.share", 0.4, "tag(log,interval(0.133,0.7))"),
        ("model.widths", [8, 2], "choice([2,1],[4,1],[8,2],[16,4],[32,8])"),
        ("model.norm", False, "true,false"),
    ],
)
def test_a_range_has_the_present_value_inside(key, value, text):
    axis = axis_around(key, value)
    assert (axis.text, value in axis.dimension) == (text, True)


@pytest.mark.parametrize("value", [None, "relu", 0.0, -1])
def test_a_value_without_a_scale_is_refused(value):
    with pytest.raises(ConfigError, match="type its values"):
        axis_around("train.l2", value)


@pytest.mark.slow
def test_a_functions_defaults_and_its_optimizer_are_searched_around(project):
    project.write("nets.py", NETS)
    listed = project("-m", *COMPILED, "sweep.dry_run=true").out.split()
    assert listed == [
        "optimizer.lr=tag(log,interval(0.002,0.2))",
        "optimizer.momentum=interval(0.7,0.967)",
    ]
    words = (*COMPILED, "sweep.around=[model.width,optimizer.lr]", "sweep.trials=2")
    sweep = project.sweep(*words, "sweep.confirm=2", "sweep.workers=1")
    assert "model.width=tag(log,int(interval(3,48)))" in sweep.done.err
    assert (sweep.table[0]["model.width"], sweep.table[0]["optimizer.lr"]) == ("12", "0.02")
    gain = project("show", "swept", "--json").json["gain"]
    assert (gain["seeds"], gain["has_split_noise"], gain["is_real"]) == (2, True, gain["low"] > 0)
    assert "95% interval" in (sweep.path / "report.html").read_text()
    # That of a mean of 180 losses, which vary by about as much as they are large.
    confirming = sweep.trials[-1].result
    error = statistics.fmean(one**2 for one in confirming["split_noise"]) ** 0.5 * 20**0.5
    assert 0.1 < error * 180**0.5 / confirming["best"]["value"] < 3
    assert len(project.sweep(*words, "sweep.confirm=2").trials) == 6


@pytest.mark.slow
def test_a_function_without_a_default_has_no_config_to_start_from(project):
    project.write("nets.py", NETS)
    sweep = project.sweep(*COMPILED, "model._target_=nets.required", "model.width=4,8")
    assert sorted(row["model.width"] for row in sweep.table) == ["4", "8"]


@pytest.mark.slow
def test_a_script_is_searched_around_its_own_values_within_a_budget(project):
    project.write("train.py", SCRIPT)
    around = "sweep.around=[script.UNITS,script.DROPOUT,optimizer.lr,train.batch_size]"
    done = project.sweep("train.py", "sweep=tpe", "sweep.budget=2.5", around).done
    assert "optimizer.lr=tag(log,interval(0.0003,0.03))" in done.err
    first, *others = Sweep(project.home / "train/swept").table
    values = [first[key] for key in ("script.UNITS", "optimizer.lr", "train.batch_size")]
    assert (values, len(others)) == (["16", "0.003", "20"], 1)


@pytest.mark.slow
def test_a_trial_that_hangs_under_another_launcher_is_ended_too(project):
    project.write("nets.py", NETS)
    words = ("optimizer.lr=0.5,0.6", "hydra/launcher=submitit_local", *HANGING)
    running = project.start("-m", "id=swept", "tracking.mode=offline", *words)
    running.until((project.path / "hanging").exists)
    assert running.signal(signal.SIGTERM).code == 128 + signal.SIGTERM
    (hung,) = project.swept().trials
    wait_for(lambda: not Folder(hung.path).is_held)
    assert hung.result["status"] == "interrupted"


@pytest.mark.slow
def test_a_hung_trial_is_ended_by_sigterm_and_at_the_deadline(project):
    project.write("nets.py", NETS)
    words = ("sweep=random", "optimizer.lr=0.001,0.5", "sweep.max_minutes=60", *HANGING)
    running = project.start("-m", "id=swept", "tracking.mode=offline", *words)
    running.until((project.path / "hanging").exists)
    assert running.signal(signal.SIGTERM).code == 128 + signal.SIGTERM
    hung = (sweep := project.swept()).trials[1]
    assert "nets.py" in (hung.path / "run.log").read_text()  # Its traceback shows where it hung.

    running = project.start("resume", "swept", "sweep.max_minutes=0.1")
    running.until(lambda: hung.result["status"] == "running")
    latest = time.time() + 6  # Its clock began with the command.
    done = running.wait()
    assert (done.code, "swept/1 did not stop when told to" in done.err) == (0, True)
    assert (sweep.state["status"], sweep.statuses) == ("finished", ["finished", "interrupted"])
    assert "test/loss" in sweep.state["metrics"]
    assert hung.result["updated"] < latest + 10


@pytest.mark.slow
def test_a_check_that_hangs_until_the_deadline_is_named(project):
    project.write("nets.py", NETS)
    words = "model=custom", "model._target_=nets.slow", "model.pause=3600", "seed=0,1"
    done = project.start("-m", *words, "sweep.max_minutes=0.1", "tracking.mode=offline").wait()
    assert "did not end: it ran past sweep.max_minutes" in done.err

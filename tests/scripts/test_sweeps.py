"""Sweeps of scripts: what they rank by, when they prune, and when they give up."""

import signal

import pytest

from runner.store.folder import Folder
from tests.harness import wait_for

pytestmark = pytest.mark.slow

FITS = """
    import keras
    import numpy as np

    UNITS = 4
    RATE = 0.01
    SPLIT = 0.25
    CALLS = 2
    EPOCHS = 2

    x = np.random.default_rng(0).normal(size=(64, 3)).astype("float32")
    y = x.sum(1)
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(UNITS), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(RATE), "mse")
    for _ in range(CALLS):
        history = model.fit(x, y, epochs=EPOCHS, batch_size=16, validation_split=SPLIT, verbose=0)
    rmse = history.history["loss"][-1] ** 0.5
    unclosed = open("starts.txt", "a")
    unclosed.write(f"{rmse!r}\\n")
"""
LOOP = """
    import tensorflow as tf

    LEVEL = 1.0
    NAME = "val_loss"

    with tf.summary.create_file_writer("logs").as_default():
        for step in range(1, 10):
            tf.summary.scalar(NAME, LEVEL + 1 / step, step)
    score = -LEVEL
"""
PLAIN = """
    A = 1
    B = 1
    BAD = -1
    if BAD in (A, 0):
        raise ValueError(f"no good with {B} of them")
    score = A + B / 10
"""


def sweep(project, script, *words, **options):
    project.write("train.py", script)
    return project.sweep("train.py", "name=digits", *words, **options)


def test_a_grid_runs_each_trial_once_as_it_would_run_alone(project):
    swept = sweep(project, FITS, "script.RATE=0.0001,0.05", "seed=0,1", "sweep.keep_top=1")
    assert swept.state["winner"]["settings"] == {"script.RATE": 0.05}
    assert len({trial.digest for trial in swept.trials}) == 4
    for number, trial in enumerate(swept.trials):
        assert len((trial.path / "outputs/starts.txt").read_text().splitlines()) == 1
        assert len(list(trial.path.glob("stages/*.npz"))) == (2 if number > 1 else 0)
        assert (trial.path / "model.keras").exists() == (number > 1)
    assert not (project.path / "starts.txt").exists()
    assert "script.RATE" in (swept.path / "report.html").read_text()
    best = swept.trials[swept.state["winner"]["trial"]]
    project("rerun", f"swept/{best.id}", "id=again")
    assert project.run("again").digest == best.digest
    project.write("conf/experiment/best.yaml", (swept.path / "best.yaml").read_text())
    project("train.py", "experiment=best", "id=preset", "tracking.mode=offline")
    assert project.run("preset").result["best"] == pytest.approx(best.result["best"])
    assert "optimizer" not in (swept.path / "best.yaml").read_text()
    assert "Use rerun" in project("resume", "swept", "train.epochs=5", code=2).err
    assert "script's sweep" in project("ensemble", "swept", code=2).err
    assert "script's run" in project("refit", "swept", code=2).err


def test_without_validation_the_training_loss_ranks_and_the_sweep_can_be_made_longer(project):
    swept = sweep(project, FITS, "script.SPLIT=0", "script.CALLS=1", "script.RATE=0.0001,0.05")
    assert swept.state["objective"]["metric"] == "train/loss"
    assert swept.state["best"]["value"] == float(swept.table[1]["train/loss"])
    shown = project("show", "swept").out
    assert "train/loss" in shown
    assert "val/loss" not in shown
    project("resume", "swept", "train.epochs=3")
    assert [trial.result["step"] for trial in swept.trials] == [12, 12]


def test_a_training_loss_is_not_ranked_against_a_validation_loss(project):
    swept = sweep(project, FITS, "script.SPLIT=0,0.25", "script.CALLS=1", "sweep.workers=1")
    assert [bool(row["val/loss"]) for row in swept.table] == [False, True]
    assert "1 trial, for lack of val/loss" in swept.done.err


def test_asha_pauses_a_loop_of_single_epochs_and_promotes_it_exactly(project):
    words = "script.CALLS=4", "script.EPOCHS=1", "sweep.workers=1"
    pruning = "sweep.prune=asha", "sweep.prune_after=2", "script.RATE=0.05,0.001,0.0001"
    swept = sweep(project, FITS, *words, *pruning)
    assert swept.statuses == ["finished", "pruned", "pruned"]
    assert [trial.result["step"] for trial in swept.trials] == [12, 6, 6]
    project("rerun", "swept/0", "id=again")
    assert project.run("again").digest == swept.trials[0].digest


@pytest.mark.parametrize("rule", ["median", "asha"])
def test_a_loop_without_fit_is_pruned(project, rule):
    words = f"sweep.prune={rule}", "sweep.prune_after=3", "sweep.workers=1"
    swept = sweep(project, LOOP, "script.LEVEL=2,3,4,5,6,1,9", *words)
    assert swept.state["best"]["value"] == pytest.approx(1 + 1 / 9)
    assert (swept.statuses[-1], swept.trials[-1].step) == ("pruned", 3)


def test_a_search_ranks_by_a_number_that_the_script_leaves(project):
    words = "sweep=tpe", "sweep.trials=4", "sweep.random_trials=2", "script.A=range(1,9)"
    swept = sweep(project, PLAIN, *words, "objective.metric=script/score")
    highest = max(int(row["script.A"]) for row in swept.table)
    assert swept.state["best"]["value"] == pytest.approx(highest + 0.1)
    words = "objective.metric=script/score", "script.A=1,2", "sweep.prune=median"
    assert (
        "only when the script has ended" in sweep(project, PLAIN, *words, id="b", code=2).done.err
    )


def test_a_missing_objective_stops_the_sweep_at_its_first_trial(project):
    words = "script.A=1,2,3", "objective.metric=script/accuracy", "sweep.workers=1"
    swept = sweep(project, PLAIN, *words, code=2)
    assert len(swept.trials) == 1
    assert "script/score" in swept.state["reason"]


def test_a_grid_with_nothing_to_rank_by_says_so_and_runs_on(project):
    swept = sweep(project, LOOP, "script.NAME=reward", "script.LEVEL=1,2", "sweep.workers=1")
    assert swept.statuses == ["finished"] * 2
    before_the_first_ends = swept.done.err.partition("trial 0")[0]
    assert "reward" in before_the_first_ends
    assert "script/score" in before_the_first_ends


def test_a_broken_script_stops_its_sweep_and_a_bad_value_does_not(project):
    words = "script.A=1,2", "script.B=1,2,3,4", "objective.metric=script/score", "sweep.workers=1"
    broken = sweep(project, PLAIN, *words, "script.BAD=0", code=1)
    assert broken.statuses == ["failed"] * 3
    assert "ValueError: no good" in broken.state["reason"]
    project.write("train.py", PLAIN.replace("(A, 0)", "(A,)"))
    project("resume", "swept", "--retry-failed", "--current-code")
    assert [(row["script.A"], row["script.B"], row["status"]) for row in broken.table] == [
        (a, b, "finished") for a in "12" for b in "1234"
    ]
    partly = sweep(project, PLAIN, *words, "script.BAD=1", id="partly", code=1)
    assert partly.statuses == ["failed"] * 4 + ["finished"] * 4


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_sweep_ends_as_an_unbroken_one(project, number):
    waits = """
    import os, time
    while RATE > 0.02 and os.path.exists(os.environ["GATE"]):
        time.sleep(0.01)
    model.fit(x, y, epochs=2, validation_split=SPLIT, verbose=0)
    """
    words = "script.RATE=0.01,0.05", "script.CALLS=1", "sweep.workers=1"
    env = {"GATE": str(project.path / "gate")}
    whole = sweep(project, FITS + waits.lstrip("\n"), *words, id="whole", env=env)
    gate, swept = project.write("gate", ""), project.swept()
    running = project.start("rerun", "whole", "id=swept", env=env)
    running.until((swept.path / "trials/1/stages/1.npz").exists)
    running.signal(number)
    wait_for(lambda: not Folder(swept.path / "trials/1").is_held)
    gate.unlink()
    project("resume", "swept", env=env)
    assert [one.digest for one in swept.trials] == [one.digest for one in whole.trials]


def test_a_crashed_trial_keeps_what_it_wrote(project):
    script = "import os\nwith open('so_far.txt', 'w') as file:\n    file.write('x')\nos._exit(3)\n"
    (trial,) = sweep(project, script, code=1).trials
    assert trial.result["reason"] == "its process exited with code 3"
    assert [file.name for file in (trial.path / "outputs").iterdir()] == ["so_far.txt"]


@pytest.mark.parametrize("launcher", ["joblib", "submitit_local"])
def test_hydras_launchers_run_a_scripts_trials(project, launcher):
    words = "script.A=1,2,3", "objective.metric=script/score", "sweep.workers=2"
    swept = sweep(project, PLAIN, *words, f"hydra/launcher={launcher}")
    assert [float(row["script/score"]) for row in swept.table] == [1.1, 2.1, 3.1]


def test_later_trials_find_a_library_imported(project):
    script = """
        import sys
        was_ready = int("sklearn.manifold._t_sne" in sys.modules)
        import sklearn.manifold
    """
    words = "seed=0,1", "objective.metric=script/was_ready", "objective.mode=max", "sweep.workers=1"
    swept = sweep(project, script, *words)
    assert [trial.result["best"]["value"] for trial in swept.trials] == [0, 1]

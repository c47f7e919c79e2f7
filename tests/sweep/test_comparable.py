"""Trials are compared on the same examples and by the same measure, and small data over folds."""

import statistics

import pytest

from runner.config.tree import from_yaml
from runner.store.folder import Folder
from tests.harness import Sweep
from tests.samples import ON_CHURN, churn

pytestmark = pytest.mark.slow

BRIEF = (*ON_CHURN, "model.widths=[4]", "train.steps=4", "sweep.workers=1", "name=churn")
SEARCH = ("sweep=random", "sweep.trials=2", "optimizer.lr=interval(0.001,0.1)")
NETS = """
    import keras

    def net(spec, width=4, smoothing=0.0, l2=0.0):
        penalty = keras.regularizers.L2(l2) if l2 else None
        hidden = keras.layers.Dense(width, kernel_regularizer=penalty)
        last = keras.layers.Dense(1, "sigmoid")
        model = keras.Sequential([keras.Input(spec.input_shape), hidden, last])
        loss = keras.losses.BinaryCrossentropy(label_smoothing=smoothing)
        model.compile("adam", loss, metrics=["accuracy"])
        return model
"""
SCRIPT = """
    import keras
    import numpy as np

    UNITS = 2
    HELD_OUT = 0.25
    x = np.random.default_rng(0).normal(size=(40, 3))
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(UNITS), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    model.fit(x, x.sum(1), validation_split=HELD_OUT, verbose=0)
"""


@pytest.fixture
def table(project):
    churn().to_csv(project.path / "churn.csv", index=False)
    churn(90, seed=1).to_csv(project.path / "val.csv", index=False)
    return project


def check(project, *words, code=0):
    return project("-m", "sweep.dry_run=true", "sweep.workers=1", *words, code=code).err


def test_a_setting_may_change_the_inputs_but_not_the_examples(table):
    refused = check(table, *BRIEF, "data.split_seed=0,1", code=2)
    assert "data.split_seed changes which examples are validated" in refused
    check(table, *BRIEF, "data.drop=[],[spent]", "data.folds=2", "data.fold=0,1")
    churn(200).to_csv(table.path / "less.csv", index=False)
    check(table, *BRIEF, "data.path=churn.csv,less.csv", "data.val_path=val.csv")


def test_a_compiled_loss_that_is_swept_cannot_rank(table):
    table.write("nets.py", NETS)
    own = (*ON_CHURN, "model=custom", "model._target_=nets.net")
    assert "the formula of val/loss" in check(table, *own, "model.smoothing=0,0.1", code=2)
    assert "the penalties of val/loss" in check(table, *own, "model.l2=0,0.1", code=2)
    check(table, *own, "model.l2=0,0.1", "objective.metric=val/accuracy")
    check(table, *own, "model.width=2,3", "model.l2=0.1")


def test_a_scripts_sweep_stops_at_a_trial_with_other_examples(project):
    project.write("train.py", SCRIPT)
    words = ("-m", "train.py", "sweep.workers=1", "name=own", "id=swept", "script.UNITS=2,3")
    done = project(*words, "script.HELD_OUT=0.25,0.5", code=2)
    assert "script.HELD_OUT changes which examples are validated" in done.err
    sweep = Sweep(project.home / "own/swept")
    assert sweep.statuses == ["finished", "failed"]


def test_a_search_of_small_data_is_over_folds(table):
    assert "5 folds" in table("-m", "id=swept", *BRIEF, *SEARCH).err
    sweep = Sweep(table.home / "churn/swept")
    assert [row["data.fold"] for row in sweep.table] == [*"0123401234"]
    table("-m", "id=swept", *BRIEF, *SEARCH, "sweep.trials=3")
    assert sweep.statuses == ["finished"] * 15
    data = from_yaml((sweep.path / "best.yaml").read_text())["data"]
    assert (data["folds"], data["fold"]) == (None, 0)
    for word, has_folds in {"data.val_path=val.csv": False, "data.split_seed=1": True}.items():
        assert (
            "data.fold=" in table("rerun", "swept", "sweep.dry_run=true", word).out
        ) == has_folds


def test_a_refit_goes_by_all_the_folds(table):
    words = ("data.folds=3", "data.fold=0,1,2", "task.threshold=f1", "optimizer.lr=0.3")
    table("-m", "id=swept", *BRIEF, *words, "train.steps=30", "train.eval_every=1")
    trials, refit = Sweep(table.home / "churn/swept").trials, table("refit", "swept")
    config = Folder(table.run(refit.id).path).config().tree
    epoch = Folder(trials[0].path).config().settings.pinned.steps_per_epoch
    epochs = [one.result["best"]["step"] / epoch for one in trials]
    thresholds = [one.result["metrics"]["threshold/value"] for one in trials]
    assert "the median of 3 folds" in refit.err
    assert config["train"]["epochs"] == pytest.approx(statistics.median(epochs))
    assert config["task"]["threshold"] == pytest.approx(statistics.median(thresholds))


@pytest.mark.parametrize("word", ["data.val_path=val.csv", "data.time=spent", "data.folds=null"])
def test_a_split_that_is_the_users_is_kept(table, word):
    assert "folds" not in check(table, *BRIEF, *SEARCH, word)


@pytest.mark.parametrize(("rare", "has_folds"), [(5, False), (50, True)])
def test_a_search_by_auc_needs_both_classes_in_every_fold(table, rare, has_folds):
    rows = churn().assign(left="no")
    rows.loc[rows.index[::10][:rare], "left"] = "yes"
    rows.to_csv(table.path / "churn.csv", index=False)
    assert ("5 folds" in check(table, *BRIEF, *SEARCH, "objective.metric=val/auc")) == has_folds

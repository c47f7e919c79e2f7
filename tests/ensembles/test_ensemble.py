"""`trialrun ensemble`, from a real sweep to every way of using the result."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import trialrun
from tests.harness import Sweep, assert_mirrored, mlflow_runs
from tests.samples import BRIEFLY, ON_CHURN, churn

pytestmark = pytest.mark.slow

ROWS = churn(30, seed=1).drop(columns=["left", "spent"])
FOLDS = ("data.folds=2", "data.fold=0,1")
OWN_CODE = """
    import keras

    class Gain(keras.Layer):
        def build(self, shape):
            self.gain = self.add_weight(shape[-1:], "ones", name="gain")

        def call(self, inputs):
            return inputs * self.gain

    def absolute(y_true, y_pred):
        return keras.ops.abs(keras.ops.cast(keras.ops.reshape(y_true, (-1, 1)), "float32") - y_pred)

    def net(spec):
        last = keras.layers.Dense(1, "sigmoid", kernel_regularizer="l2")
        model = keras.Sequential([keras.Input(spec.input_shape), Gain(), last])
        model.compile("adam", "binary_crossentropy", metrics=["accuracy", absolute])
        return model
"""


def swept(project, *words):
    churn().to_csv(project.path / "churn.csv", index=False)
    project.sweep("name=churn", "sweep.workers=1", *BRIEFLY, *words)
    return Sweep(project.home / "churn/swept")


def assert_is_mean_of_members(run, sweep, column):
    """Returns its predictions."""
    members = json.loads((run.path / "ensemble.json").read_text())["members"]
    own = [trialrun.load(sweep.trials[one["trial"]].path).predict(ROWS)[column] for one in members]
    found = trialrun.load(run.path).predict(ROWS)
    assert len(members) > 1
    assert np.allclose(found[column], np.dot([one["weight"] for one in members], own), rtol=1e-4)
    return found


def assert_scores_repeat(run, model, split):
    recorded = run.result["metrics"]
    found = {f"{split}/{name}": value for name, value in model.evaluate(split).items()}
    assert found == pytest.approx({name: recorded[name] for name in found}, abs=1e-5)


def test_an_ensemble_is_a_run_that_outlives_its_sweep(tracked):
    sweep = swept(
        tracked,
        *ON_CHURN,
        "model.widths=[64]",
        "optimizer.lr=0.1",
        "seed=0,1,2",
        "tracking.mode=live",
    )
    done = tracked("ensemble", "swept", "id=mean")
    run, winner = tracked.run("mean"), sweep.trials[sweep.state["winner"]["trial"]]
    metrics, tested = run.result["metrics"], winner.result["metrics"]["test/loss"]
    assert (done.out, metrics["winner/test/loss"]) == ("mean\n", pytest.approx(tested, abs=1e-5))
    assert f"loss {metrics['test/loss']:.4g} (winner {tested:.4g})" in done.err
    best = min(trial.result["best"]["value"] for trial in sweep.trials)
    assert metrics["val/loss"] < metrics["winner/val/loss"] == pytest.approx(best, abs=1e-5)
    found = assert_is_mean_of_members(run, sweep, "prob_yes")
    record, (parent,) = (
        assert_mirrored(client := tracked.mlflow(), run),
        mlflow_runs(client, id="swept"),
    )
    assert record.data.tags["trialrun.source"] == "swept"
    assert record.data.tags["trialrun.source_run_id"] == parent.info.run_id
    assert f"/runs/{parent.info.run_id}" in record.data.tags["mlflow.note.content"]

    assert tracked("ensemble", "swept", "id=mean", "tracking.mode=offline").id == "mean"
    for words in (("rerun",), ("refit",), ("resume", "train.steps=90")):
        assert "is an ensemble" in tracked(words[0], "mean", *words[1:], code=2).err
    assert "from a sweep" in tracked("ensemble", "mean", code=2).err
    assert "no effect" in tracked("ensemble", "swept", "optimizer.lr=1", code=2).err
    shutil.rmtree(tracked.home / "churn")
    fetched = trialrun.load(record.info.run_id, home=tracked.home)
    assert fetched.predict(ROWS).equals(found)
    assert_scores_repeat(run, fetched, "val")


def test_folds_of_a_table_each_keep_their_own_encoding(tracked):
    words = ("experiment=table", *ON_CHURN[1:], "model.width=8", "task.threshold=f1", *FOLDS)
    sweep = swept(tracked, *words, "train.ema=null", "seed=0,1")
    run = tracked.run(tracked("ensemble", "swept", "tracking.mode=live", "tracking.register=c").id)
    found, metrics = assert_is_mean_of_members(run, sweep, "prob_yes"), run.result["metrics"]
    assert (found.prediction == "yes").equals(found.prob_yes > metrics["threshold/value"])
    values = [trial.result["best"]["value"] for trial in sweep.trials]
    means = pd.Series(values).groupby([row["seed"] for row in sweep.table]).mean()
    assert np.isclose(means, metrics["winner/val/loss"], atol=1e-5).any()  # Out of fold.

    model = trialrun.load(run.path)
    assert_scores_repeat(run, model, "test")
    with pytest.raises(trialrun.ConfigError, match="every fold"):
        model.evaluate("val")
    churn(30, seed=1).to_csv(tracked.path / "new.csv", index=False)
    right = (found.prediction == churn(30, seed=1).left).mean()
    assert model.evaluate(data=tracked.path / "new.csv")["accuracy"] == right

    (version,) = tracked.mlflow().search_model_versions()
    assert np.allclose(tracked.load_version(version).predict(ROWS).prob_yes, found.prob_yes)
    tracked("export", run.id, "--output", "saved")
    saved = tf.saved_model.load(str(tracked.path / "saved"))
    raw = saved.raw({name: tf.constant(column.to_numpy()) for name, column in ROWS.items()})
    assert np.allclose(raw["probabilities"][:, 1], found.prob_yes, atol=1e-5)


def test_a_regression_is_averaged_in_its_own_units(project):
    data = (*ON_CHURN[:2], "data.target=spent", "data.drop=left", "model.widths=[8]")
    sweep = swept(project, *data, "task.target_transform=log", *FOLDS)
    assert_is_mean_of_members(project.run(project("ensemble", "swept").id), sweep, "prediction")


def test_compiled_models_with_code_of_their_own(project):
    project.write("gains.py", OWN_CODE)
    sweep = swept(project, *ON_CHURN, "model=custom", "model._target_=gains.net", *FOLDS)
    (project.path / "gains.py").unlink()
    run = project.run(project("ensemble", "swept").id)
    assert_is_mean_of_members(run, sweep, "prob_yes")
    shutil.rmtree(sweep.path)
    assert_scores_repeat(run, trialrun.load(run.path), "test")


def test_a_compiled_ensemble_of_the_winner_alone_scores_as_the_winner(project):
    project.write("gains.py", OWN_CODE)
    sweep = swept(project, *ON_CHURN, "model=custom", "model._target_=gains.net", "seed=0,1")
    metrics = project.run(project("ensemble", "swept", "--size", "1").id).result["metrics"]
    for name in ("val/loss", "test/loss"):
        assert metrics[name] == pytest.approx(metrics[f"winner/{name}"], abs=1e-5)
    with_penalty = min(trial.result["best"]["value"] for trial in sweep.trials)
    assert metrics["val/loss"] < with_penalty - 1e-3

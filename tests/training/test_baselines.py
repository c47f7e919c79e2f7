"""A baseline's scores, the warning when a model is no better, and a table's worst rows."""

import keras
import numpy as np
import pandas as pd
import pytest

from runner.config.settings import Target
from runner.factory.task import make_task
from runner.tasks.classification import Classification
from runner.tasks.multilabel import Multilabel
from runner.tasks.regression import Regression
from runner.training.adapter import adapter_of
from runner.training.baselines import is_beaten
from tests.samples import source_of, whole

RANDOM, ROWS = np.random.default_rng(0), 400
TABLE = pd.DataFrame(
    {
        "x": RANDOM.normal(size=ROWS).round(3),
        "kind": np.where(np.arange(ROWS) % 4, "usual", "rare"),
        "price": RANDOM.exponential(100, ROWS).round(2),
        "mostly": np.arange(ROWS) % 10 > 0,
        "seldom": np.arange(ROWS) % 10 == 1,
    }
)


@pytest.fixture
def source(tmp_path):
    def source(*targets):
        TABLE[["x", *targets]].to_csv(file := tmp_path / "t.csv", index=False)
        return source_of("csv", file, target=list(targets))

    return source


def scores(source, task):
    found = adapter_of(task).make_baseline(source, 16).metrics("val")
    return {name.removeprefix("baseline/val/"): score for name, score in found.items()}


@pytest.mark.parametrize(("shape", "ending"), [((2,), None), ((1,), None), ((1,), "sigmoid")])
def test_classes_get_the_commonest_whatever_the_model_ends_in(source, shape, ending):
    task = Classification((data := source("kind")).spec, metrics=["auc"])
    task.adapt(shape, ending)
    entropy = -0.25 * np.log(0.25) - 0.75 * np.log(0.75)
    assert scores(data, task) == pytest.approx({"loss": entropy, "accuracy": 0.75, "auc": 0.5})


def test_class_weights_do_not_make_the_loss_easy_to_beat(source):
    task = Classification((data := source("kind")).spec, class_weights="balanced")
    assert scores(data, task) == pytest.approx({"loss": np.log(2), "accuracy": 0.75})


def test_each_label_gets_its_commoner_value(source):
    data = source("mostly", "seldom")
    hits = whole(data, "val")["targets"] == [1, 0]
    assert scores(data, Multilabel(data.spec))["accuracy"] == pytest.approx(hits.mean())


def test_numbers_get_the_training_mean_also_in_a_compiled_model(source):
    data = source("price")
    train, val = (whole(data, split)["targets"] for split in ("train", "val"))
    mae, mse = np.abs(val - train.mean()).mean(), np.square(val - train.mean()).mean()
    found = scores(data, Regression(data.spec))
    assert [found["mae"], found["loss"]] == pytest.approx([mae, mse / train.var()], rel=1e-5)

    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile(loss="mse", metrics=["mae"])
    task = make_task(Target(_target_="runner.tasks.auto.auto"), data.spec, model)
    assert scores(data, task) == pytest.approx({"loss": mse, "mae": mae}, rel=1e-5)


def test_a_compiled_loss_is_smoothed_for_the_baseline_as_for_the_model(source):
    data, loss = source("kind"), keras.losses.BinaryCrossentropy(label_smoothing=0.4)
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, "sigmoid")])
    model.compile(loss=loss)
    task = make_task(Target(_target_="runner.tasks.auto.auto"), data.spec, model)
    y_true = whole(data, "val")["targets"].reshape(-1, 1).astype("float32")
    lowest = min(float(loss(y_true, 0 * y_true + guess)) for guess in np.arange(1, 20) / 20)
    assert scores(data, task)["loss"] == pytest.approx(lowest, rel=1e-5)


@pytest.mark.parametrize(
    ("target", "arguments"),
    [
        ("price", {"loss": keras.losses.MeanSquaredError(reduction="sum")}),
        ("price", {"loss": keras.losses.MeanSquaredError(reduction="mean_with_sample_weight")}),
        ("price", {"loss": "mse", "loss_weights": [10.0]}),
        ("kind", {"loss": keras.losses.SparseCategoricalCrossentropy(True, ignore_class=0)}),
    ],
)
def test_a_compiled_loss_that_is_no_plain_mean_has_no_baseline(source, target, arguments):
    data = source(target)
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(data.spec.outputs)])
    model.compile(**arguments)
    task = make_task(Target(_target_="runner.tasks.auto.auto"), data.spec, model)
    assert adapter_of(task).make_baseline(data, 16) is None


@pytest.mark.parametrize(
    ("loss", "accuracy", "examples", "verdict"),
    [(0.95, 0.52, 50, False), (0.95, 0.5, 5000, True), (1.2, 0.8, 50, True), (0.5, 0.5, 4, True)],
)
def test_a_win_must_be_more_than_chance(loss, accuracy, examples, verdict):
    metrics = {"baseline/val/loss": 1, "baseline/val/accuracy": 0.5}
    assert is_beaten(metrics, "val", examples) is None
    metrics |= {"val/loss": loss, "val/accuracy": accuracy}
    assert is_beaten(metrics, "val", examples) is verdict


@pytest.mark.slow
@pytest.mark.parametrize("target", ["kind", "price"])
def test_a_run_on_noise_warns_and_its_worst_rows_are_those_of_the_file(project, target):
    lines = ["A title", "", *TABLE[["x", target]].to_csv(index=False).splitlines()]
    project.write("t.csv", "\n".join(lines))
    words = ("data=csv", "data.path=t.csv", f"data.target={target}", "train.steps=100")
    done = project(*words, "tracking.mode=offline", "optimizer.lr=0.01")
    run = project.run(done.id)
    assert "Warning: the model does not beat the baseline" in done.err
    assert f"(baseline {run.result['metrics']['baseline/test/loss']:.4g})" in done.err
    assert run.result["baseline"]["unbeaten"] == ["val", "test"]

    worst = pd.read_csv(run.path / "worst_mistakes.csv")
    found = TABLE.iloc[worst["line"] - 4]
    assert list(worst["x"]) == list(found["x"])
    assert list(worst["true"]) == pytest.approx(list(found[target]))
    assert worst["true"][0] == ("rare" if target == "kind" else worst["true"].max())
    assert (run.path / "pictures/worst_mistakes.png").exists()


@pytest.mark.slow
def test_a_run_that_learns_draws_no_warning(project):
    done = project("train.steps=100", "tracking.mode=offline", "diagnostics.pictures=false")
    assert project.run(done.id).result["baseline"] == {
        "name": "the commonest class",
        "unbeaten": [],
    }
    assert "Warning" not in done.err

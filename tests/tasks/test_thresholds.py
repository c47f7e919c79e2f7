import io

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import trialrun
from runner.core.spec import Spec
from runner.core.task import Prediction
from runner.errors import ConfigError
from runner.serving.outputs import decisions
from runner.store.folder import Folder
from runner.tasks.classification import Classification
from runner.tasks.multilabel import Multilabel
from runner.tasks.thresholds import METRICS, Counts, best_threshold
from tests.samples import BRIEFLY, ON_CHURN, churn

TWO = Spec(input_shape=(1,), outputs=2, classes=("no", "yes"))
THREE = Spec(input_shape=(1,), outputs=3, classes=("a", "b", "c"))


def scores(task, probs, targets):
    batch = {"targets": np.array(targets)}
    return task.score([Prediction(batch, np.array(probs, np.float32), np.zeros(len(targets)))])


@pytest.mark.parametrize("metric", METRICS)
def test_no_threshold_is_better_than_the_chosen_one(metric):
    random = np.random.default_rng(0)
    probs = random.beta(1, 3, 200).round(2)  # With ties.
    y_true = random.random(200) < probs

    def score(threshold):
        return METRICS[metric](Counts.of(y_true, probs > threshold))

    chosen = best_threshold(y_true, probs, metric)
    assert score(chosen) == max(map(score, np.arange(0.005, 1, 0.01)))
    assert np.abs(probs - chosen).min() > 0.001


def test_the_metrics_are_the_usual_ones():
    counts = Counts(*np.array([6.0, 2, 4, 8]))
    found = {name: float(metric(counts)) for name, metric in METRICS.items()}
    wanted = {"f1": 2 / 3, "f2": 0.625, "f0.5": 5 / 7, "accuracy": 0.7, "balanced_accuracy": 0.7}
    assert found == pytest.approx(wanted | {"mcc": 40 / np.sqrt(9600)})


def test_a_number_moves_the_decisions_but_not_the_ranking():
    probs, targets = [[0.9, 0.1], [0.7, 0.3], [0.6, 0.4], [0.2, 0.8]], [0, 1, 0, 1]
    task = Classification(TWO, from_logits=False, metrics=["recall", "auc"], threshold=0.25)
    wanted = {"accuracy": 0.75, "recall": 1, "auc": 0.75, "f1": 0.8}
    assert scores(task, probs, targets) == pytest.approx(wanted, abs=1e-5)


def test_below_its_threshold_a_class_gives_way_to_the_likeliest_other():
    decoding = Classification(THREE, positive="b", threshold=0.6).decoding
    probs = np.array([[0.2, 0.5, 0.3], [0.3, 0.7, 0.0]])
    assert decisions(probs, decoding).argmax(1).tolist() == [2, 1]


def test_each_label_may_have_its_own():
    spec = Spec(input_shape=(1,), outputs=2, target="labels", classes=("a", "b"))
    task = Multilabel(spec, from_logits=False, threshold=[0.2, 0.8])
    assert scores(task, [[0.3, 0.7], [0.1, 0.9]], [[1.0, 0], [0, 1]])["subset_accuracy"] == 1


@pytest.mark.parametrize(
    ("spec", "asked", "hint"),
    [
        (TWO, 30, "between 0 and 1"),
        (TWO, True, "between 0 and 1"),
        (TWO, "auc", "Choose from"),
        (TWO, "recall", "use f2"),
        (THREE, 0.3, "task.positive"),
    ],
)
def test_a_threshold_that_means_nothing_is_refused(spec, asked, hint):
    with pytest.raises(ConfigError, match=hint):
        Classification(spec, threshold=asked)


COMPILED = """
    import keras

    def net(spec):
        model = keras.Sequential([keras.Input(spec.input_shape), keras.layers.Dense(1, "sigmoid")])
        model.compile("adam", "binary_crossentropy", metrics=["accuracy"])
        return model
"""
MODELS = {"ours": ("model.widths=[8]",), "compiled": ("model=custom", "model._target_=nets.net")}


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS)
def test_every_way_of_predicting_uses_the_tuned_threshold(tracked, model):
    churn().to_csv(tracked.path / "churn.csv", index=False)
    tracked.write("nets.py", COMPILED)
    words = (*ON_CHURN, *BRIEFLY, *MODELS[model], "task.threshold=f1")
    assert "none" in tracked(*words, "data.val_fraction=0", code=2).err
    run = tracked.train(*words, "tracking.mode=live", "tracking.register=churn")
    metrics, rows = run.result["metrics"], churn().drop(columns=["left", "spent"])
    found = pd.read_csv(io.StringIO(tracked("predict", run.id, "churn.csv").out))
    wanted = np.where(found.prob_yes > metrics["threshold/value"], "yes", "no").tolist()
    assert (
        found.prediction.tolist() == wanted != np.where(found.prob_yes > 0.5, "yes", "no").tolist()
    )

    (version,) = tracked.mlflow().search_model_versions()
    assert tracked.load_version(version).predict(rows).prediction.tolist() == wanted
    tracked("export", run.id, "--output", "saved")
    assert trialrun.load(tracked.path / "saved").predict(rows).prediction.tolist() == wanted
    saved = tf.saved_model.load(str(tracked.path / "saved"))
    raw = saved.raw({name: tf.constant(column.to_numpy()) for name, column in rows.items()})
    assert raw["prediction"].numpy().astype(str).tolist() == wanted

    if model == "ours":
        loaded = trialrun.load(run.path)
        assert loaded.evaluate("val")["f1"] == pytest.approx(metrics["threshold/val/f1"], abs=1e-5)
        assert metrics["threshold/val/f1"] > dict(run.curve("val/f1"))[run.result["best"]["step"]]
        assert loaded.evaluate("test")["f1"] == pytest.approx(metrics["test/f1"])
        assert metrics["baseline/test/f1"] == 0
    else:
        scores = trialrun.load(run.path).evaluate("val")
        assert scores["f1_at_threshold"] == pytest.approx(metrics["threshold/val/f1"], abs=1e-5)
        is_tested = Folder(run.path).split_codes() == 2
        hits = (found.prediction == churn().left)[is_tested]
        assert metrics["test/accuracy_at_threshold"] == pytest.approx(hits.mean())

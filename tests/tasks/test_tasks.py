"""Losses, metrics and weights, against Keras and scikit-learn."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from sklearn import metrics as sklearn

import trialrun
from runner.core.spec import Spec
from runner.factory.validation import require_fit
from runner.tasks.classification import Classification
from runner.tasks.multilabel import Multilabel
from runner.tasks.regression import Regression
from tests.samples import BRIEFLY, fruit

RANDOM = np.random.default_rng(0)
LOGITS = RANDOM.normal(size=(90, 3)).astype(np.float32)
CHANCES = tf.nn.softmax(LOGITS).numpy()
CLASSES = (LOGITS + RANDOM.normal(size=(90, 3))).argmax(1).astype(np.int32)
ONE_HOT = np.eye(3, dtype=np.float32)[CLASSES]


def spec(outputs=3, **more):
    return trialrun.Spec(input_shape=(1,), outputs=outputs, classes=tuple("abc"[:outputs]), **more)


def losses(task, outputs, targets=CLASSES, **batch):
    tensors = tf.nest.map_structure(tf.constant, {"targets": targets} | batch)
    (found,) = task.losses(tensors, tf.constant(outputs)).values()
    return found.numpy()


def scores(task, outputs, targets):
    halves = np.split(np.arange(len(targets)), [20])
    return task.score(
        trialrun.Prediction({"targets": targets[rows]}, outputs[rows], None) for rows in halves
    )


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"label_smoothing": 0.2}, keras.losses.CategoricalCrossentropy(label_smoothing=0.2)),
        ({"loss": "categorical_focal_crossentropy"}, keras.losses.CategoricalFocalCrossentropy()),
        ({"loss": "SparseCategoricalCrossentropy"}, keras.losses.CategoricalCrossentropy()),
        ({"loss": keras.losses.KLDivergence()}, keras.losses.KLDivergence()),
    ],
)
@pytest.mark.parametrize("ending", [None, "softmax"])
def test_a_loss_is_kerass_whatever_the_model_ends_in(settings, expected, ending):
    task = Classification(spec(), **settings)
    task.adapt((3,), ending)
    found = losses(task, CHANCES if ending else LOGITS)
    assert np.allclose(found, expected.call(ONE_HOT, CHANCES), atol=1e-4)


def test_from_logits_overrides_what_the_model_ends_in():
    task = Classification(spec(), from_logits=False)
    task.adapt((3,), None)
    assert np.allclose(losses(task, CHANCES), losses(Classification(spec()), LOGITS), atol=1e-5)


def test_class_and_sample_weights_multiply():
    plain, weights = losses(Classification(spec()), LOGITS), np.arange(90, dtype=np.float32)
    named = Classification(spec(), class_weights={"b": 3})
    expected = plain * weights * np.array([1, 3, 1])[CLASSES]
    assert np.allclose(losses(named, LOGITS, weights=weights), expected)
    balanced = Classification(spec(frequencies=(0.5, 0.25, 0.25)), class_weights="balanced")
    assert np.allclose(losses(balanced, LOGITS), plain * np.array([2, 4, 4])[CLASSES] / 3)
    with pytest.raises(trialrun.ConfigError, match="names no class d"):
        Classification(spec(), class_weights={"d": 3})


def test_metrics_of_several_classes_are_averaged():
    task = Classification(spec(), metrics=["auc", "F1", "precision", "recall"])
    y_pred = LOGITS.argmax(1)
    expected = {
        "accuracy": sklearn.accuracy_score(CLASSES, y_pred),
        "auc": sklearn.roc_auc_score(CLASSES, CHANCES, multi_class="ovr"),
        "f1": sklearn.f1_score(CLASSES, y_pred, average="macro"),
        "precision": sklearn.precision_score(CLASSES, y_pred, average="macro"),
        "recall": sklearn.recall_score(CLASSES, y_pred, average="macro"),
    }
    scores(task, -LOGITS, CLASSES)  # It must leave nothing behind.
    assert scores(task, LOGITS, CLASSES) == pytest.approx(expected, abs=2e-3)
    with pytest.raises(trialrun.ConfigError, match="Did you mean Recall"):
        Classification(spec(), metrics="Recal")


def test_one_sigmoid_stands_for_the_second_of_two_classes():
    task = Classification(spec(2), metrics=["auc", "f1"])
    task.adapt((1,), "sigmoid")
    probs, y_true = CHANCES[:, :1], (CLASSES == 0).astype(np.int32)
    assert losses(task, probs, y_true).mean() == pytest.approx(sklearn.log_loss(y_true, probs))
    expected = {
        "accuracy": sklearn.accuracy_score(y_true, probs > 0.5),
        "auc": sklearn.roc_auc_score(y_true, probs),
        "f1": sklearn.f1_score(y_true, probs > 0.5),
    }
    assert scores(task, probs, y_true) == pytest.approx(expected, abs=2e-3)


def test_several_labels_each_have_a_binary_loss():
    task = Multilabel(spec(target="labels"), metrics=["f1"])
    y_true = np.maximum(ONE_HOT, ONE_HOT[::-1])
    expected = keras.losses.binary_crossentropy(y_true, LOGITS, from_logits=True)
    assert np.allclose(losses(task, LOGITS, y_true), expected, atol=1e-5)
    found = scores(task, LOGITS, y_true)
    assert found["subset_accuracy"] == sklearn.accuracy_score(y_true, LOGITS > 0)
    assert found["f1"] == pytest.approx(sklearn.f1_score(y_true, LOGITS > 0, average="macro"))


def test_regression_learns_standardised_targets_and_is_scored_in_their_units():
    task = Regression(
        spec(1, target="value", target_mean=(500.0,), target_scale=(20.0,)), loss="mae"
    )
    outputs, standard = LOGITS[:, :1], LOGITS[:, 1:2]
    y_true, y_pred = 500 + 20 * standard, 500 + 20 * outputs
    assert np.allclose(losses(task, outputs, y_true), np.abs(standard - outputs)[:, 0], atol=1e-5)
    expected = {
        "mae": sklearn.mean_absolute_error(y_true, y_pred),
        "rmse": sklearn.root_mean_squared_error(y_true, y_pred),
        "r2": sklearn.r2_score(y_true, y_pred),
    }
    assert scores(task, outputs, y_true) == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
def test_a_run_on_several_labels_ignores_rows_of_no_weight(project):
    table = fruit().eval("wide = width > 6").eval("southern = farm == 'Süd'")
    wrong = table.assign(wide=~table["wide"], southern=~table["southern"], trust=0)
    rows = [table.assign(trust=1), wrong, wrong]
    text = [each.astype({"wide": int, "southern": int}).to_csv(index=False) for each in rows]
    for number, each in enumerate(text):
        project.write(f"tables/{number}.csv", each)
    run = project.train(
        *("data=csv", "data.path=tables", "data.target=[wide,southern]", "data.weight=trust"),
        *("data.drop=lot", "model.widths=[]", "task.metrics=[auc]", *BRIEFLY, "optimizer.lr=0.1"),
    )
    found = trialrun.load(run.path).predict(table[:30])
    assert list(found.columns) == ["prediction", "prob_wide", "prob_southern"]
    names = table[["wide", "southern"]][:30].apply(lambda row: "|".join(row.index[row]), axis=1)
    assert list(found["prediction"]) == list(names)
    assert run.result["metrics"]["test/auc"] < 0.5  # A metric counts every row alike.


@pytest.mark.slow
def test_a_model_that_ends_in_a_relu_can_reach_every_positive_target():
    spec = Spec(
        input_shape=(1,), outputs=1, target="value", target_mean=(50.0,), target_scale=(10.0,)
    )
    task = Regression(spec)
    model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1, "relu")])
    require_fit(model, spec, task, may_end_in_activation=True)
    assert task.losses({"targets": tf.constant([[20.0]])}, tf.constant([[2.0]]))["error"] == 0

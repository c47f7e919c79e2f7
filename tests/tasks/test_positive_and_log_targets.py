"""The positive class, the exact AUC, logarithmic targets and the floor at zero."""

import numpy as np
import pytest
import tensorflow as tf
from sklearn import metrics as sklearn

from runner.datasets.targets import Targets
from runner.errors import ConfigError
from runner.serving.outputs import values
from runner.tasks.auto import auto
from runner.tasks.classification import Classification
from runner.tasks.regression import Regression, in_own_units
from tests.tasks.test_tasks import CLASSES, LOGITS, losses, scores, spec


def spec_for(*columns):
    targets = Targets.of(np.stack(columns, 1), "value")
    return targets.spec((1,), np.arange(len(targets.values))), targets.values


@pytest.mark.parametrize(("count", "positive"), [(2, "a"), (2, "B"), (3, "a"), (3, "c")])
def test_precision_and_recall_are_about_the_positive_class(count, positive):
    logits, y_true, name = LOGITS[:, :count], CLASSES % count, positive.lower()
    task = Classification(spec(count), positive=positive)
    precision, recall, _, _ = sklearn.precision_recall_fscore_support(
        y_true, logits.argmax(1), labels=["abc".index(name)]
    )
    found = scores(task, logits, y_true)
    assert (found["precision"], found["recall"]) == pytest.approx((*precision, *recall))
    assert f"the positive class is {name}" in task.notes[-1]


def test_an_unknown_positive_class_is_refused():
    with pytest.raises(ConfigError, match=r"task\.positive=z is not one of the classes"):
        Classification(spec(), positive="z")


def test_the_auc_is_exact_with_ties_and_with_confident_outputs():
    logits, y_true = 8 * LOGITS[:, :2].round(), CLASSES % 2
    task = Classification(spec(2), auc=True)
    expected = sklearn.roc_auc_score(y_true, np.minimum(logits[:, 1] - logits[:, 0], 37))
    assert scores(task, logits, y_true)["auc"] == pytest.approx(expected)
    assert "auc" not in scores(task, logits, 0 * y_true)
    assert "auc" not in Classification(spec(3), auc=True).metrics
    assert "auc" not in Classification(spec(2)).metrics


@pytest.mark.parametrize("first", [0.0, 1e-3])
def test_a_log_target_is_learned_as_one_and_predicted_in_its_own_units(first):
    made, y = spec_for(np.array([first, *np.geomspace(1, 1e6, 29)]))
    task, logs = Regression(made, target_transform="log"), np.log(y + (first == 0))
    perfect = (logs - logs.mean()) / logs.std()
    assert losses(task, perfect, y) == pytest.approx(0, abs=1e-9)
    assert values(perfect, task.decoding) == pytest.approx(y, rel=1e-4, abs=1e-5)
    assert np.isfinite(losses(task, perfect, y - 5)).all()
    assert np.isfinite(values(1e4 * perfect, task.decoding)).all()


def test_only_a_target_that_was_never_negative_is_kept_from_it():
    made, _ = spec_for(np.arange(9.0), np.arange(9.0) - 1)
    outputs, decoding = (
        np.full((1, 2), -9, np.float32),
        Regression(made, non_negative=True).decoding,
    )
    found = values(outputs, decoding)
    assert found[0, 0] == 0 > found[0, 1]
    assert in_own_units(tf.constant(outputs), decoding).numpy() == pytest.approx(found)
    assert values(outputs, Regression(made).decoding).max() < 0


def test_a_logarithm_is_refused_where_there_is_none():
    with pytest.raises(ConfigError, match="go down to -1"):
        Regression(spec_for(np.arange(9.0) - 1)[0], target_transform="log")
    with pytest.raises(ConfigError, match=r"task\.target_transform means nothing"):
        auto(spec(), label_smoothing=0, class_weights=None, target_transform="log")

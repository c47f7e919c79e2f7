"""A class with no examples in a split is left out of a mean over the classes."""

import keras
import numpy as np
import pytest
from sklearn import metrics

from runner.core.spec import Spec
from runner.core.task import Prediction
from runner.tasks.keras_parts import KerasMetrics
from runner.workloads.segmentation.task import Segmentation

NAMES = ["auc", "f1", "precision", "recall"]


def scores(given, y_true, probs, *, is_exclusive=True):
    scorer = KerasMetrics(given, (), columns=y_true.shape[1], is_exclusive=is_exclusive)
    scorer.update(np.float32(y_true), np.float32(probs))
    return scorer.finish()


@pytest.mark.parametrize("is_exclusive", [True, False])
def test_a_perfect_model_scores_1(is_exclusive):
    y_true = np.eye(4)[[0, 1, 0, 1]]
    given = [*NAMES, keras.metrics.FBetaScore("macro", 2.0), keras.metrics.F1Score("weighted")]
    found = scores(given, y_true, 0.02 + 0.92 * y_true, is_exclusive=is_exclusive)
    assert list(found.values()) == pytest.approx([1] * 6, abs=1e-5)


def test_the_mean_is_scikit_learns_over_the_classes_that_occur():
    random = np.random.default_rng(0)
    y_true, probs = random.integers(3, size=60), random.dirichlet(np.ones(5), 60)
    precision, recall, f1, _ = metrics.precision_recall_fscore_support(
        y_true, probs.argmax(1), labels=range(3), average="macro"
    )
    auc = np.mean([metrics.roc_auc_score(y_true == k, probs[:, k]) for k in range(3)])
    found = scores(NAMES, np.eye(5)[y_true], probs)
    assert list(found.values()) == pytest.approx([auc, f1, precision, recall], abs=2e-3)


def test_a_class_that_is_only_predicted_is_not_in_the_mean_iou():
    spec = Spec(input_shape=(1, 4, 1), outputs=3, target="pixels", target_shape=(1, 4))
    batch, outputs = {"targets": np.array([[[0, 0, 1, 1]]])}, np.eye(3)[[[[0, 2, 1, 1]]]]
    found = Segmentation(spec).score([Prediction(batch, outputs, np.zeros(1))])
    assert (found["mean_iou"], found["iou/2"]) == (0.75, 0)

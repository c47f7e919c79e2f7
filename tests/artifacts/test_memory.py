"""What is held at once, as NumPy reports it to `tracemalloc`, beside what the whole would take."""

import tracemalloc
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf

from runner.analysis.comparison import Jackknife
from runner.analysis.error_analysis import Classified, Decided, analyse_errors
from runner.analysis.importance import losses_from_shuffling
from runner.artifacts import predictions
from runner.artifacts.predictions import Predictions, with_outputs
from runner.artifacts.tuning import Tuned
from runner.config.objective import Objective
from runner.core.spec import Spec
from runner.core.task import Prediction
from runner.serving.signature import Signature
from runner.tasks.classification import Classification
from runner.tasks.thresholds import operating_points
from runner.training.adapter import adapter_of
from runner.utils import spool

BATCH = 50


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(predictions, "_BYTES_IN_A_CHUNK", 1 << 18)
    monkeypatch.setattr(spool, "_BYTES_IN_MEMORY", 1 << 16)


@contextmanager
def holding_less_than(size):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < size
    finally:
        tracemalloc.stop()


def classifier(rows, width, classes, task=Classification, **settings):
    """Its outputs follow from the first input alone, which is the class with some noise."""
    names = tuple(f"c{index}" for index in range(classes))
    spec = Spec(input_shape=(width,), outputs=classes, target="class", classes=names)

    def batches():
        for index in np.arange(rows).reshape(-1, BATCH):
            inputs = np.random.default_rng(index[0]).random((BATCH, width), np.float32)
            inputs[:, 0] += (targets := index % min(classes, 20))
            yield {"inputs": inputs, "targets": targets.astype(np.int32), "index": index}

    def network(inputs):
        return -np.abs(inputs[:, :1] - np.arange(classes, dtype=np.float32))

    evaluation = adapter_of(task(spec, **settings)).network_evaluation(network, None, BATCH)
    side = {"dtype": "float32", "shape": [classes]}
    return SimpleNamespace(
        batches=batches,
        network=network,
        evaluation=evaluation,
        signature=Signature(
            inputs=side, outputs=side, classes=list(names), decoding=evaluation.task.decoding
        ),
        predict=lambda: Predictions.of(with_outputs(batches(), network, BATCH), evaluation),
        shuffle=lambda: dict(
            losses_from_shuffling(
                batches(),
                evaluation,
                network,
                {"first": [("inputs", slice(0, 1))], "rest": [("inputs", slice(1, None))]},
                Objective("loss", "min"),
                1,
            )
        ),
    )


@pytest.mark.slow
@pytest.mark.parametrize(("width", "classes"), [(2000, 3), (2, 2000)], ids=["inputs", "classes"])
def test_comparing_and_explaining_hold_no_whole_split(width, classes):
    model = classifier(2000, width, classes)
    with holding_less_than(2000 * 2000 * 4 / 2):
        found = model.predict()
        scores = found.take(np.arange(1, 2000)).scores()
        errors, losses = analyse_errors(found, model.signature), model.shuffle()
    assert 0.4 < scores["accuracy"] < 0.8
    assert errors.sizes.sum() == len(found) == 2000
    assert losses["first"] > 0 == losses["rest"]


def test_the_size_of_a_chunk_changes_no_result(monkeypatch):
    model, results = classifier(150, 4, 5), []
    for size in (1, 1 << 30):
        monkeypatch.setattr(predictions, "_BYTES_IN_A_CHUNK", size)
        found = model.predict()
        by_class = analyse_errors(found, model.signature).by_class()
        results.append(tf.nest.flatten([vars(Jackknife.of(found)), by_class, model.shuffle()]))
    assert np.hstack(results[0]) == pytest.approx(np.hstack(results[1]), abs=1e-6)


def test_a_users_task_is_given_the_inputs():
    class Own(Classification):
        def score(self, predictions):
            return {"values": sum(each.batch["inputs"].size for each in predictions)}

    assert classifier(100, 3, 2, Own).predict().scores()["values"] == 300


def test_average_precision_counts_ties_across_chunks():
    random = np.random.default_rng(0)
    probs, y_true = random.random((90, 4)).round(1), random.random((90, 4)) < [0.5, 0.1, 0, 1]
    chunks = [Decided(y_true[at], probs[at], probs[at] > 0.5) for at in np.s_[:7, 7:50, 50:]]
    curves = Classified.of(list("abcd"), lambda: chunks, None, False).curves
    assert set(curves) == {0, 1, 3}
    for index, curve in curves.items():
        _, counts = operating_points(y_true[:, index], probs[:, index])
        area = np.diff(counts.recall, prepend=0) @ counts.precision
        assert curve.average_precision == pytest.approx(area)


def test_metrics_and_thresholds_hold_no_classes_by_classes():
    classifier(BATCH, 1, 3, positive="c1", threshold="f1")  # What Keras imports on first use.
    with holding_less_than(3000 * 3000):
        model = classifier(1000, 1, 3000, positive="c1", threshold="f1")
        task, batches = model.evaluation.task, with_outputs(model.batches(), model.network, BATCH)
        pairs = ((batch["targets"], batch["outputs"]) for batch in batches)
        tuned = Tuned.of(task.threshold, model.signature, pairs)
        task.threshold.value = tuned.threshold.value
        scores = task.score([model.evaluation.scorer.predict(next(model.batches()))])
    assert tuned.after >= tuned.before > 0
    assert scores["f1"] > 0


def test_the_confusion_matrix_has_no_more_cells_than_can_be_seen():
    model = classifier(BATCH, 1, 2500)
    batch = {"targets": np.array([0, 2499]), "index": np.arange(2)}
    outputs = model.network(np.float32([[0], [2499]]))
    figures = model.evaluation.task.pictures([Prediction(batch, outputs, np.zeros(2))])
    cells = figures["confusion_matrix"].axes[0].images[0].get_array()
    assert cells.shape == (834, 834)
    assert cells[0, 0] == cells[-1, -1] == 1

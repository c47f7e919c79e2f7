"""Stateful RNNs, parts with different batch sizes, and ragged and sparse inputs, against `fit`."""

import inspect
from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf

import trialrun
from runner.artifacts.references import InRun
from runner.artifacts.tensors import read_checkpoint_weights
from runner.core.batch import nest
from runner.datasets.forms import arrays_of
from runner.store.folder import Folder
from tests.keras_fit import shaped_programs as programs

ORDERED = f"train.batch_size={programs.ROWS}"


def train(project, model, data, *more, length="train.epochs=3"):
    project.write("programs.py", inspect.getsource(programs))
    own = [f"model._target_=programs.{model}", f"data._target_=programs.{data}"]
    return project.train("model=custom", "data=custom", *own, length, *more)


def losses(run):
    return [value for _, value in run.curve("val/loss")]


def fit(model, data, **options):
    history = model.fit(
        data["train"], validation_data=data["val"], epochs=3, shuffle=False, verbose=0, **options
    )
    return pytest.approx(history.history["val_loss"], rel=1e-4)


def predictions(run, inputs):
    found = trialrun.load(str(run.path)).predict(inputs)
    return np.stack(found.iloc[:, -1]).ravel()


@pytest.mark.parametrize(
    "tensor",
    [
        tf.ragged.constant([[1, 2], [], [3], []]),
        tf.ragged.constant([[], []], tf.float32),
        tf.ragged.constant([["a", ""], ["é"]]),
        tf.ragged.constant([[[1, 2]], [], [[3, 4], [5, 6]]], ragged_rank=1),
        tf.ragged.constant([[[1], []], [], [[], [2, 3], []]]),
        tf.ragged.constant([[[[1], []], []], [], [[[2, 3]]]], row_splits_dtype=tf.int32),
        tf.RaggedTensor.from_uniform_row_length(tf.ragged.constant([[1], [], [2, 3], [4]]), 2),
        tf.SparseTensor([[2, 1, 0], [0, 0, 1]], [1.0, 2.0], [4, 3, 2]),
    ],
)
def test_rows_of_a_composite_tensor_can_be_taken_in_any_order(tensor):
    rows = {key: tf.constant(array[::-1]) for key, array in arrays_of((tensor,)).items()}
    again = tf.function(lambda: nest(rows, "inputs"), autograph=False)()
    assert (again.shape, again.dtype) == (tensor.shape, tensor.dtype)
    if isinstance(tensor, tf.RaggedTensor):
        assert again.to_list() == tensor.to_list()[::-1]
    else:
        dense = tf.sparse.to_dense(tf.sparse.reorder(tensor))
        np.testing.assert_array_equal(tf.sparse.to_dense(again), dense[::-1])


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        "stateful wave_arrays",
        "stateful wave data.val_fraction=0.2 data.test_fraction=0",
        "stateful wave_examples",
        "stateful wave_py_dataset",
        f"stateful_subclass wave_arrays {ORDERED}",
        "stateful_own_step wave_batches",
    ],
)
def test_a_stateful_rnn_carries_its_state_as_under_fit(project, case):
    run, twin = train(project, *case.split()), getattr(programs, case.split()[0])()
    x = programs.wave()[0]
    twin(x[: programs.ROWS])
    twin.layers[0].reset_state()
    assert losses(run) == fit(twin, programs.wave_batches())
    assert losses(run)[-1] == min(losses(run))
    twin.layers[0].reset_state()
    expected = twin.predict(x, programs.ROWS, verbose=0).ravel()
    np.testing.assert_allclose(predictions(run, x[:-1]), expected[:-1], atol=1e-4)


@pytest.mark.slow
def test_a_state_of_one_row_is_not_broadcast_to_any_number(project):
    run = train(project, "stateful", "wave_batches", "model.rows=1", "data.rows=1")
    twin, x = programs.stateful(1), programs.wave()[0]
    assert losses(run) == fit(twin, programs.wave_batches(1))
    twin.layers[0].reset_state()
    expected = twin.predict(x, 1, verbose=0).ravel()
    np.testing.assert_allclose(predictions(run, x), expected, atol=1e-4)
    project("export", run.id, "--format", "saved_model", "--output", "saved")
    saved = trialrun.load(str(project.path / "saved")).predict(x)
    np.testing.assert_allclose(np.stack(saved.iloc[:, -1]).ravel(), expected, atol=1e-4)


@pytest.mark.slow
def test_a_callback_resets_the_state(project):
    hook = "+hooks.forget._target_=programs.Forget"
    expected = fit(programs.stateful(), programs.wave_batches(), callbacks=[programs.Forget()])
    assert losses(train(project, "stateful", "wave_batches", hook)) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        "stateful wave_arrays",
        "smooth few_and_many",
        "bag ragged_examples train.batch_size=5",
        "wide scipy_arrays train.batch_size=5",
    ],
)
def test_a_resume_is_exact(project, case):
    whole = train(project, *case.split(), length="train.steps=20")
    part = train(project, *case.split(), length="train.steps=11")
    project("resume", part.id, "train.steps=20")
    assert part.result["exact"]
    last = [read_checkpoint_weights(InRun(Folder(run.path), "20"))[1] for run in (whole, part)]
    assert last[0]
    for unbroken, resumed in zip(*last, strict=True):
        np.testing.assert_array_equal(unbroken, resumed)


@pytest.mark.slow
def test_parts_may_have_different_batch_sizes(project):
    run, twin = train(project, "smooth", "few_and_many"), programs.smooth()
    twin.fit(programs.few_and_many()["train"], epochs=3, shuffle=False, verbose=0)
    ours = trialrun.load(str(run.path), trust=True).network
    for found, expected in zip(ours.get_weights(), twin.get_weights(), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["bag", "wide", "declared_sparse"])
def test_composite_inputs_train_and_predict_as_under_fit(project, model):
    data = "ragged_batches" if model == "bag" else "sparse_batches"
    arguments = [SimpleNamespace(input_shape=(7,))] if model == "declared_sparse" else []
    run, twin = train(project, model, data), getattr(programs, model)(*arguments)
    splits = getattr(programs, data)()
    assert (run.path / "saved_model").is_dir() == (model != "declared_sparse")
    assert losses(run) == fit(twin, splits)
    best = getattr(programs, model)(*arguments)
    best.fit(splits["train"], epochs=np.argmin(losses(run)) + 1, shuffle=False, verbose=0)
    x = next(iter(splits["val"]))[0]
    plain = x.to_list() if model == "bag" else programs.matrix()[0][24:27]
    for given in (x, plain):
        np.testing.assert_allclose(predictions(run, given), np.ravel(best(x)), atol=1e-4)
    scores = project("evaluate", run.id, "--split", "val", "--json").json["metrics"]
    assert scores["val/loss"] == pytest.approx(min(losses(run)), rel=1e-4)


@pytest.mark.slow
def test_a_matrix_too_large_to_be_dense_trains(project):
    assert losses(train(project, "declared_sparse", "huge_matrix"))[-1] < 1e-3

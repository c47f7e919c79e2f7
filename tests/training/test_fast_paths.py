"""`backend.fast_paths=false` trains on stock Keras, to the same weights within rounding."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from runner.backends import local
from runner.core.spec import Spec
from runner.nn import tensorflow_internals
from runner.nn.fast_paths import faster_on_cpu, faster_updates, reading_rows
from runner.store.folder import Folder
from runner.tasks.classification import Classification
from runner.training.engine import Engine
from runner.training.state import StepConfig
from runner.training.trainer import Hyperparams

STEPS, BATCH, SHAPE = 5, 8, (4, 4, 1)
FAST_OPS = {"ResourceApplyAdam", "FusedBatchNormV3"}


def trained(**step_config):
    """The weights before and after, the losses, and the ops of the step's graph."""
    keras.backend.clear_session()
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input(SHAPE),
            layers.Conv2D(3, 3, padding="same", use_bias=False),
            layers.BatchNormalization(momentum=0.5),
            layers.Activation("relu"),
            layers.MaxPooling2D(),
            layers.Reshape([2, 6]),
            layers.GRU(4, return_sequences=True),
            layers.BatchNormalization(momentum=0.5),
            layers.Flatten(),
            layers.Dense(3),
        ]
    )
    task, adam = Classification(Spec(input_shape=SHAPE, outputs=3)), keras.optimizers.Adam()
    config = StepConfig(**step_config)
    engine = Engine(local.cpu(), model, model.trainable_weights, task, adam, config)
    random = np.random.default_rng(0)
    batches = {
        "inputs": random.normal(size=(STEPS, BATCH, *SHAPE)).astype(np.float32),
        "targets": random.integers(3, size=(STEPS, BATCH), dtype=np.int32),
    }
    inputs = Hyperparams(0, BATCH, 0.01, lambda step: 1, 0, None, None).step_inputs(0, STEPS)
    before = model.get_weights()
    losses = engine.run(batches, inputs).values["cross_entropy"]
    functions = engine.feed.trace(batches, inputs).graph.as_graph_def().library.function
    ops = {node.op for function in functions for node in function.node_def}
    return before, model.get_weights(), losses, ops


def test_fast_paths_train_as_stock_keras_does(monkeypatch):
    before, fast, fast_losses, fast_ops = trained()
    monkeypatch.setattr(tensorflow_internals, "_eager_tensor", lambda: pytest.fail("private"))
    _, stock, stock_losses, stock_ops = trained(fast_paths=False)

    assert fast_ops >= FAST_OPS
    assert not stock_ops & FAST_OPS
    assert fast_losses == pytest.approx(stock_losses, rel=1e-5)
    for initial, ours, theirs in zip(before, fast, stock, strict=True):
        assert np.abs(theirs - initial).max() > 1e-3
        assert ours == pytest.approx(theirs, abs=2e-5)


def test_batch_norm_takes_integers_as_keras_does():
    model = keras.Sequential([keras.Input((2, 1), dtype="int16"), layers.BatchNormalization()])
    with faster_on_cpu(model):
        found = model(np.array([[[1], [3]]], np.int16), training=True)
    assert np.ravel(found) == pytest.approx([-1, 1], abs=1e-3)


def test_a_users_model_gets_batch_shards_and_turning_them_off_makes_a_resume_inexact(project):
    project.write(
        "nets.py",
        """
        import keras

        def net(spec):
            layers = [keras.layers.Flatten(), keras.layers.Dense(spec.outputs)]
            return keras.Sequential([keras.Input(spec.input_shape), *layers])
        """,
    )
    words = ("model=custom", "model._target_=nets.net", "backend.threads=2", "train.batch_size=32")
    run = project.train(*words, "backend.batch_shards=true", "train.steps=4", "train.stop_at=2")
    folder = Folder(run.path)
    assert folder.config().settings.pinned.batch_shards == 2
    assert folder.result().exact

    assert "without fast paths" in project("resume", run.id, "backend.fast_paths=false").err
    assert folder.config().settings.pinned.batch_shards == 1
    assert (folder.result().step, folder.result().exact) == (4, False)


@pytest.mark.parametrize(
    ("name", "roots"), [("Adagrad", [("Sqrt", (4, 3))]), ("RMSprop", [("Rsqrt", (9, 3))])]
)
def test_a_faster_update_of_a_table_gives_the_weights_of_keras(name, roots):
    values = np.random.default_rng(0).normal(size=(4, 3)).astype("float32")
    gradient = tf.IndexedSlices(tf.constant(values), tf.constant([5, 1, 5, 2]), tf.constant([9, 3]))
    tables = [keras.Variable(np.ones((9, 3), "float32")) for _ in range(2)]
    stock, ours = (getattr(keras.optimizers, name)(0.5, weight_decay=0.1) for _ in tables)
    ours.build(tables[1:])
    with faster_updates(ours):
        step = tf.function(lambda: ours.apply([gradient], tables[1:])).get_concrete_function()
    for _ in range(2):
        stock.apply([gradient], tables[:1])
        step()
    np.testing.assert_allclose(tables[1], tables[0], atol=1e-6)
    ops = step.graph.get_operations()
    assert [(op.type, op.outputs[0].shape) for op in ops if "sqrt" in op.type.lower()] == roots


@pytest.mark.parametrize(
    ("name", "reads_rows"), [("SGD", True), ("Adagrad", True), ("Adam", False)]
)
def test_a_table_whose_rows_are_updated_is_not_copied_to_read_them(name, reads_rows):
    model = keras.Sequential([keras.Input((1,), dtype="int32"), table := layers.Embedding(9, 3)])
    with reading_rows(getattr(keras.optimizers, name)()):
        call = tf.function(model, autograph=False).get_concrete_function(tf.constant([[0]]))
    assert ("ResourceGather" in {op.type for op in call.graph.get_operations()}) == reads_rows
    np.testing.assert_array_equal(call(tf.constant([[-2]]))[0, 0], table.embeddings[7])

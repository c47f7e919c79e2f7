"""Whole runs on pipelines whose meaning lies in their batches, their order or their splits."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import trialrun
from tests.harness import Run

QUIET = "tracking.mode=offline diagnostics.pictures=false backend.fast_paths=false "


@pytest.fixture(autouse=True)
def _in_project(project, monkeypatch):
    monkeypatch.chdir(project.path)


def linear(loss, width):
    dense = keras.layers.Dense(1, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input((width,)), dense])
    model.compile(keras.optimizers.SGD(0.02), loss)
    return model


def test_a_loss_over_each_batch_is_that_of_fit():
    def lists(count, length):
        x = np.random.default_rng(count).normal(size=(count, length, 2)).astype("float32")
        best = x[..., :1] == x[..., :1].max(1, keepdims=True)
        x[..., 0] += np.arange(count)[:, None] % 5
        return (
            tf.data.Dataset.from_tensor_slices((x, best.astype("float32"))).unbatch().batch(length)
        )

    def listwise(best, scores):
        return -keras.ops.sum(best * keras.ops.log_softmax(scores, axis=0))

    data = {"train": lists(20, 5), "val": lists(6, 9)}
    theirs = linear(listwise, 2).fit(
        data["train"], validation_data=data["val"], epochs=2, verbose=0
    )
    ours = trialrun.run(QUIET + "train.epochs=2", model=linear(listwise, 2), data=data)
    assert ours.metrics["val/loss"] == pytest.approx(theirs.history["val_loss"][-1], rel=1e-5)
    assert "test/loss" not in ours.metrics


@pytest.mark.slow
@pytest.mark.parametrize("by", ["stream", "op"])
def test_a_split_by_seeded_draws_keeps_validation_examples_out_of_training(by):
    seen = {"train": [], "val": []}

    def data():
        ids = tf.data.Dataset.range(120)
        tagged = tf.data.Dataset.zip(ids, tf.data.Dataset.random(7))
        if by == "op":
            tagged = ids.map(lambda id: (id, tf.random.uniform([], 0, 99, tf.int64, seed=7)))

        def part(name, is_in):
            def example(id, _):
                one = tf.numpy_function(
                    lambda id: seen[name].append(int(id)) or 1.0, [id], tf.float64
                )
                return tf.fill([1], tf.cast(one, tf.float32)) + tf.random.normal([1]), [0.5]

            return tagged.filter(lambda _, tag: is_in(tag % 4)).map(example).batch(8)

        return {
            "train": part("train", lambda tag: tag > 0),
            "val": part("val", lambda tag: tag == 0),
        }

    trialrun.run(QUIET + "train.epochs=3", model=linear("mse", 1), data=data)
    assert sorted({*seen["train"]} ^ {*seen["val"]}) == list(range(120))


@pytest.mark.slow
@pytest.mark.parametrize("gives_val", [True, False])
def test_folders_that_keras_lists_without_a_seed_resume(project, gives_val):
    splits = ("train", "val") if gives_val else ("train",)
    for split in splits:
        for number in range(24):
            kind = ("cat", "dog")[number % 2]
            project.write(f"{split}/{kind}/{number}.txt", f"a {kind} called {split}{number}")

    def train(more=""):
        words = keras.layers.TextVectorization(vocabulary=["cat", "dog"], output_mode="count")
        model = keras.Sequential([keras.Input((), dtype="string"), words, keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        data = {one: keras.utils.text_dataset_from_directory(one, batch_size=4) for one in splits}
        return trialrun.run(f"{QUIET} id=pets train.epochs=2 {more}", model=model, data=data)

    assert train("train.stop_at=3").status == "paused"
    assert train().status == "finished"
    # A copy that is to be split does not depend on the order of the list. A stream does.
    assert Run(project.home / "custom/pets").result["exact"] == (not gives_val)
    project.write("train/cat/0.txt", "a lion")
    with pytest.raises(trialrun.ConfigError, match="changed"):
        train()

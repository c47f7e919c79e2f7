"""Scripts with each kind of data for `fit`, against the same scripts under plain Python."""

import json
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

QUIET = ("tracking.mode=offline", "diagnostics.pictures=false")
START = """
import itertools
import json
import keras
import numpy as np
import pandas as pd
import scipy.sparse
import tensorflow as tf
from keras import layers

keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)
x, y, w = rng.normal(size=(22, 3)), np.arange(22) % 3, rng.uniform(0.5, 2, 22)
batches = tf.data.Dataset.from_tensor_slices((x, y)).batch(4)


def make(*first, kind=keras.Sequential, loss="sparse_categorical_crossentropy"):
    model = kind([*(first or [keras.Input((3,))]), layers.Dense(3, "softmax")])
    model.compile(keras.optimizers.SGD(0.3), loss, metrics=["acc"], weighted_metrics=["acc"])
    return model


def fit(name, model, *data, **options):
    for at, weight in enumerate(model.trainable_weights):
        weight.assign(np.random.default_rng(at).normal(size=weight.shape) / 2)
    history = model.fit(*data, **{"epochs": 3, "shuffle": False, "verbose": 0} | options).history
    weights = [float(np.abs(weight).sum()) for weight in model.get_weights()]
    state = {"weights": weights, "steps": [int(model.optimizer.iterations)]}
    print(json.dumps([name, history | state]))


class Drifting(keras.utils.PyDataset):
    drift = 0.0

    def __len__(self):
        return 6

    def __getitem__(self, index):
        rows = slice(4 * index, 4 * index + 4)
        return x[rows] + self.drift, y[rows]

    def on_epoch_end(self):
        self.drift += 0.1
"""
ARRAYS = """
normed = make(keras.Input((3,)), layers.BatchNormalization())
fit("short batch", normed, x, y, batch_size=5, validation_split=0.2, sample_weight=w)
fit("less than a batch", make(), x, y, validation_data=[x, y, w], validation_batch_size=7)
fit("steps", make(), x, y, steps_per_epoch=3, validation_data=(x, y), validation_steps=2)
fit("half a pass", make(), x, y, batch_size=4, steps_per_epoch=3, shuffle="batch")
one_hot = make(loss="categorical_crossentropy")
fit("classes", one_hot, x, np.eye(3)[y], class_weight={0: 3.0}, validation_split=0.3)
fit("pandas", make(), pd.DataFrame(x), pd.Series(y), batch_size=8, validation_split=0.3)
fit("sparse", make(), scipy.sparse.csr_matrix(x), y, batch_size=8)

inputs = {"a": keras.Input((3,)), "b": keras.Input((), dtype="int32")}
hidden = layers.Concatenate()([inputs["a"], layers.Embedding(3, 2)(inputs["b"])])
several = keras.Model(inputs, {name: layers.Dense(1, name=name)(hidden) for name in "pq"})
several.compile("sgd", {"p": "mse", "q": "mae"})
targets, weights = {"p": w, "q": x[:, :1]}, {"p": w, "q": 1 / w}
fit("by output", several, {"a": x, "b": y}, targets, sample_weight=weights, batch_size=11)
"""
MODELS = """
class Penalty(keras.Layer):
    def call(self, values):
        self.add_loss(keras.ops.mean(values**2))
        return values


untargeted = keras.Sequential([keras.Input((3,)), layers.Dense(2), Penalty()])
untargeted.compile("sgd")
fit("no targets", untargeted, x, batch_size=8, validation_data=(x,))


class OwnStep(keras.Sequential):
    def train_step(self, data):
        inputs, targets = data
        return super().train_step((inputs - tf.reduce_mean(inputs, 0), targets))


fit("own step", make(kind=OwnStep), x, y, batch_size=8, validation_split=0.1)

text = np.array(["a b", "b c c", "c"], object)[y]
words = layers.TextVectorization(vocabulary=list("abc"), output_mode="count")
fit("text", make(keras.Input((), dtype="string"), words), text, y, batch_size=8)

ragged = tf.ragged.constant([row[: 1 + at % 3] for at, row in enumerate(x.tolist())])
mean = layers.Lambda(lambda rows: tf.reduce_mean(rows, 1)[:, None], output_shape=(1,))
fit("ragged", make(keras.Input((None,), ragged=True), mean), ragged, y, batch_size=8)

stateful = make(keras.Input((3, 1), 4), layers.SimpleRNN(2, stateful=True))
fit("stateful", stateful, x[:20, :, None], y[:20], batch_size=4, validation_split=0.2)
"""
PIPELINES = """
fit("dataset", make(), batches, class_weight={1: 2.0}, validation_data=(x, y))
endless = batches.repeat()
fit("repeated", make(), endless, steps_per_epoch=4, validation_data=endless, validation_steps=2)
fit("uncounted", make(), batches.filter(lambda x, y: True), validation_data=batches)
fit("arrays and dataset", make(), x, y, batch_size=5, validation_data=batches)
model, train, val = make(), Drifting(), Drifting()
fit("PyDataset", model, train, validation_data=val)
fit("PyDataset again", model, train, validation_data=val, validation_freq=2)
fit("and again", model, train, validation_data=val, epochs=1)
fit("generator", make(), (each for each in endless), steps_per_epoch=5)
fit("runs out, under Keras", make(), x, y, batch_size=4, steps_per_epoch=4)
fit("ends, under Keras", make(), (each for each in batches), steps_per_epoch=4, epochs=2)
"""
GOES_ON = """
def noisy():
    while True:
        rows = np.random.randint(22, size=4)
        yield x[rows], y[rows]


model, items, drifting = make(), noisy(), Drifting()
fit("generator", model, items, steps_per_epoch=30, validation_data=drifting)
fit("PyDataset", model, drifting, shuffle=True, validation_data=noisy(), validation_steps=2)
fit("both again", model, items, steps_per_epoch=2, validation_data=drifting)
fit("arrays", model, x, y, batch_size=8, shuffle=True)
print(drifting.drift, next(items)[1], np.random.rand())
"""


@pytest.mark.parametrize(
    "calls", [ARRAYS, MODELS, PIPELINES], ids=["arrays", "models", "pipelines"]
)
def test_the_history_and_the_weights_are_those_of_keras(project, calls):
    project.write("train.py", START + calls)
    plain = subprocess.run(
        [sys.executable, "train.py"], cwd=project.path, capture_output=True, text=True, check=True
    )
    done = project("train.py", *QUIET)
    assert done.err.count("Keras's own fit") == calls.count("under Keras"), done.err
    ours, theirs = (
        {
            (name, key): values
            for name, found in map(json.loads, lines)
            for key, values in found.items()
        }
        for lines in (done.out.splitlines()[1:], plain.stdout.splitlines())
    )
    assert len({name for name, _ in ours}) == calls.count("fit(")
    assert ours == {key: pytest.approx(values, rel=1e-3) for key, values in theirs.items()}


def test_a_resume_leaves_generators_and_py_datasets_as_an_unbroken_run_does(project):
    project.write("train.py", START + GOES_ON)
    unbroken = project("train.py", "id=whole", *QUIET)
    project("train.py", "id=broken", "train.stop_at=70", *QUIET)
    for step in (99, 119):
        project("resume", "broken", f"train.stop_at={step}")
    done = project("resume", "broken")
    assert done.out.splitlines()[1:] == unbroken.out.splitlines()[1:]
    run = project.run("broken")
    assert (run.digest, run.result["exact"]) == (project.run("whole").digest, True)

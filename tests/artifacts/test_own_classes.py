"""`load(...).network` is the user's own class, with the trained weights."""

import gc
import sys

import keras
import numpy as np
import pytest

import trialrun
from runner.artifacts.references import passed_models
from runner.errors import WeightsError
from tests.usercode.test_from_python import QUIET, X, Y, _in_project, script  # noqa: F401

pytestmark = pytest.mark.slow

CLASSES = """
import keras
import tensorflow as tf

class Times(keras.layers.Layer):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def call(self, x):
        return self.factor * x

class Sampler(keras.Model):
    def __init__(self, generator, noise):
        super().__init__()
        self.generator, self.noise = generator, noise
        self.last = keras.layers.Dense(4)

    def sample(self, x):
        return self.last(self.generator(x + self.noise)).numpy()

    def train_step(self, x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((self.last(self.generator(x)) - x) ** 2)
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"loss": loss}

def sampler():
    model = Sampler(keras.Sequential([keras.Input((4,)), keras.layers.Dense(3), Times(2)]), 0.5)
    model.compile("sgd")
    return model

def classifier(width=3):
    layers = [keras.layers.Dense(width), Times(3), keras.layers.Dense(2)]
    return keras.Sequential([keras.Input((4,)), *layers])
"""


def forget_this_process():
    passed_models.clear()
    keras.backend.clear_session()
    gc.collect()


def test_a_scripts_instance_comes_back_where_its_classes_are(script):  # noqa: F811
    trained = script(CLASSES).sampler()
    run = trialrun.run(QUIET, model=trained, data=X).id
    expected = trained.sample(X)
    forget_this_process()
    main = script(CLASSES)
    for ref in (run, f"{run}@last"):
        network = trialrun.load(ref, trust=True).network
        assert type(network) is main.Sampler
        assert np.array_equal(network.sample(X), expected)

    # The attribute is then not the argument, and guessing would give other samples.
    doubling = CLASSES.replace("= generator, noise", "= generator, 2 * noise")
    other = trialrun.run(QUIET, model=script(doubling).sampler(), data=X).id
    forget_this_process()
    script(doubling)
    with pytest.raises(WeightsError, match=r"changes its argument noise.*add model="):
        trialrun.load(other, trust=True).network  # noqa: B018
    fresh = script(CLASSES).sampler()
    assert trialrun.load(run, model=fresh).network is fresh
    assert np.array_equal(fresh.sample(X), expected)


def test_a_scripts_function_or_its_layers_suffice(script, project):  # noqa: F811
    main = script(CLASSES)
    run = trialrun.run(QUIET + "model.width=5", model=main.classifier, data=(X, Y)).id
    expected = trialrun.load(run).predict(X)["prob_1"].to_numpy()
    forget_this_process()
    for text in (
        CLASSES,
        CLASSES.replace("Times(3)", "Times(9)"),
        CLASSES.partition("def sampler")[0],
    ):
        main = script(text)
        network = trialrun.load(run, trust=True).network
        assert type(network.layers[1]) is main.Times
        assert keras.ops.softmax(network(X))[:, 1].numpy() == pytest.approx(expected, abs=1e-6)
    assert len(trialrun.load(f"{run}@last").predict(X)) == len(X)
    main = script(CLASSES.replace("factor * x", "factor + x"))
    with pytest.raises(WeightsError, match=r"The code of Times has changed.*model="):
        trialrun.load(run).network  # noqa: B018
    assert trialrun.load(run).predict(X)["prob_1"].to_numpy() == pytest.approx(expected, abs=1e-6)
    assert type(trialrun.load(run, model=main.classifier).network.layers[1]) is main.Times

    script("")  # A new process would run the last script again.
    project("export", run, "--output", "own.keras")
    main = script(CLASSES)
    assert type(trialrun.load("own.keras", trust=True).network.layers[1]) is main.Times
    with pytest.raises(WeightsError, match="loading runs no code"):
        trialrun.load("own.keras")
    script(CLASSES.replace("factor * x", "factor + x"))
    with pytest.raises(WeightsError, match="The code of Times has changed"):
        trialrun.load("own.keras", trust=True)
    script("")
    np.save("x.npy", X)
    said = project("predict", f"{run}@last", "x.npy", code=4).err
    assert "has not defined or imported Times" in " ".join(said.split())


def test_an_instance_from_a_module_needs_only_the_run(project, monkeypatch):
    project.write("samplers.py", CLASSES)
    monkeypatch.syspath_prepend(project.path)
    trained = __import__("samplers").sampler()
    result = trialrun.run(QUIET, model=trained, data=X)
    forget_this_process()
    del sys.modules["samplers"]
    (project.path / "samplers.py").unlink()
    network = trialrun.load(result.id).network
    assert type(network) is sys.modules.pop("samplers").Sampler is not type(trained)
    assert np.array_equal(network.sample(X), trained.sample(X))

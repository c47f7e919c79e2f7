"""A run on a step that was compiled for an earlier one equals that run on its own."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from runner.config.compose import Composer
from runner.config.config import single_run
from runner.nn import graph_cache
from runner.run.build import build
from runner.usercode.user_state import checksum
from runner.workers.cache import WorkerCache
from tests.harness import slow_except

STEPS = 6
calls = []


def rows(size=96):
    calls.append(size)
    x = np.random.default_rng(0).normal(size=(size, 4, 3)).astype(np.float32)
    return x, x[:, 0].argmax(-1)


def rows_with_two_targets():
    x, y = rows()
    return x, {"kind": np.eye(3, dtype=np.float32)[y], "size": x[:, 1, :1]}


def plain(rate=0.1, scale=0.1, slope=0.1):
    inputs = keras.Input((4, 3))
    x = layers.Dense(5, kernel_initializer=keras.initializers.RandomNormal(0, scale))(inputs)
    x = layers.Dropout(rate)(layers.LeakyReLU(slope)(x))
    return keras.Model(inputs, layers.Dense(3)(layers.Flatten()(x)))


def recurrent(rate):
    inputs = keras.Input((4, 3))
    x = layers.MultiHeadAttention(1, 2, dropout=rate)(inputs, inputs)
    x = layers.GRU(3, dropout=rate / 2, recurrent_dropout=rate / 3)(x)
    return keras.Model(inputs, layers.Dense(3)(x))


def compiled(number=0.1, rate=0.1):
    inputs = keras.Input((4, 3))
    x = layers.Dropout(rate)(layers.Flatten()(inputs))
    outputs = {"size": layers.Dense(1, name="size")(x), "kind": layers.Dense(3, "softmax")(x)}
    model = keras.Model(inputs, outputs)
    model.compile(
        keras.optimizers.AdamW(rate / 10, weight_decay=number, beta_1=1 - number),
        {"size": "mse", "kind": keras.losses.CategoricalCrossentropy(label_smoothing=number)},
        loss_weights={"size": 7 * number, "kind": 0.7},
    )
    return model


class Times(layers.Layer):
    def __init__(self, factor, **options):
        super().__init__(**options)
        self.factor = factor

    def call(self, x):
        return x * self.factor


def custom(factor=2.0):
    return keras.Sequential([keras.Input((4, 3)), Times(factor), layers.Flatten(), layers.Dense(3)])


def backwards(factor=2.0, norm=0.1):
    """Neither number takes part in the forward pass."""

    @tf.custom_gradient
    def scale_gradient(x):
        return tf.identity(x), lambda upstream: factor * upstream

    dense = layers.Dense(3, kernel_constraint=keras.constraints.MaxNorm(norm))
    last = layers.Identity()
    last.call = scale_gradient
    return keras.Sequential([keras.Input((4, 3)), layers.Flatten(), dense, last])


class Stepping(keras.Sequential):
    def train_step(self, data):
        assert self.optimizer.weight_decay > 0  # It is still a number.
        return super().train_step(data)


def stepping(rate=0.1):
    model = Stepping([keras.Input((4, 3)), layers.Flatten(), layers.Dropout(rate), layers.Dense(3)])
    model.compile(
        keras.optimizers.SGD(weight_decay=rate),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    )
    return model


def shifted(x, rng):
    return x + rng.normal()


class Growing:
    """It repeats itself on a first batch, and so looks exact."""

    count = 0

    def __call__(self, x):
        self.count += 1
        return x * (1 + self.count // 5)


def pipeline():
    examples = tf.data.Dataset.from_tensor_slices(rows())
    noisy = examples.shuffle(96).map(lambda x, y: (x + tf.random.normal([4, 3]), y))
    return {"train": noisy, "val": examples}


def built(words, cache=None, sharing=1):
    words = [word.replace("@", f"{__name__}.") for word in f"data._target_=@rows {words}".split()]
    words = dict(word.split("=") for word in words)
    words = {"data": "custom", "model": "custom", "train.batch_size": "12"} | words
    words = list(map("=".join, words.items()))
    config = single_run(Composer(), words)
    return build(config, is_at_start=True, cache=cache, sharing=sharing)


def outcome(run):
    """All that a run would record."""
    while run.trainer.step < STEPS:
        run.trainer.run_steps(STEPS)
    model = run.trainer.engine.model
    return {
        "weights": [values.tobytes() for values in model.get_weights()],
        "scores": run.evaluation.metrics("val"),
        "layers": [layer.get_config() for layer in model.layers],
        "config": run.config.tree,
        "signature": json.loads(run.signature.to_json()),
        "header": run.notes,
    }


PLAIN = "model._target_=@plain"
COMPILED = "model._target_=@compiled data._target_=@rows_with_two_targets"
MLP = "model=mlp model.widths=[4] model.dropout=0.2 optimizer.lr=0.01"
SHARED = {
    "plain": (PLAIN, "model.rate=0.3 model.scale=0.2 optimizer.lr=0.1 seed=1"),
    "built in": (MLP, "optimizer.lr=0.1 seed=1"),
    "weight decay": (f"{PLAIN} optimizer=adamw", "optimizer.weight_decay=0.5"),
    "compiled weight decay": (COMPILED, "optimizer.weight_decay=0.5"),
    "under XLA": (f"{PLAIN} backend.xla=true", "model.rate=0.3"),
    "recurrent": ("model._target_=@recurrent model.rate=0.1", "model.rate=0.35"),
    "compiled": (COMPILED, "model.rate=0.3"),
    "own step": ("model._target_=@stepping", "model.rate=0.3 seed=1"),
    "custom layer": ("model._target_=@custom", "optimizer.lr=0.1 seed=1"),
    "augmented": (f"{PLAIN} data.augment._target_=@shifted", "seed=1"),
    "data with state": (f"{PLAIN} data.augment._target_=@Growing", "seed=1"),
    "live": (f"{PLAIN} data._target_=@pipeline", "seed=1"),
}
APART = {
    "a built-in setting": (MLP, "task.label_smoothing=0.1"),
    "in a gradient": ("model._target_=@backwards", "model.factor=3.0"),
    "in a constraint": ("model._target_=@backwards", "model.norm=0.2"),
    "a constant": (PLAIN, "model.slope=0.2"),
    "in a custom layer": ("model._target_=@custom", "model.factor=3.0"),
    "in the optimizer": (PLAIN, "optimizer.beta_1=0.5"),
    "in a compiled loss": (COMPILED, "model.number=0.3"),
}


@pytest.mark.parametrize("case", slow_except([*SHARED, *APART], "plain", "built in"))
def test_a_run_after_another_equals_that_run_alone(case, monkeypatch):
    first, changes = (SHARED | APART)[case]
    monkeypatch.setattr(graph_cache, "_kept", kept := {})
    cache = WorkerCache()
    before, known = outcome(earlier := built(first, cache, sharing=2)), set(kept)
    after = outcome(later := built(f"{first} {changes}", cache, sharing=2))

    graphs = [run.trainer.engine.feed.first_graph for run in (earlier, later)]
    assert (graphs[0].key == graphs[1].key) == (case in SHARED)
    assert ("traced" in vars(graphs[1])) == (case in (*APART, "own step"))
    # Keras leaves an RNN's unused masks, with their rates, in the graph that evaluates it.
    assert (kept.keys() == known) == (case in SHARED and case != "recurrent")
    assert after["weights"] != before["weights"]
    kept.clear()
    assert after == outcome(built(f"{first} {changes}"))


@pytest.mark.slow
def test_a_step_is_kept_as_it_was_outlined(monkeypatch):
    monkeypatch.setattr(graph_cache, "_kept", kept := {})
    cache, words = (
        WorkerCache(),
        "model._target_=@custom backend.xla=false backend.batch_shards=false",
    )
    earlier = built(words, cache, sharing=2).trace()
    earlier.trainer.engine.model.layers[0].factor = 5.0  # As a hook might, before the first step.
    outcome(earlier)
    later = outcome(built(words, cache, sharing=2).trace())
    kept.clear()
    assert later == outcome(built(words).trace())


def test_a_worker_calls_a_data_function_once_for_all_folds():
    cache, calls[:] = WorkerCache(), []
    for fold in (0, 1, 0):
        built(f"{PLAIN} data.folds=2 data.fold={fold}", cache)
    assert calls == [96]


@pytest.mark.parametrize(
    ("name", "is_seen"), [("calls", True), ("__calls", True), ("__warningregistry__", False)]
)
def test_a_modules_state_is_seen_under_any_name_but_pythons_own(name, is_seen):
    assert (checksum({name: [0]}) != checksum({name: [1]})) == is_seen


@pytest.mark.slow
def test_a_repeated_trial_gets_xla_without_a_whole_trace(monkeypatch):
    cache, words = WorkerCache(), f"{PLAIN} train.steps=1000000 model.rate="
    outcome(built(f"{words}0.1", cache, sharing=2).trace())
    with monkeypatch.context() as patch:
        patch.setattr("runner.training.engine.Engine._steps", None)
        later = outcome(built(f"{words}0.3", cache, sharing=2).trace())
    assert later["config"]["pinned"]["xla"]
    monkeypatch.setattr(graph_cache, "_kept", {})
    assert later == outcome(built(f"{words}0.3").trace())

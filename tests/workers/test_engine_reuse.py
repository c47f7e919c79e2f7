"""A run on an engine that a worker has kept equals one on its own, and only some may share one."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from runner.config.compose import Composer
from runner.config.config import single_run
from runner.nn.structure import structure_of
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
    x = layers.Dropout(rate)(layers.LeakyReLU(slope)(x), training=True)  # In evaluation too.
    return keras.Model(inputs, layers.Dense(3)(layers.Flatten()(x)))


def recurrent(rate):
    inputs = keras.Input((4, 3))
    x = layers.MultiHeadAttention(1, 2, dropout=rate)(inputs, inputs)
    x = layers.GRU(3, dropout=rate / 2, recurrent_dropout=rate / 3)(x)
    return keras.Model(inputs, layers.Dense(3)(x))


def compiled(number):
    inputs = keras.Input((4, 3))
    x = layers.Dropout(number)(layers.Flatten()(inputs))
    outputs = {"size": layers.Dense(1, name="size")(x), "kind": layers.Dense(3, "softmax")(x)}
    model = keras.Model(inputs, outputs)
    model.compile(
        keras.optimizers.AdamW(number / 10, weight_decay=number, beta_1=1 - number),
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


def marked(factor=2.0):
    return custom(factor)


marked.reusable = True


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


def built(words, cache=None):
    words = [word.replace("@", f"{__name__}.") for word in f"data._target_=@rows {words}".split()]
    words = dict(word.split("=") for word in words)
    words = {"data": "custom", "model": "custom", "train.batch_size": "12"} | words
    words = list(map("=".join, words.items()))
    config = single_run(Composer(), words).without_batch_shards()
    return build(config, is_at_start=True, cache=cache)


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
SHARED = {
    "adam": (
        f"{PLAIN} optimizer=adamw task.label_smoothing=0.1",
        "model.rate=0.3 model.scale=0.2 optimizer.beta_1=0.8 optimizer.beta_2=0.97 "
        "optimizer.weight_decay=0.3 task.label_smoothing=0.23 seed=1",
    ),
    "momentum": (f"{PLAIN} optimizer=nesterov", "optimizer.momentum=0.7"),
    "rmsprop": (f"{PLAIN} optimizer=rmsprop optimizer.momentum=0.5", "optimizer.rho=0.7"),
    "recurrent": ("model._target_=@recurrent model.rate=0.1", "model.rate=0.35"),
    "compiled": (
        "model._target_=@compiled data._target_=@rows_with_two_targets model.number=0.1",
        "model.number=0.3",
    ),
    "augmented": (f"{PLAIN} data.augment._target_=@shifted", "seed=1"),
    "live": (f"{PLAIN} data._target_=@pipeline", "seed=1"),
    "marked": ("model._target_=@marked optimizer.lr=0.2", "optimizer.lr=0.1 seed=1"),
}
APART = {
    "a constant": (PLAIN, "model.slope=0.2"),
    "no dropout": (PLAIN, "model.rate=0.0"),
    "no smoothing": (f"{PLAIN} task.label_smoothing=0.1", "task.label_smoothing=0.0"),
    "under XLA": (f"{PLAIN} backend.xla=true", "model.rate=0.3"),
    "other data": (PLAIN, "data.size=80"),
    "data with state": (f"{PLAIN} data.augment._target_=@Growing", "seed=1"),
    "unmarked": ("model._target_=@custom", "optimizer.lr=0.1"),
    "marked, but another": ("model._target_=@marked", "model.factor=3.0"),
}


@pytest.mark.parametrize("case", slow_except([*SHARED, *APART], "adam"))
def test_a_run_after_another_equals_that_run_alone(case):
    first, changes = (SHARED | APART)[case]
    cache = WorkerCache()
    before = outcome(earlier := built(first, cache))
    after = outcome(later := built(f"{first} {changes}", cache))

    assert (later.trainer.engine is earlier.trainer.engine) == (case in SHARED)
    assert after["weights"] != before["weights"]
    assert after == outcome(built(f"{first} {changes}"))


@pytest.mark.parametrize("case", ["adam", "momentum", "rmsprop", "compiled"])
@pytest.mark.slow
def test_inputs_give_the_bits_of_constants(case, monkeypatch):
    fed = built(" ".join(SHARED[case]))
    monkeypatch.setattr("runner.run.build._takes_graph_inputs", lambda *_: False)
    frozen = built(" ".join(SHARED[case]))
    assert fed.trainer.engine.inputs.places
    assert not frozen.trainer.engine.inputs.places
    assert outcome(fed) | {"config": None} == outcome(frozen) | {"config": None}


def test_a_worker_keeps_several_engines_and_calls_a_data_function_once_for_all_folds():
    cache, calls[:] = WorkerCache(), []
    engines = [
        built(f"{PLAIN} data.folds=2 data.fold={fold}", cache).trainer.engine for fold in (0, 1, 0)
    ]
    assert engines[0] is engines[2] is not engines[1]
    assert calls == [96]


def test_a_built_in_model_starts_from_its_seed_however_often_that_comes():
    cache, words = WorkerCache(), "model=mlp model.widths=[4] model.dropout=0.2 seed="
    first, other, again, third = (outcome(built(f"{words}{seed}", cache)) for seed in (1, 2, 2, 1))
    assert first == third != other == again
    assert cache.engines_built == 1


def digest(change):
    keras.backend.clear_session(free_memory=False)
    model = keras.Sequential([keras.Input((2,)), layers.Normalization(), layers.Dense(2)])
    optimizer = keras.optimizers.AdamW()
    change(model, optimizer)
    return (structure := structure_of(model, optimizer)) and structure.digest


CHANGES_OUTSIDE_THE_CONFIG = {
    "adapted": lambda model, _: model.layers[0].adapt(np.eye(2)),
    "frozen variable": lambda model, _: setattr(model.layers[1].bias, "trainable", False),
    "constraint": lambda model, _: setattr(
        model.layers[1].bias, "constraint", keras.constraints.NonNeg()
    ),
    "no decay by name": lambda _, adam: adam.exclude_from_weight_decay(var_names=["bias"]),
    "no decay by variable": lambda model, adam: adam.exclude_from_weight_decay(model.weights[-1:]),
    "activation": lambda model, _: setattr(model.layers[1], "activation", tf.nn.relu),
}


@pytest.mark.parametrize(
    "change", CHANGES_OUTSIDE_THE_CONFIG.values(), ids=CHANGES_OUTSIDE_THE_CONFIG
)
def test_a_structure_holds_what_a_config_leaves_out(change):
    assert digest(change) == digest(change)
    assert digest(change) not in (None, digest(lambda *_: None))


@pytest.mark.parametrize("name", ["call", "activation"])
def test_a_users_function_on_a_stock_layer_has_no_structure(name):
    assert digest(lambda model, _: setattr(model.layers[1], name, lambda x: x)) is None


@pytest.mark.parametrize(
    ("name", "is_seen"), [("calls", True), ("__calls", True), ("__warningregistry__", False)]
)
def test_a_modules_state_is_seen_under_any_name_but_pythons_own(name, is_seen):
    assert (checksum({name: [0]}) != checksum({name: [1]})) == is_seen

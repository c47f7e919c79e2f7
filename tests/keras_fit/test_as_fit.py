"""Metrics, optimizers and callbacks that change the model, each against Keras's own `fit`."""

from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import optimizers

from runner.config.compose import Composer
from runner.config.config import single_run
from runner.config.settings import DiagnosticsSettings
from runner.run.build import build
from runner.run.default_hooks import DefaultHooks
from runner.store.archive import decode, encode
from runner.training.loop import Scheduled, train

EPOCH, EPOCHS = 4, 3
X = np.random.default_rng(0).normal(size=(8 * EPOCH, 3)).astype(np.float32)
Y = (X[:, :1] > 0.8).astype(np.float32)


def data():
    return {
        split: tf.data.Dataset.from_tensor_slices((X, Y)).batch(8) for split in ("train", "val")
    }


class OwnStep(keras.Sequential):
    def train_step(self, batch):
        return super().train_step(batch)


def falling(rate):
    return optimizers.schedules.ExponentialDecay(rate, 4, 0.5)


def multi(scale):
    inner = {".*first/.*": optimizers.Adam(falling(0.02 * scale))}
    default = optimizers.SGD(0.1 * scale, momentum=0.5)
    return optimizers.MultiOptimizer(optimizers.OptimizerMap(default, inner))


OPTIMIZERS = {
    name: lambda scale, kind=kind: kind(0.1 * scale)
    for name, kind in vars(optimizers).items()
    if isinstance(kind, type) and issubclass(kind, keras.Optimizer) and "Optimizer" not in name
} | {
    "multi": multi,
    "scaled": lambda scale: optimizers.LossScaleOptimizer(optimizers.SGD(0.1 * scale)),
    "schedule": lambda scale: optimizers.SGD(falling(0.1 * scale)),
    "function": lambda scale: optimizers.SGD(lambda: 0.1 * scale),
    "average": lambda scale: optimizers.Adam(0.1 * scale, use_ema=True, ema_momentum=0.8),
}


def model(optimizer="Adam", own=False, frozen=False, scale=1.0):
    keras.utils.set_random_seed(0)
    first = keras.layers.Dense(4, "tanh", name="first", trainable=not frozen)
    layers = [keras.Input([3]), first, keras.layers.Dense(1, "sigmoid", name="last")]
    made = (OwnStep if own else keras.Sequential)(layers)
    metrics = [keras.metrics.AUC(name="auc"), keras.metrics.TruePositives(name="found")]
    made.compile(OPTIMIZERS[optimizer](scale), "binary_crossentropy", metrics=metrics)
    return made


def assigning():
    """One kernel is assigned by its layer, and one weight has no gradient."""
    keras.utils.set_random_seed(0)
    normalised = keras.layers.SpectralNormalization(keras.layers.Dense(4))
    made = keras.Sequential([keras.Input([3]), normalised, Shifted(), keras.layers.Dense(1)])
    made.compile(optimizers.AdamW(0.05, weight_decay=0.5), "mse")
    return made


class Shifted(keras.Layer):
    def build(self, shape):
        self.shift = self.add_weight((), "ones")

    def call(self, x):
        return x + keras.ops.stop_gradient(self.shift)


def two_outputs():
    inputs = keras.Input([1])
    made = keras.Model(inputs, {key: keras.layers.Dense(1, name=key)(inputs) for key in "ab"})
    made.compile(optimizers.SGD(1e-9), {"a": "mae", "b": "mae"})
    return made


def wrong_in_a_short_last_batch():
    y = np.eye(25, dtype=np.float32)[:, -1:]
    batches = tf.data.Dataset.from_tensor_slices((0 * y, {"a": y, "b": y})).batch(8)
    return {"train": batches, "val": batches}


def cubed(y_true, y_pred):
    return keras.ops.abs(y_true - y_pred) ** 3


class Staging(keras.callbacks.Callback):
    def __init__(self, change, under_fit=False):
        super().__init__()
        self.change, self.under_fit = change, under_fit

    def on_epoch_begin(self, epoch, logs):
        if epoch == 1:
            self.model.layers[0].trainable = self.change != "freeze"
            if self.change == "compile":
                self.model.compile(optimizers.Adam(falling(0.03)), cubed, metrics=["mae"])
            if self.change == "lambda":
                self.model.compile("sgd", lambda y_true, y_pred: cubed(y_true, y_pred))
            if self.under_fit:
                self.model.make_train_function(force=True)


class Dimmed(keras.Layer):
    factor = 1.0

    def call(self, x, training=False):
        return x * self.factor if training else x


def dimmed():
    keras.utils.set_random_seed(0)
    made = keras.Sequential([keras.Input([3]), Dimmed(), keras.layers.Dense(1, name="last")])
    made.compile("sgd", "mse")
    return made


class Dimming(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs):
        self.model.layers[0].factor = 0.25 + epoch


class Trial:
    """A run in this process, with what it logged and its state after each step."""

    def __init__(self, *words, callback=None, state=None, **arguments):
        own = [f"model._target_={__name__}.model", f"data._target_={__name__}.data"]
        own += [f"model.{name}={value}" for name, value in arguments.items()]
        for name, value in (callback or {"_target_": "keras.callbacks.History"}).items():
            own.append(f"hooks.mine.{name}={value}")
        words = ["model=custom", "data=custom", f"train.epochs={EPOCHS}", *own, *words]
        self.built = built = build(single_run(Composer(), words), is_at_start=True)
        built.trace()
        self.model, self.logged, self.states = built.trainer.engine.model, {}, {}
        self.hooks = hooks = DefaultHooks(built, DiagnosticsSettings.all_off(), may_write=True)
        if state:
            hooks.state.set_state(decode(state, "state"))

        def note(report):
            self.logged[report.step] = report.metrics
            self.states[report.step] = encode(hooks.state.get_state())

        train(built.trainer, built.length, hooks.make_hooks(Scheduled(note, [2])))

    def curve(self, name):
        return [self.logged[step].get(name) for step in self.logged if step % EPOCH == 0]


def fit(twin, *callbacks):
    given = data()
    options = {"epochs": EPOCHS, "verbose": 0, "shuffle": False, "callbacks": callbacks}
    return twin.fit(given["train"], validation_data=given["val"], **options).history


def assert_close(ours, theirs):
    for one, other in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(one, other, rtol=2e-3, atol=1e-5)


def assert_resumes_exactly(whole, *words, **arguments):
    resumed = Trial(*words, state=whole.states[6], **arguments)
    np.testing.assert_equal(resumed.model.get_weights(), whole.model.get_weights())
    for name in ("train/loss", "train/auc", "train/found", "val/loss"):
        assert resumed.curve(name) == whole.curve(name)[1:]
    return resumed.hooks.callbacks.inexact_because


@pytest.mark.slow
@pytest.mark.parametrize("case", ["seed=0", "model.own=true", "train.micro_batches=2"])
def test_metrics_accumulate_over_the_epoch_and_through_a_resume(case):
    ours, theirs = Trial(case), fit(model())
    for name in ("loss", "auc", "found"):
        assert ours.curve(f"train/{name}") == pytest.approx(theirs[name], rel=1e-4)
        assert ours.built.hooks[0].hook.history[name] == ours.curve(f"train/{name}")
    assert not assert_resumes_exactly(ours, case)


def test_each_outputs_loss_is_a_mean_over_the_examples():
    ours = Trial(
        f"model._target_={__name__}.two_outputs",
        f"data._target_={__name__}.wrong_in_a_short_last_batch",
    )
    for name in ("train/a_loss", "val/b_loss"):
        assert ours.curve(name) == pytest.approx([1 / 25] * EPOCHS, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "own"),
    [(name, False) for name in OPTIMIZERS]
    + [("multi", True), ("schedule", True), ("function", True)],
)
def test_every_optimizer_trains_at_the_rate_that_is_set(name, own):
    ours, twin = Trial("optimizer.lr=0.05", optimizer=name, own=own), model(name, own, scale=0.5)
    twin.optimizer.build(twin.trainable_variables)  # Or ScheduleFreeAdamW would start from zeros.
    assert ours.curve("train/loss") == pytest.approx(fit(twin)["loss"], rel=1e-3)
    if name != "average":
        assert_close(ours.model.get_weights(), twin.get_weights())
    if name == "multi":
        assert ours.curve("train/lr") == pytest.approx([0.05] * EPOCHS)
        assert_resumes_exactly(ours, "optimizer.lr=0.05", optimizer=name, own=own)


@pytest.mark.slow
@pytest.mark.parametrize("own", [False, True])
@pytest.mark.parametrize("change", ["freeze", "compile"])
def test_a_callback_changes_the_step(change, own):
    arguments = {"own": own, "frozen": change == "compile"}
    callback = {"_target_": f"{__name__}.Staging", "change": change}
    ours, twin = Trial(callback=callback, **arguments), model(**arguments)
    theirs = fit(twin, Staging(change, under_fit=True))
    assert_close(ours.model.get_weights(), twin.get_weights())
    assert ours.curve("val/loss") == pytest.approx(theirs["val_loss"], rel=1e-3)
    if change == "compile":
        assert ours.curve("train/mae")[1:] == pytest.approx(theirs["mae"], rel=1e-3)
    inexact_because = assert_resumes_exactly(ours, callback=callback, **arguments)
    assert bool(inexact_because) == (change == "compile")


@pytest.mark.slow
def test_the_step_has_the_attributes_that_a_callback_sets_before_it():
    word, callback = f"model._target_={__name__}.dimmed", {"_target_": f"{__name__}.Dimming"}
    ours, twin = Trial(word, callback=callback), dimmed()
    fit(twin, Dimming())
    assert_close(ours.model.get_weights(), twin.get_weights())
    assert not assert_resumes_exactly(ours, word, callback=callback)

    only_bias = Trial(word, "train.trainable=[last/bias]", callback=callback)
    np.testing.assert_equal(only_bias.model.get_weights()[0], dimmed().get_weights()[0])


@pytest.mark.slow
def test_a_weight_that_is_assigned_or_has_no_gradient_is_updated_as_in_keras():
    ours, twin = Trial(f"model._target_={__name__}.assigning"), assigning()
    fit(twin)
    assert_close(ours.model.get_weights(), twin.get_weights())


@pytest.mark.slow
def test_a_resume_says_that_a_callbacks_compile_is_lost():
    callback = {"_target_": f"{__name__}.Staging", "change": "lambda"}
    resumed = Trial(callback=callback, state=Trial(callback=callback).states[6])
    assert "cannot be loaded" in resumed.hooks.callbacks.inexact_because[0]


@pytest.mark.slow
@pytest.mark.parametrize("own", [False, True])
def test_unfreezing_needs_no_compile(own):
    callback = {"_target_": f"{__name__}.Staging", "change": "unfreeze"}
    ours = Trial(callback=callback, frozen=True, own=own)
    assert not np.allclose(ours.model.get_weights()[0], model().get_weights()[0])
    assert not assert_resumes_exactly(ours, callback=callback, frozen=True, own=own)


@pytest.mark.slow
@pytest.mark.parametrize("own", [False, True])
def test_callbacks_see_the_average_that_was_scored(own):
    callback = {"_target_": "keras.callbacks.EarlyStopping", "restore_best_weights": True}
    ours, twin = Trial(callback=callback, optimizer="average", own=own), model("average")
    assert ours.curve("train/loss") == pytest.approx(fit(twin)["loss"], rel=1e-3)
    if own:
        assert_close(ours.hooks.selection.weights, twin.get_weights())
    twin.set_weights(ours.built.hooks[0].hook.best_weights)
    assert twin.evaluate(X, Y, verbose=0)[0] == pytest.approx(min(ours.curve("val/loss")), rel=1e-4)


@pytest.mark.slow
def test_tensorboard_profiles_its_batches(tmp_path):
    board = {"_target_": "keras.callbacks.TensorBoard", "log_dir": tmp_path, "profile_batch": 3}
    Trial(callback=board)
    assert list(tmp_path.rglob("*.xplane.pb"))


@pytest.mark.slow
def test_metrics_accumulate_over_several_devices(project):
    project.write("mine.py", Path(__file__).read_text())
    own = "model._target_=mine.model", "data._target_=mine.data"
    words = "model=custom", "data=custom", *own, f"train.epochs={EPOCHS}", "model.optimizer=multi"
    run, theirs = (
        project.train(*words, "backend=mirrored", "backend.devices=2"),
        fit(model("multi")),
    )
    for name in ("loss", "auc", "found"):
        assert list(dict(run.curve(f"train/{name}")).values()) == pytest.approx(theirs[name], 1e-3)

"""`backend.xla=auto` goes by the traced step, whoever wrote the model."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from runner.config.config import Composer, single_run
from runner.nn.step_cost import measure_step
from runner.run.build import build

pytestmark = pytest.mark.slow

LONG, ROWS = "train.steps=1000000", 16


class Custom(layers.Layer):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.seeds = kind, keras.random.SeedGenerator(0)

    def call(self, x):
        if self.kind == "python":
            return x + tf.reshape(tf.numpy_function(lambda: np.float32(0), [], tf.float32), [])
        if self.kind == "check":
            return tf.debugging.check_numerics(x, "x")
        if self.kind == "gather":
            return x + tf.gather(tf.zeros([9]), tf.argmax(tf.one_hot([9], 10) + 0 * x[0, 0, 0], 1))
        if self.kind == "integer_gather":
            return tf.gather(
                x, tf.gather([1, 0, 0, 1], tf.argmax(x[0, 0])[None])[0] + [0] * 5, axis=1
            )
        if self.kind == "noise":
            return x + tf.random.normal([])
        return keras.random.dropout(x, 0.25, seed=self.seeds)


class Stepping(keras.Sequential):
    def train_step(self, data):
        return super().train_step(data)


def model(kind):
    special = {"convolution": layers.Conv1D(4, 1), "lstm": layers.LSTM(4)}.get(kind, Custom(kind))
    parts = [layers.Embedding(10, 4), special, layers.Flatten(), layers.Dense(1)]
    made = (Stepping if kind == "own_step" else keras.Sequential)(
        [keras.Input([5], dtype="int32"), *parts]
    )
    made.compile("sgd", "mse")
    return made


def data(is_live=False, largest=9):
    x = np.random.default_rng(0).integers(10, size=(2 * ROWS + 3, 5), dtype=np.int32)
    x[-1, 0] = largest
    y = x[:, :1].astype(np.float32) / 10
    train = tf.data.Dataset.from_tensor_slices((x, y)).batch(ROWS) if is_live else (x, y)
    return {"train": train, "val": (x[:4] // 2, y[:4]), "test": (x[4:8] // 2, y[4:8])}


def traced(kind, *words):
    parts = f"model=custom model._target_={__name__}.model model.kind={kind} data=custom "
    parts += f"data._target_={__name__}.data train.batch_size={ROWS}"
    return build(single_run(Composer(), [*parts.split(), *words]), is_at_start=True).trace()


def trained(built, steps=7):
    rates = []
    while built.trainer.step < steps:
        built.trainer.engine.steps_per_second = 1e6
        rates += list(built.trainer.run_steps(steps).lr)
    assert len(rates) == steps
    return np.concatenate(built.trainer.engine.model.get_weights(), axis=None)


@pytest.mark.parametrize(
    ("kind", "words"),
    [("dropout", ()), ("own_step", ()), ("dropout", ("data.is_live=true", "data.live=true"))],
)
def test_a_long_run_is_compiled_and_trains_as_a_short_one(kind, words):
    long, short = traced(kind, LONG, *words), traced(kind, "train.steps=100", *words)
    assert (long.config.settings.pinned.xla, short.config.settings.pinned.xla) == (True, False)
    assert trained(long) == pytest.approx(trained(short), abs=1e-5)


@pytest.mark.parametrize("kind", ["convolution", "check", "noise", "integer_gather"])
def test_what_xla_would_slow_down_or_change_is_not_compiled(kind):
    assert traced(kind, LONG).config.settings.pinned.xla is False


def test_an_op_that_xla_lacks_leaves_the_run_as_it_is_without():
    tried = traced("python", LONG)
    assert tried.config.settings.pinned.xla is False
    assert (trained(tried) == trained(traced("python", LONG, "backend.xla=false"))).all()


@pytest.mark.parametrize(("kind", "largest"), [("dropout", 10), ("own_step", 10), ("gather", 9)])
def test_an_index_out_of_range_is_an_error_under_xla_too(kind, largest):
    built = traced(kind, LONG, f"data.largest={largest}")
    assert built.config.settings.pinned.xla
    with pytest.raises(tf.errors.InvalidArgumentError, match=f"{largest} is not in"):
        trained(built)


def test_stock_masks_are_kept_without_fast_paths():
    built = traced("dropout", "train.steps=1", "backend.fast_paths=false")
    ops = measure_step(built.trainer.trace(), ROWS).ops
    assert any(op.startswith("StatelessRandomUniform") for op in ops)


def test_a_loop_over_time_counts_for_each_of_its_turns():
    cost = measure_step(traced("lstm", "train.steps=1").trainer.trace(), ROWS)
    forward = ROWS * (5 * 2 * 4 * 16 + 4)
    assert cost.multiplications == pytest.approx(3 * forward, rel=0.1)


def test_a_script_pins_each_stage_and_resumes_exactly(project):
    project.write(
        "train.py",
        """
        import keras, numpy as np
        x = np.random.default_rng(0).normal(size=(1001, 3))
        model = keras.Sequential([keras.layers.Dropout(0.2), keras.layers.Dense(1)])
        model.compile("adam", "mse")
        model.fit(x, x[:, 0], batch_size=500, verbose=0)
        model.fit(x, x[:, 0], batch_size=2, epochs=40, verbose=0)
        """,
    )
    whole = project.train("train.py")
    paused = project.train("train.py", "train.stop_at=700")
    project("resume", paused.id)
    assert "XLA" in (whole.path / "run.log").read_text()
    assert paused.result["exact"]
    assert paused.digest == whole.digest

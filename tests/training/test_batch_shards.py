"""A batch is sharded only where the graph shows that its rows do not mix."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from runner.config.config import Composer, single_run
from runner.nn.row_mixing import keeps_rows_apart, with_plain_ops
from runner.run.build import build

KERNEL = np.ones((6, 6), np.float32)


@tf.custom_gradient
def with_unit_gradient(x):
    return tf.identity(x), lambda upstream: upstream / tf.norm(upstream)


def counting(x):
    with tf.init_scope():
        calls = tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=[])
    tf.raw_ops.AssignAddVariableOp(resource=calls, value=1.0)
    return x


APART = {
    "silu": lambda x: keras.activations.silu(x),
    "product": lambda x: tf.nn.gelu(x @ KERNEL),
    "attention": lambda x: tf.nn.softmax(tf.einsum("bid,bjd->bij", x, x)) @ x,
    "normalised": lambda x: x - tf.reduce_mean(x, [1, 2], keepdims=True),
    "slices": lambda x: tf.concat([x[:, 1:], x[..., :1, :]], 1)[:, None],
    "reshaped": lambda x: tf.reshape(tf.reshape(x, [-1, 6]) @ KERNEL, [tf.shape(x)[0], 24]),
    "time_major": lambda x: tf.transpose(x, [1, 0, 2])[-1],
    "token": lambda x: tf.concat([tf.tile(KERNEL[None, :1], [tf.shape(x)[0], 1, 1]), x], 1),
    "scaled_by_width": lambda x: x / tf.cast(tf.shape(x)[-1], tf.float32),
}
MIXED = {
    "in_the_gradient": lambda x: with_unit_gradient(x),
    "filled_with_count": lambda x: x / tf.cast(tf.fill(tf.shape(x), tf.shape(x)[0]), tf.float32),
    "one_draw_for_all": lambda x: x * keras.random.uniform([], seed=1),
    "counting_calls": counting,
    "centred": lambda x: x - tf.reduce_mean(x, 0),
    "pairs": lambda x: tf.reduce_sum(tf.matmul(x[:, 0], x[:, 0], transpose_b=True), 1),
    "summed_pairs": lambda x: tf.einsum("aid,bid->ad", x, x),
    "mixup": lambda x: x + x[::-1],
    "rolled": lambda x: tf.concat([x[1:], x[:1]], 0),
    "reversed": lambda x: tf.reverse(x, [0]),
    "running_sum": lambda x: tf.cumsum(x),
    "softmax_over_rows": lambda x: tf.nn.softmax(x, axis=0),
    "gathered": lambda x: tf.gather(x, tf.zeros_like(x[:, 0, 0], tf.int32)),
    "by_position": lambda x: x[:, 0, 0] * tf.cast(tf.range(tf.shape(x)[0]), tf.float32),
    "by_count": lambda x: x / tf.cast(tf.shape(x)[0], tf.float32),
    "scrambled": lambda x: tf.transpose(tf.reshape(x, [24, -1])),
    "loop_over_rows": lambda x: tf.scan(tf.add, x),
    "in_a_function": lambda x: tf.function(lambda x: x - tf.reduce_max(x), autograph=False)(x),
    "in_a_branch": lambda x: tf.cond(tf.constant(True), lambda: x[::-1], lambda: x),
    "unknown": lambda x: tf.ensure_shape(tf.numpy_function(np.sort, [x], tf.float32), x.shape),
}


@pytest.mark.parametrize("name", APART | MIXED)
def test_the_graph_shows_whether_rows_mix(name):
    function = tf.function((APART | MIXED)[name], autograph=False)
    with with_plain_ops():
        graph = function.get_concrete_function(tf.TensorSpec([None, 4, 6])).graph
    assert keeps_rows_apart(graph.get_operations(), graph.outputs) == (name in APART)
    if name in APART:
        x = np.random.default_rng(0).normal(size=(4, 4, 6)).astype(np.float32)
        parts = np.concatenate([(APART[name])(tf.constant(part)) for part in np.split(x, 2)])
        assert parts == pytest.approx(APART[name](tf.constant(x)).numpy(), abs=1e-5)


class Keeping(layers.Layer):
    def call(self, x):
        self.__dict__["latest"] = x
        return x


class SelfAttention(layers.Layer):
    def build(self, shape):
        self.attention = layers.MultiHeadAttention(2, 2, dropout=0.1)
        self.attention.build(shape, shape)

    def call(self, x):
        return self.attention(x, x)


class DroppingInALoop(layers.Layer):
    """Its loss is the share of elements that three masks all keep."""

    def build(self, shape):
        self.dropout = layers.Dropout(0.5)

    def call(self, x, training=False):
        def turn(count, kept):
            return count + 1, self.dropout(kept, training=training)

        _, kept = tf.while_loop(lambda count, _: count < 3, turn, (0, tf.ones([10_000])))
        self.add_loss(tf.reduce_mean(tf.sign(kept)))
        return x


class Penalised(keras.Sequential):
    def compute_loss(self, *arguments, **options):
        return super().compute_loss(*arguments, **options) + tf.reduce_mean(self.layers[1].latest)


def contrastive(y, outputs):
    return tf.reduce_mean(tf.square(outputs[:, None] - outputs[None])) + tf.reduce_mean(outputs**2)


def model(kind):
    middle = {
        "convolution": [layers.Conv1D(4, 3, padding="same")],
        "lstm": [layers.LSTM(4, return_sequences=True)],
        "attention": [SelfAttention(), layers.Dense(4, "silu"), layers.Dropout(0.1)],
        "gru": [layers.Bidirectional(layers.GRU(2, return_sequences=True, dropout=0.1))],
        "batch_norm": [layers.BatchNormalization()],
        "convolution_and_batch_norm": [
            layers.Reshape([5, 1, 4]),
            layers.Conv2D(4, 3, padding="same", use_bias=False),
            layers.BatchNormalization(),
            layers.Reshape([5, 4]),
        ],
        "activity": [layers.ActivityRegularization(l2=0.1)],
        "kept": [Keeping()],
        "loop": [DroppingInALoop()],
    }.get(kind, [layers.LayerNormalization()])
    embedding = layers.Embedding(10, 4, mask_zero=kind == "masked")
    last = layers.Dense(10, "softmax", kernel_initializer=keras.initializers.RandomNormal(0, 10))
    made = (Penalised if kind == "kept" else keras.Sequential)(
        [keras.Input([5], dtype="int32"), embedding, *middle, last]
    )
    loss = contrastive if kind == "contrastive" else "sparse_categorical_crossentropy"
    made.compile(keras.optimizers.SGD(1e-3, momentum=0.9), loss)
    return made


def data():
    """An epoch ends with a batch of one row."""
    x = np.random.default_rng(0).integers(10, size=(65, 5), dtype=np.int32)
    return {"train": tf.data.Dataset.from_tensor_slices((x, x)).batch(32), "val": (x[:4], x[:4])}


def traced(kind, *words):
    parts = f"model=custom model._target_={__name__}.model model.kind={kind} data=custom "
    parts += f"data._target_={__name__}.data data.live=true backend.xla=false"
    built = build(single_run(Composer(), [*parts.split(), *words]), is_at_start=True)
    engine = built.trainer.engine
    # Whatever this machine's number of cores.
    if "backend.batch_shards=false" not in words:
        vars(engine.step_config)["most_batch_shards"] = 2
    return built.trace()


def trained(built):
    while built.trainer.step < 4:
        built.trainer.run_steps(4)
    state = built.trainer.engine.get_state()
    return np.concatenate([*state["weights"], *state["optimizer"]], axis=None)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "calls"),
    [("lstm", 2), ("masked", 2), ("contrastive", 2), ("convolution_and_batch_norm", 1)],
)
def test_shards_train_as_the_whole_batch_does(kind, calls):
    sharded = traced(kind, "backend.batch_shards=true")
    assert sharded.config.settings.pinned.batch_shards == 2
    assert sharded.trainer.engine.replica.batch_shards == calls
    whole = traced(kind, "backend.batch_shards=false")
    assert trained(sharded) == pytest.approx(trained(whole), rel=1e-4, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["attention", "gru"])
def test_dropout_keeps_rows_apart(kind):
    assert traced(kind, "backend.batch_shards=true").trainer.engine.replica.batch_shards == 2


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["batch_norm", "activity", "kept"])
def test_a_model_that_needs_the_whole_batch_gets_it(kind):
    assert traced(kind, "backend.batch_shards=true").config.settings.pinned.batch_shards == 1


@pytest.mark.slow
@pytest.mark.parametrize(("steps", "shards"), [(10, 1), (100_000, 2)])
def test_auto_shards_a_run_that_is_long_enough(steps, shards):
    built = traced("convolution", f"train.steps={steps}")
    assert built.config.settings.pinned.batch_shards == shards


@pytest.mark.slow
@pytest.mark.parametrize("word", ["backend.batch_shards=true", "backend.xla=true"])
def test_dropout_in_a_loop_draws_a_mask_for_each_turn(word):
    def first_steps():
        trainer = traced("loop", word).trainer
        run, results = trainer.engine.run, []
        trainer.engine.run = lambda *arguments: results.append(run(*arguments)) or results[-1]
        while trainer.step < 2:
            trainer.run_steps(1)
        return [each.values["reg_loss"].item() for each in results]

    kept = first_steps()
    assert kept == pytest.approx([1 / 8, 1 / 8], abs=0.015)
    assert kept[0] != kept[1]
    assert first_steps() == kept

"""Small Keras programs: a function for each model, and one for each data set."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops, optimizers

ROWS, VAL_ROWS = 64, 21


def _splits(*parts):
    val = keras.tree.map_structure(lambda values: values[:VAL_ROWS], parts)
    return {"train": parts, "val": val, "test": val}


def _x():
    return np.random.default_rng(0).random((ROWS, 4), np.float32)


def _ids(*shape):
    return np.random.default_rng(1).integers(1, 9, (ROWS, *shape)).astype("int32")


def numbers():
    return _splits(_x(), 10 * _x()[:, :1] + 3)


def classes():
    return _splits(_x(), _x()[:, :3].argmax(1))


def fractions():
    return _splits(_x(), 0.02 + 0.9 * _x()[:, :1].round() + 0.05 * _x()[:, 1:2])


def soft_labels():
    x, y = _x(), np.eye(3, dtype="float32")[_x()[:, :3].argmax(1)]
    return {"train": (x, 0.8 * y + 0.2 * y[::-1]), "val": (x, y), "test": (x, y)}


def images():
    return _splits(_x().reshape(-1, 2, 2, 1), _x().reshape(-1, 2, 2, 1))


def unlabelled():
    return {split: parts[0] for split, parts in _splits(_x()).items()}


def listings():
    x = {"size": _x(), "town": _ids(1)}
    return _splits(x, {"price": 5 * _x()[:, :1], "kind": _ids() % 3}, _x()[:, 3])


def pairs():
    return _splits((_x(), _x()[::-1]), _x()[:, :3].argmax(1))


def sentences():
    tokens = _ids(5) * (np.arange(5) <= _ids(1) % 5)
    return _splits(tokens.astype("int32"), tokens % 3)


def ragged_sentences():
    tokens = _ids(6)

    def batches():
        for start in range(0, ROWS, 14):
            rows = tokens[start : start + 14, : 2 + start % 5]
            yield rows, rows % 3

    spec = tf.TensorSpec([None, None], tf.int32)
    dataset = tf.data.Dataset.from_generator(batches, output_signature=(spec, spec))
    return {"train": dataset, "val": dataset, "test": dataset}


def _dense(*last):
    return keras.Sequential([keras.Input([4]), layers.Dense(5, "tanh"), *last])


def _compiled(model, *arguments, **options):
    model.compile(*arguments, **options)
    return model


def linear(units=1, activation=None):
    return _dense(layers.Dense(units, activation))


def reshaped_sigmoid():
    return _dense(layers.Dense(1, "sigmoid"), layers.Reshape([1]))


def autoencoder():
    return keras.Sequential([keras.Input([2, 2, 1]), layers.Conv2D(1, 1)])


def siamese():
    inputs, shared = [keras.Input([4]), keras.Input([4])], layers.Dense(3)
    return keras.Model(inputs, layers.Subtract()([*map(shared, inputs)]))


def regressor(width=5):
    head = layers.Dense(1, kernel_regularizer="l2", kernel_constraint="non_neg")
    model = keras.Sequential([keras.Input([4]), layers.Dense(width, "tanh"), head])
    return _compiled(model, optimizers.SGD(0.05, momentum=0.5), "mae", metrics=["mse"])


def classifier():
    metrics = ["accuracy", keras.metrics.SparseTopKCategoricalAccuracy(2, name="top_2")]
    loss = "sparse_categorical_crossentropy"
    return _compiled(linear(3, "softmax"), optimizers.RMSprop(0.01), loss, metrics=metrics)


def scheduled():
    schedule = optimizers.schedules.CosineDecay(0.0, 6, warmup_target=0.1, warmup_steps=2)
    optimizer = optimizers.AdamW(schedule, weight_decay=0.5, global_clipnorm=0.1)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    return _compiled(linear(), optimizer, keras.losses.Huber(reduction="sum"))


def accumulating():
    return _compiled(linear(), optimizers.Adam(0.1, gradient_accumulation_steps=2), "mse")


def averaging():
    return _compiled(linear(), optimizers.SGD(0.01, use_ema=True, ema_momentum=0.9), "mse")


def plain_two_headed():
    size, town = keras.Input([4], name="size"), keras.Input([1], dtype="int32", name="town")
    both = layers.Concatenate()([size, layers.Flatten()(layers.Embedding(9, 2)(town))])
    outputs = {"price": layers.Dense(1)(both), "kind": layers.Dense(3)(both)}
    return keras.Model({"size": size, "town": town}, outputs)


def two_headed():
    return _compiled(
        plain_two_headed(),
        optimizers.Adam(0.05),
        {"price": "mse", "kind": keras.losses.SparseCategoricalCrossentropy(from_logits=True)},
        loss_weights={"price": 0.25, "kind": 2.0},
        metrics={"price": ["mae"]},
        weighted_metrics={"kind": ["accuracy"]},
    )


def tagger():
    tokens = keras.Input([None], dtype="int32")
    tags = layers.Dense(3, "softmax")(layers.Embedding(9, 4, mask_zero=True)(tokens))
    loss = "sparse_categorical_crossentropy"
    return _compiled(keras.Model(tokens, tags), optimizers.Adam(0.05), loss, metrics=["accuracy"])


class Penalty(layers.Layer):
    def call(self, x):
        self.add_loss(ops.mean((x - 3) ** 2))
        return x


def endpoint():
    return _compiled(_dense(Penalty()), optimizers.SGD(0.1))


class OwnLoss(keras.Model):
    def __init__(self):
        super().__init__()
        self.dense, self.spread = layers.Dense(1), keras.metrics.Mean(name="spread")

    def call(self, x):
        return self.dense(x)

    def compute_loss(self, x, y, y_pred, sample_weight=None):
        self.spread.update_state(ops.abs(y_pred))
        return ops.mean(ops.abs(y - y_pred)) + ops.mean(x * y_pred)


def own_loss():
    return _compiled(OwnLoss(), "sgd")


class OwnTest(keras.Sequential):
    def test_step(self, data):
        return super().test_step((data[0], 2 * data[1])) | {"first": ops.mean(data[0][:, 0])}


def own_test():
    return _compiled(OwnTest([keras.Input([4]), layers.Dense(1)]), "sgd", "mae")


def cubed_error(y_true, y_pred, power=3):
    return ops.mean(ops.abs(y_true - y_pred) ** power)

"""Mixup: the pipeline blends two shuffled copies of the data, so the labels are soft."""

import keras
import tensorflow as tf
from keras import layers
from sklearn.datasets import load_digits


def data(alpha=0.2):
    digits = load_digits()
    x, y = (digits.data / 16).astype("float32"), keras.utils.to_categorical(digits.target)
    y = y.astype("float32")

    def shuffled():
        return tf.data.Dataset.from_tensor_slices((x[:1280], y[:1280])).shuffle(1280).batch(64)

    def blend(first, second):
        a, b = tf.unstack(tf.random.gamma((2, tf.shape(first[0])[0], 1), alpha))
        share = tf.math.divide_no_nan(a, a + b)
        return tuple(share * p + (1 - share) * q for p, q in zip(first, second, strict=True))

    return {
        "train": tf.data.Dataset.zip(shuffled(), shuffled()).map(blend),
        "val": (x[1280:1536], y[1280:1536]),
        "test": (x[1536:], y[1536:]),
    }


def model():
    model = keras.Sequential(
        [keras.Input((64,)), layers.Dense(64, "relu"), layers.Dense(10, "softmax")]
    )
    model.compile(
        optimizer=keras.optimizers.SGD(0.2, momentum=0.9, nesterov=True),
        loss=keras.losses.CategoricalCrossentropy(label_smoothing=0.05),
        metrics=["accuracy"],
    )
    return model

"""Reading a strip of two or three handwritten digits, with a CTC loss and no alignment."""

import keras
import numpy as np
from keras import layers
from sklearn.datasets import load_digits


def strips(images, digits, count):
    rng = np.random.default_rng(0)
    columns, labels = np.zeros((count, 24, 8), "float32"), np.zeros((count, 3), "int32")
    for row in range(count):
        chosen = rng.integers(len(images), size=rng.integers(2, 4))
        columns[row, : 8 * len(chosen)] = np.hstack(images[chosen]).T / 16
        labels[row, : len(chosen)] = digits[chosen] + 1  # 0 is both the blank and padding.
    return columns, labels


def data():
    digits = load_digits()
    x, y = digits.images, digits.target
    return {
        "train": strips(x[:1280], y[:1280], 1280),
        "val": strips(x[1280:1536], y[1280:1536], 128),
        "test": strips(x[1536:], y[1536:], 128),
    }


def model(filters=48):
    model = keras.Sequential(
        [
            keras.Input((24, 8)),
            layers.Conv1D(filters, 5, strides=2, padding="same", activation="relu"),
            layers.Conv1D(filters, 3, padding="same", activation="relu"),
            layers.Dense(11),
        ]
    )
    model.compile(keras.optimizers.Adam(1e-2), keras.losses.CTC())
    return model

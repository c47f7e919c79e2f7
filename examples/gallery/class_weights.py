"""A rare class, which `fit` would be told about with `class_weight={0: 1, 1: 9}`."""

import keras
from keras import layers
from sklearn.datasets import make_classification


def data():
    x, y = make_classification(1792, 10, weights=[0.9], random_state=0)
    return {
        "train": (x[:1280], y[:1280]),
        "val": (x[1280:1536], y[1280:1536]),
        "test": (x[1536:], y[1536:]),
    }


def model():
    model = keras.Sequential(
        [keras.Input((10,)), layers.Dense(16, "relu"), layers.Dense(1, "sigmoid")]
    )
    model.compile(
        optimizer=keras.optimizers.Adam(1e-2),
        loss="binary_crossentropy",
        metrics=[
            keras.metrics.Precision(name="precision"),
            keras.metrics.Recall(name="recall"),
            keras.metrics.AUC(name="prc", curve="PR"),
        ],
    )
    return model

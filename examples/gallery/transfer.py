"""Transfer in two phases: train a new head on a frozen base, and then fine-tune everything."""

import keras
from keras import layers
from sklearn.datasets import load_digits


def pretrained_base():
    """A stand-in for a downloaded network. It has seen only the digits 0 to 4."""
    x, y = load_digits(n_class=5, return_X_y=True)
    normalize = layers.BatchNormalization(momentum=0.8)
    base = keras.Sequential(
        [keras.Input((64,)), layers.Dense(32, use_bias=False), normalize, layers.ReLU()],
        name="base",
    )
    whole = keras.Sequential([base, layers.Dense(5, "softmax")])
    whole.compile("adam", "sparse_categorical_crossentropy")
    whole.fit(x / 16, y, epochs=2, verbose=0)
    return base


def data():
    x, y = load_digits(return_X_y=True)
    x, y = x[y >= 5] / 16, y[y >= 5] - 5
    return {
        "train": (x[:640], y[:640]),
        "val": (x[640:768], y[640:768]),
        "test": (x[768:], y[768:]),
    }


def model(fine_tune=False):
    base = pretrained_base()
    base.trainable = fine_tune
    pixels = keras.Input((64,))
    features = base(pixels, training=False)
    model = keras.Model(pixels, layers.Dense(5, "softmax", name="head")(features))
    optimizer = keras.optimizers.Adam(1e-3 if fine_tune else 1e-2)
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model

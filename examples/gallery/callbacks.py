"""A compiled model, to be trained with two of Keras's callbacks and one of one's own."""

import keras
from keras import layers
from sklearn.datasets import load_diabetes


def data():
    x, y = load_diabetes(return_X_y=True)
    x, y = x * 20, y / 100
    return {
        "train": (x[:320], y[:320]),
        "val": (x[320:384], y[320:384]),
        "test": (x[384:], y[384:]),
    }


def model():
    model = keras.Sequential([keras.Input((10,)), layers.Dense(64, "tanh"), layers.Dense(1)])
    model.compile(keras.optimizers.Adam(3e-2), "mse", metrics=["mae"])
    return model


class Gap(keras.callbacks.Callback):
    """Adds to the logs how far the validation loss lies above the training loss."""

    def on_epoch_end(self, epoch, logs=None):
        logs["gap"] = logs["val_loss"] - logs["loss"]

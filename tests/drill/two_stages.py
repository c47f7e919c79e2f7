"""A plain script that trains a head, and then fine-tunes the whole model."""

import os
import random
import signal
from pathlib import Path

import keras
import numpy as np

UNITS = 16


def reach(place):
    """Where a file asks for it, die as if killed from outside."""
    if (request := Path(f"kill {place}")).exists():
        request.unlink()
        os.kill(os.getpid(), signal.SIGKILL)


class Talk(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs):
        print(f"epoch {epoch}: {logs['loss']!r} {logs['val_loss']!r}")
        reach(f"after epoch {epoch}")


x = np.random.normal(size=(200, 8)).astype("float32")
y = (x[:, :4].sum(1) > 0).astype("int32")
base = keras.Sequential([keras.layers.Dense(UNITS, "relu"), keras.layers.BatchNormalization()])
head = [keras.layers.Dropout(0.2), keras.layers.Dense(2, "softmax")]
model = keras.Sequential([keras.Input((8,)), base, *head])
options = {"validation_split": 0.25, "batch_size": 16, "verbose": 0, "callbacks": [Talk()]}

base.trainable = False
model.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy")
print(model.fit(x, y, epochs=3, **options).history, random.random())
reach("between the stages")

base.trainable = True
model.compile(keras.optimizers.SGD(0.01, momentum=0.9), "sparse_categorical_crossentropy")
noisy = x + np.random.normal(scale=0.1, size=x.shape).astype("float32")
print(model.fit(noisy, y, initial_epoch=3, epochs=6, **options).history)
reach("after the stages")
print(model.evaluate(x, y, verbose=0), np.random.random())

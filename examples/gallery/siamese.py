"""A Siamese pair: a list of two inputs, a shared tower, a `Lambda` and a loss of one's own."""

import keras
import numpy as np
from keras import layers, ops
from sklearn.datasets import load_digits


def pairs(x, labels):
    """Each image with another one: of the same digit in half of the pairs."""
    rng = np.random.default_rng(0)
    same = rng.random(len(x)) < 0.5
    partners = [
        rng.choice(np.flatnonzero((labels == label) == is_same))
        for label, is_same in zip(labels, same, strict=True)
    ]
    return [x, x[partners]], same.astype("float32")


def data():
    x, labels = load_digits(return_X_y=True)
    splits = {"train": slice(1280), "val": slice(1280, 1536), "test": slice(1536, None)}
    return {name: pairs(x[rows] / 16, labels[rows]) for name, rows in splits.items()}


def distance(pair):
    return ops.sqrt(ops.sum(ops.square(pair[0] - pair[1]), axis=1, keepdims=True) + 1e-7)


def contrastive_loss(margin):
    def loss(same, distance):
        same, distance = ops.ravel(same), ops.ravel(distance)
        return ops.mean(same * distance**2 + (1 - same) * ops.relu(margin - distance) ** 2)

    return loss


def model(margin=1.0):
    tower = keras.Sequential(
        [keras.Input((64,)), layers.Dense(32, "tanh"), layers.BatchNormalization(), layers.Dense(8)]
    )
    left, right = keras.Input((64,)), keras.Input((64,))
    apart = layers.Lambda(distance, output_shape=(1,))([tower(left), tower(right)])
    model = keras.Model([left, right], apart)
    model.compile(optimizer="rmsprop", loss=contrastive_loss(margin))
    return model

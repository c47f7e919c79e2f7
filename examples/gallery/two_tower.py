"""Two-tower retrieval: named integer inputs, embeddings, and a `compute_loss` with no targets."""

import keras
import numpy as np
from keras import layers, ops


def data(users=100, items=200, clicks=1280):
    rng = np.random.default_rng(0)

    def draw(count):
        # A user clicks only on the items of one of ten genres.
        user = rng.integers(users, size=count)
        return {"user": user, "item": rng.integers(items // 10, size=count) * 10 + user % 10}

    return {"train": draw(clicks), "val": draw(256), "test": draw(256)}


class TwoTowers(keras.Model):
    def __init__(self, users, items, width, **kwargs):
        super().__init__(**kwargs)
        self.user_tower = keras.Sequential([layers.Embedding(users, width), layers.Dense(width)])
        self.item_tower = keras.Sequential([layers.Embedding(items, width), layers.Dense(width)])

    def call(self, inputs):
        return {"user": self.user_tower(inputs["user"]), "item": self.item_tower(inputs["item"])}

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        # The other items of the batch are each user's negatives.
        scores = ops.matmul(y_pred["user"], ops.transpose(y_pred["item"]))
        clicked = ops.arange(ops.shape(scores)[0])
        return ops.mean(ops.sparse_categorical_crossentropy(clicked, scores, from_logits=True))


def model(users=100, items=200, width=16):
    model = TwoTowers(users, items, width)
    model.compile(optimizer=keras.optimizers.Adagrad(0.5))
    return model

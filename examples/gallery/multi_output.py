"""Two named inputs and two named outputs, each with its own loss, weight and metric."""

import keras
import numpy as np
from keras import layers


def houses(count, rng):
    size, district = rng.normal(size=(count, 3)), rng.integers(6, size=(count, 1))
    price = 50 + 10 * size[:, 0] + 3 * district[:, 0] + rng.normal(size=count)
    kind = np.digitize(size[:, 1] + size[:, 2], [-0.6, 0.6])
    return {"size": size, "district": district}, {"price": price, "kind": kind}


def data():
    rng = np.random.default_rng(0)
    return {"train": houses(1280, rng), "val": houses(256, rng), "test": houses(256, rng)}


def model():
    size = keras.Input((3,), name="size")
    district = keras.Input((1,), dtype="int32", name="district")
    x = layers.concatenate([size, layers.Flatten()(layers.Embedding(6, 4)(district))])
    x = layers.Dense(32, "relu", kernel_regularizer=keras.regularizers.L2(1e-4))(x)
    model = keras.Model(
        {"size": size, "district": district},
        {"price": layers.Dense(1, name="price")(x), "kind": layers.Dense(3, name="kind")(x)},
    )
    model.compile(
        optimizer=keras.optimizers.Adam(2e-2, clipnorm=1.0),
        loss={"price": "huber", "kind": keras.losses.SparseCategoricalCrossentropy(True)},
        loss_weights={"price": 0.1, "kind": 1.0},
        metrics={"price": ["mae"], "kind": ["accuracy"]},
    )
    return model

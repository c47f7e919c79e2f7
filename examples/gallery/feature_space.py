"""A table of numbers, integers and strings, which a `FeatureSpace` in the model encodes."""

import keras
import numpy as np
import pandas as pd
import tensorflow as tf
from keras import layers
from keras.utils import FeatureSpace


def customers(count, seed):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "age": rng.uniform(18, 80, count),
            "bill": rng.gamma(4, 15, count),
            "calls": rng.integers(5, size=count),
            "plan": rng.choice(["basic", "family", "unlimited"], count),
        }
    )
    risk = frame.bill / 30 + frame.calls * (frame.plan == "basic") - (frame.age > 50)
    left = (risk + rng.normal(0, 0.3, count) > 2).astype("int64")
    return tf.data.Dataset.from_tensor_slices((dict(frame), left)).batch(64)


def data():
    return {"train": customers(1280, 0), "val": customers(256, 1), "test": customers(256, 2)}


def model():
    space = FeatureSpace(
        features={
            "age": FeatureSpace.float_discretized(num_bins=6),
            "bill": "float_normalized",
            "calls": "integer_categorical",
            "plan": "string_categorical",
        },
        crosses=[("calls", "plan")],
        crossing_dim=32,
    )
    space.adapt(data()["train"].map(lambda features, label: features))
    hidden = layers.Dense(16, "relu")(space.get_encoded_features())
    model = keras.Model(space.get_inputs(), layers.Dense(1, "sigmoid")(hidden))
    model.compile(keras.optimizers.Adam(1e-2), "binary_crossentropy", metrics=["accuracy"])
    return model

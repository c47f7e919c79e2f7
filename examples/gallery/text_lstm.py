"""Raw strings. `TextVectorization` pads each batch to its longest text, and the LSTM is masked."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

FILLER = ["the", "film", "plot", "was", "quite", "really", "and", "its", "cast", "very"]
VERDICTS = [["dull", "awful", "not good"], ["good", "superb", "not dull"]]


def reviews(count, seed):
    rng = np.random.default_rng(seed)
    labels, texts = rng.integers(2, size=count), []
    for label in labels:
        before, after = (rng.choice(FILLER, rng.integers(8)) for _ in range(2))
        texts.append(" ".join([*before, rng.choice(VERDICTS[label]), *after]).capitalize() + "!")
    return tf.data.Dataset.from_tensor_slices((texts, labels)).batch(64)


def data():
    return {"train": reviews(1280, 0), "val": reviews(256, 1), "test": reviews(256, 2)}


def model(width=16):
    vectorize = layers.TextVectorization(max_tokens=100)
    vectorize.adapt(data()["train"].map(lambda text, label: text))
    model = keras.Sequential(
        [
            keras.Input((), dtype="string"),
            vectorize,
            layers.Embedding(vectorize.vocabulary_size(), width, mask_zero=True),
            layers.LSTM(width),
            layers.Dense(1),
        ]
    )
    model.compile(
        optimizer=keras.optimizers.Adam(1e-2),
        loss=keras.losses.BinaryCrossentropy(from_logits=True),
        metrics=[keras.metrics.BinaryAccuracy(name="accuracy", threshold=0.0)],
    )
    return model

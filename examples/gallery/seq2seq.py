"""An encoder and a decoder that learn to sort digits, with a sample weight of 0 on padding."""

import keras
import numpy as np
from keras import layers

START, TOKENS = 10, 11  # 0 is padding.


def pad(sequences):
    return keras.utils.pad_sequences(sequences, 6, padding="post")


def examples(count, rng):
    sources = [rng.integers(1, 10, rng.integers(2, 7)) for _ in range(count)]
    targets = [sorted(source) for source in sources]
    before = [[START, *target[:-1]] for target in targets]
    return (pad(sources), pad(before)), pad(targets), (pad(targets) > 0).astype("float32")


def data():
    rng = np.random.default_rng(0)
    return {"train": examples(1280, rng), "val": examples(256, rng), "test": examples(256, rng)}


def model(width=32):
    source = keras.Input((None,), dtype="int32", name="source")
    before = keras.Input((None,), dtype="int32", name="before")
    embed = layers.Embedding(TOKENS, width, mask_zero=True)
    state = layers.GRU(width)(embed(source))
    decoded = layers.GRU(width, return_sequences=True)(embed(before), initial_state=state)
    model = keras.Model([source, before], layers.Dense(TOKENS, "softmax")(decoded))
    model.compile(
        optimizer=keras.optimizers.RMSprop(1e-2),
        loss="sparse_categorical_crossentropy",
        weighted_metrics=["accuracy"],
    )
    return model

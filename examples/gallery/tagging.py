"""Token tagging. A generator yields sentences, and each batch is padded to its own longest."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

WORDS, TITLE = 30, 1  # 0 is padding.


def sentences(count, seed):
    def generate():
        rng = np.random.default_rng(seed)
        for _ in range(count):
            words = rng.integers(1, WORDS, 3 + rng.poisson(6))
            # The tags are: 0 for any word, 1 for a place, and 2 for the name after a title.
            yield words, np.where(np.r_[False, words[:-1] == TITLE], 2, words > 24)

    sequence = tf.TensorSpec((None,), tf.int32)
    dataset = tf.data.Dataset.from_generator(generate, output_signature=(sequence, sequence))
    return dataset.padded_batch(32)


def data():
    return {"train": sentences(630, 0), "val": sentences(100, 1), "test": sentences(100, 2)}


def model(width=16):
    words = keras.Input((None,), dtype="int32")
    embedded = layers.Embedding(WORDS, width, mask_zero=True)(words)
    context = layers.Bidirectional(layers.LSTM(width, return_sequences=True))(embedded)
    # The embedding's mask reaches the loss through this skip connection.
    model = keras.Model(words, layers.Dense(3)(layers.concatenate([embedded, context])))
    model.compile(
        optimizer=keras.optimizers.Adam(2e-2),
        loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
    )
    return model

"""A built model's digest follows its loaded weights, and not its fresh random ones."""

import keras
import numpy as np
import pandas as pd
from keras import layers

from runner.usercode.fingerprint import Fingerprint


def build(vectors=None):
    words = keras.Input([3], dtype="int32")
    x = layers.Embedding(5, 4, weights=vectors)(words)
    x = layers.MultiHeadAttention(1, 2)(x, x)
    x = layers.LSTM(2)(layers.BatchNormalization()(layers.Conv1D(2, 1)(x)))
    return keras.Model(words, layers.Dense(1)(x))


def test_only_loaded_weights_count():
    ones = np.ones((5, 4), "float32")
    fresh, again, loaded, same, other = (
        Fingerprint(build(vectors)).values for vectors in (None, None, [ones], [ones], [2 * ones])
    )
    assert (fresh, loaded) == (again, same)
    assert len({fresh, loaded, other}) == 3


def test_any_cell_of_a_mixed_table_counts():
    def digest(number, word):
        return Fingerprint(pd.DataFrame({"x": [0.5, number], "y": ["a", word]})).values

    assert digest(1, "b") == digest(1, "b")
    assert len({digest(1, "b"), digest(2, "b"), digest(1, "c")}) == 3

"""Dense, attention, LSTM and convolutional models with dropout, as a user would write them."""

from typing import Any

import keras
import numpy as np
from keras import layers

_FEATURES, _TOKENS, _LENGTH, _WIDTH, _SIDE, _CLASSES = 64, 1000, 32, 32, 28, 10


def data(kind: str) -> dict[str, Any]:
    random = np.random.default_rng(0)
    if kind == "dense":
        x: Any = random.normal(size=(6656, _FEATURES)).astype(np.float32)
        y = x[:, :_CLASSES].argmax(1)
    elif kind == "conv":  # Noise, with one brighter row.
        x = random.normal(size=(6656, _SIDE, _SIDE, 1)).astype(np.float32)
        y = random.integers(_CLASSES, size=len(x))
        x[np.arange(len(x)), 2 * y] += 0.5
    else:
        x = random.integers(_TOKENS, size=(6656, _LENGTH), dtype=np.int32)
        y = x[:, -1] % _CLASSES
    parts = {"train": slice(6400), "val": slice(6400, 6528), "test": slice(6528, None)}
    return {split: (x[rows], y[rows]) for split, rows in parts.items()}


def model(kind: str) -> keras.Model:
    if kind == "dense":
        x = inputs = keras.Input([_FEATURES])
        for width in (256, 128):
            x = layers.Dropout(0.3)(layers.BatchNormalization()(layers.Dense(width, "relu")(x)))
    elif kind == "conv":
        x = inputs = keras.Input([_SIDE, _SIDE, 1])
        for filters in (16, 32):
            x = layers.MaxPooling2D()(layers.Conv2D(filters, 3, activation="relu")(x))
        x = layers.Dropout(0.5)(layers.Flatten()(x))
    else:
        inputs = keras.Input([_LENGTH], dtype="int32")
        x = layers.Embedding(_TOKENS, _WIDTH)(inputs)
        x = layers.LSTM(64, dropout=0.2)(x) if kind == "lstm" else _attend(x)
    made = keras.Model(inputs, layers.Dense(_CLASSES, "softmax")(x))
    made.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    return made


def _attend(x: Any) -> Any:
    attended = layers.MultiHeadAttention(2, _WIDTH // 2, dropout=0.1)(x, x)
    x = layers.LayerNormalization()(x + attended)
    mixed = layers.Dropout(0.1)(layers.Dense(_WIDTH)(layers.Dense(2 * _WIDTH, "relu")(x)))
    return layers.GlobalAveragePooling1D()(layers.LayerNormalization()(x + mixed))

"""Three models on which no rule for speed was tuned, and a text CNN that stands for RMSprop."""

from typing import Any

import keras
import numpy as np
from keras import layers

_ROWS, _TOKENS, _CLASSES = 6656, 5000, 4


def data(kind: str) -> dict[str, Any]:
    random = np.random.default_rng(1)
    if kind == "text_cnn":  # The class is that of the smallest token.
        x: Any = random.integers(_TOKENS, size=(_ROWS, 80), dtype=np.int32)
        y = x.min(1) % _CLASSES
    elif kind == "unet":  # The target is where the noise's neighbours are bright.
        x = random.normal(size=(_ROWS, 16, 16, 2)).astype(np.float32)
        y = (np.roll(x, 1, 1) + np.roll(x, -1, 2) > 0)[..., :1].astype(np.float32)
    elif kind == "gru":
        walks = random.normal(size=(_ROWS, 25, 6)).cumsum(1).astype(np.float32) / 5
        x, y = walks[:, :-1], walks[:, -1, :1]
    else:
        x = y = np.tanh(random.normal(size=(_ROWS, 8)) @ random.normal(size=(8, 120))).astype("f4")
    parts = {"train": slice(6400), "val": slice(6400, 6528), "test": slice(6528, None)}
    return {split: (x[rows], y[rows]) for split, rows in parts.items()}


class Variational(layers.Layer):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.seeds = keras.random.SeedGenerator()

    def call(self, x: Any) -> Any:
        mean, log_variance = keras.ops.split(x, 2, axis=1)
        divergence = keras.ops.exp(log_variance) + mean**2 - 1 - log_variance
        self.add_loss(0.005 * keras.ops.mean(divergence))
        noise = keras.random.normal(keras.ops.shape(mean), seed=self.seeds)
        return mean + keras.ops.exp(log_variance / 2) * noise


def _unet() -> keras.Model:
    def block(x: Any, filters: int) -> Any:
        return layers.GroupNormalization(4)(
            layers.Conv2D(filters, 3, 1, "same", activation="silu")(x)
        )

    wide = block(inputs := keras.Input([16, 16, 2]), 8)
    narrow = block(layers.AveragePooling2D(2)(wide), 16)
    joined = layers.concatenate([wide, layers.Conv2DTranspose(8, 2, 2)(narrow)])
    return keras.Model(inputs, layers.Conv2D(1, 1, activation="sigmoid")(block(joined, 8)))


def model(kind: str) -> keras.Model:
    if kind == "text_cnn":
        parts = [keras.Input([80], dtype="int32"), layers.Embedding(_TOKENS, 32)]
        parts += [layers.Conv1D(64, 5, activation="relu"), layers.GlobalMaxPooling1D()]
        made = keras.Sequential([*parts, layers.Dense(_CLASSES, "softmax")])
        made.compile("rmsprop", "sparse_categorical_crossentropy", metrics=["accuracy"])
    elif kind == "unet":
        made = _unet()
        made.compile(keras.optimizers.SGD(0.1, 0.9), "binary_crossentropy", metrics=["accuracy"])
    elif kind == "gru":
        recurrent = layers.Bidirectional(layers.GRU(32))
        made = keras.Sequential([keras.Input([24, 6]), recurrent, layers.Dense(1)])
        made.compile(keras.optimizers.AdamW(), "huber", metrics=["mae"])
    else:
        encoder = [layers.Dense(96, "gelu"), layers.Dense(24), Variational()]
        decoder = [layers.Dense(96, "gelu"), layers.Dense(120)]
        made = keras.Sequential([keras.Input([120]), *encoder, *decoder])
        made.compile("nadam", "mse")
    return made

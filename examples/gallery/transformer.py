"""A causal transformer on bytes, with custom layers, weight decay and a Keras schedule."""

import keras
import numpy as np
from keras import layers, ops

LENGTH = 16


def data():
    terms = np.random.default_rng(0).integers(9, size=(6000, 2))
    text = "".join(f"{a}+{b}={a + b};" for a, b in terms)
    tokens = np.frombuffer(text.encode(), "uint8")[: 1792 * (LENGTH + 1)].reshape(-1, LENGTH + 1)
    x, y = tokens[:, :-1], tokens[:, 1:]
    return {
        "train": (x[:1280], y[:1280]),
        "val": (x[1280:1536], y[1280:1536]),
        "test": (x[1536:], y[1536:]),
    }


class TokensAndPositions(layers.Layer):
    def __init__(self, width, **kwargs):
        super().__init__(**kwargs)
        self.tokens = layers.Embedding(64, width)
        self.positions = layers.Embedding(LENGTH, width)

    def call(self, tokens):
        return self.tokens(tokens) + self.positions(ops.arange(ops.shape(tokens)[1]))


class Block(layers.Layer):
    def __init__(self, width, heads, **kwargs):
        super().__init__(**kwargs)
        self.attention = layers.MultiHeadAttention(heads, width // heads)
        self.mlp = keras.Sequential([layers.Dense(2 * width, "gelu"), layers.Dense(width)])
        self.norms = [layers.LayerNormalization(), layers.LayerNormalization()]

    def call(self, x):
        x = self.norms[0](x + self.attention(x, x, use_causal_mask=True))
        return self.norms[1](x + self.mlp(x))


def model(width=32, heads=2):
    tokens = keras.Input((LENGTH,), dtype="int32")
    x = Block(width, heads)(TokensAndPositions(width)(tokens))
    model = keras.Model(tokens, layers.Dense(64)(x))
    rate = keras.optimizers.schedules.CosineDecay(0.0, 200, warmup_target=1e-2, warmup_steps=10)
    model.compile(
        optimizer=keras.optimizers.AdamW(rate, weight_decay=0.01),
        loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
    )
    return model

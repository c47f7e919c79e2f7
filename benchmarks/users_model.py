"""The model of the sweeps, as a user would write it: plain Keras, with no mark on it."""

import keras


def mlp(width: int, dropout: float) -> keras.Model:
    return keras.Sequential(
        [
            keras.Input((8, 8, 1)),
            keras.layers.Flatten(),
            keras.layers.Dense(width, activation="relu"),
            *([keras.layers.Dropout(dropout)] if dropout else []),
            keras.layers.Dense(10),
        ]
    )

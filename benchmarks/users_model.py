"""The models of the sweeps, as a user would write them."""

from typing import Any

import keras


class Gated(keras.layers.Layer):  # type: ignore[misc]
    """A dense layer's outputs, each times a sigmoid of itself."""

    def __init__(self, width: int, **options: Any) -> None:
        super().__init__(**options)
        self.dense = keras.layers.Dense(width)

    def build(self, shape: tuple[int | None, ...]) -> None:
        self.dense.build(shape)

    def call(self, inputs: Any) -> Any:
        hidden = self.dense(inputs)
        return hidden * keras.ops.sigmoid(1.7 * hidden)


def mlp(width: int, dropout: float) -> keras.Model:
    return _around(keras.layers.Dense(width, activation="relu"), dropout)


def gated_mlp(width: int, dropout: float) -> keras.Model:
    return _around(Gated(width), dropout)


def _around(hidden: keras.Layer, dropout: float) -> keras.Model:
    return keras.Sequential(
        [
            keras.Input((8, 8, 1)),
            keras.layers.Flatten(),
            hidden,
            *([keras.layers.Dropout(dropout)] if dropout else []),
            keras.layers.Dense(10),
        ]
    )

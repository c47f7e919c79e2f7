"""Forecasting from overlapping windows, split by time, with `Normalization` in the model."""

import keras
import numpy as np
from keras import layers

PAST, AHEAD = 24, 3


def temperatures():
    hours = np.arange(1700)
    noise = np.random.default_rng(0).normal(0, 0.3, len(hours))
    return (12 + 5 * np.sin(hours * np.pi / 12) + 2 * np.sin(hours / 40) + noise)[:, None]


def windows(series, shuffle=False):
    return keras.utils.timeseries_dataset_from_array(
        series[:-AHEAD], series[PAST + AHEAD - 1 :], PAST, batch_size=64, shuffle=shuffle, seed=0
    )


def data():
    series = temperatures()
    return {"train": windows(series[:1306], shuffle=True), "val": windows(series[1306:])}


def model():
    normalize = layers.Normalization()
    normalize.adapt(temperatures()[:1306])
    model = keras.Sequential(
        [
            keras.Input((PAST, 1)),
            normalize,
            layers.Conv1D(8, 5, activation="relu"),
            layers.Flatten(),
            layers.Dense(1),
        ]
    )
    model.compile(keras.optimizers.Adam(1e-2), "mse", metrics=["mae"])
    return model

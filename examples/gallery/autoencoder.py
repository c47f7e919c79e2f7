"""A denoising autoencoder. Its targets are images, and its code has an activity penalty."""

import keras
import numpy as np
from keras import layers
from sklearn.datasets import load_digits


def data(noise=0.2):
    clean = load_digits().images[..., None] / 16
    noisy = np.clip(clean + np.random.default_rng(0).normal(0, noise, clean.shape), 0, 1)
    return {
        "train": (noisy[:1280], clean[:1280]),
        "val": (noisy[1280:1536], clean[1280:1536]),
        "test": (noisy[1536:], clean[1536:]),
    }


def model(filters=8):
    image = keras.Input((8, 8, 1))
    sparse = keras.regularizers.L1(1e-5)
    code = layers.Conv2D(filters, 3, 2, "same", activation="relu", activity_regularizer=sparse)
    x = layers.Conv2DTranspose(filters, 3, 2, "same", activation="relu")(code(image))
    model = keras.Model(image, layers.Conv2D(1, 3, padding="same", activation="sigmoid")(x))
    model.compile(keras.optimizers.Adam(1e-2), "binary_crossentropy", metrics=["mae"])
    return model

"""A live pipeline that decodes PNG files and augments them, and a small convnet for it."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

_FILES = 100


def data(images: int) -> dict[str, tf.data.Dataset]:
    """Decoded, each image takes 12 KB, so a copy of a long pipeline would show in the memory."""
    rng = np.random.default_rng(0)
    labels = np.arange(_FILES) % 10
    pixels = rng.integers(128, size=(_FILES, 36, 36, 3)) + 12 * labels[:, None, None, None]
    files = tf.stack([tf.io.encode_png(image) for image in pixels.astype("uint8")])

    def read(index: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        image = tf.image.random_crop(tf.io.decode_png(files[index % _FILES], 3), (32, 32, 3))
        return tf.cast(tf.image.random_flip_left_right(image), tf.float32), index % 10

    def pipeline(count: int) -> tf.data.Dataset:
        decoded = tf.data.Dataset.range(count).shuffle(1000).map(read, tf.data.AUTOTUNE)
        return decoded.batch(64).prefetch(tf.data.AUTOTUNE)

    return {"train": pipeline(images), "val": pipeline(128)}


def model() -> keras.Model:
    model = keras.Sequential(
        [
            keras.Input((32, 32, 3)),
            layers.Rescaling(1 / 255),
            layers.Conv2D(16, 3, strides=2, activation="relu"),
            layers.Conv2D(32, 3, strides=2, activation="relu"),
            layers.Flatten(),
            layers.Dense(10, "softmax"),
        ]
    )
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model

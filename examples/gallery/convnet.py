"""A convnet on 8-bit images, which a `tf.data` pipeline augments afresh in every epoch."""

import keras
import tensorflow as tf
from keras import layers
from sklearn.datasets import load_digits


def data(batch_size=64, repeats=1):
    digits = load_digits()
    images, labels = (digits.images[..., None] * 15).astype("uint8"), digits.target
    shift = layers.RandomTranslation(0.1, 0.1, fill_mode="constant")

    def augment(images, labels):
        return tf.image.random_brightness(shift(images), 20.0), labels

    def examples(rows):
        return tf.data.Dataset.from_tensor_slices((images[rows], labels[rows]))

    train = examples(slice(1280)).repeat(repeats).shuffle(1280).batch(batch_size)
    return {
        "train": train.map(augment).prefetch(tf.data.AUTOTUNE),
        "val": examples(slice(1280, 1536)).batch(batch_size),
        "test": examples(slice(1536, None)).batch(batch_size),
    }


def model(filters=16):
    model = keras.Sequential(
        [
            keras.Input((8, 8, 1)),
            layers.Rescaling(1 / 255),
            layers.Conv2D(filters, 3, padding="same", activation="relu"),
            layers.MaxPooling2D(),
            layers.Conv2D(2 * filters, 3, padding="same", activation="relu"),
            layers.Flatten(),
            layers.Dropout(0.2),
            layers.Dense(10, activation="softmax"),
        ]
    )
    model.compile(keras.optimizers.Adam(3e-3), "sparse_categorical_crossentropy", metrics=["acc"])
    return model

"""The intent of a bank customer's question, one of 77, from raw text."""

from pathlib import Path

import keras
import pandas as pd
from keras import layers


def questions(folder, part):
    table = pd.read_csv(Path(folder, f"banking77_{part}.csv"))
    # Both files have all the intents, so they are numbered alike, in alphabetical order.
    return table.text.to_numpy(object), pd.factorize(table.category, sort=True)[0]


def data(folder: str):
    """`folder` holds `banking77_train.csv` and `banking77_test.csv`."""
    return questions(folder, "train"), questions(folder, "test")


def model(folder: str, words=8000):
    vectorize = layers.TextVectorization(words, ngrams=2, output_mode="tf_idf")
    vectorize.adapt(questions(folder, "train")[0])
    model = keras.Sequential(
        [
            keras.Input((), dtype="string"),
            vectorize,
            layers.UnitNormalization(),
            layers.Dense(77, "softmax"),
        ]
    )
    model.compile(
        keras.optimizers.Adam(2e-2), "sparse_categorical_crossentropy", metrics=["accuracy"]
    )
    return model

"""Spoken digits from WAV files, through a live pipeline: decode, random shift, spectrogram."""

from pathlib import Path

import keras
import tensorflow as tf
from keras import layers

RATE, SAMPLES, MELS = 8000, 8192, 32


def decode(file, label):
    wave = tf.audio.decode_wav(tf.io.read_file(file), 1, SAMPLES).audio[:, 0]
    return wave / (tf.reduce_max(tf.abs(wave)) + 1e-6), label


def shift(wave, label):
    return tf.roll(wave, tf.random.uniform((), -400, 1600, tf.int32), 0), label


def spectrogram(waves, labels):
    magnitudes = tf.abs(tf.signal.stft(waves, 256, 192))
    mels = magnitudes @ tf.signal.linear_to_mel_weight_matrix(MELS, 129, RATE, 60, 3900)
    return tf.math.log(mels + 1e-2), labels


def data(folder: str):
    """`folder` holds `train/DIGIT/*.wav` and `test/DIGIT/*.wav`."""

    def recordings(files):
        labels = [int(file.parent.name) for file in files]
        return tf.data.Dataset.from_tensor_slices((list(map(str, files)), labels))

    files, test = (sorted(Path(folder, part).glob("*/*.wav")) for part in ("train", "test"))
    val = files[::10]
    train = recordings([file for file in files if file not in val]).shuffle(len(files))
    return {
        "train": train.map(decode).map(shift).batch(32).map(spectrogram).prefetch(2),
        "val": recordings(val).map(decode).batch(32).map(spectrogram),
        "test": recordings(test).map(decode).batch(32).map(spectrogram),
    }


def model(filters=64):
    model = keras.Sequential([keras.Input((None, MELS)), layers.BatchNormalization(momentum=0.9)])
    for stride in (1, 2, 2):
        model.add(layers.Conv1D(filters, 5, stride, "same", use_bias=False))
        model.add(layers.BatchNormalization(momentum=0.9))
        model.add(layers.ReLU())
    model.add(layers.GlobalMaxPooling1D())
    model.add(layers.Dropout(0.2))
    model.add(layers.Dense(10, "softmax"))
    model.compile(
        keras.optimizers.Adam(3e-3), "sparse_categorical_crossentropy", metrics=["accuracy"]
    )
    return model

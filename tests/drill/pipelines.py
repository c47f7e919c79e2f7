"""Live pipelines, written as for `fit`. The drill copies this file into its project."""

import numpy as np
import tensorflow as tf

X = np.random.default_rng(0).normal(size=(72, 4)).astype(np.float32)
Y = (X[:, 0] > X[:, 1]).astype(np.int32)
VAL = X[56:], Y[56:]


def augmented():
    examples = tf.data.Dataset.from_tensor_slices((X[:56], Y[:56])).shuffle(56)
    noisy = examples.map(lambda x, y: (x + tf.random.normal([4], stddev=0.1), y))
    return {"train": noisy.batch(8).prefetch(2), "val": VAL}


def generated():
    def batches():
        for rows in np.random.permutation(56).reshape(-1, 8):
            yield X[rows] + np.random.normal(0, 0.1, (8, 4)).astype(np.float32), Y[rows]

    return {"train": batches(), "val": VAL}

"""Keras programs whose batches are not plain rows: stateful, uneven, ragged or sparse."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from scipy import sparse

ROWS = 3


def compiled(model):
    model.compile(keras.optimizers.SGD(0.1), "mse")
    return model


def seeded(seed):
    return keras.initializers.RandomNormal(stddev=0.4, seed=seed)


def head():
    return layers.Dense(1, kernel_initializer=seeded(1))


def recurrent(kind):
    return kind(4, stateful=True, kernel_initializer=seeded(2), recurrent_initializer=seeded(3))


def stateful(rows=ROWS):
    inputs = keras.Input(batch_shape=(rows, 2, 1))
    return compiled(keras.Sequential([inputs, recurrent(layers.LSTM), head()]))


class Remembering(keras.Model):
    def __init__(self):
        super().__init__()
        self.gru, self.head = recurrent(layers.GRU), head()

    def call(self, x):
        return self.head(self.gru(x))


class RememberingByHand(Remembering):
    def train_step(self, data):
        return super().train_step(data)


def stateful_subclass():
    return compiled(Remembering())


def stateful_own_step():
    return compiled(RememberingByHand())


class Forget(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        self.model.layers[0].reset_state()


def wave():
    values = np.sin(np.arange(60, dtype="float32") / 3)
    return values.reshape(30, 2, 1), np.cos(values[::2, None])


def with_val(x, y):
    return {"train": (x[:24], y[:24]), "val": (x[24:], y[24:])}


def batched(splits, rows=ROWS):
    slices = tf.data.Dataset.from_tensor_slices
    return {name: slices(split).batch(rows) for name, split in splits.items()}


class Batches(keras.utils.PyDataset):
    def __init__(self, dataset):
        super().__init__()
        self.batches = list(dataset)

    def __len__(self):
        return len(self.batches)

    def __getitem__(self, index):
        return self.batches[index]


def wave_arrays():
    return with_val(*wave())


def wave_batches(rows=ROWS):
    return batched(wave_arrays(), rows)


def wave_examples():
    return {name: split.unbatch() for name, split in wave_batches().items()}


def wave_py_dataset():
    return {name: Batches(split) for name, split in wave_batches().items()}


class Smooth(keras.Sequential):
    def train_step(self, batch):
        (known, answers), unknown = batch
        with tf.GradientTape() as tape:
            spread = tf.math.reduce_variance(self(unknown))
            loss = tf.reduce_mean((self(known) - answers) ** 2) + spread
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"loss": loss}


def smooth():
    return compiled(Smooth([keras.Input((3,)), head()]))


def few_and_many():
    x = np.random.default_rng(0).normal(size=(40, 3)).astype("float32")
    few = tf.data.Dataset.from_tensor_slices((x[:8], x[:8, :1])).batch(2)
    return {"train": tf.data.Dataset.zip(few, tf.data.Dataset.from_tensor_slices(x[8:]).batch(8))}


class Bag(keras.Model):
    def __init__(self):
        super().__init__()
        self.table, self.head = self.add_weight(shape=(9, 4), initializer=seeded(4)), head()

    def call(self, ids):
        assert isinstance(ids, tf.RaggedTensor)
        return self.head(tf.reduce_sum(tf.gather(self.table.value, ids), 1))


def bag():
    return compiled(Bag())


def lists():
    draws = np.random.default_rng(0)
    ids = [draws.integers(9, size=index % 5).tolist() for index in range(30)]
    return tf.ragged.constant(ids), draws.normal(size=(30, 1)).astype("float32")


def ragged_arrays():
    return with_val(*lists())


def ragged_batches():
    return batched(ragged_arrays())


def ragged_examples():
    return tf.data.Dataset.from_tensor_slices(lists()).shuffle(30)


def ragged_py_dataset():
    return {name: Batches(split) for name, split in ragged_batches().items()}


class Wide(keras.Model):
    def __init__(self):
        super().__init__()
        self.head = head()

    def call(self, x):
        assert isinstance(x, tf.SparseTensor)
        return self.head(x)


def wide():
    return compiled(Wide())


def declared_sparse(spec):
    return compiled(keras.Sequential([keras.Input(spec.input_shape, sparse=True), head()]))


def matrix():
    x = sparse.random(30, 7, 0.3, "csr", "float32", 0)
    return x, np.asarray(x.sum(1))


def scipy_arrays():
    return with_val(*matrix())


def huge_matrix():
    rows = np.arange(4000)
    x = sparse.csr_matrix((np.ones(4000), (rows, rows % 2 * 150_000)), (4000, 200_000))
    return x, (rows % 2).astype("float32")


def sparse_batches():
    splits = scipy_arrays().items()
    return batched({name: (tf.sparse.from_dense(x.toarray()), y) for name, (x, y) in splits})

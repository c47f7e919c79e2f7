"""RNN state, the faster layers and unpooling."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from models.segnet import pool_with_indices, unpool
from runner.nn.fast_paths import faster_on_cpu
from runner.nn.rnn_state import RnnState


def recurrent():
    inputs = keras.Input([None, 3])
    hidden = keras.layers.GRU(4, return_sequences=True, bias_initializer="random_normal")(inputs)
    return keras.Model(inputs, keras.layers.GRU(2, return_sequences=True)(hidden))


def test_carried_state_joins_two_calls_into_one_and_stays_out_of_others():
    model, inputs = recurrent(), tf.random.normal([2, 6, 3])
    rnn_state, whole, alone = RnnState(model), model(inputs), model(inputs[:, 3:])
    with rnn_state.starting_from(rnn_state.zeros(2)) as reached:
        model(inputs[:, :3])
    with rnn_state.starting_from(reached):
        np.testing.assert_allclose(model(inputs[:, 3:]), whole[:, 3:], atol=1e-6)
    np.testing.assert_array_equal(model(inputs[:, 3:]), alone)
    assert not np.allclose(alone, whole[:, 3:], atol=1e-3)


def normalising():
    norms = [keras.layers.BatchNormalization(center=each, scale=each) for each in (True, False)]
    return keras.Sequential(
        [keras.Input([4, 4, 3]), norms[0], keras.layers.Conv2D(2, 3, activation="tanh"), norms[1]]
    )


def pooling():
    convolution = keras.layers.Conv2D(2, 2, activation="relu")
    return keras.Sequential([keras.Input([5, 5, 3]), convolution, keras.layers.MaxPooling2D()])


@pytest.mark.parametrize(
    ("make", "shape"),
    [(recurrent, [2, 5, 3]), (normalising, [3, 4, 4, 3]), (pooling, [3, 5, 5, 3])],
)
def test_a_faster_layer_gives_what_the_stock_one_does(make, shape):
    model, inputs = make(), tf.random.normal(shape)
    start = model.get_weights()

    def gradients():
        with tf.GradientTape() as tape:
            outputs = model(inputs, training=True)
            loss = tf.reduce_sum(tf.sin(outputs + 1))
        return [outputs, *tape.gradient(loss, model.trainable_weights)]

    def step():
        model.set_weights(start)
        return [*tf.function(gradients, autograph=False)(), *model.get_weights()]

    stock = step()
    with faster_on_cpu(model):
        assert any({"call", "inner_loop"} & vars(each).keys() for each in model.layers)
        faster = step()
    for ours, theirs in zip(faster, stock, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-4)


def test_unpooling_puts_each_value_where_its_first_maximum_was():
    inputs = keras.Input([3, 3, 1])
    model = keras.Model(inputs, unpool(*pool_with_indices(inputs)))
    images = np.array(
        [[[1, 4, 2], [3, 2, 5], [7, 7, -1]], [[2, 2, 3], [2, 2, 3], [1, 6, 9]]], np.float32
    )
    assert np.array(model(images[..., None]))[..., 0].tolist() == [
        [[0, 4, 0], [0, 0, 5], [7, 0, -1]],
        [[2, 0, 3], [0, 0, 0], [0, 6, 9]],
    ]

"""The fused LSTM gives what Keras's loop gives."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from runner.nn.fast_paths import faster_on_cpu

# Padded at the end, at the start, in the middle, not at all, and altogether.
MASK = np.array([[1, 1, 0, 0], [0, 0, 1, 1], [1, 0, 0, 1], [1, 1, 1, 1], [0, 0, 0, 0]], bool)


@pytest.mark.filterwarnings("ignore:Layer .* does not support masking")
@pytest.mark.parametrize(
    ("options", "mask"),
    [
        ({"dropout": 0.5, "go_backwards": True}, None),
        ({"return_sequences": True, "dropout": 0.5}, MASK),
        ({"return_sequences": True, "go_backwards": True, "zero_output_for_mask": True}, MASK),
        ({"use_bias": False}, MASK),
    ],
)
def test_outputs_states_and_gradients_are_those_of_keras(options, mask):
    random = np.random.default_rng(0)
    x, *state = (tf.constant(random.normal(size=s), "float32") for s in [(5, 4, 3), (5, 2), (5, 2)])
    lstm = layers.LSTM(2, return_state=True, seed=1, **options)
    inputs = keras.Input((None, 3))
    model = keras.Model(inputs, lstm(inputs))

    def differentiate(x):
        lstm.cell.seed_generator.state.assign([1, 0])
        with tf.GradientTape() as tape:
            tape.watch([x, *state])
            results = lstm(
                x, state, mask=mask if mask is None else tf.constant(mask), training=True
            )
            loss = sum(tf.reduce_sum(tf.sin(3 * each + at)) for at, each in enumerate(results))
        return *results, *tape.gradient(loss, [x, *state, *lstm.trainable_weights])

    expected = differentiate(x)
    with faster_on_cpu(model):
        traced = tf.function(differentiate, autograph=False).get_concrete_function(
            tf.TensorSpec([None, None, 3])
        )
    assert "BlockLSTM" in {op.type for op in traced.graph.get_operations()}
    for found, wanted in zip(traced(x), expected, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-5)


def test_keras_loop_is_kept_for_a_gradient_of_a_gradient():
    model = keras.Sequential([keras.Input((4, 3)), layers.LSTM(2)])

    def call(x):
        with tf.GradientTape(), tf.GradientTape() as inner:
            inner.watch(x)
            return model(x)

    with faster_on_cpu(model):
        traced = tf.function(call, autograph=False).get_concrete_function(tf.TensorSpec([1, 4, 3]))
    assert "BlockLSTM" not in {op.type for op in traced.graph.get_operations()}

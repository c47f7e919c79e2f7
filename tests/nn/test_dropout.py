"""Hashed dropout masks: their statistics, and where they apply."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from runner.nn import dropout
from runner.nn.dropout import HashedMasks
from runner.utils.randomness import step_keys

MOST_DEVIATIONS = 5.5


def masks(seeds, shape=(64, 64), rate=0.5, *, xla=False, dtype=tf.float32):
    """A flat mask for each seed, true where an element is kept."""

    def draw(seed):
        return tf.nn.experimental.stateless_dropout(tf.ones(shape, dtype), rate, seed) > 0

    def draw_all(seeds):
        return tf.map_fn(draw, seeds, fn_output_signature=tf.bool)

    with HashedMasks(is_on=True).in_place():
        drawn = tf.function(draw_all, jit_compile=xla, autograph=False)(np.int32(seeds))
    return drawn.numpy().reshape(len(seeds), -1)


def standardised(kept, rate):
    return (kept - (1 - rate)) / np.sqrt(rate * (1 - rate))


def assert_standard_normal(values):
    assert np.abs(values).max() < MOST_DEVIATIONS
    assert values.std() == pytest.approx(1, abs=4 / np.sqrt(values.size))


def assert_rows_are_independent(rows):
    products = rows @ rows.T / np.sqrt(rows.shape[1])
    assert_standard_normal(products[np.triu_indices(len(rows), 1)])


FIRST, COUNT = step_keys(0, 0, 1), np.arange(256)[:, None]
SEEDS = {
    "steps": step_keys(0, 0, 256),
    "seeds": np.concatenate([step_keys(seed, 0, 1) for seed in range(256)]),
    "layers and replicas": FIRST + COUNT * [1, 0],
    "draws of one layer": FIRST + COUNT * [0, 1],
    "small numbers": np.concatenate(np.divmod(COUNT, 16), axis=1),
}


@pytest.mark.parametrize("rate", [0.1, 0.5])
@pytest.mark.parametrize("across", SEEDS)
def test_masks_have_the_rate_and_are_independent(across, rate):
    drawn = standardised(masks(SEEDS[across], rate=rate), rate)
    assert abs(drawn.sum()) / np.sqrt(drawn.size) < 4
    for axis in (0, 1):
        assert_standard_normal(drawn.sum(axis) / np.sqrt(drawn.shape[axis]))
    assert_rows_are_independent(drawn)


def test_elements_are_independent():
    drawn = standardised(masks(step_keys(1, 0, 2048), (16, 16)), 0.5)
    assert_rows_are_independent(drawn.T)
    for gap in (1, 2, 16):  # A linear hash would tie the corners of a parallelogram together.
        pairs = drawn[:, gap:] * drawn[:, :-gap]
        assert_standard_normal((pairs[:, 32:] * pairs[:, :-32]).sum(0) / np.sqrt(len(drawn)))


def test_masks_are_the_same_under_xla_and_in_any_precision():
    seeds = SEEDS["steps"][:4]
    assert (masks(seeds) == masks(seeds, xla=True)).all()
    assert (masks(seeds) == masks(seeds, dtype=tf.bfloat16)).all()


@pytest.mark.parametrize("is_on", [True, False])
@pytest.mark.parametrize(
    "call",
    [
        lambda x: layers.Dropout(0.5)(x, training=True),
        lambda x: layers.SpatialDropout1D(0.5)(x, training=True),
        lambda x: layers.MultiHeadAttention(1, 2, dropout=0.5)(x, x, training=True),
        lambda x: layers.LSTM(2, dropout=0.5, recurrent_dropout=0.5)(x, training=True),
        lambda x: keras.random.dropout(x, 0.5, seed=1),
    ],
)
def test_all_of_keras_dropout_is_covered(call, is_on, monkeypatch):
    drawn, draw = [], dropout._random_bits
    monkeypatch.setattr(dropout, "_random_bits", lambda *given: drawn.append(1) or draw(*given))
    with HashedMasks(is_on).in_place():
        call(tf.ones([2, 3, 4]))
    assert bool(drawn) is is_on


def test_kept_values_are_scaled_and_the_noise_shape_is_followed():
    with HashedMasks(is_on=True).in_place():
        values = keras.random.dropout(tf.ones([8, 3, 8]), 0.75, (None, 1, 8), seed=0).numpy()
    assert set(values.flat) == {0, 4}
    assert (values == values[:, :1]).all()

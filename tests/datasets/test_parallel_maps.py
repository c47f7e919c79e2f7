"""A parallel `map` that draws random numbers stays parallel, with fresh and repeatable draws."""

from threading import Barrier

import numpy as np
import tensorflow as tf

from runner.datasets.reseeding import OpSeeds
from runner.datasets.tf_data import DatasetPipeline

COUNT = 500


def pipeline_of(make):
    op_seeds = OpSeeds()
    with op_seeds.seeding(0, is_users=False):
        return DatasetPipeline(make(), op_seeds, COUNT, is_batched=False)


def read(pipeline, seed=0, number=0):
    return np.stack([batch["inputs"] for batch in pipeline.batches(seed, number, COUNT)])


def test_draws_differ_by_op_element_repeat_pass_and_seed_and_are_repeatable():
    def make():
        offsets = tf.constant([0.0, 0, -5, 0, 0])  # The function captures it.

        def draw(_):
            whole = tf.cast(tf.random.uniform([], 5, 15, tf.int32), tf.float32)
            normals = tf.random.normal([]), tf.random.truncated_normal([])
            return tf.add(offsets, [tf.random.uniform([]), tf.random.uniform([]), whole, *normals])

        return tf.data.Dataset.range(COUNT).map(draw, 4).repeat(2)

    pipeline = pipeline_of(make)
    first = read(pipeline)
    np.testing.assert_array_equal(first, read(pipeline_of(make)))
    draws = np.concatenate([first, read(pipeline, number=1), read(pipeline, seed=1)])
    np.testing.assert_allclose(draws.mean((0, 1)), [0.5, 0.5, 4.5, 0, 0], atol=0.2)
    np.testing.assert_allclose(draws.std((0, 1)), [0.289, 0.289, 2.87, 1, 0.88], rtol=0.06)
    series = draws.transpose(0, 2, 1).reshape(-1, COUNT)
    assert np.abs(np.corrcoef(series) - np.eye(len(series))).max() < 0.2


def test_draws_with_one_seed_stay_equal():
    def draw(_):
        return tf.stack([tf.random.uniform([], seed=seed) for seed in (1, 1, None)])

    (draws,) = read(pipeline_of(lambda: tf.data.Dataset.range(COUNT).map(draw, 1)))
    np.testing.assert_array_equal(draws[:, 0], draws[:, 1])
    assert len(set(draws[:, 2]) - set(draws[:, 0])) > 0.99 * COUNT


def test_elements_are_mapped_at_the_same_time():
    both = Barrier(2, timeout=20)

    def draw(_):
        noise = tf.random.uniform([])
        met = tf.numpy_function(lambda _: both.wait(), [noise], tf.int64, stateful=False)
        return tf.reshape(met, [])

    tf.config.experimental.enable_op_determinism()
    assert read(pipeline_of(lambda: tf.data.Dataset.range(4).map(draw, 2))).sum() == 2


def test_two_views_of_one_map_get_the_same_examples_and_other_draws():
    def make():
        examples = tf.data.Dataset.range(COUNT, output_type=tf.float32).shuffle(COUNT, seed=1)
        view = examples.map(lambda number: number + tf.random.uniform([]) / 2, 4)
        return tf.data.Dataset.zip(view, view).map(lambda *views: tf.stack(views))

    first, second = read(pipeline_of(make))[0].T
    np.testing.assert_array_equal(first // 1, second // 1)
    assert abs(np.corrcoef(first % 1, second % 1)[0, 1]) < 0.2

"""Training overlaps reading, and a pipeline is run again unless that cannot change its batches."""

import itertools
import time
from threading import Event

import numpy as np
import tensorflow as tf

from runner.datasets.prefetching import Prefetcher
from runner.datasets.reseeding import OpSeeds
from runner.datasets.tf_data import DatasetPipeline


def test_the_batches_that_are_ready_do_not_wait_for_the_others():
    has_stalled, may_go_on = Event(), Event()

    def batches():
        for number in itertools.count():
            if number == 3:
                has_stalled.set()
                may_go_on.wait(60)
            yield {"inputs": np.array(number)}

    stream = Prefetcher(batches())
    stream.count_ready(10)
    has_stalled.wait(60)
    assert stream.count_ready(10) == 3
    assert stream.take(3)["inputs"].tolist() == [0, 1, 2]
    may_go_on.set()
    assert stream.take(2)["inputs"].tolist() == [3, 4]


def passes_of(dataset):
    pipeline = DatasetPipeline(dataset, OpSeeds(), 2, is_batched=True)
    for number in itertools.count():
        batches = [batch["inputs"] for batch in pipeline.batches(0, number, 2)]
        yield np.concatenate(batches).tolist()
        for batch in batches:
            batch[:] = 0  # As an augmentation may.


def test_a_fixed_pipeline_is_run_once_and_keeps_its_values(capfd):
    def shout(x):
        tf.print("decoded")
        return x + 1

    passes = passes_of(tf.data.Dataset.range(3).map(shout).batch(2))
    assert list(itertools.islice(passes, 3)) == [[1, 2, 3]] * 3
    assert capfd.readouterr().err.count("decoded") == 3


def test_a_file_is_read_again_in_each_pass(tmp_path):
    path = tmp_path / "lines.txt"
    path.write_text("a\nb\n")
    passes = passes_of(tf.data.TextLineDataset(str(path)).batch(2))
    assert next(passes) == [b"a", b"b"]
    path.write_text("c\nd\n")
    assert next(passes) == [b"c", b"d"]


def test_short_passes_that_share_an_iterator_are_the_same_in_any_order_of_reading():
    def read(numbers):
        dataset = tf.data.Dataset.range(199).shuffle(199, seed=1).batch(2)  # Four share one.
        pipeline = DatasetPipeline(dataset, OpSeeds(), 2, is_batched=True)
        passes = ([batch["inputs"] for batch in pipeline.batches(0, n, 2)] for n in numbers)
        return [tuple(np.concatenate(batches)) for batches in passes]

    in_turn, order = read(range(6)), [2, 5, 3, 4, 1]
    assert read(order) == [in_turn[number] for number in order]
    assert len(set(in_turn)) == 6
    assert all(sorted(each) == list(range(199)) for each in in_turn)


def test_a_pass_that_is_cut_short_does_not_depend_on_how_far_the_last_was_read_ahead():
    dataset = tf.data.Dataset.range(8).shuffle(8, seed=1).repeat().batch(4).prefetch(2000).take(2)

    def second_pass(pause):
        pipeline = DatasetPipeline(dataset, OpSeeds(), 4, is_batched=True)
        for _ in pipeline.batches(0, 0, 4):
            time.sleep(pause)
        return [batch["inputs"].tolist() for batch in pipeline.batches(0, 1, 4)]

    assert second_pass(0) == second_pass(0.05)

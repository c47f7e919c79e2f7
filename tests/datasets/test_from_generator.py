"""The faster reading of `Dataset.from_generator` gives what TensorFlow's own does."""

from collections import namedtuple

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.data.util import nest

from runner.datasets.reseeding import DatasetGraph, OpSeeds

Pair = namedtuple("Pair", "x y")
ROW, LABEL = tf.TensorSpec([None, 2]), tf.TensorSpec([], tf.int32)
TEXT = tf.TensorSpec(None, tf.string)


def both_ways(signature, elements):
    dataset = tf.data.Dataset.from_generator(lambda: elements, output_signature=signature)
    graph = DatasetGraph(dataset, OpSeeds())
    return dataset, lambda: graph.iterator(0)


def as_lists(elements):
    return [tf.nest.map_structure(lambda x: np.asarray(x).tolist(), each) for each in elements]


@pytest.mark.parametrize(
    ("signature", "elements", "is_fast"),
    [
        ((ROW, LABEL), [(np.ones((3, 2)), 1), ([[0.1, 2]], 2.7)], True),
        (
            ({"b": TEXT, "a": LABEL}, ROW),
            [({"a": True, "b": ["é", "x\0"]}, tf.ones([1, 2]))] * 2,
            True,
        ),
        (ROW, [[[1, 2], [3, 4]]], True),
        (Pair(LABEL, LABEL), [Pair(1, 2), Pair(3, 4)], False),
    ],
)
def test_the_elements_are_those_of_tensorflow(signature, elements, is_fast, monkeypatch):
    dataset, ours = both_ways(signature, elements)
    expected = as_lists(dataset)
    if is_fast:
        monkeypatch.setattr(nest, "flatten_up_to", None)
    assert as_lists(ours()) == expected


@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        ((np.ones((1, 3)), 1), r"element of shape \(1, 3\)"),
        ((np.ones(2), 1), r"element of shape \(2,\)"),
        ((np.ones((1, 2)), "one"), "could not be converted"),
        ((np.ones((1, 2)), 1, 1), "expected structure"),
        ([np.ones((1, 2)), 1], "expected structure"),
    ],
)
def test_a_wrong_element_gets_tensorflows_error(wrong, words):
    _, ours = both_ways((ROW, LABEL), [(np.ones((1, 2)), 0), wrong])
    with pytest.raises(tf.errors.InvalidArgumentError, match=words):
        list(ours())

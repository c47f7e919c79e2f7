import numpy as np
import pytest
import tensorflow as tf

from runner.core.spec import Field
from runner.errors import ConfigError, DataError
from runner.training.feed import Feed
from runner.training.interface import StepInputs


class Summing:
    """A feed whose step adds up its batch and its rate, and notes the shapes of each trace."""

    def __init__(self, **options):
        self.traces = []
        self.feed = Feed(self._steps, steps_per_call=4, **options)

    def _steps(self, steps):
        def total(index):
            batch, step_inputs = steps.at(index)
            values = batch["inputs"]
            self.traces.append(tuple(values.shape))
            if values.dtype == tf.string:
                values = tf.strings.length(values)
            last_column = tf.cast(values[:, -1], tf.float32)
            return tf.reduce_sum(last_column) + step_inputs.lr

        return tf.map_fn(total, tf.range(steps.count), fn_output_signature=tf.float32)

    def __call__(self, inputs, name="inputs"):
        rates = np.arange(len(inputs), dtype=np.float32) / 2
        step_inputs = StepInputs(rates, rates, rates, rates, np.zeros((len(inputs), 2), np.int64))
        return self.feed({name: inputs}, step_inputs).numpy().tolist()


def counting(*shape, dtype=np.float32):
    return np.arange(np.prod(shape)).reshape(shape).astype(dtype)


def test_stacked_batches_share_one_static_trace_whatever_their_count():
    summing = Summing()
    assert summing(counting(2, 2, 2)) == [4, 12.5]
    assert summing(counting(1, 2, 2)) == [4]
    assert summing.traces == [(2, 2)]


def test_batches_of_many_shapes_share_one_trace():
    summing = Summing()
    summing.feed.expect({"inputs": Field((None,), "float32")})
    assert summing([counting(2, 3)]) == [7]
    assert summing([counting(1, 5), counting(3, 2), counting(2, 1)]) == [4, 9.5, 2]
    assert summing.traces == [(None, None)]


def test_strings_are_fed_stacked_and_in_lists():
    words = np.array([[b"a", b"four"], [b"", b"\xff\x00"]], object)
    assert Summing()(np.stack([words, words])) == [6, 6.5]
    assert Summing()([words, words[:1]]) == [6, 4.5]


def test_a_later_batch_of_another_shape_gets_a_graph_that_fits():
    summing = Summing()
    summing(counting(1, 2, 2))
    assert [summing(counting(1, 1, width)) for width in (3, 4, 5)] == [[2], [3], [4]]
    assert summing.traces == [(2, 2), (None, None)]


@pytest.mark.parametrize(
    ("later", "name", "message"),
    [
        (counting(1, 2, 2, dtype=np.int32), "inputs", "inputs was float32 .* and is int32"),
        ([counting(2, 2), counting(2, 2, 1)], "inputs", r"of shape \(2, 2, 1\) in a later one"),
        (counting(1, 2, 2), "inputs/title", "a later one has inputs/title"),
    ],
)
def test_a_later_batch_of_another_kind_is_refused(later, name, message):
    summing = Summing()
    summing(counting(1, 2, 2))
    with pytest.raises(DataError, match=message):
        summing(later, name)


def test_xla_is_refused_for_shapes_that_vary():
    with pytest.raises(ConfigError, match=r"backend\.xla=false"):
        Summing(xla=True)([counting(2, 2)])

"""Variables that a step uses and that are not among the model's weights."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from runner.errors import WeightsError
from runner.store.archive import decode, encode
from runner.training.captured import CapturedVariables, variables_of
from tests.training.test_engine import everything, make_engine, run


class Annealed(keras.Layer):
    def __init__(self):
        super().__init__()
        self.calls, self.scale = tf.Variable(0.0), tf.Variable(1.0)
        self.frozen = tf.Variable(2.0)

    def call(self, x):
        return x * self.scale * self.frozen / self.calls.assign_add(1.0)

    def compute_output_shape(self, shape):
        return shape


def test_they_survive_a_checkpoint_and_go_back_to_their_first_values():
    whole, resumed = (make_engine(lambda: [Annealed()]) for _ in range(2))
    first = whole.get_state()
    run(whole, stop=3)
    whole.model.layers[1].scale.assign(0.5)
    state = decode(encode(whole.get_state()), "state")
    assert sorted(map(float, state["captured"].values())) == [0.5, 3]
    run(resumed, stop=1)
    resumed.set_state(state)
    for engine in (whole, resumed):
        run(engine, start=3)
    np.testing.assert_equal(everything(resumed), everything(whole))
    whole.set_state(first)
    layer = whole.model.layers[1]
    assert (float(layer.calls), float(layer.scale)) == (0, 1)


def test_their_order_is_that_of_first_use():
    variables = [tf.Variable(float(index)) for index in range(20)]
    graph = tf.function(lambda: tf.add_n(variables[::-1]), autograph=False).get_concrete_function()
    assert list(map(float, variables_of(graph))) == list(range(19, -1, -1))


def test_a_stored_variable_that_the_step_lacks_is_refused():
    with pytest.raises(WeightsError, match="no longer uses"):
        CapturedVariables().set_state({"1": np.ones(())})


@pytest.mark.parametrize("parts", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_variable_that_no_layer_holds_keeps_what_the_step_assigns(parts):
    calls = keras.Variable(0.0)

    def counted(x):
        calls.assign_add(1.0)
        return x

    engine = make_engine(lambda: [keras.layers.Lambda(counted, (5,))], micro_batches=parts)
    run(engine, stop=3)
    state = engine.get_state()
    assert float(calls) == 3 * parts
    engine.set_state(state | {"captured": {}})
    assert float(calls) == 0
    engine.set_state(state)
    assert float(calls) == 3 * parts

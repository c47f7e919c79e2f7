"""What happens when Keras or TensorFlow renames a private name: a fallback, or a clear error."""

import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.eager.polymorphic_function import attributes

from runner.core.spec import Spec
from runner.errors import ConfigError
from runner.nn import internals, keras_internals, tensorflow_internals
from runner.nn.fast_paths import convolving_in_shards, faster_updates
from runner.nn.flops import flops
from runner.nn.graphs import Graph
from runner.nn.rnn_state import RnnState

ONES = np.ones((2, 3), np.float32)


@pytest.fixture(autouse=True)
def warnings(monkeypatch):
    """The warnings given, with every probe run afresh."""
    cached = (
        internals.warn_of_fallback,
        keras_internals._caches_logits,
        tensorflow_internals._eager_tensor,
        tensorflow_internals.can_detach,
    )
    monkeypatch.setattr(internals, "warn", (given := []).append)
    for function in cached:
        function.cache_clear()
    yield given
    for function in cached:
        function.cache_clear()


@pytest.fixture
def hide(monkeypatch):
    """Hide a name from trialrun, but not from the library itself, as a rename would."""
    hidden, find = set(), internals.find

    def renamed(name, owner=None):
        return find(f"{name}_gone" if name.rpartition(":")[2] in hidden else name, owner)

    for module in (internals, keras_internals, tensorflow_internals):
        monkeypatch.setattr(module, "find", renamed)
    return hidden.add


def dense():
    return keras.Model(inputs := keras.Input((3,)), keras.layers.Dense(2)(inputs))


def call_with_state():
    model = keras.Sequential([keras.Input((2, 3)), keras.layers.GRU(2)])
    state = RnnState(model)
    with state.starting_from(state.zeros(1)):
        model(ONES[None])


REQUIRED = {
    "_flatten_layers": (keras, lambda: list(keras_internals.all_layers(dense()))),
    "_trainable_variables": (keras, lambda: keras_internals.own_variables(dense())),
    "global_seed_generator": (keras, lambda: keras_internals.seed_states(dense())),
    "_nodes_by_depth": (keras, lambda: list(keras_internals.graph_calls(dense()))),
    "output_tensors": (keras, lambda: list(keras_internals.graph_calls(dense()))),
    "inner_loop": (keras, call_with_state),
    "_inputs": (tf, lambda: tensorflow_internals.has_batch_step(tf.data.Dataset.range(2))),
    "expand_hostlist": (tf, lambda: tensorflow_internals.slurm_tasks_by_host("a", "1")),
}


@pytest.mark.parametrize("name", REQUIRED)
def test_a_required_name_that_is_gone_is_an_error_with_the_version(hide, name):
    library, use = REQUIRED[name]
    use()
    hide(name)
    with pytest.raises(ConfigError, match=f"{name}.* {library.__version__} .*Install"):
        use()


def test_determinism_is_not_silently_left_on(hide):
    hide("disable_op_determinism")
    with pytest.raises(ConfigError, match="disable_op_determinism"):
        tensorflow_internals.disable_op_determinism()


def test_an_rnn_that_bypasses_its_loop_does_not_silently_lose_its_state(monkeypatch):
    layer = keras.layers.GRU(2)
    monkeypatch.setattr(keras.layers.RNN, "call", lambda self, inputs: self.other_loop(inputs))
    with pytest.raises(ConfigError, match="inner_loop"):
        keras_internals.wrapping_rnn_loop(layer, print)


def test_an_unknown_function_attribute_is_an_error(monkeypatch):
    assert tensorflow_internals.never_inlined(tf.negative)(tf.constant(1)) == -1
    monkeypatch.setattr(attributes, "POLYMORPHIC_FUNCTION_ALLOWLIST", frozenset())
    with pytest.raises(ConfigError, match="_noinline"):
        tensorflow_internals.never_inlined(tf.negative)


@pytest.mark.parametrize("name", ["_inference_function", "EagerTensor", None])
def test_a_graph_falls_back_on_the_public_call(hide, warnings, name):
    hide(name)
    graph = Graph(lambda given: given["a"] - 3 * given["b"])
    assert graph({"a": ONES, "b": 2 * ONES}).numpy().tolist() == (-5 * ONES).tolist()
    assert len(warnings) == (1 if name else 0)


def test_a_stock_graph_does_not_even_probe(monkeypatch):
    monkeypatch.setattr(tensorflow_internals, "find", None)
    assert Graph(lambda given: -given["a"], fast_paths=False)({"a": ONES}).numpy().sum() == -6


@pytest.mark.parametrize("name", ["_momentums", "_get_variable_index", "update_step", None])
def test_adam_falls_back_on_the_stock_update(hide, warnings, name):
    hide(name)
    stock, fused = (keras.Variable(ONES) for _ in range(2))
    keras.optimizers.Adam(0.1).apply([tf.constant(ONES)], [stock])
    with faster_updates(adam := keras.optimizers.Adam(0.1)):
        adam.apply([tf.constant(ONES)], [fused])
    np.testing.assert_allclose(fused.numpy(), stock.numpy(), rtol=1e-5)
    assert len(warnings) == (1 if name else 0)


def test_a_convolution_that_cannot_be_sharded_stays_whole(hide, warnings):
    hide("convolution_op")
    model = keras.Sequential([keras.Input((3, 3, 1)), keras.layers.Conv2D(1, 2)])
    with convolving_in_shards(model, 2):
        assert model(np.ones((3, 3, 3, 1))).shape == (3, 2, 2, 1)  # Three rows would not split.
    assert "Conv2D.convolution_op" in warnings[0]


def test_flops_are_traced_when_the_graph_cannot_be_read(hide):
    hide("_inbound_nodes")
    assert flops(dense(), Spec(input_shape=(3,), outputs=2)) == 12


def test_losing_the_cached_logits_is_reported(hide, warnings):
    logits = tf.constant(ONES)
    assert keras_internals.cached_logits(keras.activations.softmax(logits)) is logits
    assert (keras_internals.cached_logits(logits), warnings) == (None, [])
    hide("_keras_logits")
    keras_internals._caches_logits.cache_clear()
    assert keras_internals.cached_logits(keras.activations.softmax(logits)) is None
    assert keras.__version__ in warnings[0]


def test_kernels_are_kept_only_if_random_ops_can_be_counted(hide, warnings):
    hide("get_seed")
    assert tensorflow_internals.RandomOps.watch() is None
    assert tf.__version__ in warnings[0]


def test_an_operation_class_that_has_moved_is_left_out(monkeypatch):
    monkeypatch.setitem(sys.modules, "keras.src.ops.nn", None)
    (found,) = keras_internals.operation_classes("nn:Relu", "numpy:Add")
    assert found.__name__ == "Add"

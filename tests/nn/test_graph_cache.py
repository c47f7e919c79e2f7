"""Which graphs share a compiled function, and that a shared one computes what a new one would."""

import gc
import weakref

import numpy as np
import pytest
import tensorflow as tf

from runner.nn import graph_cache
from runner.nn.graphs import Graph

X = {"x": np.array([1, 2], np.float32)}


@pytest.fixture(autouse=True)
def kept(monkeypatch):
    monkeypatch.setattr(graph_cache, "_kept", kept := {})
    return kept


def call(function):
    return Graph(lambda given: function(given["x"]))(X).numpy().tolist()


def with_variable(n):
    variable = tf.Variable(float(n), name=f"v{n}")
    return lambda x: tf.multiply(x, variable.assign_add(1.0) - 1, name=f"times{n}")


def with_table(n):
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer([1, 2], [n, 2 * n]), 0)
    return lambda x: table.lookup(tf.cast(x, tf.int32))


def with_tensor(size, n):
    tensor = tf.fill([size], float(n))
    return lambda x: x * tensor[0]


def with_shape(n):
    shape = tf.constant([n])
    return lambda x: x * tf.ones(shape).shape[0]


def in_a_loop(n):
    def body(index, x):
        return index + 1, tf.cond(index < 1, lambda: x * n, lambda: x)

    return lambda x: tf.while_loop(lambda index, _: index < 2, body, (0, x))[1]


def in_python(n, *, stateful):
    return lambda x: tf.numpy_function(lambda x: x * n, [x], tf.float32, stateful=stateful)


TIMES = {
    "variable": (with_variable, 1),
    "table": (with_table, 1),
    "large tensor": (lambda n: with_tensor(1000, n), 1),
    "small tensor": (lambda n: with_tensor(2, n), 1),
    "captured shape": (with_shape, 2),
    "constant": (lambda n: lambda x: x * n, 2),
    "attribute": (lambda n: lambda x: -tf.nn.leaky_relu(-x, float(n)), 2),
    "branch in a loop": (in_a_loop, 2),
    "inner function": (lambda n: tf.function(lambda x: x * n, autograph=False), 2),
    "Python": (lambda n: in_python(n, stateful=True), 0),
    "stateless Python": (lambda n: in_python(n, stateful=False), 0),
}


@pytest.mark.parametrize(("make", "functions"), TIMES.values(), ids=TIMES)
def test_each_graph_computes_with_its_own_numbers(make, functions, kept):
    for n in (3, 5, 3):
        assert call(make(n)) == [n, 2 * n]
    assert len(kept) == functions


def test_wiring_tells_graphs_apart():
    def subtract(order):
        return lambda x: tf.subtract(*[x * x, x + x][::order])

    assert (call(subtract(1)), call(subtract(-1))) == ([-1, 0], [1, 0])


def test_a_random_kernel_does_not_go_on_from_an_earlier_graphs_draws(kept):
    assert call(lambda x: tf.random.normal([2], seed=1))
    assert not kept


def test_a_variable_that_the_graph_names_itself_is_not_shared(kept):
    def read(x):
        handle = tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=[2], shared_name="test_named")
        tf.raw_ops.AssignVariableOp(resource=handle, value=x)
        return tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.float32)

    assert (call(read), kept) == ([1, 2], {})


def test_a_kept_function_holds_no_variable_and_only_so_many_are_kept(kept, monkeypatch):
    monkeypatch.setattr(graph_cache, "_MOST_FUNCTIONS", 2)
    variable = tf.Variable(3.0)
    handle = weakref.ref(variable.handle)

    def times(by):
        return lambda x: tf.cond(x[0] > 0, lambda: x * by, lambda: x)

    call(times(variable))
    del variable
    gc.collect()
    assert handle() is None
    assert (call(times(tf.Variable(5.0))), len(kept)) == ([5, 10], 1)
    for n in (1.0, 2.0):
        call(times(n))
    assert len(kept) == 2

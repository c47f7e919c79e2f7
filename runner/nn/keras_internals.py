"""Every use of Keras's private API. Each falls back on the public one, or raises a clear error."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import keras
import tensorflow as tf

from runner.nn.internals import find, overriding, require, unsupported, warn_of_fallback

_SLOWER = "its stock code runs instead, which is slower and rounds differently"


def all_layers(model: keras.Layer) -> Iterator[keras.Layer]:
    """The layers inside a model or a layer, at any depth. Checkpoints depend on their order."""
    yield from require(keras, "_flatten_layers", model)(include_self=False)


def own_variables(layer: keras.Layer) -> list[keras.Variable]:
    """A layer's variables without those of its inner layers, in the order that Keras saves them."""
    names = "_trainable_variables", "_non_trainable_variables"
    return [variable for name in names for variable in require(keras, name, layer)]


def seed_states(model: keras.Model) -> list[keras.Variable]:
    """The random state of the model's layers, then the global one of `keras.random`."""
    shared = require(keras, "keras.src.random.seed_generator:global_seed_generator")().state
    return [*(variable for variable in model.variables if variable.name == shared.name), shared]


def graph_calls(model: keras.Model) -> Iterator[tuple[keras.Operation, Any, Any]]:
    """Each operation of a functional model with its input and output tensors, in running order."""
    fields = "is_input", "operation", "input_tensors", "output_tensors"
    for _, nodes in sorted(require(keras, "_nodes_by_depth", model).items(), reverse=True):
        for node in nodes:
            is_input, operation, inputs, outputs = (require(keras, name, node) for name in fields)
            if not is_input:
                yield operation, inputs, outputs


def is_called_once(layer: keras.Layer) -> bool:
    """Whether the layer is known to have just one place in a graph."""
    return len(find("_inbound_nodes", layer) or ()) == 1


def operation_classes(*names: str) -> tuple[type, ...]:
    """The classes behind `x + y` and `keras.ops`, less any that have moved."""
    return tuple(filter(None, (find(f"keras.src.ops.{name}") for name in names)))


def cached_logits(outputs: tf.Tensor) -> tf.Tensor | None:
    """The input of the softmax or sigmoid that made `outputs`, which Keras keeps beside them."""
    if (logits := find("_keras_logits", outputs)) is None and not _caches_logits():
        warn_of_fallback(keras, "_keras_logits", "the loss uses probabilities, which can saturate")
    return logits


@cache
def _caches_logits() -> bool:
    with tf.Graph().as_default():
        return find("_keras_logits", keras.activations.sigmoid(tf.zeros([1]))) is not None


def adam_moments(adam: keras.Optimizer, variable: Any) -> tuple[Any, Any] | None:
    """A variable's first and second moments, or None if they cannot be found."""
    names = "_get_variable_index", "_momentums", "_velocities"
    index_of, first, second = (find(name, adam) for name in names)
    if not (index_of and first and second):
        warn_of_fallback(keras, "Adam's slots", _SLOWER)
        return None
    return first[index_of(variable)], second[index_of(variable)]


def speeding_up(
    owner: object, method: str, function: Callable[..., Any]
) -> AbstractContextManager[None]:
    """Override a method with a faster equivalent, if Keras still has that method."""
    if find(method, owner):
        return overriding(owner, method, function)
    warn_of_fallback(keras, f"{type(owner).__name__}.{method}", _SLOWER)
    return nullcontext()


def wrapping_rnn_loop(
    layer: keras.Layer, function: Callable[..., Any]
) -> AbstractContextManager[None]:
    """Override an RNN's loop over time. If Keras bypassed it, state would be lost silently."""
    is_used = "inner_loop" in inspect.unwrap(keras.layers.RNN.call).__code__.co_names
    if not (is_used and find("inner_loop", layer)):
        raise unsupported(keras, "RNN.inner_loop")
    return overriding(layer, "inner_loop", function)

"""The private places at which Keras and TensorFlow take their seeds."""

import random
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import keras
import numpy as np
import tensorflow as tf

from runner.nn.internals import overriding, require, swapping

RANDOM_OPS = require(tf, "tensorflow.python.ops.random_ops").__name__
_SEEDS = "tensorflow.python.framework.random_seed"
_CONTEXT = "tensorflow.python.eager.context"
_GENERATORS = "tensorflow.python.ops.stateful_random_ops"
_STEP = "tensorflow.python.data.ops.structured_function:StructuredFunctionWrapper"
_KERAS_SEEDS = "keras.src.random.seed_generator"
_KERAS_STATE = "keras.src.backend.common.global_state"


@contextmanager
def choosing_op_seeds(choose: Callable[..., Any]) -> Iterator[None]:
    """Start without a global seed, and have `choose` give each random op its pair of seeds.

    It gets TensorFlow's function, the op's own seed, and whether the op is in a step of a pipeline.
    """
    step, tracing = require(tf, _STEP), threading.local()
    stock_trace = step.__init__

    def trace(*arguments: Any, **options: Any) -> None:
        with swapping(tracing, {"is_in_step": True}):
            stock_trace(*arguments, **options)

    def get_seed(stock: Callable[..., Any], op_seed: Any) -> Any:
        is_in_step = hasattr(tracing, "is_in_step") and not tf.executing_eagerly()
        return choose(stock, op_seed, is_in_step)

    tf.random.set_seed(None)
    with (
        patch.object(step, "__init__", trace),
        overriding(require(tf, _SEEDS), "get_seed", get_seed),
        swapping(require(tf, _GENERATORS), {"global_generator": None}),
    ):
        yield


def choosing_numpy_entropy(draw: Callable[[int], int]) -> AbstractContextManager[None]:
    """Have `draw` give that many bits to each generator of NumPy's that is made without a seed."""
    require(np, "numpy.random.bit_generator:randbits")
    return swapping(np.random.bit_generator, {"randbits": draw})


def watching_global_seed(note: Callable[[Any, bool], None]) -> AbstractContextManager[None]:
    """Tell `note` each global seed of TensorFlow's, and whether it is Keras that sets it."""

    def set_global_seed(stock: Callable[[Any], None], seed: Any) -> None:
        stock(seed)
        note(seed, seed is require(keras, "keras.src.utils.rng_utils:get_random_seed")())

    return overriding(require(tf, _CONTEXT), "set_global_seed", set_global_seed)


@contextmanager
def shifting_layer_seeds(shift: int) -> Iterator[None]:
    """Add `shift` to the seeds that initializers and layers draw, but not to `keras.random`'s."""
    seeds, state = require(keras, _KERAS_SEEDS), require(keras, _KERAS_STATE)

    def randint(low: int, high: int) -> int:
        return low + (random.randint(low, high) - low + shift) % (high - low + 1)

    def global_seed_generator(stock: Callable[[], Any]) -> Any:
        with swapping(seeds, {"python_random": random}):
            return stock()

    for name in ("global_random_seed", "global_seed_generator"):
        state.set_global_attribute(name, None)
    with (
        swapping(seeds, {"python_random": SimpleNamespace(randint=randint)}),
        overriding(seeds, "global_seed_generator", global_seed_generator),
    ):
        yield


def has_global_seed() -> bool:
    if tf.executing_eagerly():
        return require(tf, f"{_CONTEXT}:global_seed")() is not None
    return tf.compat.v1.get_default_graph().seed is not None


def watching_kernel_restarts(note: Callable[[], None]) -> AbstractContextManager[None]:
    """Call `note` whenever each random kernel goes back to its first draw."""

    def clear(stock: Callable[[Any], None], context: Any) -> None:
        stock(context)
        note()

    return overriding(require(tf, "tensorflow.python.pywrap_tfe"), "TFE_ContextClearCaches", clear)


def has_unseeded_step(dataset: tf.data.Dataset) -> bool:
    """Whether a function of the pipeline draws without a seed. This copies none of its arrays."""
    steps = [dataset]
    for step in steps:
        steps += require(tf, "_inputs", step)()
        for wrapper in require(tf, "_functions", step)():
            graph = wrapper.function.graph.as_graph_def()
            for nodes in (graph.node, *(function.node_def for function in graph.library.function)):
                for node in nodes:
                    if "seed2" in node.attr and not (node.attr["seed"].i or node.attr["seed2"].i):
                        return True
    return False

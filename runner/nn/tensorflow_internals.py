"""Every use of TensorFlow's private API. Each has a public fallback, or raises a clear error."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import numpy as np
import tensorflow as tf

from runner.core.source import Array
from runner.nn.internals import find, overriding, require, unsupported, warn_of_fallback

_SLURM = "tensorflow.python.distribute.cluster_resolver.slurm_cluster_resolver"
_IN_ORDER = "--xla_cpu_enable_concurrency_optimized_scheduler=false"
_KNOWN_TO_HAVE_THAT_FLAG = ("2.22.",)  # XLA ends the process at a flag that it does not know.


def call_traced(traced: Any, arrays: Sequence[Array], *, fast: bool = True) -> Any:
    """Call a concrete function. The public way copies and checks every argument each time."""
    if fast and (tensor := _uncopied_tensor()):
        return traced._call_flat([tensor(array, "") for array in arrays], traced.captured_inputs)
    return traced(*map(tf.constant, arrays))


@cache
def _uncopied_tensor() -> Any:
    """The class that wraps an array without copying it, if a direct call with one works."""
    tensor = find("tensorflow.python.framework.ops:EagerTensor")
    traced = tf.function(lambda x: x, autograph=False).get_concrete_function(tf.TensorSpec([1]))
    try:
        find("_call_flat", traced)([tensor(np.ones(1, np.float32), "")], traced.captured_inputs)
    except (TypeError, ValueError):
        warn_of_fallback(tf, "_call_flat or EagerTensor", "small models train more slowly")
        return None
    return tensor


def never_inlined(function: Callable[..., Any]) -> Any:
    """A `tf.function` that stays a graph of its own inside the graph that calls it."""
    try:
        return tf.function(function, autograph=False, experimental_attributes={"_noinline": True})
    except (TypeError, ValueError) as error:
        raise unsupported(tf, "the function attribute _noinline") from error


@contextmanager
def keeping_kernels() -> Iterator[None]:
    """Keep compiled kernels through a change of seed. Only for code that never uses `tf.random`.

    TensorFlow drops them to reseed its random ops, and rebuilding takes a fifth of a small trial.
    """
    context = find("tensorflow.python.eager.context:context")
    methods = "clear_kernel_cache", "_set_global_seed"
    with ExitStack() as stack:
        if context and all(find(method, context()) for method in methods):
            for method in methods:
                stack.enter_context(overriding(context(), method, lambda *_: None))
        else:
            warn_of_fallback(tf, " or ".join(methods), "trials start more slowly")
        yield


def disable_op_determinism() -> None:
    require(tf, "tensorflow.python.framework.config:disable_op_determinism")()


def slurm_tasks_by_host(hostlist: str, tasks_per_node: str) -> list[tuple[str, int]]:
    """Expand Slurm's notation, such as `node[1-2]` and `4(x2)`, in the order of its ranks."""
    hosts = require(tf, f"{_SLURM}:expand_hostlist")(hostlist)
    tasks = require(tf, f"{_SLURM}:expand_tasks_per_node")(tasks_per_node)
    return list(zip(hosts, tasks, strict=True))


def has_batch_step(dataset: tf.data.Dataset) -> bool:
    """Whether any step of the dataset's pipeline batches, judged by the name of its class."""
    if "Batch" not in type(dataset.batch(1)).__name__:
        raise unsupported(tf, "BatchDataset")
    steps = [dataset]
    for step in steps:
        steps += require(tf, "_inputs", step)()
    return any("Batch" in type(step).__name__ for step in steps)


@cache
def run_xla_kernels_in_order() -> None:
    """Handing a small model's kernels from thread to thread takes longer than running them.

    Results are the same either way. XLA reads its flags once, when a process first compiles.
    """
    if "XLA_FLAGS" in os.environ or not tf.__version__.startswith(_KNOWN_TO_HAVE_THAT_FLAG):
        return
    os.environ["XLA_FLAGS"] = _IN_ORDER
    try:
        tf.function(tf.identity, jit_compile=True, autograph=False)(tf.zeros([]))
    finally:
        del os.environ["XLA_FLAGS"]

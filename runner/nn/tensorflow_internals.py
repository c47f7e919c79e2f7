"""Every use of TensorFlow's private API. Each has a public fallback, or raises a clear error."""

import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cache, partial
from typing import Any, Self

import numpy as np
import tensorflow as tf

from runner.core.source import Array
from runner.nn.internals import find, make_version_error, overriding, require, warn_of_fallback
from runner.nn.runtime_internals import add_to_second_runtime

_SLURM = "tensorflow.python.distribute.cluster_resolver.slurm_cluster_resolver"
_SEEDS = "tensorflow.python.framework.random_seed"
_EAGER, _DROP_KERNELS = "tensorflow.python.pywrap_tfe", "TFE_ContextClearCaches"
_IN_ORDER = "--xla_cpu_enable_concurrency_optimized_scheduler=false"
_KNOWN_TO_HAVE_THAT_FLAG = ("2.22.",)  # XLA ends the process at a flag that it does not know.


class Detached:
    """A concrete function as the runtime has it, without its graph and what that has captured."""

    def __init__(self, traced: Any, *, one_thread_per_op: bool = False) -> None:
        def copy(atomic: Any) -> Any:
            if _is_defun(atomic):
                return atomic
            context, children = find("_bound_context", atomic), list(map(copy, atomic.children))
            if one_thread_per_op:
                context = add_to_second_runtime(atomic.definition)
            return type(atomic)(
                atomic.name, context, atomic.function_type, children, atomic.call_options
            )

        self._atomic = copy(find("_inference_function", traced))

    def __call__(self, arrays: Sequence[Array], captures: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """The flat outputs. The public way copies and checks every argument each time."""
        tensor = _eager_tensor()
        return list(self._atomic.call_flat(*(tensor(array, "") for array in arrays), *captures))


@cache
def _eager_tensor() -> Any:
    """The class that wraps an array without copying it."""
    return find("tensorflow.python.framework.ops:EagerTensor")


@cache
def can_detach() -> bool:
    traced = tf.function(lambda x: x, autograph=False).get_concrete_function(tf.TensorSpec([1]))
    try:
        traced.function_type.pack_output(Detached(traced)([np.ones(1, np.float32)], []))
    except (AttributeError, TypeError, ValueError):
        warn_of_fallback(tf, "AtomicFunction or EagerTensor", "small models train more slowly")
        return False
    return True


def definitions_of(traced: Any) -> dict[str, Any]:
    """A copy of a concrete function's `FunctionDef`, and then of all that it calls, by name.

    Empty if not all of those are known.
    """
    found, functions = {}, [find("_inference_function", traced)]
    for function in functions:
        if _is_defun(function):
            return {}
        if (name := function.name.decode()) not in found:
            found[name] = function.definition
            functions += function.children
    return found


def _is_defun(function: Any) -> bool:
    """A function in TensorFlow 1's form, as in `tf.nn.ctc_loss`. It does not list what it calls."""
    return not hasattr(function, "children")


def resource_type(tensor: tf.Tensor) -> bytes | None:
    """The dtype and the shape of the variable behind a handle."""
    data = find("_handle_data", tensor)
    return data.SerializeToString() if data else None


def never_inlined(function: Callable[..., Any]) -> Any:
    """A `tf.function` that stays a graph of its own inside the graph that calls it."""
    try:
        return tf.function(function, autograph=False, experimental_attributes={"_noinline": True})
    except (TypeError, ValueError) as error:
        raise make_version_error(tf, "the function attribute _noinline") from error


class RandomOps:
    """Counts the stateful random ops that this process makes, so that kernels can be kept.

    At each change of seed TensorFlow drops all its compiled kernels, which takes a fifth of a small
    trial to undo. But only the kernels of these ops hold anything that depends on the seed.
    """

    def __init__(self) -> None:
        self.made = self.seedings = self._made_at_last_drop = 0

    @classmethod
    def watch(cls) -> Self | None:
        """For the rest of the process's life. Call it before the first op."""
        seeds, watcher = find(_SEEDS), cls()
        if not (seeds and find("get_seed", seeds) and find(f"{_EAGER}:{_DROP_KERNELS}")):
            warn_of_fallback(tf, f"get_seed or {_DROP_KERNELS}", "trials start more slowly")
            return None
        seeds.get_seed = partial(watcher._count, seeds.get_seed)
        return watcher

    def _count(self, get_seed: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        self.made += 1
        return get_seed(*arguments, **options)

    def keeping_kernels(self) -> AbstractContextManager[None]:
        def drop(stock: Callable[..., None], context: object) -> None:
            self.seedings += 1
            if self.made != self._made_at_last_drop:
                self._made_at_last_drop = self.made
                stock(context)

        return overriding(find(_EAGER), _DROP_KERNELS, drop)


def watching_op_seeds(note: Callable[[Any, int | None], None]) -> AbstractContextManager[None]:
    """Tell `note` the seeds of each random op that is traced, and the seed that it was given."""

    def get_seed(stock: Callable[[int | None], Any], op_seed: int | None) -> Any:
        seeds = stock(op_seed)
        if not tf.executing_eagerly():
            note(seeds, op_seed)
        return seeds

    return overriding(require(tf, _SEEDS), "get_seed", get_seed)


def disable_op_determinism() -> None:
    require(tf, "tensorflow.python.framework.config:disable_op_determinism")()


def slurm_tasks_by_host(hostlist: str, tasks_per_node: str) -> list[tuple[str, int]]:
    """Expand Slurm's notation, such as `node[1-2]` and `4(x2)`, in the order of its ranks."""
    hosts = require(tf, f"{_SLURM}:expand_hostlist")(hostlist)
    tasks = require(tf, f"{_SLURM}:expand_tasks_per_node")(tasks_per_node)
    return list(zip(hosts, tasks, strict=True))


def has_batch_step(dataset: tf.data.Dataset) -> bool:
    """Whether the pipeline batches more often than it unbatches, by its steps' class names."""
    if "Batch" not in type(dataset.batch(1)).__name__:
        raise make_version_error(tf, "BatchDataset")
    steps = [(dataset, 0)]
    for step, depth in steps:
        name = type(step).__name__
        if (depth := depth + ("Batch" in name) - ("Unbatch" in name)) > 0:
            return True
        steps += [(earlier, depth) for earlier in require(tf, "_inputs", step)()]
    return False


def dataset_before_map(dataset: tf.data.Dataset, function: Callable[..., Any]) -> Any:
    """The dataset over which the pipeline maps this function, if it does."""
    steps = [dataset]
    for step in steps:
        earlier = require(tf, "_inputs", step)()
        if type(step).__name__ in ("_MapDataset", "_ParallelMapDataset") and (
            require(tf, "_func", require(tf, "_map_func", step)) == function
        ):
            return earlier[0]
        steps += earlier
    return None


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

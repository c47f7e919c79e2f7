"""Whether compiling the training loop with XLA pays for itself, and how it pays best."""

import os
from functools import cache

import keras
import tensorflow as tf

from runner.backends.backend import Backend

# On a CPU, XLA speeds up these layers alone. It slows down dropout, and convolutions far more.
_FASTER_ON_CPU = (
    keras.layers.InputLayer,
    keras.layers.Dense,
    keras.layers.Flatten,
    keras.layers.Reshape,
    keras.layers.Activation,
    keras.layers.ReLU,
)
# Compiling takes about as long as XLA saves over this many steps.
_BREAK_EVEN_STEPS = 8000
# What XLA saves is the overhead of each op, which a larger model does not feel.
_LARGEST_MODEL_ON_CPU = 200_000
_IN_ORDER = "--xla_cpu_enable_concurrency_optimized_scheduler=false"
_KNOWN_TO_HAVE_THAT_FLAG = ("2.22.",)  # XLA ends the process at one that it does not know.


def pays_off(model: keras.Model, backend: Backend, steps: int) -> bool:
    """`steps` counts all that the compiled loop will run, over every trial that shares it."""
    return (
        is_small_on_one_cpu(model, backend)
        and steps >= _BREAK_EVEN_STEPS
        and isinstance(model, keras.Function | keras.Sequential)
        and all(type(layer) in _FASTER_ON_CPU for layer in model.layers)
    )


def is_small_on_one_cpu(model: keras.Model, backend: Backend) -> bool:
    is_on_one_cpu = backend.device_kind == "CPU" and backend.replicas == 1
    return is_on_one_cpu and model.count_params() <= _LARGEST_MODEL_ON_CPU


@cache
def run_kernels_in_order() -> None:
    """Handing a small model's kernels from thread to thread takes longer than running them.

    No bit depends on it. XLA reads its flags once, when a process first compiles.
    """
    if "XLA_FLAGS" in os.environ or not tf.__version__.startswith(_KNOWN_TO_HAVE_THAT_FLAG):
        return
    os.environ["XLA_FLAGS"] = _IN_ORDER
    try:
        tf.function(tf.identity, jit_compile=True, autograph=False)(tf.zeros([]))
    finally:
        del os.environ["XLA_FLAGS"]

"""Whether compiling the training loop with XLA pays for itself."""

import math

import keras

from runner.backends.backend import Backend
from runner.nn.keras_internals import all_layers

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


def pays_off(model: keras.Model, backend: Backend, steps: int) -> bool:
    """`steps` counts all that the compiled loop will run, over every trial that shares it."""
    return (
        is_small_on_one_cpu(model, backend)
        and steps >= _BREAK_EVEN_STEPS
        and isinstance(model, keras.Function | keras.Sequential)
        and all(type(layer) in _FASTER_ON_CPU or _does_nothing(layer) for layer in model.layers)
    )


def _does_nothing(layer: keras.Layer) -> bool:
    return type(layer) is keras.layers.Dropout and layer.rate == 0


def suits_a_gpu(model: keras.Model, backend: Backend) -> bool:
    """The rule of `fit`. It leaves out recurrent layers that cuDNN runs, and lookups of text."""
    is_on_one_gpu = backend.device_kind == "GPU" and backend.replicas == 1
    return is_on_one_gpu and all(layer.supports_jit for layer in (model, *all_layers(model)))


def is_small_on_one_cpu(model: keras.Model, backend: Backend) -> bool:
    is_on_one_cpu = backend.device_kind == "CPU" and backend.replicas == 1
    # `count_params` would refuse a model that has only its own step, and so is never built.
    return is_on_one_cpu and sum(math.prod(w.shape) for w in model.weights) <= _LARGEST_MODEL_ON_CPU

"""After how many steps compiling with XLA has paid for itself. No clock takes part."""

import math

import keras

from runner.backends.backend import Backend
from runner.nn.keras_internals import all_layers
from runner.nn.step_cost import STATEFUL_RANDOM_OPS, StepCost

# XLA compiles these, but drops the checks and ignores the seeds.
_CHANGED_BY_XLA = {"Assert", "CheckNumerics", "CheckNumericsV2", *STATEFUL_RANDOM_OPS}
# Inside XLA's loop on a CPU, these take many times as long.
_SLOW_ON_CPU = ("Conv", "DepthwiseConv", "MaxPool", "AvgPool", "Resize")

# Times, in units of the overhead that XLA saves on one op. They are rough, and err against XLA.
_TO_COMPILE, _TO_COMPILE_A_NODE = 160_000, 6_400
_SAVED_ON_AN_ELEMENT = 2e-4  # Fused ops make fewer passes over memory.
_LOST_ON_A_MULTIPLICATION = 4e-6  # Without XLA, several products run at once.
_LOST_ON_A_RANDOM_NUMBER = 0.02


def break_even_steps(cost: StepCost, model: keras.Model, backend: Backend) -> float:
    """`cost` is that of the step without XLA. Infinite if XLA would not do, or never pays off."""
    if cost.ops.keys() & _CHANGED_BY_XLA:
        return math.inf
    if backend.device_kind == "GPU":  # The rule of `fit`, which leaves recurrent layers to cuDNN.
        return 0 if all(layer.supports_jit for layer in (model, *all_layers(model))) else math.inf
    if any(op.startswith(_SLOW_ON_CPU) for op in cost.ops):
        return math.inf
    drawn = sum(count for op, count in cost.elements.items() if "Random" in op or "Normal" in op)
    saved = (
        cost.ops.total()
        + _SAVED_ON_AN_ELEMENT * cost.elements.total()
        - _LOST_ON_A_MULTIPLICATION * cost.multiplications
        - _LOST_ON_A_RANDOM_NUMBER * drawn
    )
    return (_TO_COMPILE + _TO_COMPILE_A_NODE * cost.nodes) / saved if saved > 0 else math.inf

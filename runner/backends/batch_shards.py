"""When a CPU is faster if each thread computes a part of the batch. No clock takes part."""

import math

from runner.nn.step_cost import StepCost

FEWEST_ROWS, MOST_THREADS = 16, 4

# Times, in units of the overhead of one op.
_TO_TRACE_A_NODE, _ON_AN_ELEMENT, _ON_A_MULTIPLICATION = 700, 2e-4, 1e-5
_SHARE_SAVED = 0.2
# Below either, XLA does better: it removes the ops' overhead, and fuses the weights' update.
_FEWEST_ELEMENTS_IN_AN_OP, _FEWEST_ELEMENTS_FOR_A_WEIGHT = 10_000, 50
_FEWEST_MULTIPLICATIONS_FOR_AN_ELEMENT = 100


def shards_break_even_steps(cost: StepCost, weights: int) -> float:
    """After how many steps shards have paid for their trace. Infinite if they never do."""
    elements, ops = cost.elements.total(), cost.ops.total()
    least = max(_FEWEST_ELEMENTS_IN_AN_OP * ops, _FEWEST_ELEMENTS_FOR_A_WEIGHT * weights)
    if not cost.convolves and elements < least:
        return math.inf
    step = ops + _ON_AN_ELEMENT * elements + _ON_A_MULTIPLICATION * cost.multiplications
    return _TO_TRACE_A_NODE * cost.nodes / (_SHARE_SAVED * step)


def is_mostly_convolutions(cost: StepCost) -> bool:
    """Whether sharding those alone pays, though every other op is left with a single thread."""
    least = _FEWEST_MULTIPLICATIONS_FOR_AN_ELEMENT * cost.elements.total()
    return cost.convolves and cost.multiplications >= least

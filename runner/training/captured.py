"""Variables that a traced step uses and that Keras does not count among the model's weights."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from runner.core.source import Array
from runner.errors import WeightsError
from runner.nn.variables import values_of


def variables_of(graph: Any) -> list[tf.Variable]:
    """In the order of first use. The graph's own order differs from one process to the next."""
    order = {id(handle): index for index, handle in enumerate(graph.captured_inputs)}
    return sorted(graph.variables, key=lambda variable: order.get(id(variable.handle), len(order)))


class CapturedVariables:
    """The state of such variables: a `tf.Variable` in a layer, or a loss's annealed weight.

    The state has only those that have changed, since the others may be a whole frozen network.
    """

    def __init__(self) -> None:
        self._variables: list[tf.Variable] = []
        self._first: list[Array] = []

    def add(self, variables: Iterable[tf.Variable]) -> None:
        known = set(map(id, self._variables))
        new = {id(variable): variable for variable in variables if id(variable) not in known}
        self._variables += new.values()
        self._first += values_of(list(new.values()))

    def get_state(self) -> dict[str, Array]:
        pairs = enumerate(zip(values_of(self._variables), self._first, strict=True))
        return {str(index): now for index, (now, first) in pairs if not np.array_equal(now, first)}

    def set_state(self, state: Mapping[str, Array]) -> None:
        first = {str(index): values for index, values in enumerate(self._first)}
        if any(key not in first or first[key].shape != state[key].shape for key in state):
            raise WeightsError(
                "The checkpoint holds a variable outside the model's weights that the step no "
                "longer uses. Its code must have changed: restore that, or start a new run with "
                "rerun."
            )
        for key in {*self.get_state(), *state}:
            self._variables[int(key)].assign(state.get(key, first[key]))

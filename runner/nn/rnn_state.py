"""Passing a model's RNN state from one call into the next: by `stateful=True`, or without it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from runner.nn.keras_internals import all_layers, wrapping_rnn_loop


def stateful_layers(model: keras.Model) -> list[keras.layers.RNN]:
    layers = all_layers(model)
    return [layer for layer in layers if isinstance(layer, keras.layers.RNN) and layer.stateful]


def state_variables(model: keras.Model) -> list[keras.Variable]:
    """Those of the stateful layers. Keras counts them neither as weights nor as variables."""
    return list(keras.tree.flatten([layer.states or [] for layer in stateful_layers(model)]))


def state_rows(model: keras.Model) -> int | None:
    """The one batch size that a stateful model takes, once it is built."""
    return next((state.shape[0] for state in state_variables(model)), None)


def keep_state(model: keras.Model, scope: keras.StatelessScope) -> None:
    """Give the stateful layers the state that they reached in a scope which has been left."""
    for variable in state_variables(model):
        if (value := scope.get_current_value(variable)) is not None:
            variable.assign(value)


@contextmanager
def restoring(variables: Sequence[keras.Variable]) -> Iterator[None]:
    before = [variable.numpy() for variable in variables]
    try:
        yield
    finally:
        for variable, value in zip(variables, before, strict=True):
            variable.assign(value)


class RnnState:
    """Gives a stateless model its state for each call, so that any batch size can be scored."""

    def __init__(self, model: keras.Model) -> None:
        self._layers = [layer for layer in all_layers(model) if isinstance(layer, keras.layers.RNN)]

    def zeros(self, rows: int) -> list[tf.Tensor]:
        states = [layer.get_initial_state(rows) for layer in self._layers]
        return [tf.cast(state, tf.float32) for state in tf.nest.flatten(states)]

    @contextmanager
    def starting_from(self, states: Sequence[tf.Tensor]) -> Iterator[list[tf.Tensor]]:
        """Yields a list which, once the model has been called, holds the states it ended in."""
        final = list(states)
        layers = self._layers if states else []

        def run(
            first: int, inner_loop: Callable[..., Any], *, initial_state: Any, **rest: Any
        ) -> Any:
            zeros = tf.nest.flatten(initial_state)
            own = slice(first, first + len(zeros))
            given = [tf.cast(state, zeros[0].dtype) for state in states[own]]
            result = inner_loop(
                initial_state=tf.nest.pack_sequence_as(initial_state, given), **rest
            )
            final[own] = [tf.cast(state, tf.float32) for state in tf.nest.flatten(result[2])]
            return result

        with ExitStack() as stack:
            first = 0
            for layer in layers:
                stack.enter_context(wrapping_rnn_loop(layer, partial(run, first)))
                first += len(tf.nest.flatten(layer.state_size))
            yield final

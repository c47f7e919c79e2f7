"""Drawing sequences from a model, a whole batch in one execution."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from runner.core.source import Array
from runner.core.task import Tensors
from runner.nn.fast_paths import faster_on_cpu
from runner.nn.graphs import Graphs
from runner.nn.rnn_state import RnnState
from runner.nn.variables import forward


def can_generate(model: keras.Model) -> bool:
    """Whether the model has recurrent layers and takes sequences of any length."""
    inputs = getattr(model, "inputs", None) or []
    return bool(RnnState(model).zeros(1)) and all(tensor.shape[1] is None for tensor in inputs)


@dataclass(frozen=True)
class Generator:
    model: keras.Model
    weights: Sequence[Any]
    logits: Callable[[tf.Tensor], tf.Tensor]
    top: int
    """Sampling is limited to this many of the likeliest values."""
    temperature: float

    def __call__(self, prompts: Array, length: int, seed: tuple[int, int]) -> Array:
        """Continue each prompt until it has `length` values."""
        more = np.array(max(1, length - prompts.shape[1]), np.int32)
        drawn = self._graphs({"prompts": prompts, "more": more, "seed": np.array(seed, np.int64)})
        return np.hstack([prompts, drawn])[:, :length]

    @cached_property
    def _graphs(self) -> Graphs:
        return Graphs(self._draw)

    def _draw(self, given: Tensors) -> tf.Tensor:
        rnn_state, rows = RnnState(self.model), given["prompts"].shape[0]

        def draw_next(
            inputs: tf.Tensor, states: list[tf.Tensor], position: tf.Tensor
        ) -> tuple[tf.Tensor, Any]:
            with rnn_state.starting_from(states) as reached:
                logits = self.logits(forward(self.model, self.weights, inputs))[:, -1]
            best, values = tf.math.top_k(logits / self.temperature, min(self.top, logits.shape[-1]))
            seed = tf.random.experimental.stateless_fold_in(
                given["seed"], tf.cast(position, tf.int64)
            )
            return tf.gather(
                values, tf.random.stateless_categorical(best, 1, seed), batch_dims=1
            ), reached

        def body(position: tf.Tensor, last: tf.Tensor, states: Any, drawn: tf.TensorArray) -> Any:
            last, states = draw_next(last, states, position)
            return position + 1, last, states, drawn.write(position, last[:, 0])

        with faster_on_cpu(self.model):
            first, states = draw_next(given["prompts"], rnn_state.zeros(rows), tf.constant(0))
            drawn = tf.TensorArray(tf.int32, given["more"], element_shape=[rows]).write(
                0, first[:, 0]
            )
            done = tf.while_loop(
                lambda position, *_: position < given["more"], body, (1, first, states, drawn)
            )
        return tf.transpose(done[-1].stack())

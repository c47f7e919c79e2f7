"""Scoring a model with its `test_step`, as `model.evaluate` does."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import keras
import tensorflow as tf

from runner.core.batch import nest, row_count
from runner.core.source import SPLITS, Batch, Source
from runner.core.task import Tensors
from runner.errors import ConfigError
from runner.factory.task import can_test
from runner.nn.keras_internals import seed_states
from runner.nn.rnn_state import state_variables
from runner.training.scorers import BatchLogs, LogsScorer


def as_data(batch: Tensors) -> Any:
    """A batch as `fit` hands it to a step: `x`, `(x, y)` or `(x, y, sample_weight)`."""
    parts = (nest(batch, part) for part in ("inputs", "targets", "weights"))
    return keras.utils.pack_x_y_sample_weight(*parts)


def scalars(logs: object, method: str) -> Tensors:
    """What a step returned, as one number for each name."""
    if not isinstance(logs, Mapping | None):
        raise ConfigError(
            f"The model's {method} returned a {type(logs).__name__}. It must return a dictionary, "
            'such as {"loss": loss}.'
        )
    found: Tensors = {}
    for name, value in (logs or {}).items():
        if isinstance(value, Mapping):
            found |= scalars(value, method)
        elif value is not None:
            found[str(name)] = tf.reduce_mean(tf.cast(value, tf.float32))
    return found


class OwnStepScorer(LogsScorer):
    """Runs the model's `test_step`, and leaves training as it was.

    A value that comes from one of `model.metrics` is already a result over the batches so far.
    Any other is averaged over the examples, where Keras would report only the last batch's.
    """

    def __init__(
        self, model: keras.Model, source: Source, batch_size: int, *, eager: bool = False
    ) -> None:
        self._model, self.rnn_state = model, state_variables(model)
        self.names: list[str] = []
        self._step: Any = lambda batch: scalars(model.test_step(as_data(batch)), "test_step")
        self._seeds = seed_states(model)
        self._untracked: set[str] = set()
        self._is_eager = eager or model.run_eagerly
        self._touched: list[tf.Variable] = []
        split = next((split for split in SPLITS[1:] if source.size(split)), None)
        if split is None or not can_test(model):
            return
        sample = _tensors(next(source.batches(split, batch_size)))
        if self._is_eager:
            with self._restoring_state(*self.rnn_state):
                self.names = list(self._step(sample))
            return
        self._step = tf.function(self._step, autograph=False, reduce_retracing=True)
        traced = self._step.get_concrete_function(sample)
        self.names = list(traced.structured_outputs)
        self._untracked = _not_from_metrics(traced.graph, model)
        weights = {id(weight.value) for weight in (*model.weights, *self.rnn_state)}
        self._touched = [variable for variable in traced.variables if id(variable) not in weights]

    @contextmanager
    def start(self) -> Iterator[None]:
        self._running = set(self.names) - self._untracked
        with self._restoring_state():
            self._model.reset_metrics()
            for index, state in enumerate(self._seeds):  # The same draws at each evaluation.
                state.assign([index, 0])
            yield

    def step(self, batch: Batch) -> BatchLogs:
        logs = self._step(_tensors(batch))
        if self._is_eager:  # There is no graph to tell where a value comes from.
            results = set(map(float, scalars(self._model.get_metrics_result(), "metrics").values()))
            self._running = {name for name in self._running if float(logs[name]) in results}
        return BatchLogs(row_count(batch), {name: logs[name] for name in self.names}, self._running)

    @contextmanager
    def _restoring_state(self, *others: keras.Variable) -> Iterator[None]:
        """Training shares its trackers and seed generators, and may be in mid-epoch."""
        shared = [*self._model.metrics_variables, *self._seeds, *self._touched, *others]
        before = [tf.identity(tf.convert_to_tensor(variable)) for variable in shared]
        try:
            yield
        finally:
            for variable, value in zip(shared, before, strict=True):
                variable.assign(value)


def _tensors(batch: Batch) -> Tensors:
    return {name: tf.constant(values) for name, values in batch.items() if name != "index"}


def _not_from_metrics(graph: Any, model: keras.Model) -> set[str]:
    """The names of a traced step's outputs that depend on no variable of the model's metrics."""
    handles = {id(variable.value.handle) for variable in model.metrics_variables}
    reached = {inner.op for outer, inner in graph.captures if id(outer) in handles}
    for op in graph.get_operations():
        if any(tensor.op in reached for tensor in op.inputs):
            reached.add(op)
    return {name for name, tensor in graph.structured_outputs.items() if tensor.op not in reached}

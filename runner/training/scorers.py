"""What turns batches into scores. `Evaluation` has the loop that feeds it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from runner.backends.backend import Backend
from runner.core.batch import nest, row_count
from runner.core.source import Array, Batch
from runner.core.spec import Spec
from runner.core.task import Prediction, Task, Tensors
from runner.nn.graphs import Graphs, batch_shapes
from runner.nn.rnn_state import state_variables
from runner.utils.buffers import pad_rows

if TYPE_CHECKING:
    from runner.training.engine import Engine

Scores = dict[str, float]


class Scorer(ABC):
    names: Sequence[str]
    """The names of the scores. There are none if the model cannot be scored."""
    is_per_example = False
    """Whether each example has a loss of its own, whatever else is in its batch."""
    rnn_state: Sequence[keras.Variable] = ()
    """The state of the model's stateful layers, which each batch moves on."""

    def start(self) -> AbstractContextManager[None]:
        """Entered for each pass over the batches."""
        return nullcontext()

    @abstractmethod
    def step(self, batch: Batch) -> Any:
        """What one batch gives to `result`."""

    @abstractmethod
    def result(self, steps: Iterable[Any]) -> Scores: ...

    def predict(self, batch: Batch) -> Prediction:
        raise NotImplementedError(f"A {type(self).__name__} gives only scores.")


class BatchLogs(NamedTuple):
    rows: int
    values: Mapping[str, Any]
    running: Collection[str]
    """The values that come from Keras metrics, and so cover all the batches so far."""


class LogsScorer(Scorer):
    """Its step gives `BatchLogs`. A value about one batch alone is averaged over the examples."""

    def result(self, steps: Iterable[BatchLogs]) -> Scores:
        history = list(steps)
        last, rows = history[-1], [logs.rows for logs in history]

        def score(name: str) -> float:
            if name in last.running:
                return float(last.values[name])
            return float(np.average([float(logs.values[name]) for logs in history], weights=rows))

        return {name: score(name) for name in last.values}


class TaskScorer(Scorer):
    """The mean loss and the task's metrics, of what `predict` gives for each batch."""

    is_per_example = True

    def __init__(self, task: Task, predict: Callable[[Batch], Prediction]) -> None:
        self._task, self._predict = task, predict
        self.names = ["loss", *task.metrics]

    def predict(self, batch: Batch) -> Prediction:
        return self._predict(batch)

    def step(self, batch: Batch) -> Prediction:
        return self._predict(batch)

    def result(self, steps: Iterable[Prediction]) -> Scores:
        losses: list[Array] = []

        def collect_losses() -> Iterator[Prediction]:
            for prediction in steps:
                losses.append(prediction.losses)
                yield prediction

        predictions = collect_losses()
        scores = {name: float(value) for name, value in self._task.score(predictions).items()}
        for _ in predictions:  # A task without metrics may not have read them.
            pass
        return {"loss": float(np.concatenate(losses).mean(dtype=np.float64))} | scores


class EngineScorer(TaskScorer):
    """Runs an engine's model on all the replicas, with its weights as they are at the time."""

    def __init__(self, engine: "Engine", backend: Backend, spec: Spec, batch_size: int) -> None:
        super().__init__(engine.task, self._predict_padded)
        self._replicas, self._batch_size = backend.replicas, batch_size
        self._largest, self.rnn_state = 0, state_variables(engine.model)

        def on_replica(share: Tensors) -> list[tf.Tensor]:
            outputs = engine.predict(nest(share, "inputs"))
            return [outputs, _data_loss(engine.task, share, outputs)]

        def on_all_replicas(batch: Tensors) -> Any:
            shares, _ = backend.shard_batch(batch)
            results = backend.strategy.run(on_replica, (shares,))
            return tf.nest.map_structure(partial(backend.strategy.gather, axis=0), results)

        fast_paths = engine.step_config.fast_paths
        self._graphs = Graphs(
            on_all_replicas,
            fast_paths=fast_paths,
            free=batch_shapes(spec, 1),
            outliner=lambda _: engine.stock_outline("evaluation"),
        )

    def start(self) -> AbstractContextManager[None]:
        self._largest = 0
        return nullcontext()

    def _predict_padded(self, batch: Batch) -> Prediction:
        """A short batch is padded, so that it divides among replicas and needs no new graph."""
        count = row_count(batch)
        self._largest = largest = max(self._largest, count)
        rows = min(self._batch_size, self._replicas << (largest - 1).bit_length())
        rows = max(rows, largest + -largest % self._replicas)  # A pipeline has its own size.
        rows = count if self.rnn_state else rows
        padded = {name: pad_rows(values, rows) for name, values in batch.items()}
        outputs, losses = tf.nest.map_structure(lambda x: x.numpy()[:count], self._graphs(padded))
        return Prediction(batch, outputs, losses)


def example_losses(task: Task, batch: Batch, outputs: Any) -> Array:
    """Each example's data loss, from arrays."""
    tensors = {name: tf.constant(values) for name, values in batch.items()}
    return np.asarray(_data_loss(task, tensors, tf.nest.map_structure(tf.constant, outputs)))


def _data_loss(task: Task, batch: Tensors, outputs: tf.Tensor) -> tf.Tensor:
    return tf.add_n(list(task.losses(batch, outputs).values()))

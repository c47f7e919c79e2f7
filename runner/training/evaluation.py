"""Running a model forward over a whole split, and scoring it."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from runner.backends.backend import Backend
from runner.core.hook import Report
from runner.core.source import Array, Batch, Source, Split
from runner.core.task import Prediction, Task, Tensors
from runner.nn.graphs import Graphs
from runner.nn.variables import forward
from runner.training.engine import Engine
from runner.utils.buffers import filled


class Predictor:
    """Predicts with the engine's evaluated weights, as they are at the time."""

    def __init__(self, engine: Engine, backend: Backend, batch_size: int) -> None:
        self.engine, self._backend, self._batch_size = engine, backend, batch_size
        self._graphs = Graphs(self._predict)

    def alone(self) -> "Predictor":
        """One that needs no other worker, for what the chief does by itself."""
        backend = self._backend.alone()
        return (
            self if backend is self._backend else Predictor(self.engine, backend, self._batch_size)
        )

    def predict(self, source: Source, split: Split) -> Iterator[Prediction]:
        """Every example comes exactly once."""
        rows = 0
        for batch in source.batches(split, self._batch_size):
            count = len(batch["inputs"])
            # A short batch is filled up, so that it divides among replicas and needs no new graph.
            rows = max(
                rows, min(self._batch_size, self._backend.replicas << (count - 1).bit_length())
            )
            full = {name: filled(values, rows) for name, values in batch.items()}
            outputs, losses = (each.numpy()[:count] for each in self._graphs(full))
            yield Prediction(batch, outputs, losses)

    def _predict(self, batch: Tensors) -> list[tf.Tensor]:
        engine, strategy = self.engine, self._backend.strategy

        def predict(share: Tensors) -> list[tf.Tensor]:
            inputs, lanes = share["inputs"], engine.step_config.lanes
            parts = [inputs] if inputs.shape[0] % lanes else tf.split(inputs, lanes)
            outputs = tf.concat([forward(engine.model, engine.evaluated, x) for x in parts], 0)
            return [outputs, tf.add_n(list(engine.task.losses(share, outputs).values()))]

        shares, _ = self._backend.shard_batch(batch)
        return [strategy.gather(each, axis=0) for each in strategy.run(predict, (shares,))]


def predictions(
    network: Callable[[Array], Array], task: Task, batches: Iterable[Batch]
) -> Iterator[Prediction]:
    """For a network outside an engine, in whatever format."""
    for batch in batches:
        outputs = network(batch["inputs"])
        tensors = {name: tf.constant(values) for name, values in batch.items()}
        losses = tf.add_n(list(task.losses(tensors, tf.constant(outputs)).values()))
        yield Prediction(batch, outputs, losses.numpy())


def scores(task: Task, predicted: Iterable[Prediction]) -> dict[str, float]:
    """The data loss and the task's metrics."""
    losses: list[Array] = []

    def noting_losses() -> Iterator[Prediction]:
        for prediction in predicted:
            losses.append(prediction.losses)
            yield prediction

    stream = noting_losses()
    found = {name: float(value) for name, value in task.score(stream).items()}
    for _ in stream:  # A task without metrics need not have looked.
        pass
    return {"loss": float(np.concatenate(losses).mean(dtype=np.float64))} | found


@dataclass(frozen=True)
class Evaluation:
    predictor: Predictor
    source: Source

    def __call__(self, report: Report) -> None:
        report.metrics |= self.score("val")

    def alone(self) -> "Evaluation":
        return Evaluation(self.predictor.alone(), self.source)

    def score(self, split: Split) -> dict[str, float]:
        if not self.source.size(split):
            return {}
        found = scores(self.predictor.engine.task, self.predictor.predict(self.source, split))
        return {f"{split}/{name}": value for name, value in found.items()}

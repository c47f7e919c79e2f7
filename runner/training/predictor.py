"""Running a model forward over a whole split."""

from collections.abc import Iterator

import keras
import tensorflow as tf

from runner.backends.backend import Backend
from runner.source import Source, Split
from runner.tasks.task import Prediction, Tensors
from runner.training.engine import Engine
from runner.training.graphs import Graph, filled


class Predictor:
    """Predicts with the engine's evaluated weights, as they are at the time."""

    def __init__(self, engine: Engine, backend: Backend, batch_size: int) -> None:
        self.engine, self._backend, self._batch_size = engine, backend, batch_size
        self._graph = Graph(self._predict)

    def alone(self) -> "Predictor":
        """One that needs no other worker, for what the chief does by itself."""
        backend = self._backend.alone()
        return (
            self if backend is self._backend else Predictor(self.engine, backend, self._batch_size)
        )

    def predict(self, source: Source, split: Split) -> Iterator[Prediction]:
        """Every example comes exactly once."""
        for batch in source.batches(split, self._batch_size):
            # A short batch is filled up, so that it divides among replicas and needs no new graph.
            full = {name: filled(values, self._batch_size) for name, values in batch.items()}
            outputs, losses = (each.numpy()[: len(batch["inputs"])] for each in self._graph(full))
            yield Prediction(batch, outputs, losses)

    def _predict(self, batch: Tensors) -> list[tf.Tensor]:
        engine, strategy = self.engine, self._backend.strategy

        def forward(share: Tensors) -> list[tf.Tensor]:
            values = map(tf.convert_to_tensor, engine.evaluated)
            with keras.StatelessScope(list(zip(engine.model.weights, values, strict=True))):
                outputs = tf.cast(engine.model(share["inputs"], training=False), tf.float32)
            return [outputs, tf.add_n(list(engine.task.losses(share, outputs).values()))]

        shares, _ = self._backend.share_out(batch)
        return [strategy.gather(each, axis=0) for each in strategy.run(forward, (shares,))]

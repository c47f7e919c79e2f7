"""Running a model forward over a whole split, with any set of weights."""

from collections.abc import Iterator, Sequence

import keras
import numpy as np
import tensorflow as tf

from runner.source import Array, Batch, Source, Split
from runner.training.backends import Backend


class Predictor:
    def __init__(self, backend: Backend, model: keras.Model, batch_size: int) -> None:
        self._backend, self._model, self._batch_size = backend, model, batch_size
        self._graph = tf.function(self._outputs, autograph=False)

    def predict(
        self, source: Source, split: Split, weights: Sequence[Array]
    ) -> Iterator[tuple[Batch, Array]]:
        """Each batch with the model's outputs for it. Every example comes exactly once."""
        tensors = [tf.constant(weight) for weight in weights]
        for batch in source.batches(split, self._batch_size):
            inputs = batch["inputs"]
            # A short batch is filled up, so that it divides among replicas and needs no new graph.
            full = np.resize(inputs, (self._batch_size, *inputs.shape[1:]))
            yield batch, self._graph(tensors, tf.constant(full)).numpy()[: len(inputs)]

    def _outputs(self, weights: list[tf.Tensor], inputs: tf.Tensor) -> tf.Tensor:
        def forward(share: dict[str, tf.Tensor]) -> tf.Tensor:
            with keras.StatelessScope(list(zip(self._model.weights, weights, strict=True))):
                return tf.cast(self._model(share["inputs"], training=False), tf.float32)

        strategy = self._backend.strategy
        shares, _ = self._backend.share_out({"inputs": inputs})
        return strategy.gather(strategy.run(forward, (shares,)), axis=0)

"""Running a model forward over a whole split, and scoring it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import tensorflow as tf

from runner.backends.backend import Backend
from runner.core.hook import Report
from runner.core.source import Array, Batch, Network, Source, Split, source_extras
from runner.core.task import Prediction, Task, Tensors, task_extras
from runner.nn.graphs import Graphs
from runner.training.engine import Engine
from runner.utils.buffers import filled


@dataclass(frozen=True)
class Evaluation:
    """Predicts and scores a split. As a hook, it reports the validation metrics."""

    source: Source
    task: Task
    batch_size: int
    forward: Callable[[Batch, int], Prediction]
    """Predicts one batch. It is also given the size of the split's largest batch so far."""

    @classmethod
    def of_engine(cls, engine: Engine, backend: Backend, source: Source, batch_size: int) -> Self:
        """Uses the engine's evaluated weights, as they are at the time of each call."""

        def on_replica(share: Tensors) -> list[tf.Tensor]:
            outputs = engine.predict(share["inputs"])
            return [outputs, _data_loss(engine.task, share, outputs)]

        def on_all_replicas(batch: Tensors) -> list[tf.Tensor]:
            shares, _ = backend.shard_batch(batch)
            results = backend.strategy.run(on_replica, (shares,))
            return [backend.strategy.gather(result, axis=0) for result in results]

        graphs = Graphs(on_all_replicas, fast_paths=engine.step_config.fast_paths)

        def forward(batch: Batch, largest: int) -> Prediction:
            # A short batch is padded, so that it divides among replicas and needs no new graph.
            rows = min(batch_size, backend.replicas << (largest - 1).bit_length())
            padded = {name: filled(values, rows) for name, values in batch.items()}
            outputs, losses = (tensor.numpy()[: len(batch["inputs"])] for tensor in graphs(padded))
            return Prediction(batch, outputs, losses)

        return cls(source, engine.task, batch_size, forward)

    @classmethod
    def of_network(cls, network: Network, task: Task, source: Source, batch_size: int) -> Self:
        """Uses a network that is not being trained, in any format."""
        task_extras(task).score_with(network)
        source_extras(source).follow(network, network)

        def forward(batch: Batch, largest: int) -> Prediction:
            outputs = network(batch["inputs"])
            tensors = {name: tf.constant(values) for name, values in batch.items()}
            return Prediction(
                batch, outputs, _data_loss(task, tensors, tf.constant(outputs)).numpy()
            )

        return cls(source, task, batch_size, forward)

    def __call__(self, report: Report) -> None:
        report.metrics |= self.metrics("val")

    def predict(self, split: Split) -> Iterator[Prediction]:
        """Every example comes exactly once."""
        largest = 0
        for batch in self.source.batches(split, self.batch_size):
            largest = max(largest, len(batch["inputs"]))
            yield self.forward(batch, largest)

    def scores(self, split: Split) -> dict[str, float]:
        """The data loss and the task's metrics."""
        losses: list[Array] = []

        def noting_losses() -> Iterator[Prediction]:
            for prediction in self.predict(split):
                losses.append(prediction.losses)
                yield prediction

        predictions = noting_losses()
        scores = {name: float(value) for name, value in self.task.score(predictions).items()}
        for _ in predictions:  # A task without metrics may not have read them.
            pass
        return {"loss": float(np.concatenate(losses).mean(dtype=np.float64))} | scores

    def metrics(self, split: Split) -> dict[str, float]:
        """The scores under their logged names, such as `val/loss`. An empty split has none."""
        scores = self.scores(split) if self.source.size(split) else {}
        return {f"{split}/{name}": value for name, value in scores.items()}


def _data_loss(task: Task, batch: Tensors, outputs: tf.Tensor) -> tf.Tensor:
    return tf.add_n(list(task.losses(batch, outputs).values()))

"""Running a model forward over a whole split, and scoring it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import tensorflow as tf

from runner.backends.backend import Backend
from runner.core.batch import nest, row_count
from runner.core.hook import Report
from runner.core.source import Array, Batch, Network, Source, Split, source_extras
from runner.core.task import Prediction, Task, Tensors, task_extras
from runner.keras_fit.compiled import Compiled
from runner.keras_fit.scoring import KerasScoring
from runner.nn.graphs import Graphs, batch_shapes, network_of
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
    keras_scoring: Callable[[Iterable[Batch]], dict[str, float]] | None = None
    """What scores a compiled model, whose losses and metrics need more than its outputs."""

    @classmethod
    def of_engine(cls, engine: Engine, backend: Backend, source: Source, batch_size: int) -> Self:
        """Uses the engine's evaluated weights, as they are at the time of each call."""
        fast_paths = engine.step_config.fast_paths
        if isinstance(task := engine.task, Compiled):
            plain = cls._of_compiled(task, engine.evaluated, None, source, batch_size, fast_paths)
            assert plain.keras_scoring
            fed = engine.inputs.in_place()
            return replace(
                plain, forward=fed(plain.forward), keras_scoring=fed(plain.keras_scoring)
            )

        def on_replica(share: Tensors) -> list[tf.Tensor]:
            outputs = engine.predict(nest(share, "inputs"))
            return [outputs, _data_loss(task, share, outputs)]

        @engine.inputs.in_place()
        def on_all_replicas(batch: Tensors) -> Any:
            shares, _ = backend.shard_batch(batch)
            results = backend.strategy.run(on_replica, (shares,))
            return tf.nest.map_structure(partial(backend.strategy.gather, axis=0), results)

        graphs = Graphs(on_all_replicas, fast_paths=fast_paths, free=batch_shapes(source.spec, 1))

        def forward(batch: Batch, largest: int) -> Prediction:
            # A short batch is padded, so that it divides among replicas and needs no new graph.
            rows = min(batch_size, backend.replicas << (largest - 1).bit_length())
            rows = max(rows, largest + -largest % backend.replicas)  # A pipeline has its own size.
            padded = {name: filled(values, rows) for name, values in batch.items()}
            count = row_count(batch)
            outputs, losses = tf.nest.map_structure(lambda x: x.numpy()[:count], graphs(padded))
            return Prediction(batch, outputs, losses)

        return cls(source, engine.task, batch_size, forward)

    @classmethod
    def of_network(
        cls, network: Network | None, task: Task, source: Source, batch_size: int
    ) -> Self:
        """Uses a network that is not being trained, in any format.

        Without one, a compiled model's task scores its own model.
        """
        if isinstance(task, Compiled):
            return cls._of_compiled(task, task.model.weights, network, source, batch_size, True)
        assert network is not None
        task_extras(task).score_with(network)
        source_extras(source).follow(network, network)

        def forward(batch: Batch, largest: int) -> Prediction:
            outputs = network(nest(batch, "inputs"))
            tensors = {name: tf.constant(values) for name, values in batch.items()}
            losses = _data_loss(task, tensors, tf.nest.map_structure(tf.constant, outputs))
            return Prediction(batch, outputs, losses.numpy())

        return cls(source, task, batch_size, forward)

    @classmethod
    def _of_compiled(
        cls,
        task: Compiled,
        weights: Sequence[Any],
        network: Network | None,
        source: Source,
        batch_size: int,
        fast_paths: bool,
    ) -> Self:
        """No batch is padded or divided among replicas, since such a loss may compare rows."""
        shapes = batch_shapes(source.spec, task.probe.rows)
        scoring = KerasScoring(task, weights, shapes, network, fast_paths=fast_paths)
        predict = network or network_of(task.model, weights, fast_paths=fast_paths, free=shapes)

        def forward(batch: Batch, largest: int) -> Prediction:
            return Prediction(batch, predict(nest(batch, "inputs")), np.zeros(0))

        return cls(source, task, batch_size, forward, scoring)

    def __call__(self, report: Report) -> None:
        report.metrics |= self.metrics("val")

    def predict(self, split: Split) -> Iterator[Prediction]:
        """Every example comes exactly once."""
        largest = 0
        for batch in self.source.batches(split, self.batch_size):
            largest = max(largest, row_count(batch))
            yield self.forward(batch, largest)

    def scores(self, split: Split) -> dict[str, float]:
        """The data loss and the task's metrics."""
        if self.keras_scoring:
            return self.keras_scoring(self.source.batches(split, self.batch_size))
        return self.score(self.predict(split))

    def score(self, predicted: Iterable[Prediction]) -> dict[str, float]:
        losses: list[Array] = []

        def noting_losses() -> Iterator[Prediction]:
            for prediction in predicted:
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

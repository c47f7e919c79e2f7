"""Scoring a compiled model as `model.evaluate` does, and the baseline that it should beat."""

import math
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

import keras
import numpy as np
import tensorflow as tf

from runner.core.batch import flatten, nest, row_count
from runner.core.source import Array, Batch, Network
from runner.core.spec import Spec
from runner.core.task import Prediction, Tensors
from runner.nn.graphs import Graphs, batch_shapes, network_of
from runner.nn.keras_internals import seed_states
from runner.nn.rnn_state import keep_state, restoring, state_variables
from runner.serving.outputs import decisions, probabilities
from runner.tasks.thresholds import indicators
from runner.training.baselines import Prior, plain_name, safe_log
from runner.training.scorers import BatchLogs, LogsScorer, Scorer, Scores

if TYPE_CHECKING:
    from runner.keras_fit.compiled import Compiled


class CompiledScorer(LogsScorer):
    """The metrics' sums and the layers' seeds pass from batch to batch, outside of the model.

    No batch is padded or divided among replicas, since a compiled loss may compare rows.
    """

    def __init__(
        self,
        task: "Compiled",
        weights: Sequence[Any],
        spec: Spec,
        network: Network | None = None,
        *,
        fast_paths: bool = True,
    ) -> None:
        """The outputs of `network`, or those in a batch, are scored in place of the model's."""
        self.names = ["loss", *task.metrics]
        self._task, self._weights, self._network = task, weights, network
        self.rnn_state = state_variables(task.model)
        seeds = enumerate(seed_states(task.model))
        self._initial = [
            *task.metric_state,
            *((seed, np.array([index, 0], seed.dtype)) for index, seed in seeds),
        ]
        shapes = batch_shapes(spec, task.probe.rows)
        outputs = {key: (task.probe.rows, *field.shape) for key, field in task.probe.fields.items()}
        self._graphs = Graphs(self._test_step, fast_paths=fast_paths, free={**shapes, **outputs})
        self._predict = network or network_of(
            task.model, weights, fast_paths=fast_paths, free=shapes
        )

    def start(self) -> AbstractContextManager[None]:
        self._state = [value for _, value in self._initial]
        self._decoding, self._decided = self._task.decoding, list[tuple[Array, Array]]()
        return nullcontext()

    def step(self, batch: Batch) -> BatchLogs:
        arrays = batch | {f"state/{index}": value for index, value in enumerate(self._state)}
        if self._network:
            arrays |= flatten("outputs", self._network(nest(batch, "inputs")))
        if "threshold" in self._decoding:
            self._decided.append(self._decide(arrays))
        logs, summed, state = self._graphs(arrays)
        self._state = [np.asarray(value) for value in state]
        running = [name for name in logs if name in summed and _are_equal(summed[name], logs[name])]
        return BatchLogs(row_count(batch), {"loss": logs["loss"]} | logs, running)

    def _decide(self, batch: Batch) -> tuple[Array, Array]:
        """The true classes, and those that `predict` gives at the threshold."""
        with restoring(self.rnn_state):
            outputs = batch["outputs"] if "outputs" in batch else self.predict(batch).outputs
        probs = probabilities(np.asarray(outputs), self._decoding)
        y_true = indicators(batch["targets"], probs, self._decoding["kind"])
        return y_true, decisions(probs, self._decoding).astype(bool)

    def result(self, steps: Iterable[BatchLogs]) -> Scores:
        scores = super().result(steps)
        if self._task.threshold and self._decided:
            y_true, y_pred = map(np.concatenate, zip(*self._decided, strict=True))
            scores |= self._task.threshold.report(y_true, y_pred)
        return scores

    def predict(self, batch: Batch) -> Prediction:
        return Prediction(batch, self._predict(nest(batch, "inputs")), np.zeros(0))

    def _test_step(self, arrays: Tensors) -> tuple[Tensors, Tensors, list[tf.Tensor]]:
        variables = [variable for variable, _ in self._initial]
        given = [
            *zip(self._task.model.weights, map(tf.convert_to_tensor, self._weights), strict=True),
            *zip(variables, nest(arrays, "state"), strict=True),
        ]
        with keras.StatelessScope(given, collect_losses=True) as scope:
            logs, summed = self._task.test_step(arrays, nest(arrays, "outputs"))
        if self._network is None:  # It may be this very model, which has then moved on already.
            keep_state(self._task.model, scope)
        return logs, summed, list(map(scope.get_current_value, variables))


def _are_equal(first: tf.Tensor, second: tf.Tensor) -> bool:
    return bool(first.numpy() == second.numpy())


class PriorScorer(Scorer):
    """A baseline's scores. Keras needs a model for its own, so only the common ones are known."""

    def __init__(self, task: "Compiled", prior: Prior) -> None:
        self.names = ["loss", *(task.metrics or ("accuracy", "mae", "rmse"))]
        self._prior, self._loss = prior, plain_name(task.loss_name)
        self._smoothing, self._are_shares = task.label_smoothing, "sigmoid" in task.decoding

    def step(self, batch: Batch) -> dict[str, Array]:
        """Each score, for each example."""
        y_true, mean = self._prior.to_rows(batch["targets"]), self._prior.mean
        if self._prior.kind == "class":
            entropy = _cross_entropy(y_true, mean)
            scores = {"accuracy": y_true.argmax(1) == mean.argmax(), "entropy": entropy}
        else:
            errors = y_true - mean
            scores = {"mae": np.abs(errors).mean(1), "mse": np.square(errors).mean(1)}
            if self._are_shares:
                columns = (
                    _cross_entropy(np.c_[1 - y, y], np.array([1 - p, p]), self._smoothing)
                    for y, p in zip(y_true.T, mean, strict=True)
                )
                scores["entropy"] = np.mean(list(columns), 0)
        if self._loss in scores:
            losses = scores[self._loss]
            if self._loss == "entropy" and not self._are_shares:
                losses = _cross_entropy(y_true, mean, self._smoothing)
            scores["loss"] = losses * np.ravel(batch.get("weights", 1))
        return scores

    def result(self, steps: Iterable[dict[str, Array]]) -> Scores:
        totals, count = Scores(), 0
        for scores in steps:
            totals = {name: totals.get(name, 0) + float(x.sum()) for name, x in scores.items()}
            count += len(next(iter(scores.values())))
        means = {name: total / count for name, total in totals.items()}
        if "mse" in means:
            means["rmse"] = math.sqrt(means["mse"])
        return {name: means[plain_name(name)] for name in self.names if plain_name(name) in means}


def _cross_entropy(y_true: Array, prior: Array, smoothing: float = 0.0) -> Array:
    """Under label smoothing, the best constant guess is smoothed as the labels are."""
    y_true, guess = ((1 - smoothing) * probs + smoothing / len(prior) for probs in (y_true, prior))
    return np.asarray(-y_true @ safe_log(guess))

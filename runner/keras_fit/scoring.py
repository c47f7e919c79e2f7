"""Scoring a split as `model.evaluate` does, with the model's own losses, metrics and masks."""

from collections.abc import Iterable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from runner.core.batch import flatten, nest, row_count
from runner.core.source import Batch, Network
from runner.core.task import Tensors
from runner.keras_fit.compiled import Compiled
from runner.nn.graphs import Graphs, Shapes
from runner.nn.keras_internals import seed_states


class KerasScoring:
    """The metrics' sums and the layers' seeds pass from batch to batch, outside of the model."""

    def __init__(
        self,
        task: Compiled,
        weights: Sequence[Any],
        shapes: Shapes,
        network: Network | None = None,
        *,
        fast_paths: bool = True,
    ) -> None:
        """With a `network`, its outputs are scored in place of the model's."""
        self._task, self._weights, self._network = task, weights, network
        seeds = enumerate(seed_states(task.model))
        self._state = [
            *task.metric_state,
            *((seed, np.array([index, 0], seed.dtype)) for index, seed in seeds),
        ]
        outputs = {key: (task.probe.rows, *field.shape) for key, field in task.probe.fields.items()}
        self._graphs = Graphs(self._step, fast_paths=fast_paths, free={**shapes, **outputs})

    def __call__(self, batches: Iterable[Batch]) -> dict[str, float]:
        state = [value for _, value in self._state]
        history, rows = [], []
        for batch in batches:
            arrays = batch | {f"state/{index}": value for index, value in enumerate(state)}
            if self._network:
                arrays |= flatten("outputs", self._network(nest(batch, "inputs")))
            logs, summed, after = self._graphs(arrays)
            state = [np.asarray(value) for value in after]
            history.append(logs)
            rows.append(row_count(batch))

        def score(name: str) -> float:
            # What does not come from a Keras metric is about its own batch alone.
            if name in summed and float(summed[name]) == float(logs[name]):
                return float(logs[name])
            return float(np.average([float(each[name]) for each in history], weights=rows))

        return {name: score(name) for name in ("loss", *logs)}

    def _step(self, arrays: Tensors) -> tuple[Tensors, Tensors, list[tf.Tensor]]:
        variables = [variable for variable, _ in self._state]
        given = [
            *zip(self._task.model.weights, map(tf.convert_to_tensor, self._weights), strict=True),
            *zip(variables, nest(arrays, "state"), strict=True),
        ]
        with keras.StatelessScope(given, collect_losses=True) as scope:
            # Keras would give a short batch the weight of a full one in each output's loss.
            for metric in (by_output := self._task.output_losses):
                metric.reset_state()
            logs, summed = self._task.tested(arrays, nest(arrays, "outputs"))
        for metric in by_output:
            summed.pop(metric.name, None)
        return logs, summed, list(map(scope.get_current_value, variables))

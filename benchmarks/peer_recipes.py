"""The recipes under Keras's `fit`. A process has one setting of the threads, and takes orders."""

import importlib
import json
import math
import sys
import time
from contextlib import redirect_stdout
from functools import cached_property, lru_cache
from typing import Any

import keras
import tensorflow as tf

from benchmarks.recipes import RECIPES
from benchmarks.turns import Outcome


def _batches(split: Any) -> tf.data.Dataset:
    """A pipeline is left as it is. Arrays are batched once, which is the best case for `fit`."""
    if isinstance(split, tf.data.Dataset):
        return split
    return tf.data.Dataset.from_tensor_slices(split).batch(64).cache()


class _Clock(keras.callbacks.Callback):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.ends: list[float] = []

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.ends.append(time.perf_counter())


@lru_cache(1)
class _Fit:
    """Later rounds go on with the same model, which spares them its tracing."""

    def __init__(self, name: str, xla: bool, is_trial: bool) -> None:
        """A trial of some settings is a third as long, and does not validate."""
        keras.utils.set_random_seed(0)
        self._recipe, self._is_trial = RECIPES[name], is_trial
        module = importlib.import_module(self._recipe.module)
        self._model = module.model(**self._recipe.model)
        self._splits = module.data(**self._recipe.data)
        # As attributes, since a model's own `compile` may not take them.
        self._model.steps_per_execution, self._model.jit_compile = self._recipe.stretch, xla

    def run(self) -> Outcome:
        stretch, clock = self._recipe.stretch, _Clock()
        executions = self._recipe.steps // stretch // (3 if self._is_trial else 1)
        self._model.fit(
            _batches(self._splits["train"]).repeat(),
            steps_per_epoch=executions * stretch,
            callbacks=[clock],
            shuffle=False,
            verbose=0,
        )
        ends = clock.ends[(executions - 1) // 4 :]
        return Outcome(stretch * (len(ends) - 1) / (ends[-1] - ends[0]), self._first_loss)

    @cached_property
    def _first_loss(self) -> float:
        if self._is_trial or "val" not in self._splits:
            return math.nan
        logs = self._model.evaluate(_batches(self._splits["val"]), verbose=0, return_dict=True)
        return float(logs["loss"])


def main() -> None:
    """The arguments are the threads. Each line of input is a fit, and is answered, both in JSON."""
    within_ops, between_ops = map(int, sys.argv[1:])
    tf.config.threading.set_intra_op_parallelism_threads(within_ops)
    tf.config.threading.set_inter_op_parallelism_threads(between_ops)
    for line in sys.stdin:
        with redirect_stdout(sys.stderr):  # `adapt` shows a progress bar.
            outcome = _Fit(*json.loads(line)).run()
        print(json.dumps(outcome), flush=True)


if __name__ == "__main__":
    main()

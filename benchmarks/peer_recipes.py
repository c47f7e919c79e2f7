"""The recipes under Keras's `fit`. One process times many, since it has one thread setting."""

import importlib
import json
import sys
import time
from contextlib import redirect_stdout
from typing import Any

import keras
import tensorflow as tf

from benchmarks.recipes import RECIPES, Recipe

_UNTIL_STOPPED = 10**6


def _batches(recipe: Recipe, module: Any) -> tf.data.Dataset:
    """Whatever does not change is served from memory, which is the best case for `fit`."""
    train = module.data(**recipe.data)["train"]
    if not isinstance(train, tf.data.Dataset):
        train = tf.data.Dataset.from_tensor_slices(train).batch(64)
    return (train if recipe.is_live else train.cache()).repeat()


def steps_per_second(recipe: Recipe, seconds: float, steps_per_execution: int, xla: bool) -> float:
    module = importlib.import_module(recipe.module)
    model = module.model(**recipe.model)
    # As attributes, since a model's own `compile` may not take them.
    model.steps_per_execution, model.jit_compile = steps_per_execution, xla
    ends: list[float] = []

    def on_epoch_end(*_: object) -> None:
        ends.append(time.perf_counter())
        model.stop_training = ends[-1] - ends[0] > seconds

    model.fit(
        _batches(recipe, module),
        steps_per_epoch=recipe.stretch,
        epochs=_UNTIL_STOPPED,
        callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=on_epoch_end)],
        shuffle=False,
        verbose=0,
    )
    # The first epoch, which traces and fills the cache, is left out.
    return recipe.stretch * (len(ends) - 1) / (ends[-1] - ends[0])


def main() -> None:
    """The argument is JSON: the threads, the seconds for each fit, and the fits."""
    (within_ops, between_ops), seconds, fits = json.loads(sys.argv[1])
    tf.config.threading.set_intra_op_parallelism_threads(within_ops)
    tf.config.threading.set_inter_op_parallelism_threads(between_ops)
    with redirect_stdout(sys.stderr):  # `adapt` shows a progress bar.
        rates = [steps_per_second(RECIPES[name], seconds, *tuning) for name, *tuning in fits]
    print(json.dumps(rates))


if __name__ == "__main__":
    main()

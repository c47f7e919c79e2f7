"""The recipes under Keras's `fit`. One process times many, since it has one thread setting."""

import importlib
import json
import math
import sys
import time
from contextlib import redirect_stdout
from typing import Any

import keras
import tensorflow as tf

from benchmarks.recipes import RECIPES, Recipe
from benchmarks.turns import Outcome


def _batches(split: Any) -> tf.data.Dataset:
    """A pipeline is left as it is. Arrays are batched once, which is the best case for `fit`."""
    if isinstance(split, tf.data.Dataset):
        return split
    return tf.data.Dataset.from_tensor_slices(split).batch(64).cache()


def train(recipe: Recipe, xla: bool, *, is_trial: bool) -> Outcome:
    """A trial of some settings is a third as long, and does not validate."""
    keras.utils.set_random_seed(0)
    module = importlib.import_module(recipe.module)
    model, splits = module.model(**recipe.model), module.data(**recipe.data)
    # As attributes, since a model's own `compile` may not take them.
    model.steps_per_execution, model.jit_compile = recipe.stretch, xla
    ends: list[float] = []
    model.fit(
        _batches(splits["train"]).repeat(),
        steps_per_epoch=recipe.stretch,
        epochs=recipe.steps // recipe.stretch // (3 if is_trial else 1),
        callbacks=[
            keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: ends.append(time.perf_counter()))
        ],
        shuffle=False,
        verbose=0,
    )
    ends = ends[(len(ends) - 1) // 4 :]
    loss = math.nan
    if "val" in splits and not is_trial:
        loss = model.evaluate(_batches(splits["val"]), verbose=0, return_dict=True)["loss"]
    return Outcome(recipe.stretch * (len(ends) - 1) / (ends[-1] - ends[0]), loss)


def main() -> None:
    """The argument is JSON: the threads, whether these are trials, and the fits."""
    (within_ops, between_ops), is_trial, fits = json.loads(sys.argv[1])
    tf.config.threading.set_intra_op_parallelism_threads(within_ops)
    tf.config.threading.set_inter_op_parallelism_threads(between_ops)
    with redirect_stdout(sys.stderr):  # `adapt` shows a progress bar.
        outcomes = [train(RECIPES[name], xla, is_trial=is_trial) for name, xla in fits]
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main()

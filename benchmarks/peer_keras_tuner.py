"""The trials of `peer_sweep` under KerasTuner, in its own favour.

Each worker is a tuner of its own with a share of the trials, so none waits for a chief. With
`run_trial` replaced, it builds no extra model and writes no checkpoint after each epoch.
"""

import os
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

from benchmarks.peer_sweep import splits, train
from benchmarks.sweep_works import SWEEPS, WORKERS


def search(work: str, worker: int) -> None:
    splits()
    import keras_tuner

    class Tuner(keras_tuner.GridSearch):  # type: ignore[misc]
        def run_trial(self, trial: Any) -> float:
            return train(work, trial.hyperparameters["number"])

    space = keras_tuner.HyperParameters()
    space.Choice("number", list(range(worker, len(SWEEPS[work].points), WORKERS)))
    home = os.environ["PEER_HOME"]
    Tuner(hyperparameters=space, directory=home, project_name=str(worker)).search()


if __name__ == "__main__":
    with ProcessPoolExecutor(WORKERS) as pool:
        list(pool.map(partial(search, sys.argv[1]), range(WORKERS)))

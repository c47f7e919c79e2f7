"""Optuna starting `python train.py` for each point of a grid, with its study in memory."""

import json
import sys

import optuna

from benchmarks.sweep_works import WORKERS
from benchmarks.turns import output_of


def main() -> None:
    """The arguments are the grid as JSON, and any more for the script. Prints the losses."""
    grid, more = json.loads(sys.argv[1]), sys.argv[2:]

    def train(trial: optuna.Trial) -> float:
        flags = [f"--{name}={trial.suggest_categorical(name, grid[name])}" for name in grid]
        return float(output_of([sys.executable, "train.py", *flags, *more]).split()[-1])

    study = optuna.create_study(sampler=optuna.samplers.GridSampler(grid, seed=0))
    study.optimize(train, len(grid["units"]) * len(grid["lr"]), n_jobs=WORKERS)
    print(json.dumps([trial.value for trial in study.trials]))


if __name__ == "__main__":
    main()

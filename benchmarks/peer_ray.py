"""The trials of `peer_sweep` under Ray Tune, with its actors kept warm."""

import os
import sys
from typing import Any

import ray
from ray import tune

from benchmarks.peer_sweep import Settings, create_store, train


def trial(config: dict[str, Any]) -> None:
    train(Settings(os.environ["PEER_HOME"], **config))


if __name__ == "__main__":
    rates, seeds = (each.split(",") for each in sys.argv[1:])
    grid = {"lr": list(map(float, rates)), "seed": list(map(int, seeds))}
    os.environ |= {"TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1", "PYTHONPATH": os.getcwd()}
    create_store()
    ray.init(num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1")
    results = tune.Tuner(
        trial,
        param_space={name: tune.grid_search(values) for name, values in grid.items()},
        tune_config=tune.TuneConfig(reuse_actors=True, max_concurrent_trials=2),
        run_config=tune.RunConfig(storage_path=os.environ["PEER_HOME"], verbose=0),
    ).fit()
    sys.exit(str(results.errors[0]) if results.errors else 0)

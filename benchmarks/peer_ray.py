"""The trials of `peer_sweep` under Ray Tune, with its actors kept warm."""

import os
import sys
from typing import Any

import ray
from ray import tune

from benchmarks.peer_sweep import train
from benchmarks.sweep_works import SWEEPS, WORKERS


def trial(config: dict[str, Any]) -> None:
    train(config["work"], config["number"])


if __name__ == "__main__":
    work = sys.argv[1]
    os.environ |= {"TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1", "PYTHONPATH": os.getcwd()}
    ray.init(num_cpus=WORKERS, include_dashboard=False, _node_ip_address="127.0.0.1")
    numbers = tune.grid_search(list(range(len(SWEEPS[work].points))))
    results = tune.Tuner(
        trial,
        param_space={"work": work, "number": numbers},
        tune_config=tune.TuneConfig(reuse_actors=True, max_concurrent_trials=WORKERS),
        run_config=tune.RunConfig(storage_path=os.environ["PEER_HOME"], verbose=0),
    ).fit()
    sys.exit(str(results.errors[0]) if results.errors else 0)
